"""The kernel of a recurrence: turns of `k` steps, with the state in tiles.

for turn:  fill the buffers;  for each period: (replay it;)  for step: h = a * h + x;  drain them
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.ir.build import TRUE, all_of, apply, conjuncts, minimum, promote
from einsmith.ir.expr import Apply, Axis, Expr, Fold, Read, Size, Tensor, as_expr, ceil_div
from einsmith.ir.walk import substitute
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.recurrent.buffers import TurnBuffers
from einsmith.lower.recurrent.flow import StepFlow
from einsmith.lower.recurrent.steps import StepRun, StepValues
from einsmith.lower.recurrent.tiles import RecurrenceTiles
from einsmith.lower.schedule import Schedule
from einsmith.lower.span import IndexEnv
from einsmith.lower.tile import Assign, Barrier, Kernel, dims_of
from einsmith.plan.group import Group, Write, label
from einsmith.plan.recurrent.group import RecurrenceGroup


def lower_recurrence(
    name: str,
    group: RecurrenceGroup,
    schedule: Schedule,
    device: Device,
    helper: Callable[[str, Group], list[Kernel]],
) -> list[Kernel]:
    """Its kernel, and those that merge the parts which its blocks store."""
    builder = KernelBuilder(name, group, schedule, device)
    tiles, nothing = RecurrenceTiles(builder, group), builder.span((), 1)
    numbers = tuple(tiles.tile_axes.values())
    stored = {write: _in_parts(write, tiles) for write in group.writes}
    with builder.grid(nothing, nothing, group.axes, numbers) as (env, _, _):
        tiles.numbers = env.values
        with _only_if(builder, builder.value(group.condition, env)):
            _Turns(tiles, {write: own for write, (own, _) in stored.items()}).lower()
    merging = (own for _, own in stored.values() if own)
    merges = (k for own in merging for k in helper(f"{own.writes[0].tensor.name} sum", own))
    return [builder.kernel(), *(replace(each, merges=True) for each in merges)]


def _only_if(builder: KernelBuilder, condition: Expr) -> AbstractContextManager[None]:
    return nullcontext() if condition is TRUE else builder.branch(condition)


def _in_parts(write: Write, tiles: RecurrenceTiles) -> tuple[Write, Group | None]:
    """For a fold that blocks share: the write of a block's part, and the group that merges."""
    group, member = tiles.group, tiles.group.folded(write)
    shared = [tiles.tile_axes[axis] for axis in group.shared_axes(member)] if member else []
    if not (shared := [axis for axis in shared if axis.extent != 1]):
        return write, None
    assert member is not None and member.combine is not None
    own = [at for at, index in enumerate(write.indices) if index.free]
    shape = (*(axis.extent for axis in shared), *(write.tensor.shape[at] for at in own))
    parts = Tensor.dense(
        f"{tiles.builder.name} parts of {member.name}", member.dtype.computed, shape
    )
    part = Write(
        parts, (*shared, *(write.indices[at] for at in own)), promote(write.value, parts.dtype)
    )
    axes = {at: Axis(f"I{at}", write.tensor.shape[at]) for at in own}
    whole = Fold(member.combine, tuple(shared), Read(parts, (*shared, *axes.values())))
    indices = tuple(axes.get(at, index) for at, index in enumerate(write.indices))
    merged = Write(write.tensor, indices, promote(whole, member.dtype), group.condition)
    return part, Group("reduce", tuple(axes.values()), (merged,), tuple(shared))


