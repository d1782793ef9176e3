"""Rewrites that let a scatter run in parallel and still keep the language's promises."""

from __future__ import annotations

from dataclasses import replace

from einsmith.ir.build import all_of, apply, cast, const, promote
from einsmith.ir.dtypes import FLOAT32, INT32, INT64
from einsmith.ir.expr import Axis, Combine, Expr, Read, Size, Tensor, as_expr
from einsmith.ir.program import Statement, axes_over
from einsmith.ir.walk import rewrite


def colliding(statement: Statement) -> tuple[Axis, ...]:
    """The axes along which two points may write one element."""
    if statement.indices is None:
        return ()
    return tuple(axis for axis in statement.axes if axis not in statement.indices)


def is_serial(statement: Statement, gpu: bool, deterministic: bool) -> bool:
    """Whether the colliding axes run in order inside a block, rather than through atomics."""
    if not gpu or statement.combine is Combine.PRODUCT:
        return True
    return deterministic and statement.combine is Combine.SUM and statement.tensor.dtype.is_float


def expand_scatter(
    statement: Statement, tag: int, gpu: bool, deterministic: bool
) -> list[Statement]:
    """The scatter as statements that may each run in parallel. `tag` keeps scratch names apart."""
    *copies, statement = _apart_from_target(statement, tag)
    dtype, racing = statement.tensor.dtype, colliding(statement)
    if racing and statement.combine and (dtype.is_narrow_float or (gpu and dtype.bits < 32)):
        return copies + _through_wider(statement, tag)
    must_repeat = deterministic or not dtype.is_float
    varies = not statement.value.free.isdisjoint(racing)
    if gpu and statement.combine is None and must_repeat and varies:
        return copies + _last_writer(statement, tag)
    return [*copies, statement]


def _apart_from_target(statement: Statement, tag: int) -> list[Statement]:
    """A scatter that reads its own target reads a copy made before it."""
    target = statement.tensor
    if all(read.tensor != target for read in statement.reads):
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


def _last_writer(statement: Statement, tag: int) -> list[Statement]:
    """Elects the last of the points that overwrite one element, so that every run agrees."""
    target, indices, racing = statement.tensor, statement.indices or (), colliding(statement)
    deciding = [index for index in indices if index not in statement.axes] + [statement.guard]
    used = frozenset().union(*(expr.free for expr in deciding))
    dims = [dim for dim, index in enumerate(indices) if index not in set(statement.axes) - used]
    writers = Tensor.dense(
        f"{target.name} writer {tag}", INT64, tuple(target.shape[d] for d in dims)
    )
    at = tuple(indices[dim] for dim in dims)
    turn: Size = 0
    for axis in racing:
        turn = turn * axis.extent + axis
    axes = tuple(axis for axis in statement.axes if axis in used or axis in racing)
    reset = Statement(writers, axes, const(-1, INT64), indices=at, guard=statement.guard)
    elected = all_of([statement.guard, apply("eq", Read(writers, at), turn)])
    return [
        reset,
        replace(reset, value=as_expr(turn), combine=Combine.MAX),
        replace(statement, guard=elected),
    ]
