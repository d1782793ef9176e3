"""The `cpu` back end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from einsmith.backends.backend import Backend, cannot_run
from einsmith.backends.driver import Builder, Driver
from einsmith.devices.device import Device

if TYPE_CHECKING:
    from einsmith.codegen.emitter import Emitter


class CpuBackend(Backend):
    name = "cpu"

    def detect(self, index: int) -> Device:
        from einsmith.backends.cpu.detect import host_device

        return host_device()

    def families(self, device: Device) -> Sequence[Emitter]:
        from einsmith.codegen.cpu.emit import emit
        from einsmith.codegen.cpu.schedule import CpuSchedule
        from einsmith.codegen.cpu.space import space_for
        from einsmith.codegen.cpu.space.bands import band_space_for
        from einsmith.codegen.emitter import GENERATED, Emitter

        return [
            Emitter(
                "", GENERATED, "c", CpuSchedule, space_for, emit, bundle_space_for=band_space_for
            )
        ]

    def builders(self, device: Device) -> Mapping[str, Builder]:
        from einsmith.backends.cpu.build import CBuilder

        return {"c": CBuilder()}

    def open(self, index: int) -> Driver:
        from einsmith.backends.cpu.driver import CpuDriver

        return CpuDriver()

    def require_runnable(self, made_for: Device, present: Device) -> None:
        if missing := [name for name in made_for.features if name not in present.features]:
            raise cannot_run(made_for, present, f"lacks {', '.join(missing)}")
