"""The `rocm` back end."""

from __future__ import annotations

from collections.abc import Mapping

from einsmith.devices.device import Device
from einsmith.devices.profiles import architectures
from einsmith.errors import TargetError
from einsmith.targets.backend import Backend
from einsmith.targets.driver import Builder


class RocmBackend(Backend):
    name = "rocm"

    def detect(self, index: int) -> Device:
        choices = ", ".join(f"rocm:{name}" for name in architectures(self.name))
        raise TargetError(f"rocm kernels can be built but not run, so name one of {choices}")

    def builders(self, device: Device) -> Mapping[str, Builder]:
        from einsmith.targets.cuda.build import TritonBuilder

        return {"triton": TritonBuilder()}
