"""The `rocm` back end."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from einsmith.devices.device import Device
from einsmith.targets.backend import Backend
from einsmith.targets.driver import Builder, Driver
from einsmith.targets.source import HOSTED_LANGUAGE

if TYPE_CHECKING:
    from einsmith.targets.family import Family

_BEFORE_TRITON = re.compile(r"gfx90[0-79c]")


class RocmBackend(Backend):
    name = "rocm"

    def families(self, device: Device) -> Sequence[Family]:
        from einsmith.targets.simt.dialects import hip
        from einsmith.targets.simt.family import simt_family

        triton = () if _BEFORE_TRITON.fullmatch(device.arch) else super().families(device)
        return [*triton, simt_family(hip(device))]

    def builders(self, device: Device) -> Mapping[str, Builder]:
        from einsmith.targets.cuda.build import TritonBuilder
        from einsmith.targets.rocm.build import HipBuilder
        from einsmith.targets.rocm.ck import CkBuilder

        return {"triton": TritonBuilder(), "hip": HipBuilder(), HOSTED_LANGUAGE: CkBuilder()}

    def open(self, index: int) -> Driver:
        from einsmith.targets.rocm.driver import RocmDriver

        return RocmDriver(index)
