"""The axes of one statement, and the indices that say how far they run."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from einsmith.language.ranks import RANKINGS, rank_name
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

    def deciding_names(self) -> set[str]:
        """The names other than axes that extents depend on."""
        indices = [use.index for uses in self.limiting.values() for use in uses]
        return names_in(*self.assignment.limits, *indices) - set(self.axes)


def names_in(*roots: Node) -> set[str]:
    return {node.name for node in descend(*roots) if isinstance(node, Name)}


def scope_of(
    source: ProgramText,
    assignment: Assignment,
    listed: tuple[str, ...],
    is_antares: bool = False,
    unsized: Collection[str] = (),
) -> Scope:
    """`listed` holds the names that are never axes. Reads of the `unsized` tensors bound none."""
    target = assignment.target
    uses = list(_uses(assignment.value, guarded=False))
    if assignment.is_scatter:
        uses = [*_uses(target, guarded=False), *uses]
    else:
        _check_left(source, target, listed)
    clauses = _clauses(source, assignment, listed)
    names = names_in(target) | {use.index.name for use in uses if isinstance(use.index, Name)}
    if is_antares:
        names |= {name for name in names_in(assignment.value) if name[0].isupper()} - _TRUTHS
        uses.sort(key=lambda use: use.element.span[1])  # the order in which Antares meets them
    names = (names - set(listed)) | set(clauses)
    axes: dict[str, Name] = {}
    mentions = [*descend(target, assignment.value), *(each.axis for each in clauses.values())]
    for node in sorted(mentions, key=lambda node: node.span[0]):
        if isinstance(node, Name) and node.name in names:
            axes.setdefault(node.name, node)
    if len(axes) > MAX_AXES:
        message = f"a statement may have at most {MAX_AXES} axes"
        raise source.error(target.span, message, "Split it into several statements.")
    uses = [use for use in uses if use.element.tensor not in unsized]
    lone: dict[str, list[IndexUse]] = {}
    for use in uses:
        if isinstance(use.index, Name) and use.index.name in axes:
            lone.setdefault(use.index.name, []).append(use)
    limiting: dict[str, list[IndexUse]] = {
        name: [] for name in axes if name not in lone and name not in clauses
    }
    for use in uses if limiting else ():
        if not use.guarded and not _reads_data(use.index):
            for name in names_in(use.index) & set(limiting):
                limiting[name].append(use)
    kept = () if assignment.is_scatter else tuple(n for n in axes if n in names_in(target))
    scope = Scope(assignment, axes, kept, clauses, lone, limiting)
    _check_folded(source, scope)
    return scope


def _reads_data(node: Node) -> bool:
    return any(isinstance(part, Element) for part in descend(node))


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
                guarded = guarded or not _reads_data(operand)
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


def _clauses(
    source: ProgramText, assignment: Assignment, listed: tuple[str, ...]
) -> dict[str, Clause]:
    clauses: dict[str, Clause] = {}
    for clause in assignment.clauses:
        name, span = clause.axis.name, clause.axis.span
        _require_unlisted(source, clause.axis, listed)
        if name in clauses:
            raise source.error(span, f"`{name}` is given two extents", "Remove one of them.")
        clauses[name] = clause
    for node in descend(*assignment.limits):
        if isinstance(node, Element):
            advice = "Use numbers, `x.shape[0]`, `I.val()` or scalar arguments."
            raise source.error(node.span, "an extent cannot depend on a tensor's values", advice)
    return clauses


def _check_folded(source: ProgramText, scope: Scope) -> None:
    assignment = scope.assignment
    for node in descend(*assignment.limits):
        if isinstance(node, Name) and node.name in scope.axes:
            advice = f"Write `{node.name}.val()` for its extent, or mask with `.when(...)`."
            message = f"an extent cannot vary with the axis `{node.name}`"
            raise source.error(node.span, message, advice)
    folded = [node for name, node in scope.axes.items() if name not in scope.kept]
    if assignment.operator == "=" and folded:
        name = folded[0].name
        advice = f"Write `+=!` to sum over `{name}`, or add it to the left side."
        raise source.error(folded[0].span, f"the axis `{name}` is absent on the left", advice)
    if assignment.operator in RANKINGS:
        rank_name(source, assignment, scope.kept)
    if assignment.operator.startswith(("arg", "top")) and len(folded) != 1:
        message = f"`{assignment.operator}` folds exactly one axis, not {len(folded)}"
        advice = "Leave exactly one axis off the left side."
        raise source.error(assignment.operator_span, message, advice)
