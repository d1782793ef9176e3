"""The steps of a chunked kernel in the order that they run, padded to whole chunks."""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.ir.build import apply, const, select
from einsmith.ir.expr import Combine, Expr, Size, ceil_div
from einsmith.ir.walk import substitute, walk
from einsmith.lower.accumulate import fold_dim
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.tile import Tile
from einsmith.plan.chunked.form import ENTRY_STEPS, ChunkedForm
from einsmith.plan.group import Group, Write


@dataclass(frozen=True)
class ChunkSteps:
    """A reversed recurrence begins with the padding, so that both directions cut time alike."""

    form: ChunkedForm
    size: int
    count: Size

    @staticmethod
    def of(group: Group, size: int) -> ChunkSteps:
        form = group.chunked
        assert form is not None
        unit = ENTRY_STEPS if writes_of(group, form.entry) else size
        return ChunkSteps(form, size, ceil_div(form.time.extent, unit) * (unit // size))

    def time(self, position: Size) -> Size:
        return self.count * self.size - 1 - position if self.form.is_reversed else position

    def is_real(self, position: Size) -> Expr:
        return apply("lt", self.time(position), self.form.time.extent)

    def at(self, value: Expr, position: Size, fill: int = 0) -> Expr:
        """`value` at a step, or `fill` in the padding."""
        own = substitute(value, {self.form.time: self.time(position)})
        return select(self.is_real(position), own, const(fill, value.dtype))


def writes_of(group: Group, result: Expr) -> list[Write]:
    return [write for write in group.writes if result in walk(write.value)]


def total_of(builder: KernelBuilder, tile: Tile) -> Expr:
    total: Expr = tile
    for count in range(len(tile.dims), 0, -1):
        total = fold_dim(builder, Combine.SUM, total, tile.dims[:count], tile.dims[count - 1])
    return total
