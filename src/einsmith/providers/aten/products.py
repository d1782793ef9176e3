"""Any sum of products as one matrix product, with copies where an operand is not a matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from einsmith.devices.device import Device
from einsmith.ir.build import apply, promote
from einsmith.ir.dtypes import FLOAT32, INT32, DType
from einsmith.ir.expr import Axis, Expr, Param, Read, Size, product
from einsmith.ir.linear import known_factor
from einsmith.ir.program import Statement
from einsmith.ir.walk import find, hint, substitute
from einsmith.providers.aten.epilogues import Epilogue
from einsmith.providers.aten.terms import (
    LIBRARY_FLOATS,
    AffineNest,
    Axes,
    Step,
    Strided,
    Unfit,
    factors,
    scalar,
    stored,
    unconverted,
    view_of,
)
from einsmith.runtime.vendor import VendorCall, VendorView

_MOST_FACTORS = 8
_FLOAT8 = {DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2}


@dataclass(frozen=True)
class _Loops:
    batch: Axes
    m: Axes
    n: Axes
    k: Axes

    def dims(self, rows: Axes, columns: Axes) -> tuple[Axes, ...]:
        return (self.batch, rows, columns) if self.batch else (rows, columns)

    def divides(self, axes: Axes, step: int) -> bool:
        return known_factor(product([axis.extent for axis in axes])) % step == 0


def as_product(
    statement: Statement, epilogue: Epilogue | None, device: Device, tf32: bool
) -> list[Step]:
    nest = AffineNest.of(statement.tensor, statement.axes, statement.reduced, statement.value)
    end = epilogue.renamed(nest.renaming) if epilogue else Epilogue(nest.result)
    parts = factors(unconverted(nest.value))
    scales = [*end.scales, *(part for part in parts if scalar(part) is not None)]
    a, b = _operands([part for part in parts if scalar(part) is None], nest)
    loops = _sort_loops(a, b, nest, end.result)
    if _step(end.result, loops.m) < _step(end.result, loops.n):
        a, b, loops = b, a, replace(loops, m=loops.n, n=loops.m)

    dtype, narrow = statement.tensor.dtype, {unconverted(a).dtype, unconverted(b).dtype}
    views: dict[str, VendorView] = {}
    options: dict[str, Any] = {}
    params: list[Param] = []
    fits: Callable[[VendorView], bool] = _is_matrix
    if dtype is INT32 and narrow == {DType.INT8}:
        operator, fits = "_int_mm", partial(_has_aligned_rows, step=8 if device.is_gpu else 1)
        rows = product([axis.extent for axis in loops.m])
        is_sized = loops.divides(loops.n, 8) and loops.divides(loops.k, 8)
        if device.is_gpu and not (is_sized and isinstance(rows, int) and rows > 16):
            raise Unfit("_int_mm needs a fixed M over 16, and N and K that are multiples of 8")
        if loops.batch or scales or epilogue:
            raise Unfit("_int_mm takes no batch, scale or bias")
    elif dtype is FLOAT32 and narrow <= _FLOAT8 and _takes_float8(loops, narrow, device):
        operator, fits = "_scaled_mm", partial(_has_aligned_rows, step=16)
        views = _float8_epilogue(replace(end, scales=tuple(scales)), loops)
    elif dtype in LIBRARY_FLOATS and end.result.dtype is dtype:
        loops = next((each for each in _batchings(loops) if _is_in_place(each, a, b, end)), loops)
        options, params, views = _float_epilogue(replace(end, scales=tuple(scales)), loops)
        options["tf32"] = tf32
        operator = ("bmm", "baddbmm")[bool(views)] if loops.batch else ("mm", "addmm")[bool(views)]
    else:
        raise Unfit(f"the library has no product in {dtype}")

    steps: list[Step] = []
    for role, value, axes in (("a", a, loops.m), ("b", b, loops.n)):
        plain = unconverted(value)
        value = plain if fits is not _is_matrix or plain.dtype is dtype else promote(value, dtype)
        dims = loops.dims(axes, loops.k)
        view = view_of(value, *dims)
        if view is None or not fits(view):
            copy, read = stored(f"{statement.tensor.name}.{role}", value, dims)
            steps.append(copy)
            view = view_of(read, *dims)
        assert view is not None
        views[role] = view if role == "a" else _transposed(view)
    dims = loops.dims(loops.m, loops.n)
    out, after = view_of(end.result, *dims), []
    if out is None or not fits(out) or (fits is not _is_matrix and not _is_packed(out)):
        _, read = stored(f"{end.result.tensor.name}.product", end.result, dims)
        out, after = view_of(read, *dims), [_copy_back(read, end.result)]
    assert out is not None
    return [*steps, VendorCall(operator, views | {"out": out}, options, tuple(params)), *after]


def _operands(parts: Sequence[Expr], nest: AffineNest) -> tuple[Expr, Expr]:
    """The two smallest groups of factors that both take part in every step of the sum."""
    if not 2 <= len(parts) <= _MOST_FACTORS or not nest.reduced:
        raise Unfit("it is not a sum of products")
    pairs = []
    for choice in range(1, 2 ** (len(parts) - 1)):
        sides = ([p for i, p in enumerate(parts) if choice >> i & 1 == side] for side in (1, 0))
        a, b = (reduce(partial(apply, "mul"), side) for side in sides)
        if set(nest.reduced) <= a.free & b.free and set(nest.axes) <= a.free | b.free:
            pairs.append((a, b))
    if not pairs:
        raise Unfit("its factors do not share every summed axis")
    return min(pairs, key=lambda pair: sum(_elements(operand) for operand in pair))


def _elements(value: Expr) -> int:
    return math.prod(hint(axis.extent) for axis in value.free)


def _sort_loops(a: Expr, b: Expr, nest: AffineNest, result: Read) -> _Loops:
    """Each kind of loop in the order that the result has, and the sum in an operand's."""
    out = Strided.of(result)
    axes = out.ordered(nest.axes) if out else nest.axes
    operands = (Strided.of(unconverted(each)) for each in sorted((a, b), key=_elements)[::-1])
    leader = next(filter(None, operands), None)
    return _Loops(
        batch=[axis for axis in axes if axis in a.free & b.free],
        m=[axis for axis in axes if axis not in b.free],
        n=[axis for axis in axes if axis not in a.free],
        k=leader.ordered(nest.reduced) if leader else nest.reduced,
    )


