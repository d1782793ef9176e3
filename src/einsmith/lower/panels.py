"""Packs a product's right operand as its micro-kernel reads it: tile by tile, in panels.

w[N, K]   ->   packed[N // n, K // k, N % n // width, K % k // word, N % width, K % word]

The tiles follow each other in the order of their use, and are filled out with zeros.
"""

from __future__ import annotations

from einsmith.ir.build import all_of, apply, cast, const, select
from einsmith.ir.constants import ConstantTensor, is_constant
from einsmith.ir.expr import Axis, Expr, Read, Size, Tensor, as_expr, ceil_div, product
from einsmith.ir.walk import substitute
from einsmith.lower.schedule import Schedule
from einsmith.lower.span import digits
from einsmith.plan.group import Group, Write
from einsmith.plan.mapping import exact_type


def in_panels(group: Group, operand: Expr, s: Schedule, name: str) -> tuple[Group, Read]:
    """The pre-pass, and the operand as a read of what that stores."""
    width, word = s.panel_shape
    cols, depth = [group.axes[at] for at in s.cols], [group.reduced[at] for at in s.depth]
    outer = [axis for axis in group.axes if axis in operand.free and axis not in cols]
    looped = [axis for axis in group.reduced if axis in operand.free and axis not in depth]
    breadth, length = (product([axis.extent for axis in each]) for each in (cols, depth))
    tile, step = Axis("tile", ceil_div(breadth, s.n)), Axis("step", ceil_div(length, s.k))
    panel, row = Axis("panel", s.n // width), Axis("row", s.k // word)
    lane, part = Axis("lane", width), Axis("part", word)
    column, term = tile * s.n + panel * width + lane, step * s.k + row * word + part
    places = {**_digits(column, cols), **_digits(term, depth)}
    inside = all_of([apply("lt", column, breadth), apply("lt", term, length)])
    dtype = exact_type(operand)
    value = operand if operand.dtype is dtype else cast(operand, dtype)
    value = select(inside, substitute(value, places), const(0, dtype))
    axes = (*outer, tile, *looped, step, panel, row, lane, part)
    copy = stored_whole(name, axes, value)
    column, term = _flattened(cols), _flattened(depth)
    tiles = (*outer, column // s.n, *looped, term // s.k)
    within = column % s.n // width, term % s.k // word, column % width, term % word
    return copy, Read(copy.writes[0].tensor, tuple(map(as_expr, (*tiles, *within))))


def stored_whole(name: str, axes: tuple[Axis, ...], value: Expr) -> Group:
    """A pre-pass that stores `value` densely over `axes`."""
    tensor = Tensor.dense(name, value.dtype, tuple(axis.extent for axis in axes))
    return pre_pass(tensor, axes, value)


def pre_pass(tensor: Tensor, axes: tuple[Axis, ...], value: Expr) -> Group:
    """What it stores is a constant if `value` is one."""
    if is_constant(value) and all(isinstance(size, int) for size in tensor.shape):
        tensor = ConstantTensor.like(tensor)
    units = {axis: 0 for axis in axes if axis.extent == 1}
    write = Write(tensor, axes, value).mapped(lambda expr: substitute(expr, units))
    return Group("map", tuple(axis for axis in axes if axis not in units), (write,))


def runs_once(copy: Group) -> bool:
    """Whether a pre-pass makes constants."""
    return all(isinstance(write.tensor, ConstantTensor) for write in copy.writes)


def _digits(position: Size, axes: list[Axis]) -> dict[Axis, Size]:
    return dict(zip(axes, digits(position, [axis.extent for axis in axes]), strict=True))


def _flattened(axes: list[Axis]) -> Size:
    position: Size = 0
    for axis in axes:
        position = position * axis.extent + axis
    return position
