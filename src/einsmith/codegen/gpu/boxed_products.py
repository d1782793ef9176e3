"""Schedules for a contraction whose operands TMA may fetch, as boxes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from einsmith.codegen.gpu.product_layout import box_sides
from einsmith.codegen.gpu.product_space import GpuProductSpace
from einsmith.codegen.gpu.product_work import ProductWork
from einsmith.codegen.gpu.schedule import TmaScheduleT
from einsmith.codegen.gpu.vector_space import VectorSpace
from einsmith.plan.contraction import Contraction


class BoxedProducts(GpuProductSpace[TmaScheduleT]):
    def __init__(
        self, found: Contraction, vector: VectorSpace[TmaScheduleT], work: ProductWork
    ) -> None:
        super().__init__(found, vector, work.instruction, work.dtype)
        self.has_boxes = "tma" in self.device.features

    def _variants(self, structure: TmaScheduleT) -> Iterator[TmaScheduleT]:
        """Flat dims, and boxes for each dim that then reaches TMA."""
        s = replace(structure, tma="all" * self.has_boxes, overlap="pdl" in self.device.features)
        yield s
        if self.has_boxes and max(len(s.rows), len(s.cols)) <= 4:
            boxed = replace(s, row_box=(1,), col_box=(1,))
            pairs = zip(self._layout(s).feeds, self._layout(boxed).feeds, strict=True)
            gains = {new.is_row for old, new in pairs if new.is_boxed and not old.is_boxed}
            if gains:
                yield replace(s, row_box=(1,) * (True in gains), col_box=(1,) * (False in gains))

    def _resized(self, s: TmaScheduleT, m: int, n: int, k: int) -> TmaScheduleT:
        layout = self._layout(s)
        least = [16 if layout.store_dim == dim else 1 for dim in (0, 1)]
        row_box = box_sides(layout.rows, m, least[0]) if s.row_box else ()
        col_box = box_sides(layout.cols, n, least[1]) if s.col_box else ()
        return replace(s, m=m, n=n, k=k, row_box=row_box, col_box=col_box)
