"""The order of a program's statements, and its recurrences, as far as the text shows them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from einsmith.errors import Error
from einsmith.ir.cycles import Dependence, components, stepping
from einsmith.language.source import ProgramText
from einsmith.language.syntax import (
    Assignment,
    Call,
    Element,
    Name,
    Node,
    Number,
    OperatorChain,
    ShapeOf,
    TypeOf,
    descend,
)

_Use = Element | ShapeOf | TypeOf


@dataclass(frozen=True)
class Ordering:
    places: tuple[int, ...]
    """The statements' positions in the text, in the order in which they run."""
    cycles: tuple[Mapping[str, int], ...]
    """For each recurrence, its tensors, each with the dimension that the steps run along."""


def ordering(source: ProgramText, assignments: Sequence[Assignment]) -> Ordering:
    """A tensor is made once, and before any use, except by the statements of its own cycle."""
    definer: dict[str, int] = {}
    for at, each in enumerate(assignments):
        if not each.is_scatter and definer.setdefault(each.target.tensor, at) != at:
            advice = "Give this one a new name, or update it with a scatter such as `+=.`."
            raise source.error(
                each.target.span, f"`{each.target.tensor}` is assigned twice", advice
            )
    uses = [[use for use in _uses(each) if use.tensor in definer] for each in assignments]
    groups = components([{definer[use.tensor] for use in own} for own in uses])
    group_of = {at: number for number, group in enumerate(groups) for at in group}
    for at, own in enumerate(uses):
        for use in own:
            is_in_cycle = group_of[definer[use.tensor]] == group_of[at]
            if is_in_cycle and not isinstance(use, Element):
                message = f"the shape and the type of `{use.tensor}` follow from this statement"
                raise source.error(use.span, message, "Take those of an input.")
            if definer[use.tensor] > at and not is_in_cycle:
                advice = "Move the statement that assigns it above this one, or rename one of them."
                raise source.error(
                    use.span, f"`{use.tensor}` is used before it is assigned", advice
                )
    places, cycles = list[int](), []
    for group in groups:
        names = {assignments[at].target.tensor for at in group if not assignments[at].is_scatter}
        reads = [
            (use, Dependence(at, definer[use.tensor], _shifts(use, assignments[at].target)))
            for at in group
            for use in uses[at]
            if use.tensor in names and isinstance(use, Element)
        ]
        if not reads:
            places += group
            continue
        for between in (each for each in assignments[group[0] : group[-1]] if each.is_scatter):
            message = "a scatter cannot stand between the statements of a recurrence"
            raise source.error(between.operator_span, message, "Move it before or after them.")
        rank = len(assignments[group[0]].target.indices)
        steps = stepping(group, rank, [dependence for _, dependence in reads])
        if steps is None:
            raise _without_a_step(source, reads)
        places += steps.order
        cycles.append({assignments[at].target.tensor: steps.dims[at] for at in steps.order})
    return Ordering(tuple(places), tuple(cycles))


def _uses(assignment: Assignment) -> Iterator[_Use]:
    target = (assignment.target,) if assignment.is_scatter else ()
    nodes = descend(*target, assignment.value, *assignment.limits)
    return (node for node in nodes if isinstance(node, _Use))


def _shifts(read: Element, target: Element) -> tuple[tuple[int, int] | None, ...]:
    axes = [index.name if isinstance(index, Name) else None for index in target.indices]
    shifts: list[tuple[int, int] | None] = []
    for index in read.indices:
        terms = _terms(index) or {}
        constant = terms.pop(None, 0)
        dims = [dim for dim, axis in enumerate(axes) if axis and terms == {axis: 1}]
        shifts.append((dims[0], constant) if dims else None)
    return tuple(shifts)


def _terms(index: Node) -> dict[str | None, int] | None:
    """A sum of names and whole numbers as each name's factor, with the numbers under None."""
    parts: list[tuple[int, Node]]
    match index:
        case Name(_, name):
            return {name: 1}
        case Number(_, int(value)):
            return {None: value}
        case Call(_, "+" | "-" as sign, (operand,)):
            parts = [(-1 if sign == "-" else 1, operand)]
        case OperatorChain(_, operands, ("+" | "-", *_) as operators):
            signs = (-1 if each == "-" else 1 for each in ("+", *operators))
            parts = list(zip(signs, operands, strict=True))
        case _:
            return None
    total: dict[str | None, int] = {}
    for factor, part in parts:
        if (terms := _terms(part)) is None:
            return None
        for key, count in terms.items():
            total[key] = total.get(key, 0) + factor * count
    return {key: count for key, count in total.items() if count}


def _without_a_step(source: ProgramText, reads: Sequence[tuple[Element, Dependence]]) -> Error:
    early = [(use, each) for use, each in reads if each.source >= each.reader]
    for use, each in early:
        if not any(shift and shift[1] for shift in each.shifts):
            message = f"`{use.tensor}` is used before it is assigned"
            advice = (
                "Give the result a new name, or update in place with `=.` or `+=.`."
                if each.source == each.reader
                else "These statements read each other in a cycle."
            )
            advice += " A recurrence reads at a constant step back, as in `h[T - 1].pad(0)`."
            return source.error(use.span, message, advice)
    use = early[-1][0]
    message = f"`{use.tensor}` depends on itself, but not by steps along one axis"
    advice = (
        "Within a recurrence every read has that axis, less a whole number (or, in a reverse one,"
        " plus one). Each way round the cycle takes a step."
    )
    return source.error(use.span, message, advice)
