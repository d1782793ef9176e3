"""Buffers between memory and the steps of a turn.

Tensors are loaded and stored in tiles of many steps, by threads that run along memory. The steps
find their operands, and leave their results, in the block's own memory. So any layout streams, and
what needs no state is computed once for each element.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from einsmith.ir.build import cast, promote
from einsmith.ir.expr import Apply, Axis, Expr, Read, Size
from einsmith.ir.walk import find, walk
from einsmith.lower.recurrent.banks import Deal
from einsmith.lower.recurrent.flow import BufferForm, word_type
from einsmith.lower.recurrent.steps import StepRun, StepValues, folded
from einsmith.lower.recurrent.tiles import BlockBuffer, Dims, RecurrenceTiles, StepArray, TileSides
from einsmith.lower.span import IndexEnv
from einsmith.lower.tile import Load, PlacedDim
from einsmith.plan.group import Write
from einsmith.plan.recurrent.group import MemberRead, has_members


@dataclass(frozen=True)
class _TurnBuffer:
    """Indexed by a step of the turn, any `open_dims`, and the state's tile."""

    memory: BlockBuffer
    is_turned: bool
    """Whether the step is its last index instead."""
    open_dims: Dims
    batch: StepArray | None
    """Where a thread keeps its elements of a few steps."""

    def _places(self, step: Size, parts: Sequence[Size], sides: TileSides) -> list[Size]:
        others = [*parts, *(sides[axis].place for axis in self.memory.axes)]
        return [*others, step] if self.is_turned else [step, *others]

    def read(self, step: Size, sides: TileSides, parts: Sequence[Size] = ()) -> Expr:
        return self.memory.read(self._places(step, parts, sides))

    def store(self, step: Size, sides: TileSides, value: Expr) -> None:
        self.memory.store(self._places(step, self.open_dims, sides), value)


