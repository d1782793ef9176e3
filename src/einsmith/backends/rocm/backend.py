"""The `rocm` back end."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from einsmith.backends.backend import Backend
from einsmith.backends.driver import Builder, Driver
from einsmith.codegen.source import HOSTED_LANGUAGE
from einsmith.devices.device import Device

if TYPE_CHECKING:
    from einsmith.codegen.emitter import Emitter

_BEFORE_TRITON = re.compile(r"gfx90[0-79c]")


class RocmBackend(Backend):
    name = "rocm"

    def families(self, device: Device) -> Sequence[Emitter]:
        from einsmith.codegen.simt.dialects import hip
        from einsmith.codegen.simt.emitter import simt_emitter

        triton = () if _BEFORE_TRITON.fullmatch(device.arch) else super().families(device)
        return [*triton, simt_emitter(hip(device))]

    def builders(self, device: Device) -> Mapping[str, Builder]:
        from einsmith.backends.cuda.build import TritonBuilder
        from einsmith.backends.rocm.build import HipBuilder
        from einsmith.backends.rocm.ck import CkBuilder

        return {"triton": TritonBuilder(), "hip": HipBuilder(), HOSTED_LANGUAGE: CkBuilder()}

    def open(self, index: int) -> Driver:
        from einsmith.backends.rocm.driver import RocmDriver

        return RocmDriver(index)
