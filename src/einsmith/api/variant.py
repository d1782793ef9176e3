"""A program for one signature on one device. Each stage is reached only when it is asked for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from einsmith.api.options import Options
from einsmith.backends.registry import driver_for
from einsmith.codegen.source import SourceModule
from einsmith.compiler.build import build_first, compiler_stamp
from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.ir.program import Program
from einsmith.language.parse import Parsed
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.codec import dump_signature, key_of
from einsmith.runtime.executable import Executable, load
from einsmith.runtime.layout import ALIGNMENT, Sizes, value_of
from einsmith.runtime.locks import slow_property
from einsmith.runtime.signature import SCALAR_KINDS, Signature
from einsmith.store.records import Record
from einsmith.store.store import DiskStore, default_store

if TYPE_CHECKING:
    from einsmith.compiler.pipeline import Compiler
    from einsmith.providers.selection import AnyConfig, Providers

_BORROWED_MARGIN = 1.3
"""How much slower than the default the cost model may think another shape's winner."""


@dataclass(frozen=True)
class Site:
    """A program with its options, on one device."""

    parsed: Parsed
    options: Options
    target: str
    index: int
    device: Device

    @property
    def store(self) -> DiskStore:
        return default_store()

    @cached_property
    def stamp(self) -> str:
        return compiler_stamp(self.device)

    def bind(self, signature: Signature) -> Program:
        from einsmith.language.bind import bind

        return bind(
            self.parsed,
            {tensor.name: tensor for tensor in signature.inputs},
            {
                n: SCALAR_KINDS[kind] if isinstance(kind, str) else kind
                for n, kind in signature.scalars
            },
            {tensor.name: tensor for tensor in signature.given},
            tf32=self.options.tf32,
            deterministic=self.options.deterministic,
        )


@dataclass(frozen=True, eq=False)
class Variant:
    site: Site
    signature: Signature
    record: Record | None = None
    borrowed: bool = False
    """Whether `record` was tuned for other sizes, and so is only a place to start."""

    def sizes(self, call: Signature) -> Sizes | None:
        """The symbols' values where this variant can serve `call`."""
        sizes = self.signature.match(call)
        if sizes is None:
            return None
        for ours, theirs in zip(self.signature.tensors, call.tensors, strict=True):
            if ours.alignment < ALIGNMENT == theirs.alignment and 0 not in theirs.shape:
                return None  # it would run, but an aligned array deserves better
        assumptions = (self._stored or self.program).assumptions
        return sizes if all(value_of(condition, sizes) for condition in assumptions) else None

    @cached_property
    def program(self) -> Program:
        return self.site.bind(self.signature)

    @cached_property
    def compiler(self) -> Compiler:
        from einsmith.compiler.pipeline import Compiler

        return Compiler(self.program, self.site.device, self.site.options.providers)

    @cached_property
    def provider_set(self) -> Providers:
        from einsmith.providers.selection import Providers

        return Providers(self.compiler, self.site.options.providers)

    @property
    def plan(self) -> tuple[AnyConfig, SourceModule]:
        """The configuration in use, and its kernels."""
        from einsmith.providers.selection import read_config

        if artifact := vars(self).get("artifact", self._stored):
            launches = tuple(source for source, _ in artifact.kernels)
            return read_config(artifact.config), SourceModule(self.program, launches)
        return next(self._plans())

    @slow_property
    def artifact(self) -> Artifact:
        if self._stored:
            return self._stored
        plans = ((config.to_text(), source_module) for config, source_module in self._plans())
        artifact = build_first(plans, self.site.device, self.site.store)
        self.site.store.put_artifact(self._key, artifact)
        return artifact

    @slow_property
    def executable(self) -> Executable:
        driver = driver_for(self.site.target, self.site.index)
        return load(self.artifact, driver)

    @cached_property
    def _key(self) -> str:
        site, parsed = self.site, self.site.parsed
        return key_of(
            [parsed.text, parsed.dialect, parsed.listed, parsed.outputs],
            dump_signature(self.signature),
            site.options.recorded,
            [site.options.config, self.record and self.record.config, self.borrowed],
            [repr(site.device), site.stamp],
        )

    @cached_property
    def _stored(self) -> Artifact | None:
        return self.site.store.artifact(self._key)

    def _plans(self) -> Iterator[tuple[AnyConfig, SourceModule]]:
        """The best configuration first; then others, in case a build exceeds the device."""
        from einsmith.providers.selection import read_config

        provider_set, pinned = self.provider_set, self.site.options.config
        if pinned is not None:
            config = read_config(pinned)
            yield config, provider_set.generate(config)
            return
        if self.record:
            with suppress(ProgramError):
                config = read_config(self.record.config)
                source_module = provider_set.generate(config)
                if not self.borrowed or self._is_promising(config):
                    yield config, source_module
        yield from provider_set.defaults()

    def _is_promising(self, config: AnyConfig) -> bool:
        from einsmith.compiler.config import Config

        if not isinstance(config, Config):
            return True  # the library chooses its own kernels for each size
        compiler = self.compiler
        return compiler.estimate(config) <= _BORROWED_MARGIN * compiler.estimate(compiler.default())


def distance(signature: Signature, call: Signature) -> float:
    """How far the sizes of a call's inputs are from those that `signature` was made for."""
    hints = signature.hints
    return sum(
        abs(math.log((value_of(ours, hints) + 1) / (value_of(theirs, {}) + 1)))
        for tensor, other in zip(signature.inputs, call.inputs, strict=True)
        for ours, theirs in zip(tensor.shape, other.shape, strict=True)
    )
