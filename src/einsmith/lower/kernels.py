"""Lowering's driver: a group and its schedule become kernels, with packing and split-K.

y = x @ w, staged and split   ->   pack w;  a partial sum for each part of K;  add the parts
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.ir.build import all_of, apply, const, promote
from einsmith.ir.expr import Axis, Expr, Fold, Read, Tensor
from einsmith.ir.walk import substitute
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.chain import lower_chain
from einsmith.lower.chunked.kernels import lower_chunked
from einsmith.lower.contract import lower_contract
from einsmith.lower.parts import Parts
from einsmith.lower.ragged import lower_ragged
from einsmith.lower.recurrent.kernel import lower_recurrence
from einsmith.lower.reduce import lower_reduce
from einsmith.lower.scan import lower_scan
from einsmith.lower.schedule import Schedule
from einsmith.lower.sort import lower_sort
from einsmith.lower.split_floats import stage_in_parts
from einsmith.lower.tails import with_tail
from einsmith.lower.tile import Kernel
from einsmith.lower.validate import validate
from einsmith.plan.group import Group, Write
from einsmith.plan.recurrent.group import RecurrenceGroup
from einsmith.plan.scan import running_fold
from einsmith.plan.states import merged_along, state_of
from einsmith.plan.tails import Tail

_PART = "part of the reduction"
_SKELETONS: dict[str, Callable[[KernelBuilder], None]] = {
    "map": lower_reduce,
    "reduce": lower_reduce,
    "contract": lower_contract,
    "chain": lower_chain,
    "scan": lower_scan,
    "sort": lower_sort,
}


def lower(
    name: str,
    group: Group,
    schedule: Schedule,
    device: Device,
    plain: Callable[[Group], Schedule],
    tail: Tail | None = None,
) -> list[Kernel]:
    """For a schedule that has been validated, under a `name` that is unique.

    `plain` schedules a helper's group, with no helpers of its own.
    """
    if any(axis.extent == 0 for axis in group.axes):
        return []

    def helper(title: str, own: Group) -> list[Kernel]:
        return lower(title, own, plain(own).as_helper_of(schedule), device, plain)

    if isinstance(group, RecurrenceGroup):
        return lower_recurrence(name, group, schedule, device, helper)
    if group.kind == "chunked":
        return lower_chunked(name, group, schedule, device)
    if group.kind == "ragged":
        return lower_ragged(name, group, schedule, device, helper)
    if schedule.apart and group.partials and group.partials.apart:
        own = lower(name, group.without_partials, replace(schedule, apart=False), device, plain)
        return own + helper(f"{name} sums", group.partials.apart)
    copies, group = stage_in_parts(group, schedule, device, name)
    kernels = [k for copy in copies for k in helper(copy.writes[0].tensor.name, copy)]
    if schedule.split > 1 and schedule.skeleton == "scan":
        return kernels + _split_scan(name, group, schedule, device)
    main, merging = _main(name, group, schedule, device)
    main = with_tail(main, tail, device) if tail else main
    for scratch in schedule.zeroed(name, device):
        axes = tuple(Axis("flag", size) for size in scratch.shape)
        zeros = Write(scratch, axes, const(0, scratch.dtype))
        kernels += helper(scratch.name, Group("map", axes, (zeros,)))
    title = f"{name} finish" if group.partials and schedule.split == 1 else name
    merges = helper(title, merging) if merging else []
    return [*kernels, main, *(replace(each, merges=True) for each in merges)]


def main_kernel(group: Group, schedule: Schedule, device: Device) -> Kernel:
    """The skeleton's kernel alone, for a target that must see it to know whether it fits."""
    validate(group, schedule, device)
    return _main("main", stage_in_parts(group, schedule, device, "main")[1], schedule, device)[0]


def _main(
    name: str, group: Group, schedule: Schedule, device: Device
) -> tuple[Kernel, Group | None]:
    """The skeleton's kernel, and the group that merges its parts, if it stores any."""
    if schedule.split == 1:
        finish = Parts(group, schedule).finish() if group.partials else None
        return _kernel(KernelBuilder(name, group, schedule, device)), finish
    part = Axis(_PART, schedule.split)
    partial, merging = _halves(name, group, schedule, part)
    return _kernel(KernelBuilder(f"{name} parts", partial, schedule, device, part)), merging


def _kernel(builder: KernelBuilder) -> Kernel:
    _SKELETONS[builder.schedule.skeleton](builder)
    return builder.kernel()


def _parts(name: str, fold: Fold, axes: tuple[Axis, ...]) -> Tensor:
    return Tensor.dense(name, fold.dtype.computed, tuple(axis.extent for axis in axes))


def _halves(name: str, group: Group, schedule: Schedule, part: Axis) -> tuple[Group, Group]:
    """One group stores each part's state; the other merges them in a fixed order, and finishes."""
    tiled = [group.axes[at] for at in schedule.rows + schedule.cols]
    axes = (part, *(axis for axis in group.axes if axis not in tiled), *tiled)
    writes, stored = [], dict[Fold, Expr]()
    for at, fold in enumerate(state_of(group)):
        lacking = [axis for axis in group.wide if axis not in fold.free]
        own = tuple(axis for axis in axes if axis not in lacking)
        parts = _parts(f"{name} parts {at}", fold, own)
        is_first = all_of(apply("lt", axis, 1) for axis in lacking)
        writes.append(Write(parts, own, promote(fold, parts.dtype), is_first))
        stored[fold] = Read(parts, own)
    merged = merged_along(part, stored)
    finished = tuple(write.mapped(lambda expr: substitute(expr, merged)) for write in group.writes)
    first = replace(group, writes=tuple(writes), partials=None)
    return first, replace(group, kind="reduce", writes=finished, reduced=(part,), wide=())


def _split_scan(name: str, group: Group, schedule: Schedule, device: Device) -> list[Kernel]:
    found, part = running_fold(group.folds[0]), Axis(_PART, schedule.split)
    assert found is not None
    batch = (axis for axis in group.axes if axis is not found.axis)
    totals, kernels = _parts(f"{name} totals", found.fold, (part, *batch)), []
    for title, only_totals in ((totals.name, True), (name, False)):
        builder = KernelBuilder(title, group, schedule, device, part)
        lower_scan(builder, totals, only_totals)
        kernels.append(builder.kernel())
    return kernels
