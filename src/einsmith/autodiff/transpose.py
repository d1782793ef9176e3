"""Inverts the indices of a read, so that its gradient is a gather and needs no atomics."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial, reduce

from einsmith.autodiff.rules import Contribution, Path
from einsmith.ir.build import all_of, apply, conjuncts, const, in_range, select
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Apply, Axis, Const, Expr, Read, Size, as_expr
from einsmith.ir.factors import factors_of
from einsmith.ir.linear import Linear
from einsmith.ir.ragged import ranges_in
from einsmith.ir.walk import find, hint, substitute
from einsmith.language.bounds import Inside, check_index
from einsmith.language.prover import Claim, refute
from einsmith.language.sizes import extremes
from einsmith.language.source import fresh_name

_MOST_STEPS = 16


@dataclass(frozen=True)
class Gather:
    """The sum of `term` over `reduced` where the conditions of `path` hold."""

    reduced: tuple[Axis, ...]
    path: Path
    term: Expr


def as_gather(
    read: Read, axes: tuple[Axis, ...], path: Path, term: Expr, places: tuple[Axis, ...]
) -> Gather | None:
    """What the points of `axes` add to the element of the read tensor at `places`."""
    ranged = {each.axis for each in ranges_in(c for each in path for c in conjuncts(each))}
    if find(Read, *read.indices) or any(len(i.free) > 1 and i.free & ranged for i in read.indices):
        return None
    names = {place.name for place in places}
    own = {axis: Axis(fresh_name(axis.name, names), axis.extent) for axis in axes}
    pairs = list(zip(read.indices, places, strict=True))
    known: dict[Expr, Size] = {index: place for index, place in pairs if isinstance(index, Apply)}
    known |= own.items()
    gaps = [as_expr(substitute(index, own) - place) for index, place in pairs]
    solver = _Solver(
        gaps,
        path=[substitute(each, known) for each in path],
        term=substitute(term, known),
        names=names,
        unknown=list(own.values()),
    )
    lone_first = sorted(range(len(places)), key=lambda d: not isinstance(read.indices[d], Axis))
    if not all(map(solver.solve, lone_first)):
        return None
    while solver.use_an_equality():
        pass
    guards = _needed([part for guard in solver.guards for part in conjuncts(guard)], [])
    rest = tuple(all_of(_needed(conjuncts(each), guards)) for each in solver.path)
    is_plain = guards and solver.unknown and not find(Read, *rest)
    if is_plain and (product := _guarding_factors(guards, solver.term)):
        return Gather(tuple(solver.unknown), rest, product)
    return Gather(tuple(solver.unknown), (all_of(guards), *rest), solver.term)


def as_search(contribution: Contribution, places: tuple[Axis, ...], dim: int) -> Gather:
    """A gather for a read that has none: each place sums the terms whose indices equal its own.

    The index in `dim` must be one that can be inverted. So the time is linear in that dimension.
    """
    read, axes, path = contribution.read, contribution.axes, contribution.path
    names, indices = {axis.name for axis in axes}, list(read.indices)
    for at, (index, place) in enumerate(zip(read.indices, places, strict=True)):
        if at != dim and not isinstance(index, Axis):
            indices[at] = probe = Axis(fresh_name(place.name, names), place.extent)
            axes, path = (*axes, probe), (*path, apply("eq", index, probe))
    found = as_gather(Read(read.tensor, tuple(indices)), axes, path, contribution.term, places)
    assert found is not None
    return found


def _needed(conditions: list[Expr], given: list[Expr]) -> list[Expr]:
    """The conditions that do not follow from those `given`."""
    facts: list[Claim] = [(each, True) for each in given]
    return [each for each in conditions if refute([*facts, (each, False)], may_assume=True) is None]


def _guarding_factors(guards: list[Expr], term: Expr) -> Expr | None:
    """`term` with each guard on the factors that have its axes, as padding is on a convolution's.

    Around the whole product, a guard would tie the axes of one operand to the other.
    """
    factors, left = [], set(guards)
    for factor in factors_of(term):
        own = [guard for guard in guards if guard.free <= factor.free]
        for read in find(Read, factor):
            verdicts = (
                check_index(*pair, own)
                for pair in zip(read.indices, read.tensor.shape, strict=True)
            )
            if not all(isinstance(verdict, Inside) for verdict in verdicts):
                return None
        factors.append(select(all_of(own), factor, const(0, factor.dtype)))
        left -= set(own)
    return None if left else reduce(partial(apply, "mul"), factors)


@dataclass
class _Solver:
    """Solves `index == place` for the statement's axes. Those left `unknown` are summed."""

    gaps: list[Expr]
    """For each dimension, the index less the place: what must come to 0."""
    path: list[Expr]
    term: Expr
    names: set[str]
    unknown: list[Axis]
    guards: list[Expr] = field(default_factory=list)
    """That each axis solved for has a value in its range. These read nothing."""

    def substitute(self, values: dict[Axis, Size]) -> None:
        for exprs in (self.gaps, self.path, self.guards):
            exprs[:] = [substitute(expr, values) for expr in exprs]
        self.term = substitute(self.term, values)

    def assign(self, axis: Axis, value: Size) -> None:
        self.unknown.remove(axis)
        self.substitute({axis: value})
        fits = isinstance(value, Axis) and hint(value.extent) <= hint(axis.extent)
        if not fits:
            self.guards.append(in_range(value, axis.extent))

    def solve(self, dim: int) -> bool:
        for _ in range(_MOST_STEPS):
            gap = Linear.of(self.gaps[dim])
            moving = [term for term in gap.terms if not term.free.isdisjoint(self.unknown)]
            if not moving:
                self.guards.append(apply("eq", self.gaps[dim], 0))
                return True
            axes = [term for term in moving if isinstance(term, Axis)]
            if len(axes) < len(moving):
                if not any(self._split(term) for term in moving):
                    return self._solve_any(gap)
            elif not self._take_low_digit(dim, axes):
                return self._solve_any(gap)
        return False

    def _linear_axes(self, form: Linear) -> list[Axis]:
        """The unknown axes that stand in `form` once, on their own; the longest first."""
        axes = [
            axis
            for axis in self.unknown
            if axis in form.terms and sum(axis in term.free for term in form.terms) == 1
        ]
        return sorted(axes, key=lambda axis: -hint(axis.extent))

    def _solve_any(self, gap: Linear) -> bool:
        for axis in self._linear_axes(gap):
            step = gap.terms[axis]
            rest = ((gap - Linear({axis: step})) * (-1 if step > 0 else 1)).expr()
            self.guards.append(apply("eq", rest % abs(step), 0))
            self.assign(axis, rest // abs(step))
            return True
        return False

    def _take_low_digit(self, dim: int, axes: list[Axis]) -> bool:
        """In `I * 4 + J`, where J is under 4, J follows from the remainder alone."""
        gap = Linear.of(self.gaps[dim])
        for axis in axes:
            step = gap.terms[axis]
            base = math.gcd(*(gap.terms[other] for other in axes if other is not axis))
            if abs(step) == 1 and base > 1 and hint(axis.extent) <= base:
                known = Linear({t: f for t, f in gap.terms.items() if t not in axes}, gap.constant)
                number = (known * -step).expr()
                high = Linear({t: gap.terms[t] // base for t in axes if t is not axis})
                self.assign(axis, number % base)
                self.gaps[dim] = as_expr(high.expr() - number // base * step)
                return True
        return False

    def _split(self, term: Expr) -> bool:
        """Trades an axis under `//` or `%` for the quotient and the remainder."""
        match term:
            case Apply("floordiv" | "mod", (inner, Const(int(base)))) if (
                base > 1 and inner.is_index
            ):
                form = Linear.of(inner)
                for axis in self._linear_axes(form):
                    if abs(step := form.terms[axis]) == 1:
                        low, high = (end // base for end in extremes(inner))
                        whole = Axis(fresh_name(f"{axis.name}_hi", self.names), high - low + 1)
                        part = Axis(fresh_name(f"{axis.name}_lo", self.names), base)
                        self.unknown += [whole, part]
                        rest = (form - Linear({axis: step})).expr()
                        self.assign(axis, ((whole + low) * base + part - rest) * step)
                        return True
        return False

    def use_an_equality(self) -> bool:
        """A condition such as `R == 0` leaves one term of a sum."""
        for part in (part for condition in self.path for part in conjuncts(condition)):
            match part:
                case Apply("eq", (left, right)) if part.is_index and left.dtype is INT64:
                    if self._solve_any(Linear.of(left - right)):
                        return True
        return False
