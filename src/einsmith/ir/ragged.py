"""Ragged loops: an axis that runs only over a range, whose ends vary with other axes or with data.

    y[I] +=! v[J] where J in range(p[I], p[I + 1])
    ->   y[I] = sum(v[J] if member(J, p[I], p[I + 1]) else 0 for J < N)

The axis keeps a plain extent, and a *membership test* guards the terms. A pass that takes the test
for any other condition is therefore right. One that knows it visits only the members.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from einsmith.ir.build import FALSE, TRUE, all_of, apply, conjuncts, identity, select
from einsmith.ir.expr import Apply, Axis, Const, Expr, Read, Size, as_expr
from einsmith.ir.linear import Linear
from einsmith.ir.operations import MEMBERSHIPS
from einsmith.ir.program import Statement
from einsmith.ir.walk import find, hint, rewrite_each, substitute, with_children

MEMBER, SOLE_MEMBER, OWNER = MEMBERSHIPS
LONGEST_RANGE = 2**30
"""The extent of an axis that counts a range's members, where no tensor bounds them."""
_UNKNOWN_LENGTH = 16
_SAMPLES = 8
_NARROW = 8
"""Ends that read no data make a loop only if it takes under one in so many of the axis's values."""


def member(index: Size, start: Size, stop: Size, kind: str = MEMBER) -> Expr:
    return apply(kind, index, start, stop)