def _batchings(loops: _Loops) -> Iterator[_Loops]:
    """Outer rows or columns may be a batch, over which the other operand is broadcast."""
    yield loops
    for cut in range(1, len(loops.m)):
        yield replace(loops, batch=[*loops.batch, *loops.m[:cut]], m=loops.m[cut:])
    for cut in range(1, len(loops.n)):
        yield replace(loops, batch=[*loops.batch, *loops.n[:cut]], n=loops.n[cut:])


def _is_in_place(loops: _Loops, a: Expr, b: Expr, epilogue: Epilogue) -> bool:
    uses = (a, loops.m, loops.k), (b, loops.n, loops.k), (epilogue.result, loops.m, loops.n)
    views = (view_of(value, *loops.dims(rows, columns)) for value, rows, columns in uses)
    return all(view and _is_matrix(view) for view in views)


def _step(result: Read, axes: Axes) -> float:
    strided = Strided.of(result)
    return hint(strided.steps[axes[-1]]) if strided and axes else math.inf


def _is_matrix(view: VendorView) -> bool:
    """Otherwise the library would copy it, more slowly than we do."""
    (rows, columns), (down, across) = (map(hint, each[-2:]) for each in (view.shape, view.strides))
    return (
        (across == 1 and down >= columns) or (down == 1 and across >= rows) or 1 in (rows, columns)
    )


def _has_aligned_rows(view: VendorView, step: int) -> bool:
    is_aligned = all(known_factor(size) % step == 0 for size in (view.offset, view.strides[0]))
    is_wide = hint(view.strides[0]) >= hint(view.shape[1])
    return view.strides[1] == 1 and is_wide and is_aligned and view.tensor.alignment >= step


def _is_packed(view: VendorView) -> bool:
    return view.strides[0] == view.shape[1]


