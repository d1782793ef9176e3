"""What the compiler decided, and why, in words."""

from __future__ import annotations

from einsmith.codegen.access import main_read
from einsmith.compiler.config import Config, schedule_fields
from einsmith.devices.device import Device
from einsmith.devices.instructions import Instruction, instruction_named
from einsmith.ir.constants import is_constant
from einsmith.ir.expr import Axis, Tensor
from einsmith.ir.walk import hint
from einsmith.lower.schedule import Schedule
from einsmith.lower.staging import operands
from einsmith.lower.tile import Dot, Kernel, steps
from einsmith.plan.bundles import Bundle
from einsmith.plan.chain import chain
from einsmith.plan.contraction import oriented
from einsmith.plan.cost import size_in_bytes
from einsmith.plan.group import Group, label
from einsmith.plan.mapping import Mapping, mappings
from einsmith.plan.planner import Plan
from einsmith.plan.ragged_group import ragged_nest
from einsmith.plan.recurrent.group import RecurrenceGroup
from einsmith.plan.recurrent.notes import recurrence_notes
from einsmith.plan.rescale import in_passes, weight_of
from einsmith.plan.roofline import Roofline
from einsmith.plan.stencil_tails import StencilTail

_SHOWN_MAPPINGS = 8
_LAYOUTS = {
    "pad": "padded and aligned",
    "depth": "with its depth innermost",
    "lane": "with the tile's dimension innermost",
    "guarded": "with the depth innermost and no padding",
    "panels": "in the micro-kernel's panels",
}
_SPELLED_OUT = {
    "skeleton",
    "rows",
    "cols",
    "depth",
    "m",
    "n",
    "k",
    "staged",
    "split",
    "instruction",
}


def describe(
    device: Device,
    plan: Plan,
    config: Config,
    kernels: list[list[Kernel]],
    estimates: list[float],
    roofline: Roofline,
) -> str:
    count = sum(map(len, kernels))
    lines = [f"{device.target}:{device.arch} ({device.name}): {count} kernel{'s' * (count != 1)}"]
    parts = zip(plan.groups, plan.members, config.schedules, kernels, estimates, strict=True)
    bundles = [each for each in plan.bundles if config.schedules[each.leader].bundled]
    for at, (group, members, schedule, own, estimate) in enumerate(parts):
        bundle = next((each for each in bundles if at in each.span), None)
        if bundle and at != bundle.leader:
            continue
        if bundle:
            members = tuple(dict.fromkeys(name for i in bundle.span for name in plan.members[i]))
        lines += [
            "",
            f"{schedule.skeleton} -> {_written(group, bundle)}, estimated at {_time(estimate)}",
        ]
        details = [f"fused: {', '.join(members)}"] if len(members) > 1 else []
        details += [f"launched for each of {group.launches:,} steps"] * bool(group.repeat)
        details += _phases(bundle) if bundle else []
        details += [*_tiles(group, schedule, own), *_algebra(group), *_helpers(group, schedule)]
        details += _instructions(group, schedule, own, device)
        lines += [f"  {line}" for line in details]
    if plan.reasons:
        lines += ["", "not fused:", *_stored(plan)]
    share = min(roofline.seconds / sum(estimates), 1) if estimates else 1
    work = f"{roofline.operations:,} operations, {roofline.bytes:,} bytes"
    lines += [
        "",
        f"roofline: {_time(roofline.seconds)} ({work}); the estimate reaches {share:.0%} of it",
    ]
    return "\n".join(lines)


def _written(group: Group, bundle: Bundle | None = None) -> str:
    writes = [write for each in (bundle.groups if bundle else [group]) for write in each.stores]
    kept = (write for write in writes if bundle is None or write.tensor.name in bundle.kept)
    names = ("an index check" if write.fault else write.tensor.name for write in kept)
    return ", ".join(dict.fromkeys(names))


def _phases(bundle: Bundle) -> list[str]:
    if tail := bundle.tail:
        place = "the cache" if isinstance(tail, StencilTail) else "shared memory"
        return [f"tail: {_written(tail.reader)}, from tiles of {tail.tensor.name} in {place}"]
    lines = [f"bundle: each block first computes {_written(each)}" for each in bundle.prologues]
    for member in bundle.members:
        after = "".join(f", then {_written(each.group)}" for each in member.epilogues)
        lines.append(f"bundle: tiles of {_written(member.product)}{after}")
    return lines


