"""What the GPU cost models share: occupancy, latencies, and the sizes worth trying."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from einsmith.codegen.gpu.schedule import GpuScheduleT
from einsmith.devices.device import Device
from einsmith.ir.expr import ceil_pow2

LAUNCH = 1.5e-6
LATENCY = 0.7e-6
"""Of a load from main memory, under load."""
MOST_REGISTERS = 255
_MOST_THREADS = 2048
_MOST_BLOCKS = 32


def powers(low: int, high: int, size: int) -> list[int]:
    """The powers of two from `low` to `high`, up to the first that covers `size`."""
    top = max(low, min(high, ceil_pow2(size)))
    return [1 << shift for shift in range(low.bit_length() - 1, top.bit_length())]


def tiles(size: int, side: int) -> int:
    return max(-(-size // side), 1)


def clock(device: Device) -> float:
    """Cycles a second, as if a multiprocessor had 128 FMA lanes."""
    return device.peak("float32") / (2 * 128 * device.units)


def resident_blocks(device: Device, warps: int, registers: float, shared: float) -> int:
    """How many such blocks fit on one multiprocessor."""
    threads = warps * device.warp
    if threads > device.max_threads:
        return 0
    by_registers = device.registers // (threads * min(registers, MOST_REGISTERS))
    by_memory = (device.local_bytes + 1024) // (shared + 1024)
    return int(min(_MOST_THREADS // threads, _MOST_BLOCKS, by_registers, by_memory))


def scaled(schedule: GpuScheduleT, *fields: str) -> Iterator[GpuScheduleT]:
    """The schedule with each field doubled, and halved."""
    for field in fields:
        value = getattr(schedule, field)
        for other in (value * 2, value // 2):
            if other >= 1:
                yield replace(schedule, **{field: other})
