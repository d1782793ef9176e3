"""One set of axes for all the statements of a recurrence."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from einsmith.ir.build import TRUE, apply
from einsmith.ir.expr import Apply, Axis, Const, Expr, as_expr, product
from einsmith.ir.linear import Linear
from einsmith.ir.program import Program
from einsmith.ir.recurrences import Recurrence, recurrences
from einsmith.ir.walk import find, substitute
from einsmith.plan.group import label
from einsmith.plan.recurrent.group import capacity

_LONGEST_BOUNDED = 256


@dataclass(frozen=True)
class CycleAxes:
    time: Axis
    parallel: tuple[Axis, ...]
    maps: list[dict[Axis, Expr]]
    """For each statement, the *place* of each of its axes: a common axis, two of them as digits,
    or 0 where the extent is 1."""

    @staticmethod
    def of(cycle: Recurrence) -> CycleAxes:
        return _in_groups(cycle, _aligned(cycle))

    @property
    def state(self) -> tuple[Axis, ...]:
        every = axes_in(place for own in self.maps for place in own.values())
        return tuple(axis for axis in dict.fromkeys(every) if axis is not self.time)

    @property
    def whole(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.state if axis not in self.parallel)

    @property
    def bounds(self) -> list[Expr]:
        """What must hold of run-time sizes, for a block to have all of each whole axis."""
        own = (apply("le", axis.extent, capacity(axis)) for axis in self.whole)
        return [each for each in own if each is not TRUE]


def with_bounded_states(program: Program) -> Program:
    """Assumes that a short mixing axis of run-time size stays within a power of two.

    A call that breaks this has the program typed again.
    """
    every = map(CycleAxes.of, recurrences(program.statements))
    short = (own for own in every if all(capacity(a) <= _LONGEST_BOUNDED for a in own.whole))
    bounds = [bound for own in short for bound in own.bounds]
    assumptions = tuple(dict.fromkeys((*program.assumptions, *bounds)))
    return replace(program, assumptions=assumptions) if bounds else program


def axes_in(places: Iterable[Expr]) -> tuple[Axis, ...]:
    """In order, and the higher digit of a place first."""
    terms = (term for place in places for term, _ in Linear.of(place).ordered())
    return tuple(term for term in terms if isinstance(term, Axis))


def matched(index: Expr, place: Expr) -> dict[Axis, Expr] | None:
    """Places for the axes of `index`, under which it visits exactly what `place` does."""
    digits = axes_in([place])
    if not digits:
        return {}
    if isinstance(index, Axis):
        return {index: place} if index.extent == product([a.extent for a in digits]) else None
    own = dict(zip(axes_in([index]), digits, strict=False))
    is_alike = all(axis.extent == digit.extent for axis, digit in own.items())
    return (
        {**own} if is_alike and index.free == {*own} and substitute(index, own) is place else None
    )


def _in_groups(cycle: Recurrence, axes: CycleAxes) -> CycleAxes:
    """Splits a parallel axis whose neighbours share an operand, as in `b[D // 64]`."""
    values = (substitute(s.value, own) for s, own in zip(cycle.statements, axes.maps, strict=True))
    places: dict[Expr, Expr] = {}
    for node in find(Apply, *values):
        match node:
            case Apply("floordiv", (Axis(extent=int(size)) as axis, Const(int(run)))):
                if axis in axes.parallel and 1 < run < size and size % run == 0:
                    high, low = Axis(f"{axis.name}@group", size // run), Axis(axis.name, run)
                    places.setdefault(axis, as_expr(high * run + low))
    maps = [{axis: places.get(place, place) for axis, place in own.items()} for own in axes.maps]
    return CycleAxes(axes.time, axes_in(places.get(axis, axis) for axis in axes.parallel), maps)


def unique(axis: Axis, taken: Iterable[Expr]) -> Axis:
    """Under a name that none of `taken` has."""
    names = {each.name for each in taken if isinstance(each, Axis)}
    numbered = (f"{label(axis)}@{number}" for number in range(len(names) + 1))
    return Axis(next(n for n in (label(axis), *numbered) if n not in names), axis.extent)


def _aligned(cycle: Recurrence) -> CycleAxes:
    statements = cycle.statements
    maps: list[dict[Axis, Expr]] = [{} for _ in statements]
    made: list[Axis] = []
    for dims in (cycle.dim_of, *cycle.independent):
        axes = [each.axes[dims[each.tensor.name]] for each in statements]
        if not made or (axes[0].extent != 1 and len({axis.extent for axis in axes}) == 1):
            made.append(unique(axes[0], made))
            for own, axis in zip(maps, axes, strict=True):
                own[axis] = made[-1]
    time, *parallel = made
    for group in _classes(cycle, maps):
        first = group[0][1]
        if first.extent != 1:
            made.append(unique(first, made))
        for at, axis in group:
            maps[at][axis] = as_expr(0) if first.extent == 1 else made[-1]
    ordered = [
        {axis: own[axis] for axis in (*each.axes, *each.reduced)}
        for each, own in zip(statements, maps, strict=True)
    ]
    return CycleAxes(time, tuple(parallel), ordered)


def _classes(cycle: Recurrence, maps: list[dict[Axis, Expr]]) -> list[list[tuple[int, Axis]]]:
    """The other axes, each with its statement, in sets that plain reads join.

    No set has two axes of one statement. Where that leaves a choice, reads within a step go first.
    """
    statements = cycle.statements
    number = {each.tensor: at for at, each in enumerate(statements)}
    sets = {
        (at, axis): [(at, axis)]
        for at, each in enumerate(statements)
        for axis in (*each.axes, *each.reduced)
        if axis not in maps[at]
    }
    links = [
        (bool(cycle.lag(each, read)), index in each.reduced, (at, index), (source, axis))
        for at, each in enumerate(statements)
        for read in each.reads
        if (source := number.get(read.tensor)) is not None
        for index, axis in zip(read.indices, statements[source].axes, strict=True)
        if isinstance(index, Axis) and index.extent == axis.extent
    ]
    for *_, reader, written in sorted(links, key=lambda link: link[:2]):
        ours, theirs = sets.get(reader, []), sets.get(written, [])
        if ours and theirs and {at for at, _ in ours}.isdisjoint(at for at, _ in theirs):
            sets |= dict.fromkeys(ours + theirs, ours + theirs)
    return [own for key, own in sets.items() if own[0] == key]
