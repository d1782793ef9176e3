"""What became of the graphs that were compiled."""

from __future__ import annotations

from dataclasses import dataclass, field

from einsmith.torch.eager.sessions import Counts
from einsmith.tune.report import duration


@dataclass(frozen=True)
class KernelSummary:
    """One program, which equal layers share."""

    title: str
    uses: int
    launches: int
    provider: str
    """`generated`, or `aten` where the vendor library does its product."""
    config: str
    seconds: float | None
    """One use's time, where it has been tuned."""


@dataclass(eq=False)
class Report:
    """Pass one as `options={"report": report}`. It counts the operators in graphs, not runs."""

    graphs: int = 0
    served: Counts = field(default_factory=Counts)
    fallbacks: Counts = field(default_factory=Counts)
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each operator among `fallbacks` runs in ATen."""
    kernels: list[KernelSummary] = field(default_factory=list)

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
        for kernel in self.kernels:
            time = duration(kernel.seconds) if kernel.seconds else "untuned"
            lines.append(f"{kernel.uses:4} x {time:>9}  {kernel.provider:9}  {kernel.title}")
        for name, count in self.fallbacks.most_common():
            lines.append(f"{count:4} x in ATen    {name}: {self.reasons[name]}")
        return "\n".join(lines)
