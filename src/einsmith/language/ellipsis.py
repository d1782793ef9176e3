"""`...`, which stands for as many axes as the arguments' ranks leave.

y[..., N] +=! x[..., K] * w[N, K]   ->   y[E, E2, N] +=! x[E, E2, K] * w[N, K], for x of rank 3

Until the ranks are known it is one axis, so a program is checked when it is written.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from einsmith.errors import ShapeError
from einsmith.language.source import ProgramText, fresh_name
from einsmith.language.syntax import (
    Assignment,
    Call,
    Element,
    Name,
    Node,
    bare_names,
    descend,
    with_nodes,
)

ELLIPSIS = "..."


def is_ellipsis(node: Node) -> bool:
    return isinstance(node, Name) and node.name == ELLIPSIS


def has_ellipsis(element: Element) -> bool:
    return any(map(is_ellipsis, element.indices))


def _elements(assignment: Assignment) -> list[Element]:
    nodes = descend(assignment.target, assignment.value, *assignment.limits)
    return [node for node in nodes if isinstance(node, Element)]


def check_ellipsis(source: ProgramText, assignment: Assignment) -> None:
    tensors = {each.tensor for each in _elements(assignment) if has_ellipsis(each)}
    own = set() if assignment.is_scatter else {assignment.target.tensor}
    nodes = descend(assignment.target, assignment.value, *assignment.limits)
    if tensors <= own and (first := next(filter(is_ellipsis, nodes), None)):
        raise _unknown(source, first)


def _unknown(source: ProgramText, holder: Node) -> Exception:
    span = next(filter(is_ellipsis, descend(holder))).span
    advice = "Read an argument with it too, as in `y[..., N] = x[..., N] + b[N]`."
    return source.error(span, "nothing says how many axes `...` is", advice)


def expanded(
    source: ProgramText, assignments: Sequence[Assignment], inputs: Mapping[str, int]
) -> list[Assignment]:
    """`inputs` holds the input tensors' ranks."""
    ranks, taken = dict(inputs), {*inputs, *bare_names(assignments)}
    taken |= {each.target.tensor for each in assignments}
    uses = {at: list(filter(has_ellipsis, _elements(each))) for at, each in enumerate(assignments)}
    counts: dict[int, int] = {}
    # A recurrence reads tensors that later statements make, so one pass may not settle all.
    while len(counts) < len(assignments):
        pending = [at for at in uses if at not in counts]
        for at in pending:
            known = (each for each in uses[at] if each.tensor in ranks)
            if (first := next(known, None)) or not uses[at]:
                counts[at] = _count(source, first, ranks) if first else 0
                target = assignments[at].target
                rank = len(target.indices) + (counts[at] - 1) * has_ellipsis(target)
                ranks.setdefault(target.tensor, rank)
        if not counts.keys() & pending:
            raise _unknown(source, uses[pending[0]][0])
    for at, elements in uses.items():
        _check_agreement(source, elements, counts[at], ranks)
    names = [fresh_name("E", taken) for _ in range(max(counts.values()))]
    return [
        _spelled_out(each, names[: counts[at]]) if uses[at] else each
        for at, each in enumerate(assignments)
    ]


def _count(source: ProgramText, element: Element, ranks: Mapping[str, int]) -> int:
    rank, least = ranks[element.tensor], len(element.indices) - 1
    if rank < least:
        indices = "1 index" if least == 1 else f"{least} indices"
        message = f"`{element.tensor}` has rank {rank}, but {indices} beside `...`"
        raise source.error(element.span, message, "Check the arguments' order.", ShapeError)
    return rank - least


def _check_agreement(
    source: ProgramText, elements: Sequence[Element], count: int, ranks: Mapping[str, int]
) -> None:
    for element in elements:
        if (own := _count(source, element, ranks)) != count:
            others = (each for each in elements[::-1] if _count(source, each, ranks) == count)
            message = (
                f"`...` is {own} {'axis' if own == 1 else 'axes'} of `{element.tensor}`,"
                f" but {count} of `{next(others).tensor}`"
            )
            advice = "It is the same throughout a statement, and nothing is broadcast."
            raise source.error(element.span, message, advice, ShapeError)


def _spelled_out(assignment: Assignment, names: Sequence[str]) -> Assignment:
    def rule(node: Node) -> Node:
        if isinstance(node, Element) and has_ellipsis(node):
            return replace(node, indices=spliced(node.indices))
        if isinstance(node, Call) and any(map(is_ellipsis, node.args)):
            return replace(node, args=spliced(node.args))
        return node

    def spliced(items: tuple[Node, ...]) -> tuple[Node, ...]:
        at = next(at for at, each in enumerate(items) if is_ellipsis(each))
        return (*items[:at], *(Name(items[at].span, name) for name in names), *items[at + 1 :])

    return with_nodes(assignment, rule)
