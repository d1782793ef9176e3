"""Scalar legalisation: explicit widths, masked loads, FMA contraction and approximate functions.

x[I - 1].pad(0) * a + b, in float16   ->   fma(float32(load(x[I - 1] if I >= 1 else 0)), a, b)
"""

from __future__ import annotations

import math

from einsmith.devices.device import Device
from einsmith.ir.build import FALSE, all_of, apply, cast, const, in_range, select
from einsmith.ir.dtypes import FLOAT32, DType
from einsmith.ir.expr import Apply, Const, Expr, Read, Tensor
from einsmith.ir.linear import bounds
from einsmith.ir.philox import uniform
from einsmith.ir.walk import walk, with_children
from einsmith.lower.fast_math import by_constant, cheaper
from einsmith.lower.tile import APPROX, Load
from einsmith.plan.mapping import holds


def machine(root: Expr, approx_division: bool, device: Device) -> Expr:
    """`root` in the tile IR. A narrow float comes back as float32."""
    done: dict[Expr, Expr] = {}
    approx = APPROX if approx_division else APPROX - {"div"}
    for node in walk(root, stop=lambda node: node.is_index):
        done[node] = node if node.is_index else _lowered(node, done, approx, device)
    return done[root]


def _lowered(node: Expr, done: dict[Expr, Expr], approx: frozenset[str], device: Device) -> Expr:
    if isinstance(node, Apply) and (formula := cheaper(node, done, device)):
        return formula
    args = [done[child] for child in node.children]
    is_approx = node.dtype.is_narrow_float and isinstance(node, Apply) and node.name in approx
    computed = node.dtype.computed
    match node:
        case Const(value):
            return Const(value, computed)
        case Read(tensor):
            return _load(tensor, tuple(args))
        case Apply("pin" | "range_of"):
            return args[0]
        case Apply("uniform"):
            return uniform(args, DType.UINT32 if device.is_gpu else DType.UINT64)
        case Apply("promote"):
            return cast(args[0], computed)
        case Apply("cast", (Read() as read,)) if holds(node.dtype, read.dtype):
            return cast(args[0], computed)
        case Apply("cast") if node.dtype.is_narrow_float and not _is_small(args[0], node.dtype):
            return cast(narrowed(args[0], node.dtype), computed)
        case Apply("cast"):
            return cast(args[0], computed)
        case Apply("bitcast", (value,)):
            return cast(Apply("bitcast", (narrowed(args[0], value.dtype),), node.dtype), computed)
        case Apply("select", (_, chosen, Const())):
            return _masked(args[0], args[1], args[2], _is_bare(chosen)) or select(*args)
        case Apply("add", (left, right)) if node.dtype.is_float:
            for term, other in ((right, left), (left, right)):
                if isinstance(term, Apply) and term.name == "mul":
                    return apply("fma", *(done[arg] for arg in term.args), done[other])
        case Apply("div") if computed is FLOAT32 and isinstance(args[1], Const):
            if quotient := by_constant(args[0], args[1].value, is_approx, device):
                return quotient
    if not isinstance(node, Apply):
        return with_children(node, args)
    return apply(f"approx_{node.name}" if is_approx else node.name, *args)


def within(tensor: Tensor, indices: tuple[Expr, ...]) -> Expr:
    return all_of(in_range(index, size) for index, size in zip(indices, tensor.shape, strict=True))


def _load(tensor: Tensor, indices: tuple[Expr, ...]) -> Expr:
    """A load with its own bounds mask, which is safe wherever a tile or a `select` evaluates it."""
    mask, dtype = within(tensor, indices), tensor.dtype
    if mask is FALSE or 0 in tensor.shape:
        return const(0, dtype.computed)
    return cast(Load(tensor, indices, mask, const(0, dtype)), dtype.computed)


def _is_bare(value: Expr) -> bool:
    """Whether it is a read without padding, so that its load's fill value is never used."""
    while isinstance(value, Apply) and len(value.args) == 1:
        value = value.args[0]
    return isinstance(value, Read)


def _masked(condition: Expr, value: Expr, other: Expr, is_bare: bool) -> Expr | None:
    """`select(condition, value, other)` as one load, which a target can pipeline."""
    match value, other:
        case Apply("cast", (inner,)), Const(fill) if holds(value.dtype, inner.dtype):
            is_whole = inner.dtype.is_float or (math.isfinite(fill) and fill == int(fill))
            narrow = cast(const(fill, inner.dtype), inner.dtype) if is_whole else None
            is_exact = narrow is not None and cast(narrow, value.dtype) is other
            load = _masked(condition, inner, narrow, is_bare) if narrow and is_exact else None
            return load and cast(load, value.dtype)
        case Load(tensor, indices, mask, fill), Const() if condition.free <= value.free:
            if condition.is_index and (is_bare or fill is other) and condition is not FALSE:
                return Load(tensor, indices, all_of([mask, condition]), other)
    return None


def _is_small(value: Expr, dtype: DType) -> bool:
    """Whether it is an integer that needs no rounding."""
    return dtype.bits == 16 and not value.dtype.is_float and max(map(abs, bounds(value))) <= 256


def narrowed(value: Expr, dtype: DType) -> Expr:
    """A machine value in the type that it is stored or multiplied in."""
    inner = value
    while inner.dtype is not dtype:
        match inner:
            case Apply("cast", (source,)) if holds(inner.dtype, source.dtype):
                inner = source
            case _:
                is_direct = not dtype.is_narrow_float or value.dtype.is_float
                return cast(value if is_direct else cast(value, FLOAT32), dtype)
    return inner
