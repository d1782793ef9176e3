"""The `sycl` back end, which gives source for a program of the user's to build."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from einsmith.backends.portable import SourceBackend
from einsmith.devices.device import Device

if TYPE_CHECKING:
    from einsmith.codegen.emitter import Emitter


class SyclBackend(SourceBackend):
    name = "sycl"
    instead = "opencl"

    def families(self, device: Device) -> Sequence[Emitter]:
        from einsmith.codegen.simt.emitter import simt_emitter
        from einsmith.codegen.simt.sycl import sycl

        return [simt_emitter(sycl(device))]
