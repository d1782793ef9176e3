"""What back ends share whose kernels stay source until the device's own driver compiles them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from einsmith.backends.backend import Backend, cannot_run
from einsmith.backends.driver import Binary, Builder, Driver
from einsmith.codegen.resources import require, threads_of
from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.ir.expr import Param, Sym

DETECTED = "auto"
"""The architecture of a device that describes itself."""

T = TypeVar("T")


class PortableBackend(Backend):
    """Code that was made from a profile runs on any device with limits at least as wide."""

    def profile(self, arch: str) -> Device:
        return self.detect(0) if arch == DETECTED else super().profile(arch)

    def require_runnable(self, made_for: Device, present: Device) -> None:
        if made_for.local_bytes > present.local_bytes:
            raise cannot_run(made_for, present, f"has {present.local_bytes} bytes of shared memory")
        if made_for.max_threads > present.max_threads:
            raise cannot_run(made_for, present, f"runs {present.max_threads} threads in a block")
        if missing := [name for name in made_for.features if name not in present.features]:
            raise cannot_run(made_for, present, f"lacks {', '.join(missing)}")


class SourceBackend(Backend):
    """It gives source and exports, in the language of its name, and runs nothing."""

    instead: str
    """The target that runs on the same devices."""

    def detect(self, index: int) -> Device:
        return self.profile("generic")

    def builders(self, device: Device) -> Mapping[str, Builder]:
        return {self.name: _SourceBuilder()}

    def open(self, index: int) -> Driver:
        raise TargetError(
            f"{self.name} gives source and exports, and runs nothing;"
            f" the target {self.instead} runs on the same GPUs"
        )


class _SourceBuilder:
    def toolchain(self, device: Device) -> str:
        return f"source {device.max_buffers}"

    def build(self, source: Source, device: Device) -> Binary:
        buffers = sum(not isinstance(each, Sym | Param) for each in source.arguments)
        require(
            source,
            device,
            "buffers",
            buffers,
            device.max_buffers + 1 if device.max_buffers else buffers,
        )
        return Binary(source.text.encode(), {"threads": threads_of(source, device)})


def handle_of(
    device: Device, found: Callable[[], Sequence[T]], name: Callable[[T], str]
) -> T | None:
    """The API's handle of a detected device. One that a profile describes has none."""
    if device.arch != DETECTED:
        return None
    return next((each for each in found() if name(each) == device.name), None)


def choose(
    found: Sequence[T], describe: Callable[[T], str], wanted: str, index: int, kind: str
) -> T:
    """Device `index` among those whose description holds the text `wanted`."""
    matching = [each for each in found if wanted.casefold() in describe(each).casefold()]
    if 0 <= index < len(matching):
        return matching[index]
    which = f"{kind} device {index}" + (f" with {wanted!r} in its name" if wanted else "")
    raise TargetError(f"there is no {which}; found {'; '.join(map(describe, found))}")
