"""The schedules of a group on a CPU, and what each is expected to cost."""

from __future__ import annotations

from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.cpu.space.chain import ChainSpace
from einsmith.codegen.cpu.space.packed import PackedSpace, constant_sides
from einsmith.codegen.cpu.space.product import CpuProductSpace, is_product
from einsmith.codegen.cpu.space.sweep import ScanSpace, SweepSpace
from einsmith.codegen.space import Space
from einsmith.devices.device import Device
from einsmith.plan.group import Group


def space_for(group: Group, device: Device) -> Space[CpuSchedule]:
    if group.kind == "chain":
        return ChainSpace(group, device)
    if group.kind == "scan":
        return ScanSpace(group, device)
    if not is_product(group, device):
        return SweepSpace(group, device)
    return (PackedSpace if constant_sides(group) else CpuProductSpace)(group, device)
