"""Joint updates: neighbouring pointwise writes in place become one kernel.

    t[I] = m[I] + p[I];  m[I] =. t[I];  p[I] =. p[I] - t[I]   ->   one kernel, and no t in memory

Each point loads all that it needs before it stores, so no old value has to be kept in a copy.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from einsmith.ir.build import TRUE
from einsmith.ir.expr import Tensor
from einsmith.ir.program import Statement
from einsmith.plan.inline import DefUseGraph
from einsmith.plan.merge import Draft
from einsmith.plan.scatter import reads_in_step

_MOST_WRITES = 8


def joint_updates(graph: DefUseGraph) -> dict[int, int]:
    """For each pointwise update, the position of the first one of its kernel."""
    statements, firsts = graph.statements, dict[int, int]()
    shared: set[Tensor] = set()
    for at, statement in enumerate(statements):
        if not _is_pointwise_update(statement):
            continue
        first, own = firsts.get(at - 1, at), _operands(graph, at)
        earlier = statements[first:at]
        fits = len(earlier) < _MOST_WRITES and all(_commute(e, statement) for e in earlier)
        follows = bool(earlier) and fits and not shared.isdisjoint(own)
        firsts[at], shared = (first, shared | own) if follows else (at, own)
    return firsts


def join_updates(drafts: list[Draft], firsts: Mapping[int, int]) -> list[Draft]:
    done: list[Draft] = []
    for draft in drafts:
        if firsts.get(draft.roots[0], draft.roots[0]) != draft.roots[0]:
            before = done.pop()
            writes = before.writes + draft.writes
            draft = replace(
                draft,
                group=replace(draft.group, writes=writes),
                writes=writes,
                roots=before.roots + draft.roots,
                inlined=before.inlined | draft.inlined,
            )
        done.append(draft)
    return done


def _is_pointwise_update(statement: Statement) -> bool:
    """Whether it overwrites every element of its tensor, each from a point of its own."""
    if statement.indices is None or statement.combine or statement.guard is not TRUE:
        return False
    sides = zip(statement.indices, statement.tensor.shape, strict=True)
    spanned = [(index, size) for index, size in sides if size != 1]
    return spanned == [(axis, axis.extent) for axis in statement.axes]


def _commute(earlier: Statement, later: Statement) -> bool:
    """Whether the later one may load before the earlier one stores, point by point."""
    is_alike = (earlier.indices, earlier.tensor.shape) == (later.indices, later.tensor.shape)
    touched = {later.tensor, *(read.tensor for read in later.reads)}
    return is_alike and earlier.tensor not in touched and reads_in_step(earlier, later.tensor)


def _operands(graph: DefUseGraph, at: int) -> set[Tensor]:
    """An update's tensor, and those of its shape that it is computed from, pointwise."""
    statements = graph.statements
    found, pending = {statements[at].tensor}, [at]
    while pending:
        for tensor in {read.tensor for read in statements[pending.pop()].reads} - found:
            if tensor.shape == statements[at].tensor.shape:
                found.add(tensor)
                producer = graph.definer.get(tensor.name)
                if producer is not None and not statements[producer].reduced:
                    pending.append(producer)
    return found
