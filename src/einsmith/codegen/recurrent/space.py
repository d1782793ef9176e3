"""Chooses a recurrence's schedule space, for any general emitter."""

from __future__ import annotations

from typing import Any

from einsmith.codegen.gpu.schedule import GpuSchedule
from einsmith.codegen.recurrent.cpu_space import CpuRecurrences
from einsmith.codegen.recurrent.gpu_space import GpuRecurrences
from einsmith.codegen.space import Space
from einsmith.devices.device import Device
from einsmith.lower.schedule import Schedule
from einsmith.plan.recurrent.group import RecurrenceGroup


def recurrence_space(group: RecurrenceGroup, device: Device, kind: type[Schedule]) -> Space[Any]:
    if issubclass(kind, GpuSchedule):
        return GpuRecurrences(group, device, kind)
    return CpuRecurrences(group, device, kind)
