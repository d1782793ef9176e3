"""The `rocm` back end."""

from __future__ import annotations

import re
from collections.abc import Mapping

from einsmith.devices.device import Device
from einsmith.targets.backend import Backend
from einsmith.targets.driver import Builder, Driver
from einsmith.targets.source import HOSTED_LANGUAGE

_BEFORE_TRITON = re.compile(r"gfx90[0-79c]")


class RocmBackend(Backend):
    name = "rocm"

    def builders(self, device: Device) -> Mapping[str, Builder]:
        from einsmith.targets.cuda.build import TritonBuilder
        from einsmith.targets.rocm.build import HipBuilder
        from einsmith.targets.rocm.ck import CkBuilder

        found: dict[str, Builder] = {"hip": HipBuilder(), HOSTED_LANGUAGE: CkBuilder()}
        if not _BEFORE_TRITON.fullmatch(device.arch):
            found["triton"] = TritonBuilder()
        return found

    def open(self, index: int) -> Driver:
        from einsmith.targets.rocm.driver import RocmDriver

        return RocmDriver(index)
