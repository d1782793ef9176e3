"""Typing a range that varies: its axis, the test for its members, and when it leaves its tensor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

from einsmith.errors import ShapeError
from einsmith.ir.build import FALSE, TRUE, all_of, apply, maximum, minimum, select
from einsmith.ir.expr import Axis, Expr, Read, Size, as_expr, as_size
from einsmith.ir.linear import Linear, bounds
from einsmith.ir.ragged import LONGEST_RANGE, MEMBER, SOLE_MEMBER, member
from einsmith.ir.walk import find, hint
from einsmith.language.bounds import Inside, Outside, check_index
from einsmith.language.expressions import NamedAxis, TypingContext
from einsmith.language.range_clauses import names_in, owners_of
from einsmith.language.scope import IndexUse, Scope
from einsmith.language.sizes import extremes
from einsmith.language.syntax import Extent, Name, Node, OperatorChain, descend


@dataclass(frozen=True)
class RaggedAxis(NamedAxis):
    """An axis whose range varies. Its `member` is about a fixed range only."""

    tests: tuple[Expr, ...] = ()
    """They hold for its members. The first is the membership test."""
    strays: Expr = FALSE
    """Over its owners: whether the range leaves the axis's extent."""
    complaint: str = ""


def tests_of(loops: Mapping[str, NamedAxis], scope: Scope, names: set[str]) -> list[Expr]:
    """What holds where these axes have values. Each condition guards the reads of later ones."""
    fixed = [loop.member for name, loop in loops.items() if name in names]
    ragged = (loops[name] for name in scope.ranges if name in names)
    tests = (test for loop in ragged if isinstance(loop, RaggedAxis) for test in loop.tests)
    return [each for each in (*fixed, *tests) if each is not TRUE]


def must_be_disjoint(scope: Scope, name: str) -> bool:
    """Whether it is an output axis whose elements may each lie in one range only."""
    owners = owners_of(name, scope.ranges, scope.axes) - set(scope.kept)
    if name not in scope.kept or not owners:
        return False
    folded = set(scope.axes) - set(scope.kept)
    return scope.assignment.operator == "=" or folded != owners


def ragged_axis(
    context: TypingContext, scope: Scope, loops: Mapping[str, NamedAxis], name: str
) -> NamedAxis:
    """`loops` has the axes that its range varies with, and itself if it has an extent already."""
    typer = _RangeTyper(context, scope, loops, name)
    found = typer.typed()
    return found if name in scope.kept else replace(found, count=as_expr(maximum(typer.count(), 0)))


