"""Triton's schedule options."""

from dataclasses import dataclass

from einsmith.codegen.gpu.schedule import TmaSchedule


@dataclass(frozen=True)
class TritonSchedule(TmaSchedule):
    """`warps` and `stages` are Triton's `num_warps` and `num_stages`."""

    def option_problem(self) -> str:
        if self.skeleton == "contract" and self.k < 16:
            return "a product's tile must be at least 16 each way"
        if self.skeleton == "chunked" and self.stores_boxes:
            return "a chunked kernel may store a result twice, and TMA would not keep the order"
        return super().option_problem()
