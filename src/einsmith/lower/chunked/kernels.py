"""The kernels of a chunked group: its gates' products, its segments' sums, and the main one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

from einsmith.devices.device import Device
from einsmith.ir.expr import Axis, Read, Tensor
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.chunked.block import ChunkedBlock, Segments
from einsmith.lower.chunked.decays import Decays
from einsmith.lower.chunked.products import ChunkProducts, instructions
from einsmith.lower.chunked.steps import ChunkSteps
from einsmith.lower.schedule import Schedule, size_problem
from einsmith.lower.tile import Kernel
from einsmith.plan.chunked.form import ENTRY_STEPS
from einsmith.plan.group import Group, points

_OPTIONS = {"skeleton", "rows", "cols", "depth", "m", "n", "k", "split", "flip"}
_MOST_SLICES, _WIDEST, _MOST_SEGMENTS = 16, 512, 1024


def lower_chunked(name: str, group: Group, schedule: Schedule, device: Device) -> list[Kernel]:
    steps = ChunkSteps.of(group, schedule.m)
    form, kernels = steps.form, list[Kernel]()
    choice = next(c for c in instructions(group, device) if c[0].name == schedule.instruction)
    operand = form.dtype if choice[0].is_split else choice[1]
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

    segments = _segments(name, group, schedule) if schedule.split > 1 else None
    if segments:
        with block(segments.added.tensor.name, segments.axis) as own:
            own.summarise(segments)
    with block(name, Axis("segment", schedule.split) if segments else None) as own:
        own.run(segments)
    return kernels


def _segments(name: str, group: Group, schedule: Schedule) -> Segments:
    form, axis = group.chunked, Axis("earlier segment", schedule.split - 1)
    assert form is not None
    outer = (axis, *(each for each in group.axes if each not in (form.time, form.width)))

    def stored(role: str, axes: tuple[Axis, ...]) -> Read:
        shape = tuple(each.extent for each in axes)
        return Read(Tensor.dense(f"{name} {role}", form.dtype, shape), axes)

    sides = (form.width, form.depth) if schedule.flip else (form.depth, form.width)
    return Segments(axis, stored("segments", (*outer, *sides)), stored("segment decays", outer))


def chunked_problem(group: Group, s: Schedule, device: Device) -> str:
    if s.skeleton != group.kind:
        return f"the kernel is a {group.kind}, not a {s.skeleton}"
    others = {each.name for each in fields(Schedule)} - _OPTIONS - {"instruction", "emitter"}
    if unused := sorted(others & s.chosen().keys()):
        return f"a chunked kernel has no option {unused[0]!r}"
    count = len(group.axes)
    if (s.rows, s.cols, s.depth) != ((count - 2,), (count - 1,), (0,)):
        return "its rows, columns and depth are not the steps and the sides of the state"
    if problem := size_problem(s.m, s.n, s.k, s.split):
        return problem
    least = 16 if device.is_gpu else 2
    if min(s.m, s.n, s.k) < least or ENTRY_STEPS % s.m:
        return f"its tile must be at least {least} each way, and its chunk divide {ENTRY_STEPS}"
    if max(s.n, s.k) > _WIDEST or s.k * _MOST_SLICES < points(group.reduced):
        return f"the state must fit {_MOST_SLICES} tiles of up to {_WIDEST} each way"
    if s.split > _MOST_SEGMENTS:
        return f"it has at most {_MOST_SEGMENTS} segments"
    named = [each for each, _ in instructions(group, device) if each.name == s.instruction]
    if not named or (s.emitter and named[0].is_matrix_unit):
        return f"the instruction {s.instruction!r} cannot compute these products here"
    is_turned = s.flip and not (device.is_gpu and named[0].is_matrix_unit)
    return "only a GPU's matrix unit takes the state transposed" * is_turned
