"""The last statements of a program: those that put its results where the caller wants them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from einsmith.ir.expr import Expr, Read, Tensor
from einsmith.ir.program import Statement
from einsmith.ir.walk import rewrite
from einsmith.ops.array import Array, axes_of


def rewritten(statement: Statement, rule: Callable[[Expr], Expr | None]) -> Statement:
    value, guard, *indices = (rewrite(expr, rule) for expr in statement.expressions)
    places = tuple(indices) if statement.is_scatter else None
    return replace(statement, value=value, guard=guard, indices=places)


def with_outputs(
    given: Sequence[Statement],
    inputs: Sequence[Tensor],
    values: Mapping[Tensor, Array],
    name: Callable[[str], str],
) -> list[Statement]:
    """Inputs are changed last, so that every array sees their old values."""
    statements, changes = list(given), []
    moved: dict[Tensor, Tensor] = {}
    for tensor, x in values.items():
        axes, source = axes_of(tensor.shape), x.tensor
        is_free = source is not None and source not in inputs and source not in moved
        if tensor not in inputs and source and is_free:
            moved[source] = tensor
        elif tensor not in inputs:
            statements.append(Statement(tensor, axes, x.at(axes).expr))
        elif source != tensor:
            changes.append(Statement(tensor, axes, x.at(axes).expr, indices=axes))
    for at, change in enumerate(changes):
        earlier = {each.tensor for each in changes[:at]}
        if any(read.tensor in earlier for read in change.reads):
            held = Tensor.dense(name("new"), change.tensor.dtype, change.tensor.shape)
            statements.append(Statement(held, change.axes, change.value))
            changes[at] = replace(change, value=Read(held, change.axes))
    statements += changes
    for change in changes:
        statements = _in_place(statements, change, moved)

    def retargeted(node: Expr) -> Expr | None:
        if isinstance(node, Read) and node.tensor in moved:
            return Read(moved[node.tensor], node.indices, node.checked)
        return None

    if not moved:
        return statements
    return [
        replace(rewritten(each, retargeted), tensor=moved.get(each.tensor, each.tensor))
        for each in statements
    ]


def _in_place(
    statements: list[Statement], change: Statement, moved: Mapping[Tensor, Tensor]
) -> list[Statement]:
    """Where an input is copied, scattered into and copied back, scatters into the input."""
    if not isinstance(change.value, Read) or change.value.tensor in moved:
        return statements
    copy, target = change.value.tensor, change.tensor
    writers = [each for each in statements if each.tensor == copy]
    readers = [each for each in statements if any(read.tensor == copy for read in each.reads)]
    if len(writers) != 2 or readers != [change] or change.value.indices != change.axes:
        return statements
    first, scatter = writers
    if first.combine or first.value is not Read(target, first.axes):
        return statements
    return [
        replace(scatter, tensor=target) if each is change else each
        for each in statements
        if each is not first and each is not scatter
    ]
