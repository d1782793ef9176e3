"""The `opencl` back end."""

from __future__ import annotations

from collections.abc import Mapping

from einsmith.devices.device import Device
from einsmith.targets.driver import Builder, Driver
from einsmith.targets.opencl.compile import OpenClBuilder
from einsmith.targets.opencl.detect import handle_at, profile_of
from einsmith.targets.opencl.driver import OpenClDriver
from einsmith.targets.portable import PortableBackend


class OpenClBackend(PortableBackend):
    name = "opencl"

    def builders(self, device: Device) -> Mapping[str, Builder]:
        return {"opencl": OpenClBuilder()}

    def open(self, index: int) -> Driver:
        handle = handle_at(index)
        return OpenClDriver(handle, profile_of(handle))
