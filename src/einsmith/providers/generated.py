"""The provider of our own kernels. The names of its emitters stand for parts of it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from einsmith.codegen.emitter import GENERATED
from einsmith.codegen.source import SourceModule
from einsmith.compiler.config import Config
from einsmith.providers.provider import Provider

_MOST_RIVALS = 8


class GeneratedProvider(Provider[Config]):
    name = GENERATED

    @staticmethod
    def read(fields: dict[str, Any]) -> Config:
        return Config.from_fields(fields)

    def refusal(self, name: str) -> str | None:
        if any(emitter.answers_to(name) for emitter in self.compiler.emitters.values()):
            return None
        return f"it makes no kernels for the target {self.compiler.device.target}"

    def configs(self) -> list[Config]:
        """Only the default: the tuner searches the schedule spaces for the others."""
        return [self.compiler.default()]

    def generate(self, config: Config) -> SourceModule:
        return self.compiler.generate(config)

    def explain(self, config: Config) -> str:
        return self.compiler.explain(config)

    def label(self, config: Config | None = None) -> str | None:
        """The first allowed name that covers all of the config's kernels, or else any kernel."""
        names = [name for name in self.allowed if not self.refusal(name)]
        emitters = [self.compiler.emitter(each) for each in config.schedules] if config else []
        covering = [name for name in names if all(each.answers_to(name) for each in emitters)]
        return next(iter(covering or names), None)

    def fallbacks(self, default: Config) -> Iterator[Config]:
        """The default's nearest rivals, and then another emitter's."""
        compiler = self.compiler
        near = (compiler.apply(default, move) for move in compiler.ranked(default))
        return filter(None, (*islice(near, _MOST_RIVALS), *compiler.last_resorts()))

    def estimate(self, config: Config) -> float:
        return self.compiler.estimate(config)
