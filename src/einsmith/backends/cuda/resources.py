"""What the builders for NVIDIA's and AMD's GPUs learn of a kernel, and tell its launch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from einsmith.backends.driver import CompilerCrash
from einsmith.codegen.resources import ResourceError, require
from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.errors import TargetError

SPILL_LIMIT = 2048
"""Bytes of one thread's registers in memory: twice what it can hold, and hopelessly slow."""
_TOO_LARGE = re.compile(r"Insufficient registers|allocation failed|too much")


def capability(device: Device) -> int:
    """NVIDIA's number for the architecture: 90 for sm_90."""
    return int(device.arch.removeprefix("sm_"))


def machine_name(device: Device) -> str:
    """The architecture with the instructions that later ones drop, such as wgmma."""
    return f"{device.arch}a" if capability(device) >= 90 else device.arch


def launch_facts(
    source: Source,
    device: Device,
    *,
    entry: str,
    threads: int,
    shared: int,
    maps: Sequence[dict[str, Any]] = (),
) -> dict[str, Any]:
    """`shared` counts the bytes that the launch provides, and `maps` encode the descriptors."""
    return {
        "entry": entry,
        "threads": threads,
        "shared": shared,
        "overlaps": source.overlaps and "pdl" in device.features,
        "maps": list(maps),
    }


def register_facts(source: Source, device: Device, registers: int, spills: int) -> dict[str, int]:
    """A thread's registers and spilled bytes, unless those are too many."""
    require(source, device, "bytes of spilled registers", spills, SPILL_LIMIT)
    return {"registers": registers, "spills": spills}


def used_registers(log: str, source: Source, device: Device) -> dict[str, int]:
    """The same, from the log of NVIDIA's assembler."""
    spills = min(largest(rf"(\d+) bytes {kind}", log) for kind in ("spill stores", "stack frame"))
    return register_facts(source, device, largest(r"Used (\d+) registers", log), spills)


def refusal(failure: str, log: str) -> TargetError:
    """For a failure of NVIDIA's compiler: a `ResourceError` where a smaller tile might build."""
    return (ResourceError if _TOO_LARGE.search(log) else CompilerCrash)(f"{failure}: {log}")


def largest(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)), default=0)
