"""The axes of one statement, and the indices that say how far they run."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from einsmith.language.range_clauses import (
    at_last_member,
    names_in,
    owners_of,
    reads_data,
    sorted_clauses,
)
from einsmith.language.ranks import RANKINGS, require_plain_rank
from einsmith.language.source import MAX_AXES, ProgramText
from einsmith.language.syntax import (
    Assignment,
    Choice,
    Clause,
    Element,
    Name,
    Node,
    Number,
    OperatorChain,
    descend,
)

_TRUTHS = {"True", "False"}


@dataclass(frozen=True)
class IndexUse:
    """One index of a read, or of a scatter's left side."""

    element: Element
    dim: int
    guarded: bool

    @property
    def index(self) -> Node:
        return self.element.indices[self.dim]


@dataclass(frozen=True, eq=False)
class Scope:
    assignment: Assignment
    axes: Mapping[str, Name]
    """Each axis with its first mention, in the order of the text."""
    kept: tuple[str, ...]
    """The axes on the left of a statement that is not a scatter."""
    clauses: Mapping[str, Clause]
    lone: Mapping[str, list[IndexUse]]
    """For each axis, the indices that are that axis alone."""
    limiting: Mapping[str, list[IndexUse]]
    """For each axis with no clause and no lone use, the unguarded indices that could bound it."""
    ranges: Mapping[str, Clause]
    """The clauses whose ends vary, which `clauses` lacks. Each follows those that it uses."""
    uses: tuple[IndexUse, ...]
    every_axis: frozenset[str]
    """`axes`, also where a copy of the scope has only some."""

    def follows_range(self, name: str) -> bool:
        """Whether only a range that varies says how far the axis runs."""
        return name in self.ranges and name not in self.kept and name not in self.clauses

    @property
    def choices(self) -> list[str]:
        """The axes that an argmax chooses along: not those that only cut an output axis."""
        folded = [name for name in self.axes if name not in self.kept]
        return [name for name in folded if name not in self.cutting] or folded

    @property
    def cutting(self) -> set[str]:
        """The axes that the ranges of output axes vary with."""
        cut = (name for name in self.kept if name in self.ranges)
        return {each for name in cut for each in owners_of(name, self.ranges, self.axes)}

    def deciding_names(self) -> set[str]:
        """The names other than axes that extents depend on."""
        indices = [use.index for uses in self.limiting.values() for use in uses]
        for clause in self.assignment.clauses:
            # Beside data, a scalar in a range's ends is a plain argument.
            indices += clause.limits[2:] if reads_data(*clause.limits) else clause.limits
        return names_in(*indices) - set(self.axes)


def scope_of(
    source: ProgramText,
    assignment: Assignment,
    listed: tuple[str, ...],
    is_antares: bool = False,
    unsized: Collection[str] = (),
    offsets: Collection[str] = (),
) -> Scope:
    """`listed` holds the names that are never axes. Reads of the `unsized` tensors bound none.

    A read of `offsets` only limits an axis, since those have an entry more than there are ranges.
    """
    target = assignment.target
    uses = list(_uses(assignment.value, guarded=False))
    if assignment.is_scatter:
        uses = [*_uses(target, guarded=False), *uses]
    else:
        _check_left(source, target, listed)
    for clause in assignment.clauses:
        _require_unlisted(source, clause.axis, listed)
    uses += [use for limit in assignment.limits for use in _uses(limit, guarded=False)]
    names = names_in(target) | {use.index.name for use in uses if isinstance(use.index, Name)}
    if is_antares:
        names |= {name for name in names_in(assignment.value) if name[0].isupper()} - _TRUTHS
        uses.sort(key=lambda use: use.element.span[1])  # the order in which Antares meets them
    names = (names - set(listed)) | {clause.axis.name for clause in assignment.clauses}
    if is_antares:
        _require_fixed(source, assignment, names)
    clauses, ranges = sorted_clauses(source, assignment, names)
    axes: dict[str, Name] = {}
    mentions = [*descend(target, assignment.value), *(each.axis for each in assignment.clauses)]
    mentions += descend(*(limit for each in ranges.values() for limit in each.limits))
    for node in sorted(mentions, key=lambda node: node.span[0]):
        if isinstance(node, Name) and node.name in names:
            axes.setdefault(node.name, node)
    if len(axes) > MAX_AXES:
        message = f"a statement may have at most {MAX_AXES} axes"
        raise source.error(target.span, message, "Split it into several statements.")
    uses = [use for use in uses if use.element.tensor not in unsized]
    kept = () if assignment.is_scatter else tuple(n for n in axes if n in names_in(target))
    moving = {name: each for name, each in ranges.items() if name not in (*kept, *clauses)}
    lone: dict[str, list[IndexUse]] = {}
    for use in (use for use in uses if use.element.tensor not in offsets):
        if isinstance(use.index, Name) and use.index.name in axes and use.index.name not in moving:
            lone.setdefault(use.index.name, []).append(use)
    limiting: dict[str, list[IndexUse]] = {
        name: [] for name in axes if name not in (*lone, *clauses, *moving)
    }
    for name, own in limiting.items():
        placed = (_at_last_member(use, moving, name) for use in uses if not use.guarded)
        own += [use for use in placed if not reads_data(use.index) and name in names_in(use.index)]
    scope = Scope(
        assignment, axes, kept, clauses, lone, limiting, ranges, tuple(uses), frozenset(axes)
    )
    _check_folded(source, scope)
    return scope


