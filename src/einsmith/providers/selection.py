"""The providers that an op allows: which of them can serve a program, and their kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from einsmith.codegen.source import SourceModule
from einsmith.compiler.config import config_fields
from einsmith.compiler.pipeline import Compiler
from einsmith.errors import ProgramError, TargetError
from einsmith.providers.aten.provider import AtenProvider
from einsmith.providers.ck.provider import CkProvider
from einsmith.providers.generated import GeneratedProvider
from einsmith.providers.provider import AnyConfig, Provider

PROVIDER_TYPES: tuple[type[Provider[Any]], ...] = (GeneratedProvider, AtenProvider, CkProvider)
"""In order of preference: untuned, the first that can serve runs. A library must win its place."""


def _type_named(name: object) -> type[Provider[Any]]:
    """Our own provider also goes by its emitters' names, and its configs name no provider."""
    return next((each for each in PROVIDER_TYPES if each.name == name), GeneratedProvider)


def without_libraries(names: Sequence[str]) -> tuple[str, ...]:
    """Those of the providers' names that stand for our own kernels."""
    return tuple(name for name in names if _type_named(name) is GeneratedProvider)


def read_config(text: str) -> AnyConfig:
    fields = config_fields(text)
    config: AnyConfig = _type_named(fields.get("provider")).read(fields)
    return config


class Providers:
    def __init__(self, compiler: Compiler, allowed: Sequence[str]) -> None:
        self.compiler = compiler
        self.allowed = tuple(allowed)
        self._providers = {each: each(compiler, allowed) for each in PROVIDER_TYPES}

    def __getitem__(self, name: str) -> Provider[Any]:
        return self._providers[_type_named(name)]

    def refusal(self, name: str) -> str | None:
        """Why a provider steps aside."""
        return self[name].refusal(name)

    def serving(self) -> Iterator[Provider[Any]]:
        """Those that are allowed and can run the program, in order of preference."""
        for provider in self._providers.values():
            if (name := provider.label()) and not provider.refusal(name):
                yield provider

    def require_one(self) -> Provider[Any]:
        """The preferred one."""
        for provider in self.serving():
            return provider
        reasons = "".join(f"\n  {name}: {self.refusal(name)}" for name in self.allowed)
        raise TargetError(
            f"no provider can run this program:{reasons}\n"
            "Add 'generated' to providers, or leave that option out."
        )

    def default(self) -> AnyConfig:
        config: AnyConfig = self.require_one().configs()[0]
        return config

    def defaults(self) -> Iterator[tuple[AnyConfig, SourceModule]]:
        """The default; then, in case its build fails, its provider's fallbacks."""
        default = self.default()
        provider = self[default.provider]
        yield default, provider.generate(default)
        for fallback in provider.fallbacks(default):
            with suppress(ProgramError):
                yield fallback, provider.generate(fallback)

    def provider_of(self, config: AnyConfig) -> str:
        """The name under which the config is allowed. Raises if there is none."""
        if name := self[config.provider].label(config):
            return name
        self.require_one()
        raise ProgramError(
            f"the config is for the provider {config.provider!r},"
            f" and providers allows only {', '.join(self.allowed)}"
        )

    def generate(self, config: AnyConfig) -> SourceModule:
        self.provider_of(config)
        return self[config.provider].generate(config)

    def estimate(self, config: AnyConfig) -> float | None:
        return self[config.provider].estimate(config)

    def explain(self, config: AnyConfig) -> str:
        return f"provider: {self.provider_of(config)}\n{self[config.provider].explain(config)}"
