"""What a report says of one of a graph's programs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from einsmith.compiler.config import Config
from einsmith.ir.printer import print_program
from einsmith.kernel_cache.building import BuildJob
from einsmith.providers.selection import Providers, read_config
from einsmith.text import Listing


class KernelDetails:
    """Plans the program again when it is first asked, since most reports are never read."""

    def __init__(self, job: BuildJob) -> None:
        self.job = job

    @cached_property
    def providers(self) -> Providers:
        return self.job.provider_set()


@dataclass(frozen=True)
class KernelSummary:
    """One program, which equal layers share. Times are in seconds, for one use."""

    title: str
    uses: int
    launches: int
    provider: str
    """`generated`, or `aten` where the vendor library does its product."""
    config: str
    seconds: float | None
    """The measured time, where it has been tuned."""
    _details: KernelDetails = field(repr=False, compare=False)

    @property
    def program(self) -> str:
        return Listing(print_program(self._details.job.program))

    @property
    def source(self) -> str:
        module = self._details.providers.generate(read_config(self.config))
        return Listing("\n\n".join(launch.text for launch in module.launches))

    @property
    def estimate(self) -> float | None:
        """The cost model's time. It has none for a vendor library."""
        config = read_config(self.config)
        compiler = self._details.providers.compiler
        return compiler.estimate(config) * compiler.copies if isinstance(config, Config) else None

    @property
    def roofline(self) -> float:
        """The least time that the device's arithmetic and memory allow."""
        compiler = self._details.providers.compiler
        return compiler.roofline * compiler.copies

    @property
    def spills(self) -> int:
        """The most bytes of registers that a GPU's thread spills. It builds what is not built."""
        job = replace(self._details.job, pinned=self.config)
        kernels = job.build(self._details.providers).kernels
        return max((int(binary.facts.get("spills", 0)) for _, binary in kernels), default=0)

    def explain(self) -> str:
        """As `op.explain`: what is fused, what is stored, and each kernel's schedule."""
        return Listing(self._details.providers.explain(read_config(self.config)))