def _at_last_member(use: IndexUse, ranges: Mapping[str, Clause], name: str) -> IndexUse:
    if not ranges:
        return use
    indices = tuple(at_last_member(index, ranges, name) for index in use.element.indices)
    return replace(use, element=replace(use.element, indices=indices))


def _uses(node: Node, guarded: bool) -> Iterator[IndexUse]:
    match node:
        case Element(_, _, indices, padding):
            for dim, index in enumerate(indices):
                yield IndexUse(node, dim, guarded or padding is not None)
                yield from _uses(index, guarded)
            if padding:
                yield from _uses(padding, guarded=True)
        case Choice(_, condition, chosen, otherwise):
            yield from _uses(chosen, guarded=True)
            yield from _uses(condition, guarded)
            yield from _uses(otherwise, guarded=True)
        case OperatorChain(_, operands, ("and" | "or", *_)):
            # A test of data cannot keep a later index in bounds, so that index still limits.
            for operand in operands:
                yield from _uses(operand, guarded)
                guarded = guarded or not reads_data(operand)
        case _:
            for child in node.children:
                yield from _uses(child, guarded)


def _require_unlisted(source: ProgramText, axis: Name, listed: tuple[str, ...]) -> None:
    if axis.name in listed:
        message = f"`{axis.name}` is listed in `inputs`, so it is not an axis"
        raise source.error(axis.span, message, "Give the axis another name.")


def _check_left(source: ProgramText, target: Element, listed: tuple[str, ...]) -> None:
    for index in target.indices:
        match index:
            case Name():
                _require_unlisted(source, index, listed)
            case Number(_, int(0)):
                pass
            case _:
                message = "an index on the left must be an axis, or 0 for a dimension of size 1"
                advice = "Move the arithmetic to the right side, or scatter with `=.` or `+=.`."
                raise source.error(index.span, message, advice)


def _require_fixed(source: ProgramText, assignment: Assignment, axes: Collection[str]) -> None:
    """Antares has no ranges that vary."""
    for node in descend(*assignment.limits):
        if isinstance(node, Element):
            advice = "Use numbers, `x.shape[0]`, `I.val()` or scalar arguments."
            raise source.error(node.span, "an extent cannot depend on a tensor's values", advice)
        if isinstance(node, Name) and node.name in axes:
            advice = f"Write `{node.name}.val()` for its extent, or mask with `.when(...)`."
            message = f"an extent cannot vary with the axis `{node.name}`"
            raise source.error(node.span, message, advice)


def _check_folded(source: ProgramText, scope: Scope) -> None:
    assignment, placed = scope.assignment, {*scope.kept, *scope.cutting}
    folded = [node for name, node in scope.axes.items() if name not in placed]
    if assignment.operator == "=" and folded:
        name = folded[0].name
        advice = f"Write `+=!` to sum over `{name}`, or add it to the left side."
        raise source.error(folded[0].span, f"the axis `{name}` is absent on the left", advice)
    if assignment.operator in RANKINGS:
        require_plain_rank(source, assignment, scope.kept, scope.ranges)
    if assignment.operator.startswith(("arg", "top")) and len(scope.choices) != 1:
        message = f"`{assignment.operator}` folds exactly one axis, not {len(scope.choices)}"
        advice = "Leave exactly one axis off the left side."
        raise source.error(assignment.operator_span, message, advice)
