"""The kernels of a chunked group: its gates' products, its segments' sums, and the main one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import reduce

from einsmith.devices.device import Device
from einsmith.ir.build import maximum, minimum
from einsmith.ir.expr import Axis, Read, Size, Tensor, ceil_div, product
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.chunked.block import ChunkedBlock, Segments
from einsmith.lower.chunked.decays import Decays
from einsmith.lower.chunked.pairs import PairBlock
from einsmith.lower.chunked.products import ChunkProducts, instructions
from einsmith.lower.chunked.steps import ChunkSteps
from einsmith.lower.schedule import Schedule, size_problem
from einsmith.lower.tile import Kernel
from einsmith.plan.chunked.form import ENTRY_STEPS
from einsmith.plan.group import Group, points

_OPTIONS = {"skeleton", "rows", "cols", "depth", "m", "n", "k", "split", "flip"}
_MOST_SLICES, _WIDEST, _MOST_SEGMENTS = 16, 512, 1024
_LEAST_CHUNKS = 4


def lower_chunked(name: str, group: Group, schedule: Schedule, device: Device) -> list[Kernel]:
    steps = ChunkSteps.of(group, schedule.m)
    form, kernels = steps.form, list[Kernel]()
    choice = next(c for c in instructions(group, device) if c[0].name == schedule.instruction)
    operand = form.dtype if choice[0].is_split else choice[1]
    if form.opposite:
        both = steps, replace(steps, form=form.opposite)
        tables = (
            Decays.of(name, group, steps, operand),
            Decays.of(f"{name} reverse", group, both[1], operand),
        )
        builder = KernelBuilder(name, group, schedule, device)
        whole = builder.span((), 1)
        with builder.grid(whole, whole, group.axes, (form.entries, *group.axes[:-1])) as (grid, *_):
            PairBlock(ChunkProducts(builder, *choice), steps, tables, grid).run()
        pairs = zip(tables, both, strict=True)
        return [*(each.kernel(own, schedule, device) for each, own in pairs), builder.kernel()]
    decays = Decays.of(name, group, steps, operand) if form.has_decays else None
    if decays:
        kernels.append(decays.kernel(steps, schedule, device))

    @contextmanager
    def block(title: str, part: Axis | None) -> Iterator[ChunkedBlock]:
        builder = KernelBuilder(title, group, schedule, device, part)
        columns = builder.span((form.width,), schedule.n)
        with builder.grid(builder.span((), 1), columns, [form.time]) as (grid, _, column):
            products = ChunkProducts(builder, *choice)
            yield ChunkedBlock(products, steps, decays, grid, columns, column)
        kernels.append(builder.kernel())

    count = segment_count(group, schedule, device)
    segments = _segments(name, group, schedule, count) if count != 1 else None
    if segments:
        with block(segments.added.tensor.name, segments.axis) as own:
            own.summarise(segments)
    with block(name, Axis("segment", count) if segments else None) as own:
        own.run(segments)
    return kernels


def segment_count(group: Group, schedule: Schedule, device: Device) -> Size:
    """At run-time sizes `split` is the most: a call takes as many as have work and idle units."""
    steps, most = ChunkSteps.of(group, schedule.m), schedule.split
    *batch, _, width = (axis.extent for axis in group.axes)
    blocks = product([*batch, ceil_div(width, schedule.n)])
    limits: list[Size] = [most]
    limits += [] if isinstance(steps.count, int) else [steps.count // _LEAST_CHUNKS]
    limits += [] if isinstance(blocks, int) else [device.units // maximum(blocks, 1)]
    return maximum(reduce(minimum, limits), 1) if most > 1 else 1


def _segments(name: str, group: Group, schedule: Schedule, count: Size) -> Segments:
    form, axis = group.chunked, Axis("earlier segment", count - 1)
    assert form is not None
    outer = (axis, *(each for each in group.axes if each not in (form.time, form.width)))

    def stored(role: str, axes: tuple[Axis, ...]) -> Read:
        shape = tuple(each.extent for each in axes)
        return Read(Tensor.dense(f"{name} {role}", form.dtype, shape), axes)

    sides = (form.width, form.depth) if schedule.flip else (form.depth, form.width)
    return Segments(axis, stored("segments", (*outer, *sides)), stored("segment decays", outer))


def mapping_of(group: Group) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """The only rows, columns and depth that a schedule can have."""
    last = len(group.axes) - 1
    return ((last,), (), (0, 1)) if len(group.reduced) > 1 else ((last - 1,), (last,), (0,))


def chunked_problem(group: Group, s: Schedule, device: Device) -> str:
    if s.skeleton != group.kind:
        return f"the kernel is a {group.kind}, not a {s.skeleton}"
    others = {each.name for each in fields(Schedule)} - _OPTIONS - {"instruction", "emitter"}
    if unused := sorted(others & s.chosen().keys()):
        return f"a chunked kernel has no option {unused[0]!r}"
    if (s.rows, s.cols, s.depth) != mapping_of(group):
        return "its rows, columns and depth are not the steps and the sides of the state"
    if problem := size_problem(s.m, s.n, s.k, s.split):
        return problem
    least = 16 if device.is_gpu else 2
    if min(s.m, s.n, s.k) < least or ENTRY_STEPS % s.m:
        return f"its tile must be at least {least} each way, and its chunk divide {ENTRY_STEPS}"
    is_paired = len(group.reduced) > 1
    if is_paired and (s.m != ENTRY_STEPS or s.split > 1 or s.flip):
        return f"a pair of states takes plain chunks of {ENTRY_STEPS} steps"
    if max(s.n, s.k) > _WIDEST or (not is_paired and s.k * _MOST_SLICES < points(group.reduced)):
        return f"the state must fit {_MOST_SLICES} tiles of up to {_WIDEST} each way"
    if s.split > _MOST_SEGMENTS:
        return f"it has at most {_MOST_SEGMENTS} segments"
    named = [each for each, _ in instructions(group, device) if each.name == s.instruction]
    if not named or (s.emitter and named[0].is_matrix_unit):
        return f"the instruction {s.instruction!r} cannot compute these products here"
    is_turned = s.flip and not (device.is_gpu and named[0].is_matrix_unit)
    return "only a GPU's matrix unit takes the state transposed" * is_turned
