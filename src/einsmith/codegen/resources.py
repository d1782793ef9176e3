"""What a kernel needs, against what its device has."""

from __future__ import annotations

from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.errors import TargetError


class ResourceError(TargetError):
    """A kernel needs more registers, shared memory or threads than the device has."""


def require(source: Source, device: Device, what: str, needed: int, limit: int) -> None:
    if needed > limit:
        raise ResourceError(
            f"{source.name} needs {needed} {what}, and the limit on {device.name} is {limit}"
        )


def threads_of(source: Source, device: Device) -> int:
    """The threads of one block, which the device must allow."""
    threads = source.warps * device.warp
    require(source, device, "threads", threads, device.max_threads)
    return threads
