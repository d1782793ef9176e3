"""Programmatic dependent launch in CUDA C: a kernel starts while the one before it drains."""

from __future__ import annotations

from dataclasses import replace

from einsmith.codegen.simt.c_family import CDialect
from einsmith.codegen.simt.dialect import Dialect
from einsmith.codegen.simt.schedule import SimtSchedule
from einsmith.codegen.simt.threads import Threads
from einsmith.devices.device import Device
from einsmith.lower.tile import Kernel

_FOLLOW = """asm volatile("griddepcontrol.wait;" ::: "memory");
asm volatile("griddepcontrol.launch_dependents;");"""


def may_overlap(device: Device, dialect: Dialect) -> bool:
    return dialect.language == "cuda" and "pdl" in device.features


def overlaps(kernel: Kernel, device: Device, dialect: Dialect) -> bool:
    return SimtSchedule.of(kernel.schedule).overlap and may_overlap(device, dialect)


def printer_for(kernel: Kernel, device: Device, dialect: Dialect) -> Threads:
    """If the kernel overlaps, its first line waits for the one before."""
    if kernel.schedule.buffers > 1 and isinstance(dialect, CDialect) and dialect.language == "cuda":
        # ptxas moves a load through a restricted pointer down to its use, even past a barrier.
        dialect = replace(dialect, pointer="{type}* {name}")
    if not overlaps(kernel, device, dialect):
        return Threads(kernel, device, dialect)
    assert isinstance(dialect, CDialect)
    following = replace(
        dialect,
        # A compiler may move a load through a restricted pointer up past the wait for its writer.
        pointer="{type}* {name}",
        definitions={**dialect.definitions, "es_follow": ("void es_follow()", _FOLLOW)},
    )
    out = Threads(kernel, device, following)
    out.line("es_follow();")
    return out
