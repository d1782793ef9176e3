"""What a run is asked to do."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    target: str
    scale: str
    names: list[str]
    """Workloads or groups; none means all."""
    tune: float
    """Seconds for each row. With none, a row runs its record if it has one, else the default."""
    retune: list[str]
    """The rows that are tuned; none means all."""
    records: str | None
    compile: bool
    """Whether `torch.compile` is timed."""
    aten: bool
    """Whether each row is also timed with the vendor library allowed."""
    providers: str | None = None
    """Who may supply our kernels, if not every emitter."""

    @property
    def is_portable(self) -> bool:
        """Whether our kernels run through an API that PyTorch does not speak."""
        return self.target.partition(":")[0] in ("opencl", "webgpu")

    @property
    def torch_device(self) -> str:
        """Where the peers run. At full size a portable target's are on the same card, by CUDA."""
        is_gpu = self.target.startswith("cuda") and self.target != "cuda:interpreter"
        return "cuda" if is_gpu or (self.is_portable and self.scale == "gpu") else "cpu"
