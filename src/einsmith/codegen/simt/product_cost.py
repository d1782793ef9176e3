"""The cost model of matrix products on register tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass

from einsmith.codegen.gpu.machine import LATENCY, MOST_REGISTERS, clock, resident_blocks, tiles
from einsmith.codegen.simt.layout import thread_grid
from einsmith.codegen.simt.limits import most_warps, shared_limit
from einsmith.devices.device import Device
from einsmith.ir.dtypes import DType

_LANES = 128
"""The thread-instructions that a multiprocessor issues in a cycle."""
_SHARED_LOAD = 2.0
"""The cost of one word from shared memory, in FMAs, when that is the bottleneck."""
_STEP = 24
"""A thread's overhead for each loop iteration and its barrier, in instructions."""
_STALLS = 1.2
"""The ratio of an H100's measured time to the modelled one."""
_BUSY_THREADS = 384
"""The resident threads that a multiprocessor needs to hide instruction latency."""


@dataclass(frozen=True)
class Tiling:
    """The cost of products in `dtype` for a block of `warps`, in instructions per thread."""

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
        """The time of a grid whose threads each issue `work` instructions and stall `waits`
        times."""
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
    """The warp counts that give each thread from 4 to 128 elements of a tile, or the nearest."""
    counts = (points // (share * device.warp) for share in (4, 16, 32, 64, 128))
    return sorted({min(max(count, 1), 16, most_warps(device)) for count in counts})
