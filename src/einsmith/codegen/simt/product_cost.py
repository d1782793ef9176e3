"""The time of products on register tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass

from einsmith.codegen.gpu.machine import LATENCY, MOST_REGISTERS, clock, resident_blocks, tiles
from einsmith.codegen.simt.layout import thread_grid
from einsmith.codegen.simt.limits import most_warps, shared_limit
from einsmith.devices.device import Device
from einsmith.ir.dtypes import DType

_LANES = 128
"""Instructions of single threads that a multiprocessor issues in a cycle."""
_SHARED_LOAD = 2.0
"""What reading one word from shared memory costs, in FMAs, once it is what holds a block up."""
_STEP = 24
"""A thread's instructions for each turn of a loop, and its barrier."""
_STALLS = 1.2
"""An H100's measured time over the count of instructions and waits."""
_BUSY_THREADS = 384
"""With fewer on a multiprocessor, it waits for their results."""


@dataclass(frozen=True)
class Tiling:
    """How a block of `warps` does products in `dtype`. Counts are of one thread's instructions."""

    device: Device
    dtype: DType
    warps: int

    @property
    def threads(self) -> int:
        return self.warps * self.device.warp

    def multiplying(self, m: int, n: int, k: int, products: int = 1) -> float:
        down, across = thread_grid(m, n, self.threads)
        rows, cols = m / down, n / across * products
        slowness = self.device.peak("float32") / self.device.peak(self.dtype.label)
        words = self.dtype.itemsize // 4
        loads = words * (max(rows / 4, 1) + max(cols / 4, 1))
        issued = rows * cols * max(slowness, words) + loads
        return k * math.hypot(issued, 0.5 * _SHARED_LOAD * words * (rows + cols) + loads) + _STEP

    def seconds(self, blocks: int, work: float, waits: float, registers: int, shared: int) -> float:
        """For blocks whose threads each issue `work` instructions and wait `waits` times."""
        device = self.device
        resident = resident_blocks(device, self.warps, registers, shared)
        if not resident or shared > shared_limit(device) or self.warps > most_warps(device):
            return math.inf
        turns = tiles(blocks, device.units)
        together = min(resident, turns)
        idle = max(_BUSY_THREADS / (together * self.threads), 1) ** 0.4
        issuing = turns * work * self.threads / _LANES / clock(device) * idle
        waiting = tiles(turns, together) * waits * LATENCY
        return _STALLS * math.hypot(issuing, waiting) * max(registers / MOST_REGISTERS, 1) ** 4


def warp_counts(points: int, device: Device) -> list[int]:
    """Those that leave each thread from 4 to 128 of a tile's points, or the nearest."""
    counts = (points // (share * device.warp) for share in (4, 16, 32, 64, 128))
    return sorted({min(max(count, 1), 16, most_warps(device)) for count in counts})