def _transposed(view: VendorView) -> VendorView:
    def swap(sizes: tuple[Size, ...]) -> tuple[Size, ...]:
        return (*sizes[:-2], sizes[-1], sizes[-2])

    return replace(view, shape=swap(view.shape), strides=swap(view.strides))


def _copy_back(read: Read, result: Read) -> Statement:
    tensor = result.tensor
    axes = tuple(Axis(f"I{dim}", extent) for dim, extent in enumerate(tensor.shape))
    digits: dict[Axis, Size] = {}
    for axis, index in zip(axes, result.indices, strict=True):
        parts = find(Axis, index)
        digits |= dict(zip(parts, _digits(axis, parts), strict=True))
    return Statement(tensor, axes, substitute(read, digits))


def _digits(axis: Axis, parts: Sequence[Axis]) -> list[Size]:
    """What each of the axes that `AffineNest` made of `axis` is, in its terms."""
    if len(parts) < 2:
        return [axis] * len(parts)
    return [axis // parts[1].extent, axis % parts[1].extent]


def _float_epilogue(
    epilogue: Epilogue, loops: _Loops
) -> tuple[dict[str, Any], list[Param], dict[str, VendorView]]:
    tensors = [part for part in epilogue.addend if scalar(part) is None]
    alpha = [scalar(part) for part in epilogue.scales]
    beta = [scalar(part) for part in epilogue.addend if part not in tensors]
    if None in alpha or len(tensors) != bool(epilogue.addend):
        raise Unfit("addmm takes numbers as its scales, and one tensor as its bias")
    views = {}
    for part in tensors:
        value = unconverted(part)
        dims = loops.dims(loops.m, loops.n) if value.free - set(loops.n) else (loops.n,)
        bias = view_of(value, *dims)
        if bias is None or value.dtype is not epilogue.result.dtype:
            raise Unfit("the bias is not a strided view in the product's type")
        views["bias"] = bias
    options = {
        name: [each.name if isinstance(each, Param) else each for each in numbers]
        for name, numbers in (("alpha", alpha), ("beta", beta))
    }
    return options, list(dict.fromkeys(p for p in (*alpha, *beta) if isinstance(p, Param))), views


def _takes_float8(loops: _Loops, types: set[DType], device: Device) -> bool:
    """Where it does not, the operands are widened to float32 first."""
    is_sized = loops.divides(loops.n, 16) and loops.divides(loops.k, 16) and not loops.batch
    return "mma_fp8" in device.features and is_sized and DType.FLOAT8_E4M3FN in types


def _float8_epilogue(epilogue: Epilogue, loops: _Loops) -> dict[str, VendorView]:
    """Scales for whole tensors, or one for each row and one for each column; then a bias."""
    dtype, scales = epilogue.result.dtype, [unconverted(each) for each in epilogue.scales]
    scales.sort(key=lambda scale: not scale.free & set(loops.m))
    is_rowwise = [scale.free for scale in scales] == [set(loops.m), set(loops.n)]
    is_rowwise = is_rowwise and dtype is DType.BFLOAT16 and bool(loops.m)
    shapes = ((loops.m, ()), ((), loops.n)) if is_rowwise else (((), ()),) * 2
    found = {
        role: view_of(scale, *dims) if scale.dtype is FLOAT32 else None
        for role, scale, dims in zip(("scale_a", "scale_b"), scales, shapes, strict=False)
    }
    is_fit = len(scales) <= 2 and (is_rowwise or not any(scale.free for scale in scales))
    if epilogue.addend:
        bias = unconverted(epilogue.addend[0])
        found["bias"] = view_of(bias, loops.n) if bias.free == set(loops.n) else None
        is_fit &= len(epilogue.addend) == 1 and bias.dtype is dtype and dtype.bits == 16
    views = {role: view for role, view in found.items() if view and _is_vector(view)}
    if not is_fit or len(views) < len(found) or dtype not in LIBRARY_FLOATS[:3]:
        raise Unfit("_scaled_mm takes neither these scales nor this bias")
    return views


def _is_vector(view: VendorView) -> bool:
    steps = zip(view.shape, view.strides, strict=True)
    is_aligned = view.offset == 0 and view.tensor.alignment >= 16
    return is_aligned and all(size == 1 or step == 1 for size, step in steps)
