"""The `opencl` back end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from einsmith.devices.device import Device
from einsmith.targets.driver import Builder, Driver
from einsmith.targets.opencl.compile import OpenClBuilder
from einsmith.targets.opencl.detect import handle_at, profile_of
from einsmith.targets.opencl.driver import OpenClDriver
from einsmith.targets.portable import PortableBackend

if TYPE_CHECKING:
    from einsmith.targets.family import Family


class OpenClBackend(PortableBackend):
    name = "opencl"

    def families(self, device: Device) -> Sequence[Family]:
        from einsmith.targets.simt.dialects import opencl
        from einsmith.targets.simt.family import simt_family

        return [simt_family(opencl(device))]

    def builders(self, device: Device) -> Mapping[str, Builder]:
        return {"opencl": OpenClBuilder()}

    def open(self, index: int) -> Driver:
        handle = handle_at(index)
        return OpenClDriver(handle, profile_of(handle))