class _RangeTyper:
    def __init__(
        self, context: TypingContext, scope: Scope, loops: Mapping[str, NamedAxis], name: str
    ) -> None:
        self.context, self.scope, self.name, self.known = context, scope, name, loops.get(name)
        self.clause = scope.ranges[name]
        owners = owners_of(name, scope.ranges, scope.axes)
        measured = {node.axis for node in descend(*self.clause.limits) if isinstance(node, Extent)}
        self.typer = context.typer(
            {each: loops[each] for each in loops if each in owners | measured}
        )
        self.typer.conditions += tests_of(loops, scope, owners)
        limits = [self.typer.integer(node, "the end of a range") for node in self.clause.limits]
        self.start, self.stop = (as_expr(0), limits[0]) if len(limits) == 1 else limits[:2]
        self.step = self._step(limits[2]) if len(limits) == 3 else 1
        self.is_static = self.start.is_index and self.stop.is_index
        self.uses = [use for use in scope.uses if not use.guarded and name in names_in(use.index)]

    def _step(self, value: Expr) -> int:
        source, span = self.context.source, self.clause.limits[2].span
        if not value.is_index:
            advice = "Work it out with integer arithmetic, such as `//`."
            raise source.error(span, "this step is not a plain integer", advice)
        step = self.context.assumptions.pin(as_size(value))
        if step == 0 or (step < 0 and self.known):
            message = f"the step of `{self.name}` cannot be {step}"
            raise source.error(span, message, "Use a positive step.")
        return step

    def typed(self) -> NamedAxis:
        if self.known:
            return self._within(self.known.axis.extent, "its extent")
        if self.name in self.scope.kept:
            return self._output_without_extent()
        count = self.count()
        if count.is_index and not count.free:
            axis = Axis(self.name, maximum(count, 0))
            return NamedAxis(axis, as_expr(self.start + axis * self.step))
        lone = [use for use in self.uses if isinstance(use.index, Name)]
        if lone and self.step == 1:
            shortest = min(lone, key=lambda use: hint(self._size(use)))
            extent = reduce(self._lesser, map(self._size, lone))
            return self._within(extent, f"dimension {shortest.dim} of `{shortest.element.tensor}`")
        if self.is_static and self.step == 1 and bounds(self.start)[0] >= 0:
            return self._within(maximum(extremes(self.stop)[1], 0), "its extent")
        return self._counted(count)

    def _size(self, use: IndexUse) -> Size:
        return self.context.size(use.element.tensor, use.dim)

    def _lesser(self, first: Size, second: Size) -> Size:
        assumptions = self.context.assumptions
        is_same = assumptions.equate(first, second)
        return assumptions.resolve(first) if is_same else minimum(first, second)

    def _output_without_extent(self) -> NamedAxis:
        if self.is_static and self.step > 0:
            return self._within(maximum(extremes(self.stop)[1], 0), "its extent")
        message = f"the output axis `{self.name}` has no extent, and data cannot give it one"
        advice = f"Give both, as in `where {self.name} in n, {self.name} in range(...)`."
        raise self.context.source.error(self.clause.axis.span, message, advice)

    def count(self) -> Expr:
        """The number of members; 0 or less where there are none."""
        low, high = (self.start, self.stop) if self.step > 0 else (self.stop, self.start)
        gap = Linear.of(high) - Linear.of(low)
        count = gap.expr() if abs(self.step) == 1 else (gap + -1).expr() // abs(self.step) + 1
        is_safe = gap.never_wraps() or (len(gap.terms) == 1 and not gap.constant)
        return as_expr(count) if is_safe else select(apply("lt", low, high), count, 0)

    def _within(self, extent: Size, room: str) -> RaggedAxis:
        """The axis takes the members' own values."""
        axis, start, stop = Axis(self.name, extent), self.start, self.stop
        is_sole = self.step == 1 and must_be_disjoint(self.scope, self.name)
        tests = [member(axis, start, stop, SOLE_MEMBER if is_sole else MEMBER)]
        tests += [apply("eq", (axis - start) % self.step, 0)] * (self.step != 1)
        last = as_expr(stop - 1 - (stop - 1 - start) % self.step)
        has_members = apply("lt", start, stop)
        are_inside = [self._is_inside(end, extent, has_members, room) for end in (start, last)]
        strays = all_of(
            [has_members, apply("or", apply("lt", start, 0), apply("le", extent, last))]
        )
        complaint = f"a range of `{self.name}` is out of bounds for {room}"
        complaint += f", whose size is {extent}" * isinstance(extent, int)
        return RaggedAxis(
            axis, axis, TRUE, None, tuple(tests), self._checking(strays, all(are_inside)), complaint
        )

    def _is_inside(self, end: Expr, extent: Size, has_members: Expr, room: str) -> bool:
        """Whether that is proved. Raises if the end is surely outside."""
        axes = [loop.axis for loop in self.typer.loops.values()]
        match check_index(end, extent, [*self.typer.conditions, has_members], axes):
            case Inside(assumed):
                for condition in assumed:
                    self.context.assumptions.assume(condition)
                return True
            case Outside(low, high):
                message = (
                    f"a range of `{self.name}` is out of bounds for {room}: "
                    f"the size is {hint(extent)}, and it reaches {low if low < 0 else high}"
                )
                advice = "Clamp its ends with `max` and `min`."
                raise self.context.source.error(self.clause.axis.span, message, advice, ShapeError)
        return False

    def _checking(self, strays: Expr, is_proved: bool) -> Expr:
        """The check also reads the ends, for the indices in them that need a test."""
        if not is_proved and strays is not FALSE:
            return strays
        is_risky = any(read.checked for read in find(Read, self.start, self.stop))
        order = apply("lt", self.start, self.stop)
        return all_of([order, apply("not", order)]) if is_risky else FALSE

    def _counted(self, count: Expr) -> RaggedAxis:
        """The axis counts the members, which may be negative or far apart."""
        extent: Size = LONGEST_RANGE
        complaint = f"a range of `{self.name}` is out of bounds: it has over 2**30 members"
        steady = [use for use in self.uses if _moves_with(use.index, self.name)]
        if self.is_static:
            extent = maximum(extremes(count)[1], 0)
        elif use := min(steady, key=lambda each: hint(self._size(each)), default=None):
            extent = self._size(use)
            complaint = f"a range of `{self.name}` is out of bounds for dimension {use.dim} "
            complaint += f"of `{use.element.tensor}`"
        axis = Axis(self.name, extent)
        low, high = (self.start, self.stop) if self.step > 0 else (self.stop, self.start)
        strays = apply("lt", extent, count)
        if not Linear.of(high - low).never_wraps() and find(Read, low):
            strays = apply("or", strays, all_of([apply("lt", low, high), apply("lt", count, 1)]))
        value = as_expr(self.start + axis * self.step)
        tests = (member(axis, 0, count),)
        return RaggedAxis(
            axis, value, TRUE, None, tests, self._checking(strays, self.is_static), complaint
        )


def _moves_with(index: Node, name: str) -> bool:
    """Whether the index is the axis plus or minus terms without it, so that no value repeats."""
    if isinstance(index, OperatorChain) and index.operators[0] in ("+", "-"):
        moving = [each for each in index.operands if name in names_in(each)]
        return len(moving) == 1 and _moves_with(moving[0], name)
    return isinstance(index, Name) and index.name == name
