"""One program on one device. Each stage is reached only when it is asked for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

from einsmith.backends.driver import LoadError
from einsmith.codegen.source import SourceModule
from einsmith.ir.program import Program
from einsmith.kernel_cache.context import BuildContext
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.codec import key_of
from einsmith.runtime.executable import Executable, load
from einsmith.runtime.locks import slow_property
from einsmith.store.records import Record
from einsmith.store.store import default_store

if TYPE_CHECKING:
    from einsmith.compiler.pipeline import Compiler
    from einsmith.kernel_cache.building import BuildJob
    from einsmith.providers.provider import AnyConfig
    from einsmith.providers.selection import Providers


class CachedKernel(ABC):
    """Its artifact comes from the store, which needs no compiler, or is built and put there."""

    def __init__(
        self,
        context: BuildContext,
        record: Record | None = None,
        borrowed: bool = False,
        pinned: str | None = None,
    ) -> None:
        self.context, self.record, self._pinned = context, record, pinned
        self.borrowed = borrowed
        """Whether `record` was tuned for other sizes, and so is only a place to start."""

    @property
    @abstractmethod
    def program(self) -> Program: ...

    @property
    @abstractmethod
    def identity(self) -> object:
        """JSON values that decide the program, under one version of the compiler."""

    def use_record(self, record: Record | None) -> None:
        """Forgets what was built for another."""
        self.record = record
        for stage in ("key", "stored", "artifact", "executable"):
            vars(self).pop(stage, None)

    @cached_property
    def key(self) -> str:
        """The artifact's name in the store."""
        context = self.context
        return key_of(
            self.identity,
            context.recorded,
            [self._pinned, self.record and self.record.config, self.borrowed],
            [repr(context.device), context.stamp],
        )

    @cached_property
    def stored(self) -> Artifact | None:
        return default_store().artifact(self.key)

    @property
    def built(self) -> Artifact | None:
        """The artifact, where that takes no build."""
        return vars(self).get("artifact") or self.stored

    @property
    def job(self) -> BuildJob:
        from einsmith.kernel_cache.building import BuildJob

        context, tuned = self.context, self.record.config if self.record else None
        return BuildJob(
            self.program, context.device, context.providers, self._pinned, tuned, self.borrowed
        )

    @cached_property
    def provider_set(self) -> Providers:
        return self.job.provider_set()

    @property
    def compiler(self) -> Compiler:
        return self.provider_set.compiler

    @property
    def plan(self) -> tuple[AnyConfig, SourceModule]:
        """The config in use, and its kernels. It builds nothing."""
        from einsmith.providers.selection import read_config

        if artifact := self.built:
            launches = tuple(source for source, _ in artifact.kernels)
            return read_config(artifact.config), SourceModule(self.program, launches)
        return next(self.job.candidates(self.provider_set))

    @slow_property
    def artifact(self) -> Artifact:
        return self.stored or self.keep(self._build())

    @slow_property
    def executable(self) -> Executable:
        """Where the driver refuses the artifact, the next candidate that it loads replaces it."""
        loading = partial(load, driver=self.context.driver)
        with suppress(LoadError):
            return loading(self.artifact)
        return loading(self.keep(self.job.build(load=loading)))

    def keep(self, artifact: Artifact) -> Artifact:
        """Takes what `job` has built."""
        default_store().put_artifact(self.key, artifact)
        vars(self)["artifact"] = artifact
        return artifact

    def _build(self) -> Artifact:
        return self.job.build(vars(self).get("provider_set"))  # a build alone keeps no compiler