class _Turns:
    def __init__(self, tiles: RecurrenceTiles, stored: dict[Write, Write]) -> None:
        """`stored` gives what is written for each of the group's writes."""
        self.tiles, self.builder, self.group = tiles, tiles.builder, tiles.group
        group, self.schedule = self.group, self.builder.schedule
        self.flow, self.stored = StepFlow.of(group), stored
        self.main = StepRun(tiles, group.members, group.is_reversed)
        self.replay = StepRun(tiles, group.replayed, not group.is_reversed)
        self.regular = [stored[write] for write in self.flow.regular]
        self.buffers = (
            TurnBuffers(tiles, self.main, self.regular) if self.schedule.buffers else None
        )
        self.histories = {
            read: tiles.steps_of(f"{read.name} history", read.dtype, group.period, read.free)
            for read in self.flow.histories
        }
        self.period = group.period or self.schedule.k
        self.turns = ceil_div(group.time.extent, self.schedule.k)
        self.is_exact = self.schedule.unroll == 1
        """Whether the steps end with the sequence. An unrolled turn takes them all, and masks."""
        self.invariants: dict[Expr, Size] = {}

    def _ordered(self, number: Size, count: Size) -> Size:
        return count - 1 - number if self.group.is_reversed else number

    def _first_time(self, lowest: Size, count: Size, is_reversed: bool) -> Size:
        """Of the steps from `lowest`."""
        end = minimum(lowest + count, self.group.time.extent) if self.is_exact else lowest + count
        return end - 1 if is_reversed else lowest

    def lower(self) -> None:
        builder, tiles, k, buffers = self.builder, self.tiles, self.schedule.k, self.buffers
        for value in self.flow.invariants:
            own = builder.value(value, tiles.env(tiles.state, ()))
            tile = builder.let("invariant", own, tiles.state.dims(value.free))
            self.invariants[value] = promote(tile, value.dtype)
        main, is_ahead = self.main, self.schedule.buffers > 1 and self.turns != 1
        main.declare(main.starts(self._first_time(0, self.turns * k, main.is_reversed)))
        first = self._ordered(0, self.turns) * k
        starts = self._replay_starts(first + self._ordered(0, k // self.period) * self.period)
        self._next = [
            builder.let("checkpoint", value, dims)
            for value, dims in zip(starts, self.replay.start_dims(), strict=True)
        ]
        if buffers and is_ahead:
            buffers.fill(buffers.load_feeds(first))
        with builder.loop("turn", self.turns) as turn:
            lowest = self._ordered(turn, self.turns) * k
            if buffers is None:
                self._periods(lowest)
            else:
                self._buffered_turn(buffers, lowest, is_ahead)
            main.end_turn()
        for write in self.flow.totals:
            member = self.group.folded(write)
            assert member is not None
            env = tiles.env(tiles.state, member.axes) & IndexEnv({write.value: main.total(member)})
            builder.write(self.stored[write], env, tiles.state.dims(member.axes))

    def _buffered_turn(self, buffers: TurnBuffers, lowest: Size, is_ahead: bool) -> None:
        if is_ahead:
            onward = -self.schedule.k if self.group.is_reversed else self.schedule.k
            feeds = buffers.load_feeds(lowest + onward, is_early=True)
        else:
            feeds = buffers.load_feeds(lowest)
            buffers.fill(feeds)
        results = buffers.load_results(lowest, is_ahead)
        self.builder.emit(Barrier())
        self._periods(lowest)
        self.builder.emit(Barrier())
        if is_ahead:
            buffers.fill(feeds)
        buffers.drain(results)

    def _replay_starts(self, lowest: Size) -> list[Expr]:
        return self.replay.starts(self._first_time(lowest, self.period, self.replay.is_reversed))

    def _periods(self, lowest: Size) -> None:
        builder, count = self.builder, self.schedule.k // self.period
        with builder.loop("period", count) as number:
            offset = self._ordered(number, count) * self.period
            if self.group.replayed:
                self._replay(lowest, offset)
            if self.buffers and self.buffers.batch > 1:
                self._batches(self.buffers, lowest, offset)
            else:
                with self._steps(lowest, offset, self.main) as (step, values):
                    self._step(offset, step, 0, values)
            if self.histories and not self.schedule.has_local_memory:
                builder.emit(Barrier())

    def _batches(self, buffers: TurnBuffers, lowest: Size, offset: Size) -> None:
        builder, size = self.builder, buffers.batch
        count = self.period // size
        with builder.loop("batch", count, unroll=self.schedule.unroll // size) as batch:
            first = self._ordered(batch, count) * size
            buffers.begin_batch(offset + first)
            with builder.loop("step", size, unroll=size) as number:
                place = self._ordered(number, size)
                slot = offset + first + place
                values = StepValues(lowest + slot, self.invariants | buffers.operands(slot, place))
                self._step(offset, first + place, place, values)
            buffers.end_batch(offset + first)

    def _step(self, offset: Size, step: Size, place: Size, values: StepValues) -> None:
        """It is `step` in the period that starts at `offset`, and has `place` in its batch."""
        values.known.update((read, history[step]) for read, history in self.histories.items())
        self.main.step(values)
        if self.buffers:
            self.buffers.keep(offset + step, place, values)
        self._write(values)
        self.main.advance(values)

    def _replay(self, lowest: Size, offset: Size) -> None:
        builder, replay = self.builder, self.replay
        replay.declare(self._next)
        onward = -self.period if self.group.is_reversed else self.period
        starts = self._replay_starts(lowest + offset + onward)
        for tile, value in zip(self._next, starts, strict=True):
            builder.emit(Assign(tile, value))  # so that the next period does not wait for memory
        with self._steps(lowest, offset, replay) as (step, values):
            replay.step(values)
            env = replay.env(values, [*self.histories], ())
            for read, history in self.histories.items():
                history[step] = builder.value(read, env)
            replay.advance(values)
        # It also keeps a compiler from holding the replay's operands in registers, which spill.
        builder.emit(Barrier())

    @contextmanager
    def _steps(self, lowest: Size, offset: Size, run: StepRun) -> Iterator[tuple[Size, StepValues]]:
        """The loop over one period. Gives each step's place in it."""
        builder, time, period = self.builder, self.group.time, self.period
        count = minimum(time.extent - lowest - offset, period) if self.is_exact else period
        with builder.loop("step", period, stop=count, unroll=self.schedule.unroll) as number:
            step = count - 1 - number if run.is_reversed else number
            now = lowest + offset + step
            if not isinstance(count, int):
                step = builder.bind("slot", step, period)
                now = builder.bind(label(time), now, time.extent)
            operands = self.buffers.operands(offset + step) if self.buffers else {}
            yield step, StepValues(now, self.invariants | operands)

    def _write(self, values: StepValues) -> None:
        builder, state = self.builder, self.tiles.state
        for write in [*self.flow.occasional, *([] if self.buffers else self.regular)]:
            axes = self.flow.axes_of(*write.expressions)
            env = self.main.env(values, write.expressions, axes)
            tests = [own for own in conjuncts(write.guard) if own.is_index]
            when = [self._by_turn(substitute(own, env.values)) for own in tests]
            uniform = all_of(c for own in when for c in conjuncts(own) if not dims_of(c))
            with _only_if(builder, uniform):
                builder.write(write, env, state.dims(axes))

    def _by_turn(self, test: Expr) -> Expr:
        """With what it implies of a step's place in its turn, which an unrolled loop knows."""
        match test:
            case Apply("eq", (left, right)):
                return all_of([apply("eq", as_expr(left - right) % self.schedule.k, 0), test])
        return test