@dataclass(frozen=True)
class AxisRange:
    """A membership test, as the values from `start` up to `stop` of one axis."""

    test: Apply
    axis: Axis
    start: Expr
    stop: Expr

    @staticmethod
    def of(test: Expr) -> AxisRange | None:
        if not (isinstance(test, Apply) and test.name in MEMBERSHIPS):
            return None
        index, start, stop = test.args
        form = Linear.of(index)
        moving = [term for term in form.terms if term.free]
        if len(moving) != 1 or not isinstance(axis := moving[0], Axis) or form.terms[axis] != 1:
            return None
        shift = (form - Linear({axis: 1})).expr()
        found = AxisRange(test, axis, as_expr(start - shift), as_expr(stop - shift))
        return None if axis in found.owners or not shift.is_index else found

    @property
    def owners(self) -> frozenset[Axis]:
        """The axes that its ends vary with."""
        return self.start.free | self.stop.free

    @property
    def is_static(self) -> bool:
        return self.start.is_index and self.stop.is_index

    @property
    def is_sole(self) -> bool:
        return self.test.name == SOLE_MEMBER

    def as_kind(self, kind: str) -> Expr:
        return apply(kind, *self.test.args)

    def with_outer(self, ranges: Sequence[AxisRange]) -> list[AxisRange]:
        """It, after those of `ranges` that its owners run over, and that theirs do."""
        found, needed = [self], set(self.owners)
        for each in reversed(nested([each for each in ranges if each.axis is not self.axis])):
            if each.axis in needed and self.axis not in each.owners:
                found.insert(0, each)
                needed |= each.owners
        return found

    @property
    def cuts_in_order(self) -> bool:
        """Whether each range starts where the one before it stops, as with a vector of offsets."""
        if len(self.owners) != 1:
            return False
        (owner,) = self.owners
        start, stop = unchecked(self.start), unchecked(self.stop)
        if substitute(start, {owner: owner + 1}) is stop:
            return True
        before = substitute(stop, {owner: owner - 1})  # as in `range(p[E - 1].pad(0), p[E])`
        return substitute(start, {apply("lt", 0, owner): TRUE}) is before

    def usual_length(self, value: Expr = TRUE) -> int:
        """A guess at how many members a range has, for schedules. `value` is what it guards."""
        extent = max(hint(self.axis.extent), 1)
        if self.is_static:
            gap = self.stop - self.start
            places = (
                {axis: hint(axis.extent) * at // _SAMPLES for axis in self.owners}
                for at in range(_SAMPLES)
            )
            lengths = (hint(substitute(as_expr(gap), place)) for place in places)
            return min(max(*lengths, 1), extent)
        if self.test.name == OWNER:
            return 1
        if extent == LONGEST_RANGE:
            return _UNKNOWN_LENGTH
        indices = ([i for i in read.indices if i.is_index] for read in find(Read, value))
        spans = (frozenset().union(*(index.free for index in own)) for own in indices)
        if any(self.axis in span and self.owners <= span for span in spans):
            return max(extent // 2, 1)  # each range has a padded row of its own
        count = 1
        for axis in self.owners:
            count *= max(hint(axis.extent), 1)
        return max(extent // count, 1)

    @property
    def is_worth_a_loop(self) -> bool:
        """A mask such as `J <= I` does as well, and the passes on masks know it."""
        if self.axis.extent in (0, 1):
            return False
        return not self.is_static or _NARROW * self.usual_length() < hint(self.axis.extent)


def has_memberships(*roots: Expr) -> bool:
    return any(node.name in MEMBERSHIPS for node in find(Apply, *roots))


def unchecked(root: Expr) -> Expr:
    return rewrite_each(Read, root, lambda n: Read(n.tensor, n.indices) if n.checked else None)


def is_ragged(statement: Statement) -> bool:
    """Whether it tests for members, and is a scatter or a fold whose terms go in any order."""
    is_fold = (
        statement.reduced
        and statement.rank is None
        and statement.combine
        and not statement.combine.gives_index
    )
    has_loops = statement.is_scatter or bool(is_fold)
    return has_loops and has_memberships(statement.value, statement.guard)


def as_comparisons(root: Expr) -> Expr:
    """`root` without membership tests. Each side of a `max` or a `min` bounds the axis alone."""

    def compared(node: Apply) -> Expr | None:
        if node.name not in MEMBERSHIPS:
            return None
        index, start, stop = node.args
        above = (apply("le", each, index) for each in _operands("max", start))
        return all_of([*above, *(apply("lt", index, each) for each in _operands("min", stop))])

    return rewrite_each(Apply, root, compared)


def _operands(name: str, value: Expr) -> list[Expr]:
    if isinstance(value, Apply) and value.name == name:
        return [each for arg in value.args for each in _operands(name, arg)]
    return [value]


def guarded_by(conditions: Sequence[Expr], value: Expr, otherwise: Expr) -> Expr:
    """`value` where all hold. Each condition guards the reads in those after it."""
    for condition in reversed(conditions):
        value = select(condition, value, otherwise)
    return value


def conditions_of(value: Expr, otherwise: Expr) -> tuple[list[Expr], Expr]:
    """The inverse of `guarded_by`."""
    found: list[Expr] = []
    while isinstance(value := _cast_inside(value), Apply) and value.name == "select":
        if not _is_same_number(value.args[2], otherwise):
            break
        found += conjuncts(value.args[0])
        value = value.args[1]
    if otherwise is FALSE:
        return found + conjuncts(value), TRUE
    return found, value


def _cast_inside(value: Expr) -> Expr:
    """A conversion between floats goes under a membership test's choice, which it would hide."""
    if not (isinstance(value, Apply) and value.name in ("cast", "promote")):
        return value
    match _cast_inside(value.args[0]):
        case Apply("select", (test, chosen, Const() as other)) if has_memberships(value):
            if value.dtype.is_float and other.dtype.is_float:
                return select(test, *(with_children(value, [each]) for each in (chosen, other)))
    return value


def _is_same_number(left: Expr, right: Expr) -> bool:
    return isinstance(left, Const) and isinstance(right, Const) and left.value == right.value


@dataclass(frozen=True)
class GuardedTerm:
    """A fold or a scatter, as a term and the conditions under which a point counts."""

    conditions: tuple[Expr, ...]
    term: Expr

    @staticmethod
    def of(statement: Statement) -> GuardedTerm:
        outer = conditions_of(statement.guard, FALSE)[0] if statement.is_scatter else []
        if statement.combine is None:
            return GuardedTerm(tuple(outer), statement.value)
        neutral = identity(statement.combine, statement.value.dtype)
        inner, term = conditions_of(statement.value, neutral)
        return GuardedTerm(tuple(dict.fromkeys(outer + inner)), term)

    def into(self, statement: Statement) -> Statement:
        if statement.is_scatter:
            guard = guarded_by(self.conditions, TRUE, FALSE)
            return replace(statement, value=self.term, guard=guard)
        assert statement.combine is not None
        neutral = identity(statement.combine, self.term.dtype)
        return replace(statement, value=guarded_by(self.conditions, self.term, neutral))

    @property
    def ranges(self) -> list[AxisRange]:
        return ranges_in(self.conditions)

    def with_values(self, values: dict[Expr, Size]) -> GuardedTerm:
        conditions = (part for c in self.conditions for part in conjuncts(substitute(c, values)))
        return GuardedTerm(tuple(dict.fromkeys(conditions)), substitute(self.term, values))

    def within(self, ranges: Iterable[AxisRange]) -> GuardedTerm:
        """As it is for the members of these ranges."""
        return self.with_values({each.test: TRUE for each in ranges})


def ranges_in(conditions: Iterable[Expr]) -> list[AxisRange]:
    return [*filter(None, map(AxisRange.of, conditions))]


def nested(ranges: Sequence[AxisRange], known: Collection[Axis] | None = None) -> list[AxisRange]:
    """Ranges as loops, each inside those that its ends vary with. An axis gets its first only.

    Only the `known` axes have values outside the loops; by default, all that have no range.
    """
    if known is None:
        known = {axis for each in ranges for axis in each.owners} - {r.axis for r in ranges}
    found, bound = list[AxisRange](), set(known)
    while ready := next((r for r in ranges if r.axis not in bound and r.owners <= bound), None):
        found.append(ready)
        bound.add(ready.axis)
    return found
