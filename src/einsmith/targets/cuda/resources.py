"""What a built GPU kernel needs, against what its device has."""

from __future__ import annotations

import re

from einsmith.devices.device import Device
from einsmith.targets.driver import ResourceError
from einsmith.targets.source import Source

SPILL_LIMIT = 2048
"""Bytes of one thread's registers in memory: twice what it can hold, and hopelessly slow."""


def machine_name(device: Device) -> str:
    """The architecture with the instructions that later ones drop, such as wgmma."""
    return f"{device.arch}a" if int(device.arch.removeprefix("sm_")) >= 90 else device.arch


def require(source: Source, device: Device, what: str, needed: int, limit: int) -> None:
    if needed > limit:
        raise ResourceError(
            f"{source.name} needs {needed} {what}, and the limit on {device.name} is {limit}"
        )


def used_registers(log: str, source: Source, device: Device) -> dict[str, int]:
    """A thread's registers and spilled bytes, from the assembler's log."""
    spills = min(largest(rf"(\d+) bytes {kind}", log) for kind in ("spill stores", "stack frame"))
    require(source, device, "bytes of spilled registers", spills, SPILL_LIMIT)
    return {"registers": largest(r"Used (\d+) registers", log), "spills": spills}


def largest(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)), default=0)
