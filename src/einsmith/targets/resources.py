"""What a kernel needs, against what its device has."""

from __future__ import annotations

from einsmith.devices.device import Device
from einsmith.targets.driver import ResourceError
from einsmith.targets.source import Source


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
