"""The least time that a program can take on a device."""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.devices.device import Device
from einsmith.ir.dtypes import FLOAT64
from einsmith.ir.expr import Axis, Read
from einsmith.ir.program import Program
from einsmith.ir.walk import substitute
from einsmith.plan.chain import chain
from einsmith.plan.contraction import Product, contraction
from einsmith.plan.cost import loaded_bytes, operations, size_in_bytes
from einsmith.plan.data_bounds import DataBounds
from einsmith.plan.group import Group, points
from einsmith.plan.mapping import rate, usable
from einsmith.plan.planner import Plan
from einsmith.plan.ragged_group import ragged_nest


@dataclass(frozen=True)
class Roofline:
    operations: int
    bytes: int
    seconds: float


def products_of(group: Group) -> list[Product]:
    links = chain(group) if group.kind == "chain" else contraction(group)
    return list(links.products) if links else []


def roofline(program: Program, plan: Plan, device: Device) -> Roofline:
    """Reads what it needs of each input, and writes each output, once. Masks save nothing."""
    total, seconds = 0, 0.0
    for group in plan.groups:
        if group.kind == "ragged":
            count = 2 * group.launches * ragged_nest(group).terms(group)
            total, seconds = total + count, seconds + count / device.peak("float32")
            continue
        products = {product.fold: product for product in products_of(group)}
        for fold in group.folds:
            terms = points(fold.free) * (1 if group.kind == "scan" else points(fold.axes))
            terms *= group.launches
            terms = round(terms * DataBounds.of(group, fold.axes, ()).share_taken())
            choices = usable(products[fold], device, group.tf32) if fold in products else []
            peak = device.peak("float64" if fold.body.dtype is FLOAT64 else "float32")
            # A term with arithmetic of its own counts as two operations, like a product.
            count = terms * (2 if fold in products or fold.body.depth > 2 else 1)
            if choices or not products:
                total += count
                own = choices[:1] + [each for each in choices if each[0].is_split]
                seconds += count / max((rate(*each, device) for each in own), default=peak)
        if form := group.chunked:
            count = 2 * points((*group.axes, *group.reduced)) * (2 if form.query else 1)
            total += count
            seconds += count / max(device.peak(each) for each in (form.dtype.label, "bfloat16"))
        elif not group.folds:
            each = max(operations(*group.expressions) - len(group.reads), 0)
            total += group.launches * points(group.axes) * each
    given = set(program.inputs) - set(program.outputs)
    finishes = [group.partials.finish for group in plan.groups if group.partials]
    reads = (r for group in (*plan.groups, *finishes) for r in group.reads if r.tensor in given)
    loops = {g.repeat.step: Axis("step", g.repeat.count) for g in plan.groups if g.repeat}
    reads = (Read(r.tensor, tuple(substitute(i, loops) for i in r.indices)) for r in reads)
    moved = loaded_bytes(reads) + sum(map(size_in_bytes, set(program.outputs)))
    return Roofline(total, moved, max(seconds, moved / device.bandwidth))
