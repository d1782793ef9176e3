"""One step of a recurrence: its members in order, on tiles that a loop carries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from einsmith.ir.build import apply, const, identity, promote, select
from einsmith.ir.expr import Axis, Combine, Expr, Fold, Size
from einsmith.ir.printer import fold_name
from einsmith.ir.walk import find, substitute
from einsmith.lower.accumulate import Accumulator
from einsmith.lower.blocking import compensate
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.recurrent.flow import StepFlow
from einsmith.lower.recurrent.tiles import BlockBuffer, RecurrenceTiles
from einsmith.lower.span import IndexEnv
from einsmith.lower.tile import Assign, Barrier, PlacedDim, Reduce, Tile, TileDim
from einsmith.plan.recurrent.group import LONGEST_HELD_LAG, MemberRead, StepMember


def folded(
    builder: KernelBuilder,
    combine: Combine,
    value: Expr,
    dims: tuple[TileDim, ...],
    along: Sequence[TileDim],
) -> Expr:
    """`value`, which spans `dims`, folded over each of `along`."""
    for dim in along:
        dims = tuple(each for each in dims if each is not dim)
        tile = builder.tile(fold_name(combine), dims, value.dtype)
        builder.emit(Reduce(tile, combine, value, dim))
        value = tile
    return value


@dataclass
class StepValues:
    """What a step has computed so far. `known` replaces parts of the members' values."""

    time: Size
    known: dict[Expr, Size]
    current: dict[str, Expr] = field(default_factory=dict)


