"""Programmatic dependent launch in CUDA C: a kernel starts while the one before it drains."""

from __future__ import annotations

from dataclasses import replace

from einsmith.codegen.simt.c_family import CDialect
from einsmith.codegen.simt.dialect import Dialect
from einsmith.codegen.simt.schedule import SimtSchedule
from einsmith.codegen.simt.threads import Threads
from einsmith.devices.device import Device
from einsmith.ir.walk import find
from einsmith.lower.tile import If, Kernel, Load, Step, expressions

_WAIT = 'asm volatile("griddepcontrol.wait;" ::: "memory");'
_RELEASE = 'asm volatile("griddepcontrol.launch_dependents;");'


def may_overlap(device: Device, dialect: Dialect) -> bool:
    return dialect.language == "cuda" and "pdl" in device.features


def overlaps(kernel: Kernel, device: Device, dialect: Dialect) -> bool:
    return SimtSchedule.of(kernel.schedule).overlap and may_overlap(device, dialect)


def printer_for(kernel: Kernel, device: Device, dialect: Dialect) -> Threads:
    """If the kernel overlaps, its first line waits for the one before.

    With `awaited` tensors only one block does, so that the kernels still end in order.
    """
    if kernel.schedule.buffers > 1 and isinstance(dialect, CDialect) and dialect.language == "cuda":
        # ptxas moves a load through a restricted pointer down to its use, even past a barrier.
        dialect = replace(dialect, pointer="{type}* {name}")
    if not overlaps(kernel, device, dialect):
        return Threads(kernel, device, dialect)
    assert isinstance(dialect, CDialect)
    first_wait = f"if (blockIdx.x == 0) {_WAIT}" if kernel.awaited else _WAIT
    follow = ("void es_follow()", f"{first_wait}\n{_RELEASE}")
    following = replace(
        dialect,
        # A compiler may move a load through a restricted pointer up past the wait for its writer.
        pointer="{type}* {name}",
        definitions={**dialect.definitions, "es_follow": follow},
    )
    out = Threads(kernel, device, following)
    out.line("es_follow();")
    return out


def awaits(out: Threads, step: Step) -> bool:
    """Prints a wait before a loop, or a plain step, that loads an awaited tensor."""
    kernel = out.kernel
    if not kernel.awaited or isinstance(step, If) or not overlaps(kernel, out.device, out.dialect):
        return False
    if is_due := any(load.tensor in kernel.awaited for load in find(Load, *expressions((step,)))):
        out.line(_WAIT)
    return is_due
