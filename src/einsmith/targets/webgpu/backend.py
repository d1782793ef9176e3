"""The `webgpu` back end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from einsmith.devices.device import Device
from einsmith.targets.driver import Builder, Driver
from einsmith.targets.portable import PortableBackend
from einsmith.targets.webgpu.compile import WgslBuilder
from einsmith.targets.webgpu.detect import adapter_at, profile_of
from einsmith.targets.webgpu.driver import WebGpuDriver

if TYPE_CHECKING:
    from einsmith.targets.family import Family


class WebGpuBackend(PortableBackend):
    name = "webgpu"

    def families(self, device: Device) -> Sequence[Family]:
        from einsmith.targets.simt.family import simt_family
        from einsmith.targets.simt.wgsl import wgsl

        return [simt_family(wgsl(device))]

    def builders(self, device: Device) -> Mapping[str, Builder]:
        return {"wgsl": WgslBuilder()}

    def open(self, index: int) -> Driver:
        adapter = adapter_at(index)
        return WebGpuDriver(adapter, profile_of(adapter))
