"""What a mapping means for memory: how each operand is fed, and how the result is stored."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from einsmith.codegen.access import FAR, accesses, is_aligned, main_read, stride, tail
from einsmith.codegen.gpu.machine import tiles
from einsmith.codegen.gpu.vector_layout import Axes
from einsmith.ir.constants import is_constant
from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Axis, Expr, Read, product
from einsmith.ir.linear import Linear, known_factor
from einsmith.ir.walk import find, substitute
from einsmith.lower.loop_bounds import loop_bounds, share_taken
from einsmith.lower.schedule import Schedule
from einsmith.lower.span import Span
from einsmith.lower.staging import operands, plain_read
from einsmith.lower.tile import TileDim
from einsmith.plan.contraction import oriented
from einsmith.plan.cost import operations, size_in_bytes
from einsmith.plan.data_bounds import DataBounds
from einsmith.plan.group import Group, points
from einsmith.plan.mapping import exact_type

SHORT_RUNS = (2, 4, 8)
"""The lengths of a result's innermost axis that a store can weave into the next one."""
_LONE_STORE = 9
_ONE_TILE = 64
_SECTOR = 32
_LEAST_BLOCK = 32
_RUNS = (256, 128, 64, 32, 16, 1)


@dataclass(frozen=True)
class Feed:
    is_row: bool
    itemsize: float
    is_async: bool = True
    """Copied in wide, pipelined pieces; else gathered element by element through registers."""
    is_boxed: bool = True
    """Whether TMA can load it."""
    is_packed_once: bool = field(default=False, kw_only=True)
    """Whether its pre-pass reads only constants, and so costs a call nothing."""
    copied: int = 0
    """Bytes that a pre-pass writes."""
    spacing: int = 1
    """Elements between the nearest two that a gather takes."""
    divides: bool = False
    """Its depth is several tiles of several axes, so every step divides for each address."""
    is_masked: bool = False
    work: int = 0
    """Operations that make each element."""
    is_across: bool = False
    """Whether it is contiguous along its rows or columns, and not its depth."""
    lookups: int = 0
    """Its other reads that vary along the sum, as the scales of groups do."""


@dataclass(frozen=True)
class TileRead:
    """An operand of the epilogue that spans the whole tile, as a residual does."""

    itemsize: int
    dim: int | None
    """0 or 1, where it is contiguous along the rows or the columns."""
    is_boxed: bool


@dataclass(frozen=True)
class ProductLayout:
    rows: tuple[int, ...]
    cols: tuple[int, ...]
    depth: int
    batch: int
    serial: float
    """The points of the reduced axes that are not mapped, for an average tile."""
    feeds: tuple[Feed, ...]
    store_dim: int | None
    """0 or 1, where the result runs along the rows or the columns."""
    is_store_aligned: bool
    depth_extents: tuple[int, ...]
    is_uneven: bool
    """Whether tiles differ in how many steps they take."""
    tile_reads: tuple[TileRead, ...]
    scale_run: int
    """How many neighbouring columns share their blocks' scales: a power of two, up to 256."""
    has_data_bounds: bool
    """Whether data decides how many steps a tile takes."""
    lone_run: int
    """The results in each run that a tile stores, if those are short and far apart; else 0."""

    def grid(self, s: Schedule) -> tuple[int, int]:
        rows, cols = (
            math.prod(map(tiles, extents, box)) if box else tiles(math.prod(extents), size)
            for extents, box, size in ((self.rows, s.row_box, s.m), (self.cols, s.col_box, s.n))
        )
        return rows, cols

    def blocks(self, s: Schedule) -> int:
        return self.batch * math.prod(self.grid(s)) * s.split

    def steps(self, s: Schedule) -> int:
        boxes = math.prod(map(tiles, self.depth_extents, s.depth_box))
        along = boxes if s.depth_box else tiles(self.depth, s.k)
        return tiles(math.ceil(self.serial * along), s.split)


@cache
def box_sides(extents: tuple[int, ...], size: int, least: int) -> tuple[int, ...]:
    """Powers of two that multiply to `size` with little padding, the last `least` or more."""
    shifts = range(size.bit_length())
    choices = (s for s in itertools.product(shifts, repeat=len(extents) - 1) if sum(s) in shifts)
    boxes = [(*(1 << shift for shift in outer), size >> sum(outer)) for outer in choices]

    def cost(box: tuple[int, ...]) -> tuple[float, list[int]]:
        count = math.prod(map(tiles, extents, box))
        return count * (1 if box[-1] >= min(least, extents[-1]) else 1.35), [-s for s in box[::-1]]

    return min(boxes, key=cost)


