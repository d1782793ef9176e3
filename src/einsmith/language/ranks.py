"""The rules of `top=!` and `argtop=!`: which axis counts the results, and how far it may."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from einsmith.errors import ShapeError
from einsmith.ir.build import all_of, apply, conjuncts
from einsmith.ir.expr import Axis, Expr
from einsmith.ir.scores import most_ranks
from einsmith.ir.walk import hint
from einsmith.language.sizes import Assumptions
from einsmith.language.source import ProgramText
from einsmith.language.syntax import Assignment, Name, descend

RANKINGS = ("top=!", "argtop=!")
_LONGEST_ROW = 2**30


def rank_name(source: ProgramText, assignment: Assignment, kept: Collection[str]) -> str:
    """The one axis on the left that the scores do not depend on."""
    nodes = descend(assignment.value, *assignment.limits)
    used = {node.name for node in nodes if isinstance(node, Name)}
    free = [name for name in kept if name not in used]
    if len(free) == 1:
        return free[0]
    operator = assignment.operator
    if free:
        message = f"either `{free[0]}` or `{free[1]}` could count the results of `{operator}`"
        advice = "Leave only one axis on the left that the right side does not use."
    else:
        message = f"`{operator}` needs an axis on the left to count its results"
        example = f"v[I, R] {operator} s[I, J] where R in 8"
        advice = f"Add one that the right side does not use, as `R` in `{example}`."
    raise source.error(assignment.target.span, message, advice)


def require_plain_rank(
    source: ProgramText, assignment: Assignment, kept: Collection[str], ragged: Collection[str]
) -> None:
    """`ragged` names the axes whose ranges vary."""
    if (name := rank_name(source, assignment, kept)) in ragged:
        message = f"the count of `{assignment.operator}` cannot vary, as the range of `{name}` does"
        advice = "Take the most that any row needs, and mask the others in a later statement."
        raise source.error(assignment.operator_span, message, advice)


def refuse_in_a_cycle(source: ProgramText, assignment: Assignment) -> None:
    message = f"in a recurrence, `{assignment.operator}` takes no range that varies"
    advice = "Mask the scores, as in `s[I, J].when(J in range(a[I], b[I]), -inf)`."
    raise source.error(assignment.operator_span, message, advice)


def rank_dimension(
    source: ProgramText,
    assumptions: Assumptions,
    assignment: Assignment,
    axes: Sequence[Axis],
    along: Axis | None,
) -> int:
    """Which of the left side's `axes` counts the results.

    A row must have a score for each, unless its length varies: then there is no `along`.
    """
    left = [index.name if isinstance(index, Name) else "" for index in assignment.target.indices]
    dim = left.index(rank_name(source, assignment, dict.fromkeys(filter(None, left))))
    if along is None:
        return dim
    rank = axes[dim]
    count, length, operator = hint(rank.extent), hint(along.extent), assignment.operator
    if count > length:
        message = (
            f"`{operator}` cannot take the {count} greatest along `{along.name}`, "
            f"whose extent is {length}"
        )
        advice = f"Ask for fewer, as in `where {rank.name} in min({count}, {along.name}.val())`."
        raise source.error(assignment.operator_span, message, advice, ShapeError)
    if length > _LONGEST_ROW:
        message = f"`{operator}` takes rows of at most 2**30 scores, not {length:,}"
        advice = "Take the greatest of each part, and then the greatest of those."
        raise source.error(assignment.operator_span, message, advice, ShapeError)
    assumptions.assume(apply("le", rank.extent, along.extent))
    assumptions.assume(apply("le", rank.extent, most_ranks(rank.extent)))
    assumptions.assume(apply("le", along.extent, _LONGEST_ROW))
    return dim


def without_rank(member: Expr, rank: Axis) -> Expr:
    """The part of a condition that says which rows count."""
    return all_of(part for part in conjuncts(member) if rank not in part.free)
