"""`es.einsum`: Einstein's notation, as NumPy spells it."""

from __future__ import annotations

import string
import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

from einsmith.api.frameworks import framework
from einsmith.api.inspection import regular_array
from einsmith.api.op import Op, op
from einsmith.api.options import allows_tf32
from einsmith.api.recipe import einsum_recipe
from einsmith.errors import ProgramError, ShapeError, TargetError
from einsmith.language.einsum import EinsumPath, einsum_program
from einsmith.language.source import MAX_AXES

_SEARCHES: dict[str, EinsumPath] = {"optimal": None, "auto": None, "greedy": "greedy"}


def einsum(
    subscripts: str,
    /,
    *operands: Any,
    out: Any = None,
    target: str | None = None,
    precision: str | None = None,
    optimize: bool | str | Sequence[Any] = True,
) -> Any:
    """Contracts `operands` in a good order, as in `es.einsum("bij,bjk->bik", a, b)`.

    `optimize` is NumPy's: True, False, "optimal", "greedy", or a path from `np.einsum_path`.
    """
    if not isinstance(subscripts, str):
        raise ProgramError(f"einsum's subscripts are text, not {type(subscripts).__name__}")
    if target is not None and not isinstance(target, str):
        raise TargetError(f"a target is a name such as 'cpu' or 'cuda', not {target!r}")
    tf32 = allows_tf32(precision)
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    path = None if optimize is True else _path(optimize, len(operands))
    if (torch := sys.modules.get("torch")) and out is None and torch.compiler.is_compiling():
        return framework("torch").einsum(einsum_recipe(subscripts, target, tf32, path), operands)
    try:
        kinds = tuple([(operand.shape, operand.dtype) for operand in operands])
    except AttributeError:
        arrays = (regular_array(f"operand {at}", each) for at, each in enumerate(operands))
        kinds = tuple((array.shape, getattr(array, "dtype", None)) for array in arrays)
    return _op_for_operands(subscripts, kinds, target, precision, path)(*operands, out=out)


def tensordot(a: Any, b: Any, axes: int | Sequence[int | Sequence[int]] = 2) -> Any:
    """NumPy's. With `transpose`, it makes Einsmith a back end of `opt_einsum`."""
    left, right = _labels(a, "a", 0), _labels(b, "b", _rank(a, "a"))
    pair: Any = axes
    if isinstance(axes, int | Integral) and axes >= 0:
        pair = range(-axes, 0), range(axes)
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ProgramError(f"axes must be a count, or a pair of lists of dimensions, not {axes!r}")
    first, second = _dimensions(pair[0], len(left)), _dimensions(pair[1], len(right))
    sizes = [a.shape[dim] for dim in first], [b.shape[dim] for dim in second]
    if sizes[0] != sizes[1]:
        raise ShapeError(f"the summed dimensions have sizes {sizes[0]} in a, but {sizes[1]} in b")
    for ours, theirs in zip(first, second, strict=True):
        right[theirs] = left[ours]
    kept = [label for label in left + right if label not in left or label not in right]
    return einsum(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", a, b)


def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    """NumPy's, but the result is a dense copy."""
    labels = _labels(a, "a", 0)
    order = list(range(len(labels)))[::-1] if axes is None else _dimensions(axes, len(labels))
    if len(order) != len(labels):
        raise ShapeError(f"axes must name each of the {len(labels)} dimensions, not {axes!r}")
    return einsum(f"{''.join(labels)}->{''.join([labels[dim] for dim in order])}", a)


def _rank(array: Any, name: str) -> int:
    return len((array if hasattr(array, "shape") else regular_array(name, array)).shape)


def _labels(array: Any, name: str, first: int) -> list[str]:
    rank = _rank(array, name)
    if rank > MAX_AXES or first + rank > len(string.ascii_letters):
        raise ShapeError(f"an operand may have {MAX_AXES} dimensions, and two together 52")
    return list(string.ascii_letters[first : first + rank])


def _dimensions(given: Any, rank: int) -> list[int]:
    dims = list(given) if isinstance(given, Iterable) else [given]
    if all(isinstance(dim, Integral) and -rank <= int(dim) < rank for dim in dims):
        dims = [int(dim) % rank for dim in dims]
        if len(set(dims)) == len(dims):
            return dims
    raise ShapeError(f"{given!r} must be different dimensions of an array of rank {rank}")


def _path(optimize: Any, count: int) -> EinsumPath:
    if optimize is False or optimize is None:
        return (tuple(range(count)),)
    steps = list(optimize) if isinstance(optimize, list | tuple) else [optimize]
    first = steps[0] if steps and isinstance(steps[0], str) else ""
    # NumPy lets a limit on the size of intermediates follow the search's name.
    if first in _SEARCHES and all(isinstance(limit, int | float) for limit in steps[1:]):
        return _SEARCHES[first]
    steps = steps[first == "einsum_path" :]
    if all(isinstance(s, list | tuple) and all(isinstance(n, Integral) for n in s) for s in steps):
        return tuple([tuple([int(at) for at in step]) for step in steps])
    raise ProgramError(
        "optimize must be True, False, 'optimal', 'greedy' or a path from np.einsum_path,"
        f" not {optimize!r}"
    )


@lru_cache(maxsize=1024)
def _op_for_operands(
    subscripts: str,
    kinds: tuple[tuple[tuple[int, ...], object], ...],
    target: str | None,
    precision: str | None,
    path: EinsumPath,
) -> Op:
    """`kinds` holds each operand's shape and type."""
    shapes, dtypes = [tuple(shape) for shape, _ in kinds], [dtype for _, dtype in kinds]
    text = einsum_program(subscripts, shapes, dtypes, path)
    return _op_for_text(text, len(kinds), target, precision)


@lru_cache(maxsize=256)
def _op_for_text(text: str, count: int, target: str | None, precision: str | None) -> Op:
    """Shapes that give one text share one op, whose sizes then turn dynamic."""
    return op(text, inputs=[f"x{i}" for i in range(count)], target=target, precision=precision)
