"""One block of a chunked kernel: a tile of the state's width, through some of the chunks.

    for chunk:  read = from_start * dot(query, state) + dot(dot(query, key) * within, value)
                state = whole * state + dot(key, to_end * value)

The zeros of `within` would not hide a later step's NaN. So a block that meets anything not finite
does its steps again, one at a time, as the program states them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from einsmith.ir.build import TRUE, apply, cast, const, is_finite, minimum, select
from einsmith.ir.expr import Axis, Combine, Expr, Read, Size, ceil_div
from einsmith.ir.walk import substitute
from einsmith.lower.accumulate import fold_dim
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.chunked.decays import Decays
from einsmith.lower.chunked.products import ChunkProducts, Operand
from einsmith.lower.chunked.steps import ChunkSteps, total_of, writes_of
from einsmith.lower.span import IndexEnv, Span
from einsmith.lower.tile import Assign, Tile, TileDim
from einsmith.plan.chunked.form import ENTRY_STEPS, gated
from einsmith.plan.group import Write, label


@dataclass(frozen=True)
class Segments:
    """For blocks that share the steps out: what each run of chunks does to a state."""

    axis: Axis
    added: Read
    """Over `axis`, the batch, the depth and the width."""
    decay: Read
    """Over `axis` and the batch."""


class ChunkedBlock:
    def __init__(
        self,
        products: ChunkProducts,
        steps: ChunkSteps,
        decays: Decays | None,
        grid: IndexEnv,
        columns: Span,
        column: Size,
    ) -> None:
        builder: KernelBuilder = products.builder
        self.builder, self.products, self.steps, self.decays = builder, products, steps, decays
        self.form = form = steps.form
        self.grid, self.env = grid, grid & columns.env(column)
        schedule, name = builder.schedule, label(form.time)
        (self.v,), self.k = columns.dims, TileDim(f"{label(form.depth)}_slice", schedule.k)
        self.i, self.j = (TileDim(f"{name}_{side}", steps.size) for side in ("row", "column"))
        assert isinstance(form.depth.extent, int)
        places = (start + self.k for start in range(0, form.depth.extent, schedule.k))
        self.slices = [
            IndexEnv({form.depth: at}, apply("lt", at, form.depth.extent)) for at in places
        ]
        """The state is a tile for each of these parts of the depth."""
        self.state_dims, self.read_dims = (self._ordered(dim) for dim in (self.k, self.i))
        self.zero = const(0, form.dtype)

    def _ordered(self, dim: TileDim) -> tuple[TileDim, TileDim]:
        return (self.v, dim) if self.builder.schedule.flip else (dim, self.v)

    def _value(self, expr: Expr, env: IndexEnv) -> Expr:
        """Zero outside the state."""
        return self.builder.value(select(env.valid, expr, self.zero), env)

    def _states(self, value: Expr) -> list[Tile]:
        own = (self._value(value, self.env & each) for each in self.slices)
        return [self.builder.let("state", each, self.state_dims) for each in own]

    def _chunks(self, segment: Size, count: Size) -> tuple[Size, Size]:
        each = ceil_div(self.steps.count, count)
        return segment * each, minimum((segment + 1) * each, self.steps.count)

    @contextmanager
    def _each_chunk(self, start: Size, stop: Size) -> Iterator[tuple[Size, Expr]]:
        """With the product of its gates, loaded a turn early: no pipeline takes a scalar."""
        builder = self.builder
        coming = builder.let("coming", self._whole(start), ())
        with builder.loop("chunk", self.steps.count, start, stop) as chunk:
            whole = builder.let("whole", coming, ())
            builder.emit(Assign(coming, self._whole(chunk + 1)))
            yield chunk, whole

    def summarise(self, segments: Segments) -> None:
        """Stores what this block's segment adds to a state, and how much of the state it keeps."""
        builder, states = self.builder, self._states(self.zero)
        decay = builder.let("decay", const(1, self.form.dtype), ())
        ends = self._chunks(self.grid.values[segments.axis], segments.axis.extent + 1)
        with self._each_chunk(*ends) as (chunk, whole):
            builder.emit(Assign(decay, apply("mul", decay, whole)))
            self._advance(states, chunk, whole)
        added, kept = segments.added, segments.decay
        for state, part in zip(states, self.slices, strict=True):
            builder.write(Write(added.tensor, added.indices, state), self.env & part, state.dims)
        is_first = builder.value(apply("lt", self.form.width, 1), self.env)
        env = self.grid & IndexEnv({}, substitute(is_first, {self.v: 0}))
        builder.write(Write(kept.tensor, kept.indices, decay), env, ())

    def run(self, segments: Segments | None) -> None:
        builder, form = self.builder, self.form
        part = builder.part
        segment, count = (self.grid.values[part], part.extent) if part else (0, 1)
        states = self._states(form.initial)
        if segments:
            with builder.loop("earlier", segments.axis.extent, 0, segment) as earlier:
                at = IndexEnv({segments.axis: earlier})
                decay = builder.value(segments.decay, self.grid & at)
                for state, own in zip(states, self.slices, strict=True):
                    added = self._value(segments.added, self.env & own & at)
                    builder.emit(Assign(state, apply("fma", state, decay, added)))
        start, stop = self._chunks(segment, count)
        seen = builder.let("seen", self.zero, self.read_dims[:1] if form.query else ())
        with self._each_chunk(start, stop) as (chunk, whole):
            self._store_entry(states, chunk * self.steps.size)
            if form.query:
                self._read_and_advance(states, chunk, whole, form.query, seen)
            else:
                self._advance(states, chunk, whole)
        is_last = apply("eq", segment, count - 1)
        self._store_states(form.final, states, IndexEnv({}, is_last))
        total = total_of(builder, seen)
        for state in states:
            total = apply("add", total, total_of(builder, state))
        with builder.branch(apply("not", is_finite(total))):
            self._repair(start * self.steps.size, stop * self.steps.size, is_last)

    def _loaded(self, side: Expr, position: Size, env: IndexEnv, dims: tuple[TileDim, ...]) -> Expr:
        """Once for two products, unless each copies it anyway: to panels, or to words on a CPU."""
        value = self._value(self.steps.at(side, position), env)
        instruction = self.products.instruction
        if self.builder.device.is_gpu != instruction.is_matrix_unit:
            return value
        is_narrow = self.products.parts(side) == 1 and not instruction.is_tf32
        held = self.products.operand(value, side)[0] if is_narrow else value
        return cast(self.builder.let("held", held, dims), value.dtype)

    def _sliced(self, side: Expr, chunk: Size, dim: TileDim, part: IndexEnv) -> Operand:
        own = self._loaded(side, chunk * self.steps.size + dim, self.grid & part, (dim, self.k))
        return self.products.operand(own, side)

    def _values(self, chunk: Size) -> Expr:
        position = chunk * self.steps.size + self.j
        return self._loaded(self.form.value, position, self.env, (self.j, self.v))

    def _table(self, table: Read, chunk: Size, row: Size) -> Expr:
        decays = self.decays
        assert decays is not None
        at = IndexEnv({decays.chunk: chunk, decays.row: row, decays.column: self.j})
        return self.builder.value(table, self.grid & at)

    def _whole(self, chunk: Size) -> Expr:
        if self.decays is None:
            return const(1, self.form.dtype)
        return self._table(self.decays.from_start, chunk, self.steps.size - 1)

    def _advance(self, states: list[Tile], chunk: Size, whole: Expr) -> None:
        values = self._values(chunk)
        for state, part in zip(states, self.slices, strict=True):
            self._update(
                state, chunk, whole, self._sliced(self.form.key, chunk, self.j, part), values
            )

    def _read_and_advance(
        self, states: list[Tile], chunk: Size, whole: Expr, query: Expr, seen: Tile
    ) -> None:
        """A slice's operands are used up before the next are loaded, to spare registers."""
        builder, products, form = self.builder, self.products, self.form
        # Loaded first, since no pipeline takes it either.
        decay = self.decays and self._table(self.decays.from_start, chunk, self.i)
        decay = decay and builder.let("from_start", decay, self.read_dims)
        scores = builder.tile("scores", (self.i, self.j), form.dtype)
        read, values = builder.tile("read", self.read_dims, form.dtype), self._values(chunk)
        for state, part in zip(states, self.slices, strict=True):
            key = self._sliced(form.key, chunk, self.j, part)
            own, is_first = self._sliced(query, chunk, self.i, part), state is states[0]
            products.add(scores, own, key, self.k, is_first)
            if state is states[-1]:
                weights = products.operand(self._masked(scores, chunk))
            products.add(read, own, products.operand(state), self.k, is_first)
            if state is not states[-1]:
                self._update(state, chunk, whole, key, values)
        if decay:
            builder.emit(Assign(read, apply("mul", read, decay)))
        products.add(read, weights, products.operand(values, form.value), self.j)
        self._store_read(read, chunk * self.steps.size + self.i, read.dims)
        sums = fold_dim(builder, Combine.SUM, read, read.dims, read.dims[1])
        builder.emit(Assign(seen, apply("add", seen, sums)))
        self._update(states[-1], chunk, whole, key, values)

    def _masked(self, scores: Tile, chunk: Size) -> Tile:
        if self.decays:
            masked = apply("mul", scores, self._table(self.decays.within, chunk, self.i))
        else:
            masked = select(apply("le", self.j, self.i), scores, self.zero)
        return self.builder.let("weights", masked, scores.dims)

    def _update(self, state: Tile, chunk: Size, whole: Expr, key: Operand, values: Expr) -> None:
        products = self.products
        if self.decays:
            self.builder.emit(Assign(state, apply("mul", state, whole)))
            right = products.operand(
                apply("mul", values, self._table(self.decays.to_end, chunk, 0))
            )
        else:
            right = products.operand(values, self.form.value)
        products.add(state, key, right, self.j)

    def _store_read(self, read: Expr, position: Size, dims: tuple[TileDim, ...]) -> None:
        form, steps = self.form, self.steps
        at = IndexEnv({form.time: steps.time(position), form.read: read}, steps.is_real(position))
        for write in writes_of(self.builder.group, form.read):
            self.builder.write(write, self.env & at, dims)

    def _store_states(self, result: Expr, states: list[Tile], env: IndexEnv) -> None:
        for write in writes_of(self.builder.group, result):
            for state, part in zip(states, self.slices, strict=True):
                at = self.env & part & env & IndexEnv({result: state})
                self.builder.write(write, at, state.dims)

    def _store_entry(self, states: list[Tile], position: Size) -> None:
        form, begins = self.form, apply("eq", position % ENTRY_STEPS, 0)
        at = IndexEnv({form.entries: self.steps.time(position) // ENTRY_STEPS})
        if begins is TRUE:
            self._store_states(form.entry, states, at)
        elif writes_of(self.builder.group, form.entry):
            with self.builder.branch(begins):
                self._store_states(form.entry, states, at)

    def _repair(self, start: Size, stop: Size, is_last: Expr) -> None:
        """From the very first step, since what earlier segments stored may be at fault."""
        builder, form, steps = self.builder, self.form, self.steps
        states = self._states(form.initial)
        with builder.loop("step", steps.count * steps.size, 0, stop) as step:
            is_own = apply("le", start, step)
            if writes_of(builder.group, form.entry):
                with builder.branch(is_own):
                    self._store_entry(states, step)
            gate = steps.at(form.gate, step, 1)
            source = apply("mul", apply("mul", form.weight, form.key), form.value)
            read: Expr = self.zero
            for state, part in zip(states, self.slices, strict=True):
                new = apply("add", gated(gate, state), steps.at(source, step))
                builder.emit(Assign(state, self._value(new, self.env & part)))
                if form.query:
                    query = self._value(steps.at(form.query, step), self.grid & part)
                    terms = builder.let("terms", apply("mul", query, state), state.dims)
                    sums = fold_dim(builder, Combine.SUM, terms, state.dims, self.k)
                    read = apply("add", read, sums)
            if form.query:
                with builder.branch(is_own):
                    self._store_read(read, step, (self.v,))
        self._store_states(form.final, states, IndexEnv({}, is_last))
