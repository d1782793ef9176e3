"""The `webgpu` back end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from einsmith.backends.driver import Builder, Driver
from einsmith.backends.portable import PortableBackend
from einsmith.backends.webgpu.compile import WgslBuilder
from einsmith.backends.webgpu.detect import adapter_at, profile_of
from einsmith.backends.webgpu.driver import WebGpuDriver
from einsmith.devices.device import Device

if TYPE_CHECKING:
    from einsmith.codegen.emitter import Emitter


class WebGpuBackend(PortableBackend):
    name = "webgpu"

    def families(self, device: Device) -> Sequence[Emitter]:
        from einsmith.codegen.simt.emitter import simt_emitter
        from einsmith.codegen.simt.wgsl import wgsl
        from einsmith.codegen.simt.wgsl_int64 import standard_wgsl

        has_int64 = "int64" in device.types and "int64" not in device.refused
        return [simt_emitter(wgsl(device) if has_int64 else standard_wgsl(device))]

    def builders(self, device: Device) -> Mapping[str, Builder]:
        return {"wgsl": WgslBuilder()}

    def open(self, index: int) -> Driver:
        adapter = adapter_at(index)
        return WebGpuDriver(adapter, profile_of(adapter))