class StepRun:
    """The state of some members, which take their steps together."""

    def __init__(
        self, tiles: RecurrenceTiles, members: Sequence[StepMember], is_reversed: bool
    ) -> None:
        self.tiles, self.members, self.is_reversed = tiles, members, is_reversed
        self.builder, self.group, self.flow = tiles.builder, tiles.group, StepFlow.of(tiles.group)
        self.is_buffered = self.builder.schedule.buffers > 0
        self._earlier: dict[str, list[Tile]] = {}
        self._rings: dict[str, BlockBuffer] = {}
        self._totals: dict[str, list[Tile]] = {}

    def starts(self, time: Size) -> list[Expr]:
        """The state before a first step at `time`, in the order that `declare` takes."""
        env, found = self.tiles.env(self.tiles.state, (), time), []
        for member, depth in self._depths():
            blank = const(0, member.dtype.computed)
            own = [self.builder.value(each, env) for each in member.starts[:depth]]
            found += own + [blank] * (depth - len(own))
        return found

    def start_dims(self) -> list[tuple[TileDim, ...]]:
        return [self.tiles.state.dims(m.axes) for m, depth in self._depths() for _ in range(depth)]

    def _depths(self) -> list[tuple[StepMember, int]]:
        held = [read for read in self.group.member_reads if self.group.is_held(read)]
        lags = ((each, (r.lag for r in held if r.name == each.name)) for each in self.members)
        return [(each, min(max(own, default=0), LONGEST_HELD_LAG)) for each, own in lags]

    def declare(self, starts: Sequence[Expr]) -> None:
        builder, state, values = self.builder, self.tiles.state, iter(starts)
        for member, depth in self._depths():
            name, dims = member.name, state.dims(member.axes)
            self._earlier[name] = [builder.let(name, next(values), dims) for _ in range(depth)]
            if slots := self.group.rings.get(name):
                ring = self.tiles.ring(f"{name} ring", member.dtype, slots, member.axes)
                self._rings[name] = ring
            if member.combine and self.group.time in member.reduced:
                neutral = identity(member.combine, member.dtype.computed)
                drifts = member.combine is Combine.SUM and member.dtype.is_float
                dims = state.dims((*member.axes, *member.reduced))
                self._totals[name] = [builder.let(name, neutral, dims) for _ in range(1 + drifts)]

    def step(self, values: StepValues) -> None:
        """Computes the members. Their earlier values stay until `advance`."""
        builder, state = self.builder, self.tiles.state
        for at, member in enumerate(self.members):
            name, dims = member.name, state.dims(member.axes)
            if member.combine:
                value = self._fold(member, member.combine, values)
            else:
                value = builder.value(member.value, self.env(values, [member.value], ()))
            if self._earlier[name] and self.flow.is_overwritten(member, self.members[at + 1 :]):
                builder.emit(Assign(self._earlier[name][0], value))
                value = self._earlier[name][0]
            elif not member.combine:
                value = builder.let(f"{name}_now", value, dims)
            values.current[name] = value
            if ring := self._rings.get(name):
                places = (state[axis].place for axis in ring.axes)
                ring.store([values.time % self.group.rings[name], *places], value)
                builder.emit(Barrier())

    def advance(self, values: StepValues) -> None:
        for name, earlier in self._earlier.items():
            newer = [values.current[name], *earlier]
            for tile, value in reversed([*zip(earlier, newer, strict=False)]):
                if tile is not value:
                    self.builder.emit(Assign(tile, value))

    def env(self, values: StepValues, roots: Sequence[Expr], axes: Sequence[Axis]) -> IndexEnv:
        """For evaluating `roots` in this step."""
        env = self.tiles.env(self.tiles.state, axes, values.time)
        known = env.values | values.known
        for read in find(MemberRead, *roots):
            if read not in known:
                known[read] = self._read(read, values, known)
        return IndexEnv(known, env.valid)

    def _read(self, read: MemberRead, values: StepValues, known: Mapping[Expr, Size]) -> Expr:
        group, state = self.group, self.tiles.state
        if group.is_held(read):
            own = self._earlier[read.name][read.lag - 1] if read.lag else values.current[read.name]
            return promote(own, read.dtype)
        ring, indices = (
            self._rings[read.name],
            dict(zip(group.named[read.name].axes, read.indices, strict=True)),
        )
        places = (
            substitute(indices[axis], known) if axis in group.whole else state[axis].place
            for axis in ring.axes
        )
        then = values.time + (read.lag if self.is_reversed else -read.lag)
        return ring.read([then % group.rings[read.name], *places])

    def open_dims(self, member: StepMember) -> tuple[TileDim, ...]:
        """The threads of a fold whose parts stay apart until the epilogue."""
        if not self.is_buffered or member.name not in self.flow.open_folds:
            return ()
        sides = (self.tiles.state[axis] for axis in self.tiles.state.order(member.reduced))
        return tuple(side.outer for side in sides if side.outer)

    def _fold(self, member: StepMember, combine: Combine, values: StepValues) -> Expr:
        builder, state, time = self.builder, self.tiles.state, self.group.time
        along = tuple(axis for axis in member.reduced if axis is not time)
        dims, env = state.dims((*member.axes, *along)), self.env(values, [member.value], along)
        if time not in member.reduced and not set(along) & set(self.group.parallel):
            env = replace(env, valid=self.tiles.env(state, along).valid)
        if combine.gives_index:
            (dim,) = state.dims(along)
            choice = Accumulator(builder, Fold(combine, along, member.value), dims, dim, False)
            choice.add([env])
            return builder.let(member.name, choice.result(), state.dims(member.axes))
        if time in member.reduced:
            fold = Fold(combine, member.reduced, member.value)
            choice = Accumulator(builder, fold, dims, None, False)
            choice.total = self._totals[member.name][0]
            choice.add([env])
            return self._totals[member.name][0]
        term = builder.value(member.value, env)
        term = select(env.valid, term, identity(combine, term.dtype))
        closed = [dim for dim in state.dims(along) if dim not in self.open_dims(member)]
        closed.sort(key=_fold_order)
        term = folded(builder, combine, term, dims, closed)
        kept = tuple(dim for dim in dims if dim not in closed)
        return term if closed else builder.let(member.name, term, kept)

    def end_turn(self) -> None:
        for recent, *totals in self._totals.values():
            for total in totals:
                compensate(self.builder, total, recent)

    def total(self, member: StepMember) -> Expr:
        """A fold over the steps, after the last."""
        assert member.combine is not None
        value, *rest = self._totals[member.name]
        whole = apply("add", value, *rest) if rest else value
        along = sorted(self.tiles.state.dims(member.reduced), key=_fold_order)
        whole = folded(self.builder, member.combine, whole, value.dims, along)
        return promote(whole, member.dtype)


def _fold_order(dim: TileDim) -> tuple[bool, int]:
    """A thread's own terms come first, since that leaves fewer values to exchange."""
    threads = dim.threads if isinstance(dim, PlacedDim) else 1
    return threads > 1, -dim.extent // threads * (threads > 1)