def exact_box(extents: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Sides that multiply to `size`, of which all but the first divide their extents.

    Past the end of a shifted axis a window's operand is not zero, and a mask is no box.
    """
    sides: list[int] = []
    for extent in reversed(extents[1:]):
        sides.append(math.gcd(extent, size))
        size //= sides[-1]
    return (size, *reversed(sides))


def layout_of(group: Group, s: Schedule, itemsize: int, has_boxes: bool) -> ProductLayout:
    rows, cols = (tuple(group.axes[at] for at in own) for own in (s.rows, s.cols))
    depth = tuple(group.reduced[at] for at in s.depth)
    found = oriented(group, rows)
    assert found is not None
    row_sides = {plain_read(each.a) or each.a for each in found.products}
    feeds = []
    for operand, mode in zip(
        operands(group), itertools.chain(s.staged, itertools.repeat("")), strict=False
    ):
        is_row = operand in row_sides
        is_boxed = bool(s.row_box if is_row else s.col_box)
        dim, summed = rows if is_row else cols, frozenset(group.reduced)
        side = _OperandSide(dim, depth, is_row, is_boxed, bool(s.depth_box), summed)
        feed = _feed(operand, side, mode, itemsize, has_boxes, s.unroll)
        feeds.append(replace(feed, is_packed_once=True) if mode and is_constant(operand) else feed)
    looped = [axis for axis in group.reduced if axis not in depth]
    bounds = loop_bounds(group, looped if s.unroll == 1 else (), rows + cols)
    ends = DataBounds.of(group, depth, rows + cols)
    return ProductLayout(
        tuple(points([axis]) for axis in rows),
        tuple(points([axis]) for axis in cols),
        points(depth),
        points(axis for axis in group.axes if axis not in rows + cols),
        points(looped) * share_taken(bounds) * ends.share_taken(),
        tuple(feeds),
        *_store(accesses(group)[0], (rows, cols), s.boxed),
        tuple(points([axis]) for axis in depth),
        bool(bounds),
        tuple(_tile_reads(group, (rows, cols), s.boxed)),
        next(run for run in _RUNS if _share(found.scales, cols, run)),
        bool(ends),
        _lone_run(accesses(group)[0], rows + cols),
    )


def _share(values: list[Expr], dim: Axes, run: int) -> bool:
    """Whether each aligned `run` of a flat dim's points has the same values."""
    if not values or run == 1:
        return True
    within = TileDim("within", run)
    span = Span(dim, within)
    places = span.env(Axis("run", span.count)).values
    return not any(within in substitute(value, places).free for value in values)


def _tile_reads(group: Group, dims: tuple[Axes, Axes], boxed: Sequence[bool]) -> Iterator[TileRead]:
    for read in group.reads:
        if read.free.isdisjoint(group.reduced) and not any(map(read.free.isdisjoint, dims)):
            along, is_whole = _store(read, dims, boxed)
            is_even = all(
                FAR not in (stride(read, axis) for axis in dim) and (box or tail(read, dim) == dim)
                for dim, box in zip(dims, boxed, strict=False)
            )
            is_boxed = is_whole and is_even and is_aligned(read.tensor) and read.dtype is not BOOL
            yield TileRead(read.dtype.itemsize, along, is_boxed)


def shifted_axes(read: Read) -> set[Axis]:
    """The axes that share an index with another, as a window's do. No alignment survives that.

    A start that comes from data moves whole rows, unless it moves along them.
    """
    shifted: set[Axis] = set()
    for index, step in zip(read.indices, read.tensor.strides, strict=True):
        form = Linear.of(index)
        terms = {term: factor for term, factor in form.terms.items() if term.is_index}
        own = Linear(terms, form.constant).expr() if terms and step != 1 else index
        if len(own.free) > 1 and not _is_blocked(own):
            shifted |= own.free
    return shifted


def _is_blocked(index: Expr) -> bool:
    """Whether its axes are the digits of one number, in blocks that whole tiles divide."""
    form, size = Linear.of(index), 1
    digits = sorted(form.terms.items(), key=lambda term: term[1])
    for axis, step in digits:
        if not isinstance(axis, Axis) or step != size:
            return False
        size = step * axis.extent if isinstance(axis.extent, int) else 0
    block = digits[-1][1]
    return not form.constant and block >= _LEAST_BLOCK and block.bit_count() == 1


def _store(output: Read, dims: tuple[Axes, Axes], boxed: Sequence[bool]) -> tuple[int | None, bool]:
    steps = [stride(output, dim[-1]) for dim in dims]
    if 1 not in steps:
        return None, False
    along = steps.index(1)
    runs = [
        points(dim[-1:] if box else tail(output, dim))
        for dim, box in zip(dims, boxed, strict=False)
    ]
    length = runs[along]
    if length in SHORT_RUNS and steps[1 - along] == length:
        along = 1 - along
        length *= runs[along]
    return along, length * output.dtype.itemsize % 16 == 0


def _lone_run(output: Read, axes: Axes) -> int:
    run, sector = 1, _SECTOR // output.dtype.itemsize
    for step, size in sorted((stride(output, axis), points([axis])) for axis in axes):
        if step >= sector:
            return run * (2 * run < sector)
        run *= size
    return 0


@dataclass(frozen=True)
class _OperandSide:
    dim: Axes
    depth: Axes
    is_row: bool
    is_boxed: bool
    has_depth_box: bool
    summed: frozenset[Axis]


def _feed(
    operand: Expr, side: _OperandSide, mode: str, itemsize: int, has_boxes: bool, unroll: int
) -> Feed:
    read, dim, depth = main_read(operand), side.dim, side.depth
    if mode and not isinstance(operand, Read):
        copied = points(operand.free) * itemsize
        return Feed(side.is_row, itemsize, copied=copied, is_across=mode == "lane")
    if read is None:
        return Feed(side.is_row, 0, False, False, work=operations(operand))
    shifted = shifted_axes(read)
    is_flat = mode == "lane" or tail(read, dim) == dim
    is_even_dim = side.is_boxed or (is_flat and shifted.isdisjoint(dim[1:]))
    is_even_depth = shifted.isdisjoint(depth) and (mode == "depth" or tail(read, depth) == depth)
    is_even_depth |= side.has_depth_box
    is_box = has_boxes and is_even_dim and is_even_depth
    if mode in ("depth", "lane"):
        along = depth if mode == "depth" else dim
        walk = along if shifted.isdisjoint(along) else along[-1:]
    else:
        along = next((own for own in (depth, dim) if stride(read, own[-1]) == 1), ())
        walk = tail(read, along)
    length = known_factor(product([axis.extent for axis in walk])) * read.dtype.itemsize
    is_cut = side.is_boxed if along is dim else side.has_depth_box
    joined = [stride(read, axis) for axis in walk if not is_cut and shifted.isdisjoint(walk)]
    is_wide = bool(walk) and walk[-1] not in shifted
    is_wide = is_wide and (bool(mode) or is_aligned(read.tensor, joined))
    is_wide = is_wide and (is_box or length % 16 == 0)
    is_plain = operand is read and exact_type(read).itemsize == itemsize
    return Feed(
        side.is_row,
        read.dtype.itemsize / (1 if operand is read else unroll),
        is_wide,
        is_box and is_wide,
        copied=_copied(read, along, points(walk)) if mode else 0,
        spacing=1 if walk else min(stride(read, own[-1]) or FAR for own in (depth, dim)),
        divides=len(depth) > 1 and points(depth) > _ONE_TILE and not is_even_depth,
        is_masked=not mode and not shifted.isdisjoint(depth),
        work=0 if is_plain else operations(operand) + 2,
        is_across=along is dim,
        lookups=sum(r is not read and bool(r.free & side.summed) for r in find(Read, operand)),
    )


def _copied(read: Read, inner: Axes, run: int) -> int:
    """A copy's bytes; more if it transposes, or stores its runs' ends an element at a time."""
    transposes = bool(inner) and stride(read, inner[-1]) != 1
    size = run * read.dtype.itemsize
    ends = size % 16 / size if size > 16 else 0
    return round(size_in_bytes(read.tensor) * (1 + transposes / 32 + _LONE_STORE * ends))
