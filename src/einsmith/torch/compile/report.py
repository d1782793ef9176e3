"""What became of the graphs that were compiled."""

from __future__ import annotations

from dataclasses import dataclass, field

from einsmith.graph.report import KernelSummary
from einsmith.text import Shown
from einsmith.torch.eager.sessions import Counts
from einsmith.tune.report import duration


@dataclass(eq=False)
class Report(Shown):
    """Pass one as `options={"report": report}`. It counts the operators in graphs, not runs."""

    graphs: int = 0
    served: Counts = field(default_factory=Counts)
    fallbacks: Counts = field(default_factory=Counts)
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each operator among `fallbacks` runs in ATen."""
    kernels: list[KernelSummary] = field(default_factory=list)
    absent: str | None = None
    """The target, where the kernels were generated for a device that did not run them."""

    @property
    def share(self) -> float:
        """Of the operators that compute, those that were lowered. Views are in neither count."""
        total = self.served.total() + self.fallbacks.total()
        return self.served.total() / total if total else 1.0

    def __str__(self) -> str:
        launches = sum(kernel.uses * kernel.launches for kernel in self.kernels)
        lines = [
            f"{self.graphs} graph(s): {self.served.total()} operators lowered ({self.share:.0%})"
            f" to {len(self.kernels)} distinct programs, in {launches} launches"
        ]
        if self.absent:
            lines.append(f"For {self.absent}, where nothing ran. Estimate and roofline of one use:")
        for kernel in self.kernels:
            time = duration(kernel.seconds) if kernel.seconds else "untuned"
            if self.absent:
                estimate = duration(kernel.estimate) if kernel.estimate else "unknown"
                time = f"{estimate:>9} {duration(kernel.roofline):>9}"
            lines.append(f"{kernel.uses:4} x {time:>9}  {kernel.provider:9}  {kernel.title}")
        for name, count in self.fallbacks.most_common():
            lines.append(f"{count:4} x in ATen    {name}: {self.reasons[name]}")
        return "\n".join(lines)
