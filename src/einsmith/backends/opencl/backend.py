"""The `opencl` back end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from einsmith.backends.driver import Builder, Driver
from einsmith.backends.opencl.compile import OpenClBuilder
from einsmith.backends.opencl.detect import handle_at, profile_of
from einsmith.backends.opencl.driver import OpenClDriver
from einsmith.backends.portable import PortableBackend
from einsmith.devices.device import Device

if TYPE_CHECKING:
    from einsmith.codegen.emitter import Emitter


class OpenClBackend(PortableBackend):
    name = "opencl"

    def families(self, device: Device) -> Sequence[Emitter]:
        from einsmith.codegen.simt.dialects import opencl
        from einsmith.codegen.simt.emitter import simt_emitter

        return [simt_emitter(opencl(device))]

    def builders(self, device: Device) -> Mapping[str, Builder]:
        return {"opencl": OpenClBuilder()}

    def open(self, index: int) -> Driver:
        handle = handle_at(index)
        return OpenClDriver(handle, profile_of(handle))
