"""Adds up a tile's sums over its warps and its cluster, in a fixed order, and stores them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from einsmith.codegen.hopper.skinny.parts import SkinnyParts, SkinnyProduct
from einsmith.codegen.hopper.writer import Writer
from einsmith.codegen.simt.scalars import held_type
from einsmith.ir.build import TRUE
from einsmith.ir.expr import Expr
from einsmith.ir.walk import find
from einsmith.lower import tile


class SumWriter:
    def __init__(self, parts: SkinnyParts, product: SkinnyProduct, out: Writer) -> None:
        self.s, self.product, self.out = parts.schedule, product, out
        self.floats, self.points = parts.sum_floats(product), self.s.m * product.columns
        self.rows, self.columns = product.dots[0].tile.dims
        self._early: dict[Expr, str] = {}

    def _place(self, element: str) -> dict[Expr, str]:
        """Neighbouring threads take neighbours in memory."""
        stores, m, n = self.product.stores, self.s.m, self.product.columns
        if stores and stores[0].dims[-1] is self.columns and n > 1:
            return {self.rows: f"({element} / {n})", self.columns: f"({element} % {n})"}
        return {self.rows: f"({element} % {m})", self.columns: f"({element} / {m})"}

    def _part(self, copy: str, product: int, row: str, column: str) -> str:
        columns = f"({product * self.product.columns} + {column})"
        return f"parts[{copy} * {self.floats} + {columns} * {self.s.m + 4} + {row}]"

    def load_early(self) -> None:
        """Where a thread has one result, what that reads, such as a residual, is loaded first."""
        out, early = self.out, self._early
        if self.points <= 32 * self.s.warps:
            loads = find(tile.Load, *tile.expressions(tuple(self.product.stores)))
            element = f"((int)threadIdx.x % {self.points})"
            with out.spelling(self._place(element)):
                for load in (each for each in loads if not find(tile.Tile, each)):
                    early[load] = out.variable("early", held_type(load), out.texts(load)[0])

    def store(self, row: str) -> None:
        """`row` is where the thread's sum `j` of slab `t` belongs."""
        out, s, dots, column = self.out, self.s, self.product.dots, "c * 8 + lane * 2 + j % 2"
        with (
            out.unrolled(t=s.slabs, c=s.n // 8, j=4),
            out.block(f"if ({column} < {self.product.columns})"),
        ):
            for at in range(len(dots)):
                out.line(f"{self._part('slice', at, row, column)} = sums[{at}][t][c][j];")
        out.line("__syncthreads();")
        if s.cluster > 1:
            self._send()
        copies = (s.depth_warps, s.cluster) if s.cluster > 1 else (0, s.depth_warps)
        totals: dict[Expr, str] = {dot.tile: f"total[{at}]" for at, dot in enumerate(dots)}
        with self._totals(*copies) as place, out.spelling(place | totals | self._early):
            for step in self.product.stores:
                self._store(step)

    def _send(self) -> None:
        """Each block's sums go to the first, which alone goes on."""
        out, s = self.out, self.s
        out.line("es_cluster_wait();")
        with self._totals(0, s.depth_warps) as place:
            for at in range(len(self.product.dots)):
                there = self._part(
                    f"({s.depth_warps} + rank)", at, place[self.rows], place[self.columns]
                )
                out.line(f"es_send(&{there}, total[{at}]);")
        out.line("es_cluster_release();", "if (rank) return;", "es_cluster_wait();")

    @contextmanager
    def _totals(self, first: int, count: int) -> Iterator[dict[Expr, str]]:
        """Loops over the tile, with `total` as the sum of those copies. Gives each place."""
        out, place, dots = self.out, self._place("e"), self.product.dots
        with out.block(f"for (int e = threadIdx.x; e < {self.points}; e += {32 * self.s.warps})"):
            out.line(f"float total[{len(dots)}] = {{}};")
            with out.unrolled(w=count):
                for at in range(len(dots)):
                    part = self._part(f"({first} + w)", at, place[self.rows], place[self.columns])
                    out.line(f"total[{at}] += {part};")
            yield place

    def _store(self, step: tile.Store) -> None:
        out = self.out
        value, buffer = out.value(step.value, step.tensor.dtype), out.buffer(step.tensor)
        guard = "" if step.mask is TRUE else f"if ({out.value(step.mask)}) "
        out.line(*(guard + line for line in out.cuda.store(buffer, out.index(step.offset), value)))
