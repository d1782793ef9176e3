"""Choosing among the installed releases of one of NVIDIA's compilers.

A cubin loads on any driver of its compiler's major release or a later one: CUDA 12 needs driver
525, and CUDA 13 needs 580.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from einsmith.backends.cuda.resources import capability
from einsmith.devices.device import Device
from einsmith.errors import TargetError

OLDEST_MAJOR = 12
_FIRST_RELEASES = {
    88: (13, 0),
    100: (12, 8),
    101: (12, 8),
    103: (12, 9),
    107: (13, 4),
    110: (13, 0),
    120: (12, 8),
    121: (12, 9),
}
"""By compute capability, where that came after CUDA 12.0."""


@dataclass(frozen=True)
class CudaCompiler:
    path: str
    release: tuple[int, int]

    @property
    def version(self) -> str:
        return "{}.{}".format(*self.release)

    @property
    def facts(self) -> dict[str, int]:
        """What a binary records of it, to explain a driver's refusal."""
        return {"cuda_major": self.release[0]}


def first_release(device: Device) -> tuple[int, int]:
    """The oldest release that builds for the device."""
    number = capability(device)
    is_future = number > 90
    return _FIRST_RELEASES.get(number, (13, 0) if is_future else (OLDEST_MAJOR, 0))


def last_major(device: Device) -> int | None:
    """The newest major release that builds for the device, and that its driver loads."""
    is_dropped = capability(device) < 75 or capability(device) == 101
    return 12 if is_dropped else device.cuda_major or None


def choose(name: str, installed: Iterable[CudaCompiler], device: Device, fix: str) -> CudaCompiler:
    """The first that suits the device. Where its driver is unknown, one of CUDA 12 goes first."""
    first, last = first_release(device), last_major(device)
    usable, others = [], []
    for compiler in installed:
        major = compiler.release[0]
        if compiler.release < first or major > (last or major):
            others.append(compiler.version)
        elif device.cuda_major or major == OLDEST_MAJOR:
            return compiler
        else:
            usable.append(compiler)
    if usable:
        return usable[0]
    if last is not None and last < first[0]:
        raise TargetError(f"{device.arch} needs NVIDIA's driver for CUDA {first[0]} or later")
    if not others:
        raise TargetError(f"{name} is missing; {fix}")
    needed = "{}.{} or later".format(*first)
    if last is not None:
        needed = "{}.{} to {}.x".format(*first, last)
    driver = f", with a driver for CUDA {device.cuda_major}," if device.cuda_major else ""
    found = " and ".join(dict.fromkeys(others))
    raise TargetError(f"{device.arch}{driver} needs {name} {needed}, not {found}; {fix}")
