"""One warp's tiles in registers. Scores lie as in `Fragments`, and totals transposed."""

from __future__ import annotations

from einsmith.codegen.hopper.decode.operands import RUN
from einsmith.codegen.hopper.decode.parts import PIECE, ROWS, DecodeParts
from einsmith.codegen.hopper.fragments import Fragments, Slice
from einsmith.codegen.hopper.writer import Writer
from einsmith.ir.expr import Expr
from einsmith.ir.walk import find
from einsmith.lower.tile import Assign, Tile, TileDim

TOTAL_ROW = "(8 * r + column + c % 2)"
TOTAL_COLUMN = f"(c / {2 * RUN} * {PIECE} + row * {RUN} + c / 2 % {RUN})"
"""Where a total's `[r][c]` lies. Its columns are those that the thread's reads gave it."""


class WarpFragments(Fragments):
    """With eight rows or fewer in use, `r` has one value."""

    def __init__(self, out: Writer, parts: DecodeParts) -> None:
        rows, self.wide = parts.second.tile.dims
        super().__init__(out, rows, 1, 1)
        self.halves = -(-parts.rows // (ROWS // 2))

    def _counts(self, dims: set[TileDim]) -> dict[str, int]:
        return super()._counts(dims) | ({"r": self.halves} if self.rows in dims else {})

    def assign(self, step: Assign, part: Slice | None = None) -> None:
        if self.wide not in step.tile.dims:
            super().assign(step, part or {})
            return
        out, texts = self.out, dict[Expr, str]()
        for tile in (each for each in find(Tile, step.value) if each.dims == (self.rows,)):
            name = out.names.fresh(f"{tile.name}_across")
            out.line(f"float {name}[{self.halves}][2];")
            with out.unrolled(r=self.halves, c=2):
                out.line(
                    f"{name}[r][c] = __shfl_sync(~0u, {self.name(tile)}[r], 4 * (column + c));"
                )
            texts[tile] = f"{name}[r][c % 2]"
        self.declare(step.tile)
        with self.each(set(step.tile.dims), step.value), out.spelling(texts):
            out.assign(f"{self.name(step.tile)}[r][c]", out.value(step.value))