def _stored(plan: Plan) -> list[str]:
    tensors = {write.tensor.name: write.tensor for group in plan.groups for write in group.stores}

    def size(tensor: Tensor) -> str:
        shape = ", ".join(str(hint(extent)) for extent in tensor.shape)
        return f"{tensor.dtype}[{shape}], {size_in_bytes(tensor):,} bytes"

    reasons = plan.reasons.items()
    return [f"  {name} is stored: {why} ({size(tensors[name])})" for name, why in reasons]


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def _chosen(group: Group, schedule: Schedule) -> Mapping:
    def pick(positions: tuple[int, ...], axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(axes[at] for at in positions)

    depth = pick(schedule.depth, group.reduced)
    return Mapping(pick(schedule.rows, group.axes), pick(schedule.cols, group.axes), depth)


def _tiles(group: Group, schedule: Schedule, kernels: list[Kernel]) -> list[str]:
    chosen = _chosen(group, schedule)
    dims = zip(
        (schedule.m, schedule.n, schedule.k), (chosen.rows, chosen.cols, chosen.depth), strict=True
    )
    sides = [f"{size} of ({', '.join(map(label, axes))})" for size, axes in dims if axes]
    blocks = max((hint(kernel.block.extent) for kernel in kernels), default=0)
    lines = [f"tiles: {' x '.join(sides) or 'one element'}; {blocks} block{'s' * (blocks != 1)}"]
    rest = [f"{k}={v}" for k, v in schedule_fields(schedule).items() if k not in _SPELLED_OUT]
    return lines + ([f"options: {', '.join(rest)}"] if rest else [])


def _algebra(group: Group) -> list[str]:
    if isinstance(group, RecurrenceGroup):
        return recurrence_notes(group)
    if form := group.chunked:
        sides = f"{label(form.depth)}, {label(form.width)}"
        return [
            f"matrix products over chunks of {label(form.time)}; the state ({sides}) stays on chip"
        ]
    links = chain(group) if group.kind == "chain" else None
    if links is None:
        return []
    folds = [*links.narrow, *links.wide]
    count = len(in_passes(folds))
    rescaled = "; sums are rescaled as the maximum grows" * any(map(weight_of, folds))
    return [
        f"{count} pass{'es' * (count > 1)} over ({', '.join(map(label, group.reduced))}){rescaled}"
    ]


def _helpers(group: Group, schedule: Schedule) -> list[str]:
    lines = []
    for operand, mode in zip(operands(group), schedule.staged, strict=False):
        if mode:
            read = main_read(operand)
            name = "an operand" if read is None else read.tensor.name
            name = name if read is operand else f"the operand made from {name}"
            when = "packed once" if is_constant(operand) else "pre-pass"
            lines.append(f"{when}: copies {name}, {_LAYOUTS[mode]}")
    if side := schedule.chosen().get("winograd"):
        lines.append(f"Winograd F({side}x{side}, 3x3): the tile's rows count patches")
    if group.kind == "ragged":
        loops = (label(each.axis) for each in ragged_nest(group).loops)
        cut = f"; long rows are cut into up to {schedule.split} pieces" * (schedule.split > 1)
        lines.append(f"ranges from data: over ({', '.join(loops)}){cut}")
    elif schedule.split > 1:
        lines.append(f"split: {schedule.split} parts, merged in a fixed order")
    if group.partials:
        where = "in a kernel of their own" if schedule.apart else "by each block"
        over = ", ".join(map(label, group.partials.summed))
        lines.append(f"partial sums: over ({over}), {where}, merged in a fixed order")
    return lines


def _instructions(
    group: Group, schedule: Schedule, kernels: list[Kernel], device: Device
) -> list[str]:
    dots = [step for kernel in kernels for step in steps(kernel.body) if isinstance(step, Dot)]
    used = {instruction_named(dot.instruction, device): dot.a.dtype for dot in dots}
    lines = [
        f"instruction: {each.name} {'x'.join(map(str, each.shape))} on {dtype}"
        for each, dtype in used.items()
    ]
    if schedule.skeleton == "contract" and used:
        return lines + _mappings(group, schedule, next(iter(used)))
    return lines or ["instruction: the vector unit"] * bool(group.folds)


def _mappings(group: Group, schedule: Schedule, instruction: Instruction) -> list[str]:
    chosen = _chosen(group, schedule)
    found = oriented(group, chosen.rows)
    assert found is not None

    def is_chosen(mapping: Mapping) -> bool:
        pairs = zip(vars(mapping).values(), vars(chosen).values(), strict=True)
        return all(set(own) == set(other) for own, other in pairs)

    every = sorted(
        mappings(found), key=lambda each: (not is_chosen(each), each.waste(instruction.shape))
    )
    lines = [f"mappings: {len(every)} candidate{'s' * (len(every) > 1)}, and the padding of each"]
    for each in every[:_SHOWN_MAPPINGS]:
        lines.append(
            f"  {each}  {each.waste(instruction.shape):.0%}{'  <- chosen' * is_chosen(each)}"
        )
    return lines + [f"  and {len(every) - _SHOWN_MAPPINGS} more"] * (len(every) > _SHOWN_MAPPINGS)
