"""A bitonic sort of a tile: in registers, then by warp shuffles, then through shared memory.

A thread holds neighbouring terms, since most passes pair near ones. A run that is to rise is held
complemented, so that every exchange puts the greater first, and the later stages can be one loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from einsmith.codegen.simt.collective import joined, words_of
from einsmith.codegen.simt.dialect import UINT32
from einsmith.codegen.simt.layout import Layout, Spread
from einsmith.codegen.simt.threads import Cell, LocalAxis, Threads
from einsmith.ir.build import TRUE, apply, cast, const, maximum, minimum, select
from einsmith.ir.dtypes import INT32
from einsmith.ir.expr import Expr, Size
from einsmith.lower.tile import Sort

_USUAL_BYTES = 16384


def sort_layout(step: Sort, threads: int) -> Layout:
    """Each thread holds a part of only one row."""
    *rows, dim = step.tile.dims
    across = min(max(threads // rows[0].extent if rows else threads, 1), dim.extent)
    layout = {row: Spread.of(row.extent, threads // across, across, 1) for row in rows}
    return layout | {dim: Spread.of(dim.extent, across, 1, dim.extent // across)}


class BitonicSort:
    """Prints a `Sort` whose value has been fetched, within `spare` bytes of shared memory."""

    def __init__(self, out: Threads, step: Sort, layout: Layout, spare: int) -> None:
        self._out, self._spread, self._spare = out, layout[step.dim], spare
        self._filled = step.filled
        out.assign_tile(step.tile, step.value, layout)
        self._terms = out.variable_for(step.tile, layout)

    def run(self) -> None:
        out, count, levels = self._out, self._spread.count, self._spread.threads.bit_length() - 1
        self._complement_where(self._rises(0))
        with out.when(self._has_terms(0)):
            for level in range(1, count.bit_length()):
                self._merge_own(1 << level)
        if not levels:
            return
        in_warp = out.device.warp.bit_length() - 1 if out.dialect.shuffle else 0
        stage = LocalAxis("stage", levels + 1)
        with out.looping(stage, 1, levels + 1):
            self._complement_where(apply("xor", self._rises(stage - 1), self._rises(stage)))
            if levels > in_warp:
                with self._falling_bits("far", in_warp, maximum(stage, in_warp), levels) as flip:
                    self._through_memory(flip)
            with out.when(self._has_terms(stage)):
                if in_warp:
                    with self._falling_bits("near", 0, minimum(stage, in_warp), levels) as flip:
                        self._by_shuffles(flip)
                self._merge_own(count)

    def _has_terms(self, stage: Size) -> Expr:
        """False for whole warps in a run of `2 ** stage` threads that holds only padding."""
        spread, warp = self._spread, self._out.device.warp
        busy = -(-self._filled // spread.count)
        if spread.threads - busy < warp:
            return TRUE
        run = _bit(maximum(stage, warp.bit_length() - 1))
        first = self._out.masked(apply("and", apply("neg", run), const(spread.bits, INT32)))
        return apply("lt", first, const(busy, INT32))

    def _rises(self, stage: Size) -> Expr:
        """Whether the run of `2 ** stage` threads that this one is in is to rise."""
        own = apply("and", _bit(stage), const(self._spread.bits, INT32))
        return apply("ne", self._out.masked(own), const(0, INT32))

    def _complement_where(self, condition: Expr) -> None:
        out, dtype = self._out, self._terms.dtype
        mask = self._kept("mask", select(condition, const(-1, dtype), const(0, dtype)))
        with out.counting(self._terms.size) as at:
            out.set(self._terms.flat(at), apply("xor", self._terms.flat(at), mask))

    def _merge_own(self, length: int) -> None:
        """Sorts each bitonic run of a thread's own terms. Short runs fall and rise in turn."""
        out, count = self._out, self._spread.count
        for gap in (length >> level for level in range(1, length.bit_length())):
            with out.counting(self._terms.size // 2) as pair:
                low = pair // gap * (2 * gap) + pair % gap
                swap = low % count // length % 2 * gap
                first, second = self._terms.flat(low + swap), self._terms.flat(low + gap - swap)
                a, b = self._kept("a", first), self._kept("b", second)
                is_turned = self._kept("is_turned", apply("lt", a, b))
                out.set(first, select(is_turned, b, a))
                out.set(second, select(is_turned, a, b))

    @contextmanager
    def _falling_bits(self, name: str, least: int, stop: Size, most: int) -> Iterator[Expr]:
        """A loop over the bits of the thread's index, from the one below `stop` to `least`."""
        turn = LocalAxis(name, most)
        with self._out.looping(turn, 0, stop - least):
            yield self._kept("flip", _bit(stop - 1 - turn))

    def _by_shuffles(self, flip: Expr) -> None:
        out = self._out
        with out.counting(self._terms.size) as at:
            words = map(out.text, words_of(self._terms.flat(at)))
            self._take(at, flip, [out.dialect.shuffle.format(w, out.text(flip)) for w in words])

    def _through_memory(self, flip: Expr) -> None:
        out, dialect, words = self._out, self._out.dialect, self._terms.dtype.bits // 32
        fitting = max(min(self._spare, _USUAL_BYTES) // (4 * words * out.count), 1)
        batch = min(1 << (fitting.bit_length() - 1), self._terms.size)
        buffer = out.scratch("exchange", UINT32, words * out.count * batch)
        own = cast(out.thread, INT32)

        def place(at: Size, word: int, thread: Expr) -> str:
            return out.text(apply("add", cast((at * words + word) * out.count, INT32), thread))

        with out.counting(self._terms.size // batch) as turn:
            with out.counting(batch) as at:
                for word, value in enumerate(words_of(self._terms.flat(turn * batch + at))):
                    out.line(*dialect.store(buffer, place(at, word, own), out.text(value)))
            out.line(dialect.barrier)
            with out.counting(batch) as at:
                other = apply("xor", own, flip)
                loads = [dialect.load(buffer, place(at, word, other)) for word in range(words)]
                self._take(turn * batch + at, flip, loads)
            out.line(dialect.barrier)

    def _take(self, at: Size, flip: Expr, words: list[str]) -> None:
        """The first of two threads keeps the greater of their terms, and the other the less."""
        out, own = self._out, self._terms.flat(at)
        cells: list[Expr] = [Cell(out.variable("word", UINT32, each), UINT32) for each in words]
        other, is_later = joined(cells, own.dtype), apply("ne", out.masked(flip), const(0, INT32))
        out.set(own, select(apply("xor", apply("lt", own, other), is_later), other, own))

    def _kept(self, name: str, value: Expr) -> Cell:
        cell = self._out.allocate(name, value.dtype, {}).flat(0)
        self._out.set(cell, value)
        return cell


def _bit(place: Size) -> Expr:
    return apply("shl", const(1, INT32), cast(place, INT32))
