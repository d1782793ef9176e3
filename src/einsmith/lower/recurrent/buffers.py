"""Buffers between memory and the steps of a turn.

Tensors are loaded and stored in tiles of many steps, by threads that run along memory. The steps
find their operands, and leave their results, in the block's own memory. So any layout streams, and
what needs no state is computed once for each element.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from einsmith.ir.build import cast, promote
from einsmith.ir.expr import Apply, Expr, Read, Size, ceil_pow2
from einsmith.ir.walk import find, walk
from einsmith.lower.recurrent.banks import Deal
from einsmith.lower.recurrent.steps import StepRun, StepValues, folded
from einsmith.lower.recurrent.tiles import BlockBuffer, RecurrenceTiles, Sides
from einsmith.lower.span import IndexEnv
from einsmith.lower.tile import Load, PlacedDim, TileDim
from einsmith.plan.group import Write
from einsmith.plan.recurrent.group import MemberRead, has_members

_HELD_EXPORTS = 16
"""The words of them that a thread may keep in registers."""


@dataclass(frozen=True)
class _Feed:
    value: Expr
    sides: Sides
    buffer: BlockBuffer


@dataclass(frozen=True)
class _Export:
    buffer: BlockBuffer
    open_dims: tuple[TileDim, ...]


class TurnBuffers:
    def __init__(self, tiles: RecurrenceTiles, run: StepRun, writes: Sequence[Write]) -> None:
        """`writes` take place at every step."""
        self.tiles, self.run, self.builder = tiles, run, tiles.builder
        self.time, self.flow = tiles.group.time, run.flow
        self._feeds = [self._feed(each) for each in self.flow.feeds]
        self._results = [(write, self._sides_of(write)) for write in writes]
        self._exports = {read: self._export(read) for read in self.flow.exports}
        self.batch = self._batch()
        self._held = {
            read: tiles.steps_of(read.name, read.dtype, self.batch, own.buffer.axes, own.open_dims)
            for read, own in self._exports.items()
            if self.batch > 1
        }

    def _deals(
        self, sides: Sides, axes: Sequence[Expr], between: Sequence[Deal] = ()
    ) -> list[Deal]:
        order = self.tiles.state.order(self.flow.axes_of(*axes))
        return [sides[self.time].deal, *between, *(sides[axis].deal for axis in order)]

    def _feed(self, value: Expr) -> _Feed:
        tiles, axes = self.tiles, self.flow.axes_of(value)
        reads = [read for read in find(Read, value) if read.free == value.free]
        sides, name = tiles.over_steps(axes, reads), f"{reads[-1].tensor.name} steps"
        deals = [self._deals(each, axes) for each in (sides, tiles.state)]
        buffer = tiles.buffer(name, value.dtype, [self.builder.schedule.k], axes, deals)
        return _Feed(value, sides, buffer)

    def _sides_of(self, write: Write) -> Sides:
        axes = self.flow.axes_of(*write.expressions)
        return self.tiles.over_steps(axes, [Read(write.tensor, write.indices)])

    def _export(self, read: MemberRead) -> _Export:
        tiles, member = self.tiles, self.tiles.group.named[read.name]
        dims = self.run.open_dims(member)
        placed = [Deal(dim.threads, dim.stride) for dim in dims if isinstance(dim, PlacedDim)]
        deals = [self._deals(tiles.state, member.axes, placed)]
        for write, sides in self._results:
            if read in find(MemberRead, write.value):
                deals.append(self._deals(sides, member.axes, [Deal()] * len(placed)))
        leading = [self.builder.schedule.k, *(dim.extent for dim in dims)]
        buffer = tiles.buffer(f"{read.name} steps", read.dtype, leading, member.axes, deals)
        return _Export(buffer, dims)

    def _env(self, value: Expr, sides: Sides, first: Size, is_early: bool) -> IndexEnv:
        """If `is_early`, the loads of `value` are issued here."""
        env = self.tiles.env(sides, self.flow.axes_of(value), first)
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
        return [self._env(each.value, each.sides, first, is_early) for each in self._feeds]

    def fill(self, envs: Sequence[IndexEnv]) -> None:
        for feed, env in zip(self._feeds, envs, strict=True):
            sides, value = feed.sides, self.builder.value(feed.value, env)
            places = (sides[axis].place for axis in feed.buffer.axes)
            feed.buffer.store([sides[self.time].place], places, value, sides.dims(sides.sides))

    def operands(self, slot: Size) -> dict[Expr, Size]:
        """The feeds of one step."""
        state = self.tiles.state
        return {
            each.value: each.buffer.read([slot], (state[axis].place for axis in each.buffer.axes))
            for each in self._feeds
        }

    def _batch(self) -> int:
        """No compiler moves a load of shared memory up past a store, so each step would wait for
        its operands. A thread therefore keeps the exports of a few steps, and then stores them."""
        tiles, s = self.tiles, self.builder.schedule
        if not tiles.is_per_thread or not self._exports:
            return 1
        members = (tiles.group.named[read.name] for read in self._exports)
        sides = ([tiles.state[axis] for axis in each.axes] for each in members)
        words = sum(math.prod(side.size // side.deal.threads for side in own) for own in sides)
        most = ceil_pow2(_HELD_EXPORTS // words + 1) // 2 or 1
        return min(most, s.unroll & -s.unroll, tiles.group.period or s.k)

    def keep(self, number: Size, slot: Size, values: StepValues) -> None:
        """The exports of one step, which is `number` in its batch."""
        env = self.run.env(values, [*self._exports], ())
        for read in self._exports:
            if self.batch > 1:
                self._held[read][number] = self.builder.value(read, env)
            else:
                self._store(read, slot, self.builder.value(read, env))

    def release(self, number: Size, slot: Size) -> None:
        for read, held in self._held.items():
            self._store(read, slot, self.tiles.lowered(held[number]))

    def _store(self, read: MemberRead, slot: Size, value: Expr) -> None:
        state, each = self.tiles.state, self._exports[read]
        places = (state[axis].place for axis in each.buffer.axes)
        each.buffer.store([slot, *each.open_dims], places, value, state.dims(state.sides))

    def load_results(self, first: Size, is_early: bool = False) -> list[IndexEnv]:
        envs = []
        for write, sides in self._results:
            valid = self.tiles.env(sides, self.flow.axes_of(*write.expressions), first).valid
            envs.append(IndexEnv(self._env(write.value, sides, first, is_early).values, valid))
        return envs

    def drain(self, envs: Sequence[IndexEnv]) -> None:
        """The epilogue of a turn."""
        for (write, sides), env in zip(self._results, envs, strict=True):
            kept: dict[Expr, Size] = {
                read: self._kept(read, sides) for read in find(MemberRead, write.value)
            }
            self.builder.write(write, env & IndexEnv(kept), sides.dims(sides.sides))

    def _kept(self, read: MemberRead, sides: Sides) -> Expr:
        each, member = self._exports[read], self.tiles.group.named[read.name]
        parts = [self.tiles.serial_dim(dim, dim.extent) for dim in each.open_dims]
        places = (sides[axis].place for axis in each.buffer.axes)
        value = each.buffer.read([sides[self.time].place, *parts], places)
        if not parts or member.combine is None:
            return value
        dims = (*parts, *sides.dims((self.time, *member.axes)))
        whole = folded(self.builder, member.combine, self.tiles.lowered(value), dims, parts)
        return promote(whole, read.dtype)
