"""How much work a contraction on a matrix instruction is, for any emitter's schedules."""

from __future__ import annotations

from einsmith.codegen.access import accesses
from einsmith.codegen.gpu.machine import LATENCY
from einsmith.codegen.gpu.product_layout import ProductLayout
from einsmith.devices.device import Device
from einsmith.lower.schedule import Schedule
from einsmith.plan.contraction import Contraction
from einsmith.plan.cost import point_operations, traffic
from einsmith.plan.group import Group, points
from einsmith.plan.mapping import usable

# Measured on an H200. A copy's time: in passes over its bytes, and its start in loads' latencies.
COPY_PASSES = 2.35
COPY_START = 1.1
# From an H200: the bytes that could be moved while memory takes a short run that is far from any
# other, or the ends of a run that is not aligned.
LONE_RUN = 120.0
RAGGED_RUN = 120.0


class ProductWork:
    def __init__(self, group: Group, device: Device, found: Contraction) -> None:
        self.device, self.products = device, len(found.products)
        self.instruction, self.dtype = usable(found.products[0], device, group.tf32)[0]
        self.epilogue = point_operations(group) + 2
        """Operations on each result."""
        self.stores = len(group.plain_writes)
        """The results that are stored whole."""
        self.is_scaled = bool(found.scales)
        self.has_partials = group.partials is not None
        self.output_itemsize = accesses(group)[0].dtype.itemsize
        self.results, self.bytes = points(group.axes), traffic(group)

    @property
    def promotes(self) -> bool:
        """Whether short sums are added to the total on the vector unit, as float8's are."""
        return self.is_scaled or (self.dtype.is_float and self.dtype.bits == 8)

    def _mending(self, s: Schedule, layout: ProductLayout) -> float:
        """To write part of a sector takes a read, where the cache does not hold the result."""
        if self.results * self.output_itemsize <= self.device.cache_bytes:
            return 0
        size = LONE_RUN / layout.lone_run if layout.lone_run else 0
        if not size and layout.store_dim is not None and not layout.is_store_aligned:
            box, side = ((s.row_box, s.m), (s.col_box, s.n))[layout.store_dim]
            size = RAGGED_RUN / max(box[-1] if box else side, 16)
        return size * self.results * self.stores / self.device.bandwidth

    def passes(self, s: Schedule, layout: ProductLayout) -> float:
        """The time of the pre-passes, of the merge of a split, and of stores' ragged ends."""
        copies = [
            sum(feed.copied for feed in layout.feeds if not feed.is_packed_once),
            4 * s.split * self.results * (s.split > 1),
        ]
        return self._mending(s, layout) + sum(
            COPY_START * LATENCY + COPY_PASSES * size / self.device.bandwidth
            for size in copies
            if size
        )
