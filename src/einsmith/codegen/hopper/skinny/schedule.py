"""The skinny emitter's schedule options."""

from dataclasses import dataclass

from einsmith.codegen.gpu.schedule import PipelinedSchedule


@dataclass(frozen=True)
class SkinnySchedule(PipelinedSchedule):
    """The `warps` share out a tile's depth. With two `stages`, each loads one step ahead."""
