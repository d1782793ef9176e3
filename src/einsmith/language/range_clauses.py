"""The `where` clauses whose ends vary, with data or with other axes: their order and their form."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

from einsmith.language.source import ProgramText
from einsmith.language.syntax import (
    Assignment,
    Clause,
    Element,
    Extent,
    Name,
    Node,
    Number,
    OperatorChain,
    descend,
    rewritten,
)


def names_in(*roots: Node) -> set[str]:
    return {node.name for node in descend(*roots) if isinstance(node, Name)}


def reads_data(*roots: Node) -> bool:
    return any(isinstance(part, Element) for part in descend(*roots))


def sorted_clauses(
    source: ProgramText, assignment: Assignment, axes: Collection[str]
) -> tuple[dict[str, Clause], dict[str, Clause]]:
    """The fixed clauses, and those that vary. Each of these follows the ones that it depends on."""
    fixed: dict[str, Clause] = {}
    varying: dict[str, Clause] = {}
    for clause in assignment.clauses:
        name, span = clause.axis.name, clause.axis.span
        own = varying if _varies(clause.limits, axes) else fixed
        if name in own:
            raise source.error(span, f"`{name}` is given two extents", "Remove one of them.")
        if _varies(clause.limits[2:], axes):
            advice = "Count the steps, and multiply in the index: `x[start[I] + J * step[I]]`."
            raise source.error(clause.limits[2].span, "a range's step cannot vary", advice)
        own[name] = clause
    for name in varying:
        if name in fixed and len(fixed[name].limits) > 1:
            advice = f"Beside a range that varies, give only its extent, as in `{name} in 8`."
            raise source.error(fixed[name].axis.span, f"`{name}` is given two ranges", advice)
    for node in descend(*assignment.limits):
        if isinstance(node, Extent) and node.axis in varying:
            advice = "In a `where`, use a tensor's `.shape`, or the difference of the range's ends."
            raise source.error(node.span, f"the range of `{node.axis}` varies", advice)
    needs = {name: sorted(names_in(*each.limits) & {*varying}) for name, each in varying.items()}
    try:
        return fixed, {name: varying[name] for name in TopologicalSorter(needs).static_order()}
    except CycleError as error:
        name = error.args[1][0]
        advice = "The ends of a range may use other axes, as those of nested loops do."
        message = f"the range of `{name}` depends on itself"
        raise source.error(varying[name].axis.span, message, advice) from None


def _varies(limits: tuple[Node, ...], axes: Collection[str]) -> bool:
    return reads_data(*limits) or not names_in(*limits).isdisjoint(axes)


def owners_of(name: str, ranges: Mapping[str, Clause], axes: Collection[str]) -> set[str]:
    """The axes that a range's ends vary with, and those that their own ranges vary with."""
    found: set[str] = set()
    pending = [name]
    while pending:
        if clause := ranges.get(pending.pop()):
            fresh = names_in(*clause.limits).intersection(axes) - found
            found |= fresh
            pending += fresh
    return found


def offset_tensors(assignments: Iterable[Assignment]) -> frozenset[str]:
    """Those that a range's ends read both at an axis and beside it, as `p[I], p[I + 1]` do."""
    found: set[str] = set()
    for clause in (clause for each in assignments for clause in each.clauses):
        reads = (node for node in descend(*clause.limits) if isinstance(node, Element))
        plain = (read for read in reads if read.padding is None)
        uses = [(r.tensor, dim, index) for r in plain for dim, index in enumerate(r.indices)]
        lone = {(tensor, dim, i.name) for tensor, dim, i in uses if isinstance(i, Name)}
        for tensor, dim, index in uses:
            is_beside = not isinstance(index, Name) and not reads_data(index)
            if is_beside and any((tensor, dim, name) in lone for name in names_in(index)):
                found.add(tensor)
    return frozenset(found)


def at_last_member(index: Node, ranges: Mapping[str, Clause], wanted: str) -> Node:
    """`index`, with each ranged axis at the end of its range that moves with the axis `wanted`."""

    def at_end(node: Node) -> Node:
        if not (isinstance(node, Name) and node.name in ranges):
            return node
        limits = ranges[node.name].limits
        ends = [rewritten(limit, at_end) for limit in limits[:2]]
        if len(ends) > 1 and (len(limits) > 2 or wanted not in names_in(ends[1])):
            return ends[0]
        return OperatorChain(node.span, (ends[-1], Number(node.span, 1)), ("-",))

    return rewritten(index, at_end)
