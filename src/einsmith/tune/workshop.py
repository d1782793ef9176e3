"""Generating and building candidates, on every core."""

from __future__ import annotations

import queue
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.ir.program import Program
from einsmith.providers.suppliers import AnyConfig, Suppliers
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.build import build_artifact
from einsmith.runtime.store import Store, default_store
from einsmith.targets.compiler import Compiler
from einsmith.targets.config import Config
from einsmith.targets.source import Blueprint, Source
from einsmith.tune.workers import Host, Local, Remote


@dataclass(frozen=True)
class Build:
    """Without an artifact or an error, an earlier candidate had the same source."""

    config: AnyConfig
    artifact: Artifact | None = None
    error: Exception | None = None
    estimate: float | None = None
    seconds: float = 0.0

    @property
    def does_not_fit(self) -> bool:
        """The config is not one for this program, so it was never a candidate."""
        return isinstance(self.error, ProgramError)


class Smith:
    """What a building process hosts."""

    def __init__(self, program: Program, device: Device, providers: Sequence[str]) -> None:
        self._device = device
        self._suppliers = Suppliers(Compiler(program, device), providers)

    def generate(self, config: AnyConfig) -> tuple[Blueprint, float | None]:
        blueprint, compiler = self._suppliers.generate(config), self._suppliers.compiler
        return blueprint, compiler.estimate(config) if isinstance(config, Config) else None

    def build(self, blueprint: Blueprint, config: str, folder: Path) -> Artifact:
        return build_artifact(blueprint, self._device, Store(folder), config)


class Workshop:
    """Candidates' binaries go to a folder that is deleted afterwards, since most of them lose."""

    def __init__(self, suppliers: Suppliers, width: int, in_process: bool) -> None:
        compiler = suppliers.compiler
        factory = partial(Smith, compiler.program, compiler.device, suppliers.allowed)
        self.width = width
        self._hosts: Sequence[Host] = [
            Local(factory) if in_process else Remote(factory, "build") for _ in range(width)
        ]
        self._free: queue.LifoQueue[Host] = queue.LifoQueue()
        for host in self._hosts:
            self._free.put(host)
        self._threads = ThreadPoolExecutor(width, "einsmith-build")
        self._folder = tempfile.TemporaryDirectory("", "einsmith-", ignore_cleanup_errors=True)
        self._seen: set[tuple[Source, ...]] = set()
        self._lock = threading.Lock()

    def submit(self, config: AnyConfig, limit: float, keep: bool = False) -> Future[Build]:
        """With `keep` it uses the store, and is built even if its source has been seen."""
        return self._threads.submit(self._build, config, limit, keep)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for host in self._hosts:
            host.close()
        self._threads.shutdown()
        self._folder.cleanup()

    def _build(self, config: AnyConfig, limit: float, keep: bool) -> Build:
        host = self._free.get()
        began, estimate = time.monotonic(), None
        try:
            host.open()
            began = time.monotonic()
            blueprint, estimate = self._generate(host, config, limit)
            with self._lock:
                if blueprint.launches in self._seen and not keep:
                    return Build(config)
                self._seen.add(blueprint.launches)
            folder = default_store().folder if keep else Path(self._folder.name)
            artifact = host.ask("build", blueprint, config.to_text(), folder, limit=limit)
            return Build(config, artifact, None, estimate, time.monotonic() - began)
        except Exception as error:
            return Build(config, None, error, estimate, time.monotonic() - began)
        finally:
            self._free.put(host)

    def _generate(
        self, host: Host, config: AnyConfig, limit: float
    ) -> tuple[Blueprint, float | None]:
        generated: tuple[Blueprint, float | None] = host.ask("generate", config, limit=limit)
        return generated
