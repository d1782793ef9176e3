"""Puts the forward statements in the form that differentiates well."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from einsmith.autodiff.rules import varying
from einsmith.ir.build import TRUE
from einsmith.ir.expr import Apply, Axis, Const, Expr, Read, Tensor
from einsmith.ir.program import Program, Statement, axes_over
from einsmith.ir.walk import find, rewrite, substitute, walk
from einsmith.language.source import fresh_name


def versioned(program: Program, names: set[str]) -> tuple[list[Statement], dict[str, Tensor]]:
    """Each scatter updates a copy, which the statement before it makes. Also the last versions."""
    latest = {tensor.name: tensor for tensor in program.inputs}

    def current(node: Expr) -> Expr | None:
        if not isinstance(node, Read):
            return None
        return Read(latest.get(node.tensor.name, node.tensor), node.indices)

    statements = []
    for statement in program.statements:
        tensor = statement.tensor
        value, guard, *indices = (rewrite(expr, current) for expr in statement.expressions)
        statement = replace(statement, value=value, guard=guard)
        if statement.is_scatter:
            copy = replace(tensor, name=fresh_name(tensor.name, names))
            axes = axes_over(tensor)
            statements.append(Statement(copy, axes, Read(latest[tensor.name], axes)))
            statement = replace(statement, tensor=copy, indices=tuple(indices))
        statements.append(statement)
        latest[tensor.name] = statement.tensor
    return statements, latest


def hoisted(statement: Statement, active: Collection[str], names: set[str]) -> Iterator[Statement]:
    """Gives a statement to each part that lacks some axes.

    Its gradient is then summed over those first: one plain contraction, rather than one with the
    part's derivative in it for each read in the part.
    """
    axes = (*statement.axes, *statement.reduced)
    moving, parts = varying(statement.value, active), {}

    def is_boundary(node: Expr) -> bool:
        return len(node.free) < len(axes) or (isinstance(node, Apply) and node.name == "select")

    for node in walk(statement.value, stop=is_boundary) if statement.guard is TRUE else ():
        if len(node.free) < len(axes) and node in moving and _is_worth_hoisting(node):
            own = tuple(axis for axis in axes if axis in node.free)
            name = fresh_name(f"{statement.tensor.name}_part", names)
            tensor = Tensor.dense(name, node.dtype, tuple(axis.extent for axis in own))
            yield Statement(tensor, own, node)
            parts[node] = Read(tensor, own)
    yield replace(statement, value=substitute(statement.value, parts))


def _is_worth_hoisting(node: Expr) -> bool:
    """A window that slides over a tensor is larger than the tensor, and stays where it is."""
    indices = (index for read in find(Read, node) for index in read.indices)
    computes = any(
        op.dtype.is_float and op.name not in ("cast", "promote", "select")
        for op in find(Apply, node)
    )
    return computes and all(isinstance(index, Axis | Const) for index in indices)