class TurnBuffers:
    """No compiler moves a load of shared memory up past a store, so each step would wait for its
    operands. Steps therefore go in batches, after each of which a thread stores its exports."""

    def __init__(self, tiles: RecurrenceTiles, run: StepRun, writes: Sequence[Write]) -> None:
        """`writes` take place at every step."""
        self.tiles, self.run, self.builder = tiles, run, tiles.builder
        self.time, self.flow, s = tiles.group.time, run.flow, self.builder.schedule
        counts = {axis: side.size // side.deal.threads for axis, side in tiles.state.sides.items()}
        self.batch = self.flow.batch(counts, s.unroll) if tiles.is_per_thread else 1
        self._step_dim = tiles.serial_dim(self.time, self.batch, self.batch)
        self._sides = {each: self._sides_of(each, [each]) for each in self.flow.feeds}
        self._feeds = {each: self._buffer(each, [sides]) for each, sides in self._sides.items()}
        self._results = [
            (
                write,
                self._sides_of(Read(write.tensor, write.indices), find(MemberRead, write.value)),
            )
            for write in writes
        ]
        self._exports = {
            read: self._buffer(
                read,
                [sides for write, sides in self._results if read in find(MemberRead, write.value)],
                run.open_dims(tiles.group.named[read.name]),
            )
            for read in self.flow.exports
        }

    def _form(self, value: Expr) -> BufferForm:
        if not self.tiles.is_per_thread:
            return BufferForm(word_type(value.dtype))
        return self.flow.form(value, self.tiles.state.sides.keys(), self.builder.device)

    def _sides_of(self, access: Expr, buffered: Sequence[Expr]) -> TileSides:
        itemsize = max((self._form(each).stored.itemsize for each in buffered), default=1)
        return self.tiles.over_steps(self.flow.axes_of(access), find(Read, access), itemsize)

    def _buffer(self, value: Expr, users: Sequence[TileSides], open_dims: Dims = ()) -> _TurnBuffer:
        """`users` are the tiles of many steps that fill it or drain it."""
        tiles, k, state = self.tiles, self.builder.schedule.k, self.tiles.state
        axes = state.order(self.flow.axes_of(value))
        form = self._form(value)
        is_turned = form.is_turned and self.batch > 1

        def arranged(step: Deal, parts: Sequence[Deal], sides: TileSides) -> list[Deal]:
            others = [*parts, *(sides[axis].deal for axis in axes)]
            return [*others, step] if is_turned else [step, *others]

        placed = [Deal(dim.threads, dim.stride) for dim in open_dims if isinstance(dim, PlacedDim)]
        deals = [arranged(each[self.time].deal, [Deal()] * len(placed), each) for each in users]
        deals.append(arranged(Deal(run=self.batch), placed, state))
        others = [*(dim.extent for dim in open_dims), *(state[axis].size for axis in axes)]
        shape = [*others, k] if is_turned else [k, *others]
        name = value.name if isinstance(value, MemberRead) else find(Read, value)[-1].tensor.name
        memory = tiles.buffer(f"{name} steps", value.dtype, shape, axes, deals, form.stored)
        is_batched = self.batch > 1 and (is_turned or isinstance(value, MemberRead))
        batch = (
            tiles.steps_of(name, value.dtype, self.batch, axes, open_dims) if is_batched else None
        )
        return _TurnBuffer(memory, is_turned, open_dims, batch)

    def _env(
        self, value: Expr, axes: Sequence[Axis], sides: TileSides, first: Size, is_early: bool
    ) -> IndexEnv:
        """If `is_early`, the loads of `value` are issued here."""
        env = self.tiles.env(sides, axes, first)
        values = dict(env.values)
        for read in walk(value, stop=lambda node: isinstance(node, Read)) if is_early else ():
            if isinstance(read, Read) and not has_members(read):
                load = self.builder.value(read, env)
                load = load.args[0] if isinstance(load, Apply) else load
                if isinstance(load, Load):
                    tile = self.builder.let(read.tensor.name, load, sides.dims(read.free))
                    values[read] = promote(cast(tile, read.dtype.computed), read.dtype)
        return IndexEnv(values, env.valid)

    def load_feeds(self, first: Size, is_early: bool = False) -> list[IndexEnv]:
        """For the turn whose lowest step is `first`."""
        return [self._env(each, (), sides, first, is_early) for each, sides in self._sides.items()]

    def fill(self, envs: Sequence[IndexEnv]) -> None:
        for (feed, sides), env in zip(self._sides.items(), envs, strict=True):
            self._feeds[feed].store(sides[self.time].place, sides, self.builder.value(feed, env))

    def begin_batch(self, lowest: Size) -> None:
        """A thread loads a turned feed in vectors of steps."""
        for each in self._feeds.values():
            if each.batch:
                value = each.read(lowest + self._step_dim, self.tiles.state)
                each.batch[self._step_dim] = self.tiles.lowered(value)

    def operands(self, slot: Size, place: Size | None = None) -> dict[Expr, Size]:
        """The feeds of one step, which may have a `place` in a batch."""
        return {
            feed: each.batch[place]
            if each.batch and place is not None
            else each.read(slot, self.tiles.state)
            for feed, each in self._feeds.items()
        }

    def keep(self, slot: Size, place: Size, values: StepValues) -> None:
        """The exports of that step."""
        env = self.run.env(values, [*self._exports], ())
        for read, each in self._exports.items():
            if each.batch:
                each.batch[place] = self.builder.value(read, env)
            else:
                each.store(slot, self.tiles.state, self.builder.value(read, env))

    def end_batch(self, lowest: Size) -> None:
        for each in self._exports.values():
            if each.batch:
                value = self.tiles.lowered(each.batch[self._step_dim])
                each.store(lowest + self._step_dim, self.tiles.state, value)

    def load_results(self, first: Size, is_early: bool = False) -> list[IndexEnv]:
        return [
            self._env(write.value, self.flow.axes_of(*write.expressions), sides, first, is_early)
            for write, sides in self._results
        ]

    def drain(self, envs: Sequence[IndexEnv]) -> None:
        """The epilogue of a turn."""
        for (write, sides), env in zip(self._results, envs, strict=True):
            kept: dict[Expr, Size] = {
                read: self._kept(read, sides) for read in find(MemberRead, write.value)
            }
            self.builder.write(write, env & IndexEnv(kept), sides.dims(sides.sides))

    def _kept(self, read: MemberRead, sides: TileSides) -> Expr:
        each, member = self._exports[read], self.tiles.group.named[read.name]
        parts = [self.tiles.serial_dim(dim, dim.extent) for dim in each.open_dims]
        value = each.read(sides[self.time].place, sides, parts)
        if not parts or member.combine is None:
            return value
        dims = (*parts, *sides.dims((self.time, *member.axes)))
        whole = folded(self.builder, member.combine, self.tiles.lowered(value), dims, parts)
        return promote(whole, read.dtype)
