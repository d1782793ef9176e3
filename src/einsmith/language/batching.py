"""A program for a whole batch, as `vmap` needs it: the same statements with one more axis.

y[N] +=! x[K] * w[N, K]   ->   y[B, N] +=! x[B, K] * w[N, K], for a batch of x

What depends on no batched input is still computed once. The result is text, so it has kernels,
tuning records and gradients as any program has.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from einsmith.errors import ProgramError, ShapeError
from einsmith.language.canonical import statement_text
from einsmith.language.parse import Parsed
from einsmith.language.scope import Scope
from einsmith.language.source import fresh_name
from einsmith.language.syntax import (
    FIRST,
    Assignment,
    Call,
    Clause,
    Element,
    Extent,
    Name,
    Node,
    ShapeOf,
    bare_names,
    descend,
    with_nodes,
)


def batched_text(parsed: Parsed, inputs: Sequence[str]) -> tuple[str, frozenset[str]]:
    """The program where `inputs` have a leading dimension, and every tensor that then has one.

    Those include the other inputs that batched values are scattered into.
    """
    assignments = _assignments(parsed)
    batched = _dependents(assignments, inputs)
    axis = Name((0, 0), fresh_name("B", {*parsed.arguments, *bare_names(assignments)}))

    def rule(node: Node) -> Node:
        match node:
            case Element(_, tensor, indices) if tensor in batched:
                return replace(node, indices=(axis, *indices))
            case ShapeOf(_, tensor, dim) if tensor in batched and dim >= 0:
                return replace(node, dim=dim + 1)
        return node

    def statement(assignment: Assignment) -> Assignment:
        new, target = with_nodes(assignment, rule), assignment.target.tensor
        is_sized = assignment.is_scatter or (_reads(assignment.value) - {target}) & batched
        if is_sized or target not in batched:
            return new
        extent = Clause(axis, (ShapeOf(axis.span, inputs[0], 0),))
        return replace(new, clauses=(extent, *new.clauses))

    return _text(map(statement, assignments)), batched


def scalars_as_tensors(parsed: Parsed, names: Collection[str]) -> str:
    """The program that reads these scalar arguments as tensors of rank 0."""
    for name in names:
        if name in parsed.sizes:
            raise ShapeError(f"{name} sets an extent, so it must be a Python int under a transform")

    def rule(node: Node) -> Node:
        if isinstance(node, Name) and node.name in names:
            return Element(node.span, node.name, ())
        return node

    return _text(with_nodes(each, rule) for each in _assignments(parsed))


def _assignments(parsed: Parsed) -> list[Assignment]:
    """In the order of the text, with no axis that is named like an argument."""
    if parsed.is_antares:
        raise ProgramError(
            f"a program in the dialect {parsed.dialect!r} cannot be batched or take traced scalars:"
            " give it another axis, or write it in Einsmith's own dialect"
        )
    scopes = sorted(parsed.statements, key=lambda scope: scope.assignment.target.span[0])
    return [_apart(scope, parsed.arguments) for scope in scopes]


def _apart(scope: Scope, arguments: Collection[str]) -> Assignment:
    taken = {*arguments, *bare_names([scope.assignment])}
    names = {axis: fresh_name(axis, taken) for axis in scope.axes if axis in arguments}

    def rule(node: Node) -> Node:
        match node:
            case Name(span, axis) if axis in names:
                return Name(span, names[axis])
            case Extent(span, axis) if axis in names:
                return Extent(span, names[axis])
        return node

    assignment = with_nodes(scope.assignment, rule)
    clauses = (
        replace(each, axis=replace(each.axis, name=names.get(each.axis.name, each.axis.name)))
        for each in assignment.clauses
    )
    return replace(assignment, clauses=tuple(clauses))


def _reads(*roots: Node) -> set[str]:
    return {node.tensor for node in descend(*roots) if isinstance(node, Element)}


def _dependents(assignments: Iterable[Assignment], inputs: Iterable[str]) -> frozenset[str]:
    written = defaultdict(set)
    for each in assignments:
        for name in _reads(each.target, each.value, *each.limits):
            written[name].add(each.target.tensor)
    found, pending = set(inputs), list(inputs)
    while pending:
        pending += (new := written[pending.pop()] - found)
        found |= new
    return frozenset(found)


def _text(statements: Iterable[Assignment]) -> str:
    assignments = list(statements)
    nodes = descend(*(root for a in assignments for root in (a.target, a.value, *a.limits)))
    ignores = any(isinstance(node, Call) and node.function == FIRST for node in nodes)
    return "\n".join([f"def {FIRST}(a, b) = a"] * ignores + [*map(statement_text, assignments)])
