"""Merges the warps' states in shared memory, then a cluster's blocks', and stores the results.

Both rounds take their parts in a fixed order, so a kernel repeats its bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from einsmith.codegen.hopper.decode.fragments import TOTAL_COLUMN, TOTAL_ROW
from einsmith.codegen.hopper.decode.parts import DecodeParts
from einsmith.codegen.hopper.fragments import Fragments
from einsmith.codegen.source import ErrorFlag
from einsmith.ir.expr import Expr
from einsmith.lower.tile import Check, Merge, Store


class StateMerger:
    """One thread merges the whole state of one element of the tile."""

    def __init__(self, parts: DecodeParts, tiles: Fragments) -> None:
        self.parts, self.tiles, self.out, self.s = parts, tiles, tiles.out, parts.schedule
        self.elements, self.owned = parts.rows * self.s.n, parts.owned
        self._mine = f"min({self.owned}, {self.elements} - rank * {self.owned})"
        self._starts, start = dict[Merge, int](), 4
        for merge in parts.merges:
            self._starts[merge] = start
            start += -(-self.s.warps * parts.rows * parts.pitch(merge) // 4) * 4
        self._inbox = start

    def open(self) -> None:
        """A block must have started, and set its barrier, before another sends to it."""
        if self.s.cluster > 1:
            each = 4 * len(self.parts.merges) * self.s.cluster
            self.out.line(f"es_open_inbox(memory, {each} * {self._mine});")

    def finish(self) -> None:
        out, s = self.out, self.s
        for merge in self.parts.merges:
            self._share(merge)
        out.line("__syncthreads();", *["es_await_cluster();"] * (s.cluster > 1))
        with self._each(self.elements, "at"):
            self._merge(s.warps, lambda merge: self._state(merge, "part", *self._place("at")))
            if s.cluster == 1:
                self._results()
                return
            for merge in self.parts.merges:
                slot = self._received(merge, "rank", f"at % {self.owned}")
                value = out.spellings[merge.tile]
                out.line(f"es_send(&{slot}, {value}, memory, at / {self.owned});")
        with self._each(self._mine, f"(rank * {self.owned} + at)"):
            out.line("es_await_inbox(memory);")
            self._merge(s.cluster, lambda merge: self._received(merge, "part", "at"))
            self._results()

    def _place(self, element: str) -> tuple[str, str]:
        return f"({element} / {self.s.n})", f"({element} % {self.s.n})"

    def _state(self, merge: Merge, warp: str, row: str, column: str) -> str:
        line = f"({warp} * {self.parts.rows} + {row}) * {self.parts.pitch(merge)}"
        return f"memory[{self._starts[merge]} + {line}{f' + {column}' * (len(merge.own.dims) > 1)}]"

    def _received(self, merge: Merge, sender: str, at: str) -> str:
        start = self._inbox + self.parts.merges.index(merge) * self.s.cluster * self.owned
        return f"memory[{start} + {sender} * {self.owned} + {at}]"

    def _share(self, merge: Merge) -> None:
        out, own, is_total = self.out, merge.own, len(merge.own.dims) > 1
        row = TOTAL_ROW if is_total else "(8 * r + row)"
        is_mine = f"{row} < {self.parts.rows}" + " && !column" * (not is_total)
        with self.tiles.each(set(own.dims), own):
            place = self._state(merge, "warp", row, TOTAL_COLUMN)
            out.line(f"if ({is_mine}) {place} = {out.value(own)};")

    @contextmanager
    def _each(self, count: int | str, element: str) -> Iterator[None]:
        out, dims = self.out, self.parts.second.tile.dims
        texts: dict[Expr, str] = dict(zip(dims, self._place(element), strict=True))
        texts |= {merge.tile: self.tiles.name(merge.tile) for merge in self.parts.merges}
        heading = f"for (int at = threadIdx.x; at < {count}; at += {32 * self.s.warps})"
        with out.block(heading), out.spelling(texts):
            yield

    def _merge(self, count: int, state: Callable[[Merge], str]) -> None:
        out, merges = self.out, self.parts.merges
        for merge in merges:
            total = out.spellings[merge.tile]
            out.line(f"float {total} = 0;")
            with out.unrolled(part=count), out.spelling({each.own: state(each) for each in merges}):
                self.tiles.fold_into(total, merge.combine, merge.value, "!part")

    def _results(self) -> None:
        out = self.out
        for step in self.parts.results:
            if isinstance(step, Store):
                value, buffer = out.value(step.value, step.tensor.dtype), out.buffer(step.tensor)
                (text,) = out.cuda.store(buffer, out.index(step.offset), value)
                out.line(f"if ({out.value(step.mask)}) {text}")
            else:
                self._check(step)

    def _check(self, check: Check) -> None:
        out = self.out
        flag = out.names.of(ErrorFlag(), "faults")
        out.parameters[ErrorFlag()] = f"int* {flag}"
        out.line(f"if ({out.value(check.failed)}) atomicMax({flag}, {check.code});")
