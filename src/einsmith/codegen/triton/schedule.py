"""Triton's schedule options."""

from dataclasses import dataclass

from einsmith.codegen.gpu.schedule import TmaSchedule


@dataclass(frozen=True)
class TritonSchedule(TmaSchedule):
    """`warps` and `stages` are Triton's `num_warps` and `num_stages`."""
