"""The SIMT emitter's schedule options."""

from dataclasses import dataclass

from einsmith.codegen.gpu.schedule import GpuSchedule


@dataclass(frozen=True)
class SimtSchedule(GpuSchedule):
    """A block has `warps` times the device's `warp` threads."""
