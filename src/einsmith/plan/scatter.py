"""Scatter legalisation: rewrites that keep a parallel scatter accurate and repeatable.

y[ids[I]] +=. x[I], in float16   ->   copy to float32;  add atomically there;  round back
y[ids[I]] =. x[I], repeatably    ->   elect the last I for each element;  only it writes
"""

from __future__ import annotations

from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.ir.build import all_of, apply, cast, const, identity, promote, select
from einsmith.ir.dtypes import FLOAT32, INT32, INT64, DType
from einsmith.ir.expr import Axis, Combine, Expr, Read, Size, Tensor
from einsmith.ir.linear import bounds
from einsmith.ir.program import Statement, axes_over
from einsmith.ir.walk import rewrite
from einsmith.plan.limits import has_64_bit_atomics


def colliding(statement: Statement) -> tuple[Axis, ...]:
    """The axes along which two points may write one element."""
    if statement.indices is None or statement.is_unique:
        return ()
    return tuple(axis for axis in statement.axes if axis not in statement.indices)


def reads_in_step(statement: Statement, tensor: Tensor) -> bool:
    """Whether each point reads `tensor` only at the index that it alone writes, if at all."""
    own = statement.indices or statement.own_indices
    reads = [read for read in statement.reads if read.tensor == tensor]
    is_alike = tensor.shape == statement.tensor.shape and all(r.indices == own for r in reads)
    return not reads or (is_alike and not statement.reduced and not colliding(statement))


def is_serial(statement: Statement, gpu: bool, deterministic: bool) -> bool:
    """Whether the colliding axes run in order inside a block, rather than through atomics."""
    if not gpu or statement.combine is Combine.PRODUCT:
        return True
    return deterministic and statement.combine is Combine.SUM and statement.tensor.dtype.is_float


def expand_scatter(
    statement: Statement, tag: int, device: Device, deterministic: bool
) -> list[Statement]:
    """The scatter as statements that may each run in parallel. `tag` keeps scratch names apart."""
    *copies, statement = _apart_from_target(statement, tag)
    dtype, racing, gpu = statement.tensor.dtype, colliding(statement), device.is_gpu
    if racing and statement.combine and (dtype.is_narrow_float or (gpu and dtype.bits < 32)):
        return copies + _through_wider(statement, tag)
    must_repeat = deterministic or not dtype.is_float
    varies = not statement.value.free.isdisjoint(racing)
    if gpu and statement.combine is None and must_repeat and varies:
        return copies + _last_writer(statement, tag, device)
    return copies + _with_device_atomics(statement, tag, device)


def _apart_from_target(statement: Statement, tag: int) -> list[Statement]:
    """A scatter that reads its own target reads a copy made before it."""
    target = statement.tensor
    if reads_in_step(statement, target):
        return [statement]
    before = Tensor.dense(f"{target.name} before {tag}", target.dtype, target.shape)
    axes = axes_over(target)

    def redirect(node: Expr) -> Expr | None:
        is_target = isinstance(node, Read) and node.tensor == target
        return Read(before, node.children) if is_target else None

    value, guard, *indices = (rewrite(expr, redirect) for expr in statement.expressions)
    scatter = replace(statement, value=value, guard=guard, indices=tuple(indices))
    return [Statement(before, axes, Read(target, axes)), scatter]


def _through_wider(statement: Statement, tag: int) -> list[Statement]:
    """Accumulates in 32 bits, touching only the elements that the scatter does."""
    target, indices = statement.tensor, statement.indices or ()
    dtype = FLOAT32 if target.dtype.is_float else INT32
    wide = Tensor.dense(f"{target.name} wide {tag}", dtype, target.shape)
    return [
        replace(statement, tensor=wide, combine=None, value=promote(Read(target, indices), dtype)),
        replace(statement, tensor=wide, value=promote(statement.value, dtype)),
        replace(statement, combine=None, value=cast(Read(wide, indices), target.dtype)),
    ]


def _with_device_atomics(statement: Statement, tag: int, device: Device) -> list[Statement]:
    """A 64-bit max or min by 32-bit atomics, on a device that has no others.

    The high words are merged first, and then the low words of the values whose high word won.
    """
    target, indices, combine = statement.tensor, statement.indices or (), statement.combine
    dtype, is_extreme = target.dtype, combine in (Combine.MAX, Combine.MIN)
    is_wide = dtype.is_integer and dtype.bits == 64
    if has_64_bit_atomics(device) or not (is_wide and is_extreme and colliding(statement)):
        return [statement]
    assert combine is not None
    word, width = DType.UINT32, const(32, dtype)
    high = Tensor.dense(
        f"{target.name} high {tag}", INT32 if dtype is INT64 else word, target.shape
    )
    low = Tensor.dense(f"{target.name} low {tag}", word, target.shape)

    def high_word(value: Expr) -> Expr:
        return cast(apply("shr", value, width), high.dtype)

    def has_won(value: Expr) -> Expr:
        return apply("eq", high_word(value), Read(high, indices))

    old, new, overwrite = Read(target, indices), statement.value, replace(statement, combine=None)
    first_low = select(has_won(old), cast(old, word), identity(combine, word))
    winners = all_of([statement.guard, has_won(new)])
    upper, lower = (cast(Read(half, indices), dtype) for half in (high, low))
    return [
        replace(overwrite, tensor=high, value=high_word(old)),
        replace(statement, tensor=high, value=high_word(new)),
        replace(overwrite, tensor=low, value=first_low),
        replace(statement, tensor=low, value=cast(new, word), guard=winners),
        replace(overwrite, value=apply("or", apply("shl", upper, width), lower)),
    ]


def _last_writer(statement: Statement, tag: int, device: Device) -> list[Statement]:
    """Elects the last of the points that overwrite one element, so that every run agrees."""
    target, indices, racing = statement.tensor, statement.indices or (), colliding(statement)
    deciding = [index for index in indices if index not in statement.axes] + [statement.guard]
    used = frozenset().union(*(expr.free for expr in deciding))
    dims = [dim for dim, index in enumerate(indices) if index not in set(statement.axes) - used]
    at = tuple(indices[dim] for dim in dims)
    turn: Size = 0
    for axis in racing:
        turn = turn * axis.extent + axis
    is_narrow = not has_64_bit_atomics(device) and bounds(turn)[1] < 2**31
    dtype, shape = INT32 if is_narrow else INT64, tuple(target.shape[d] for d in dims)
    writers, turn = Tensor.dense(f"{target.name} writer {tag}", dtype, shape), cast(turn, dtype)
    axes = tuple(axis for axis in statement.axes if axis in used or axis in racing)
    reset = Statement(writers, axes, const(-1, dtype), indices=at, guard=statement.guard)
    elected = all_of([statement.guard, apply("eq", Read(writers, at), turn)])
    return [
        reset,
        *_with_device_atomics(replace(reset, value=turn, combine=Combine.MAX), tag, device),
        replace(statement, guard=elected),
    ]
