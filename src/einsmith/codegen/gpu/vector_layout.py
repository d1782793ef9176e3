"""What a choice of dims means for each access of a kernel on the vector unit."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from einsmith.codegen.access import FAR, accesses, is_aligned, main_read, stride, tail, weight
from einsmith.codegen.gpu.machine import tiles
from einsmith.ir.constants import is_constant
from einsmith.ir.expr import Axis, Expr, Read
from einsmith.ir.linear import Linear
from einsmith.ir.walk import find
from einsmith.lower.schedule import Schedule
from einsmith.lower.staging import operands
from einsmith.plan.cost import operations, traffic
from einsmith.plan.group import Group, points

Axes = tuple[Axis, ...]
ROWS, COLS, DEPTH = range(3)


@dataclass(frozen=True)
class Stream:
    size: int
    itemsize: int
    moves: tuple[bool, ...]
    """Whether it moves along the rows, the columns and the depth."""
    dim: int
    """The dim along which it moves least, by `step` elements, for `length` points."""
    step: int
    length: int
    continues: bool
    """Whether another dim carries on where that run ends."""
    is_aligned: bool
    is_inside: bool
    """Whether it happens at each step of the reduction."""
    slides: int
    """The extent of the window that it moves along the rows."""
    is_flat: bool
    """Whether its address needs no division."""
    sweeps: int
    """How often the grid goes through all of it: for each point of the outer axes that it lacks."""


@dataclass(frozen=True)
class VectorLayout:
    """The points on each dim, in the rest of the grid, and in the rest of the reduction."""

    rows: int
    cols: int
    depth: int
    others: int
    serial: int
    streams: tuple[Stream, ...]
    copied: int
    """Bytes that pre-passes write."""
    column_work: int
    """Operations that find a gather's indices, and that all rows share."""

    def blocks(self, s: Schedule) -> int:
        rows = tiles(self.rows, s.m * s.repeat * s.turns)
        return self.others * rows * tiles(self.cols, s.n) * s.split

    def steps(self, s: Schedule) -> int:
        return tiles(self.serial * tiles(self.depth, s.k), s.split)


def without(axes: Axes, taken: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in taken)


def layout_of(group: Group, s: Schedule, scanned: Axis | None) -> VectorLayout:
    rows, cols = (tuple(group.axes[at] for at in own) for own in (s.rows, s.cols))
    depth = tuple(group.reduced[at] for at in s.depth)
    pairs = zip(operands(group), s.staged, strict=False)
    copies = {read: mode for each, mode in pairs if mode and (read := main_read(each))}
    others = tuple(axis for axis in without(group.axes, rows + cols) if axis is not scanned)
    streams, most = [], traffic(group)
    for access in accesses(group):
        along = (scanned,) if depth and scanned in access.free and scanned else depth
        mode = copies.get(access, "")
        streams.append(_stream(group, access, (rows, cols, along), others + rows, mode, most))
    return VectorLayout(
        points(rows),
        points(cols),
        points(depth),
        points(others),
        points(without(group.reduced, depth)),
        tuple(streams),
        sum(weight(read) for read in copies if not is_constant(read)),
        operations(*(index for index in computed_indices(group) if index.free.isdisjoint(rows))),
    )


def computed_indices(group: Group) -> list[Expr]:
    """A map's indices that take more than index arithmetic, as an interpolation's do."""
    reads = () if group.folds else group.reads
    return [index for read in reads for index in read.indices if not index.is_index]


def _stream(
    group: Group, access: Read, dims: tuple[Axes, ...], grid: Axes, mode: str, most: int
) -> Stream:
    """`grid` is the axes that blocks walk before the columns, outermost first."""
    moves = tuple(not access.free.isdisjoint(dim) for dim in dims)
    walks = [tail(access, dim) for dim in dims]
    steps = [stride(access, walk[-1]) or FAR if walk else FAR for walk in walks]
    closest = steps.index(min(steps))
    step, length = steps[closest], points(walks[closest])
    if mode in ("depth", "lane"):
        closest = DEPTH if mode == "depth" else COLS if moves[COLS] else ROWS
        step, length = 1, points(dims[closest])
    # An index that only gathers picks whole rows, however many axes choose them.
    walked = (i.free for i in access.indices if any(stride(access, a) < FAR for a in i.free))
    windows = [free for free in walked if len(free) > 1]
    sliding = [free for free in windows if not free.isdisjoint(dims[ROWS][-1:])]
    # A stencil reads one tensor at several offsets, which between them make a window.
    twins = [r for r in group.reads if r.tensor == access.tensor and r.free == access.free]
    twins = [r for r in twins if find(Read, *r.indices) == find(Read, *access.indices)]
    slides = points(sliding[0] & set(group.reduced)) if sliding else math.isqrt(len(twins))
    inner = [at for at, each in enumerate(access.tensor.strides) if each == 1][-1:]
    is_shifted = any(Linear.of(r.indices[at]).constant % 8 for r in twins for at in inner)
    is_sliding = any(access.indices[at].free in windows for at in inner)
    is_whole = is_aligned(access.tensor) and not is_sliding and not is_shifted
    ends = (dim[-1] for at, dim in enumerate(dims) if dim and at != closest)
    outer = tuple(itertools.takewhile(lambda axis: axis not in access.free, grid))
    return Stream(
        size=min(weight(access), most) // max(len(twins), 1),
        itemsize=access.dtype.itemsize,
        moves=moves,
        dim=closest,
        step=step,
        length=length,
        continues=any(stride(access, axis) == step * length for axis in ends),
        is_aligned=step == 1 and (bool(mode) or is_whole),
        is_inside=group.kind == "scan" or not access.free.isdisjoint(group.reduced),
        slides=max(slides, 1) if moves[ROWS] else 1,
        is_flat=all(w == dim or not on for w, dim, on in zip(walks, dims, moves, strict=True)),
        sweeps=points(outer) if outer != grid else 1,
    )
