"""`es.einsum`: Einstein's notation, as NumPy spells it."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any

from einsmith.api.frameworks import framework
from einsmith.api.inspection import regular_array
from einsmith.api.op import Op, op
from einsmith.api.options import allows_tf32
from einsmith.api.recipe import einsum_recipe
from einsmith.errors import ProgramError, TargetError


def einsum(
    subscripts: str,
    /,
    *operands: Any,
    out: Any = None,
    target: str | None = None,
    precision: str | None = None,
) -> Any:
    """Contracts `operands` in a good order, as in `es.einsum("bij,bjk->bik", a, b)`."""
    if not isinstance(subscripts, str):
        raise ProgramError(f"einsum's subscripts are text, not {type(subscripts).__name__}")
    if target is not None and not isinstance(target, str):
        raise TargetError(f"a target is a name such as 'cpu' or 'cuda', not {target!r}")
    tf32 = allows_tf32(precision)
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if (torch := sys.modules.get("torch")) and out is None and torch.compiler.is_compiling():
        return framework("torch").einsum(einsum_recipe(subscripts, target, tf32), operands)
    try:
        kinds = tuple([(operand.shape, operand.dtype) for operand in operands])
    except AttributeError:
        arrays = (regular_array(f"operand {at}", each) for at, each in enumerate(operands))
        kinds = tuple((array.shape, getattr(array, "dtype", None)) for array in arrays)
    return _op_for_operands(subscripts, kinds, target, precision)(*operands, out=out)


@lru_cache(maxsize=1024)
def _op_for_operands(
    subscripts: str,
    kinds: tuple[tuple[tuple[int, ...], object], ...],
    target: str | None,
    precision: str | None,
) -> Op:
    """`kinds` holds each operand's shape and type."""
    from einsmith.language.einsum import einsum_program

    shapes, dtypes = [tuple(shape) for shape, _ in kinds], [dtype for _, dtype in kinds]
    return _op_for_text(einsum_program(subscripts, shapes, dtypes), len(kinds), target, precision)


@lru_cache(maxsize=256)
def _op_for_text(text: str, count: int, target: str | None, precision: str | None) -> Op:
    """Shapes that give one text share one op, whose sizes then turn dynamic."""
    return op(text, inputs=[f"x{i}" for i in range(count)], target=target, precision=precision)
