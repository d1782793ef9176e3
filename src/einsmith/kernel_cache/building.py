"""Choosing a program's config and building it, here or in a worker."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from einsmith.codegen.source import SourceModule
from einsmith.compiler.build import build_first
from einsmith.compiler.pipeline import Compiler
from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.ir.program import Program
from einsmith.providers.provider import AnyConfig
from einsmith.providers.selection import Providers, read_config
from einsmith.runtime.artifact import Artifact
from einsmith.store.store import default_store

_BORROWED_MARGIN = 1.3
"""How much slower than the default the cost model may think another shape's winner."""


@dataclass(frozen=True)
class BuildJob:
    program: Program
    device: Device
    providers: tuple[str, ...]
    pinned: str | None = None
    """A config that must be used."""
    tuned: str | None = None
    """A config to prefer to the default."""
    is_borrowed: bool = False
    """Whether `tuned` won at other sizes, and so counts only if the cost model likes it here."""
    copies: int = 1
    """How many sets of tensors one call runs the program on."""

    def provider_set(self) -> Providers:
        compiler = Compiler(self.program, self.device, self.providers, self.copies)
        return Providers(compiler, self.providers)

    def candidates(self, provider_set: Providers) -> Iterator[tuple[AnyConfig, SourceModule]]:
        """The best config first; then others, in case a build exceeds the device."""
        if self.pinned is not None:
            config = read_config(self.pinned)
            yield config, provider_set.generate(config)
            return
        if self.tuned is not None:
            with suppress(ProgramError):
                config = read_config(self.tuned)
                source_module = provider_set.generate(config)
                if not self.is_borrowed or _is_promising(provider_set, config):
                    yield config, source_module
        yield from provider_set.defaults()

    def build(
        self,
        provider_set: Providers | None = None,
        load: Callable[[Artifact], object] | None = None,
    ) -> Artifact:
        candidates = self.candidates(provider_set or self.provider_set())
        plans = ((config.to_text(), source_module) for config, source_module in candidates)
        return build_first(plans, self.device, default_store(), load)


def _is_promising(provider_set: Providers, config: AnyConfig) -> bool:
    if (seconds := provider_set.estimate(config)) is None:
        return True  # a library chooses its own kernels for each size
    compiler = provider_set.compiler
    return seconds <= _BORROWED_MARGIN * compiler.estimate(compiler.default())
