"""Thread layouts: which thread holds which elements of a tile.

A dim has the same distribution wherever it appears, and the dims of one tile use different bits of
the thread index. So broadcasting moves no data: threads that differ in unused bits hold copies.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from einsmith.codegen.simt.runs import MemoryAccess, run_along
from einsmith.ir.expr import Expr, Size
from einsmith.ir.walk import find
from einsmith.lower.span import by_contiguity, dim_step
from einsmith.lower.tile import (
    Check,
    Dot,
    Load,
    PlacedDim,
    Scan,
    Step,
    Store,
    Tile,
    TileDim,
    dims_of,
    expressions,
    steps,
)

NEAR = 4
"""The largest stride, in elements, at which neighbouring threads still share cache lines."""
_TRANSPOSED = 8
"""The threads along the first dim of a transposition, unless the others cannot use the rest."""


@dataclass(frozen=True)
class Spread:
    """A block-cyclic distribution of a dim: `run` elements at a time go to each of `threads`
    threads, whose indices are `stride` apart."""

    threads: int
    stride: int
    run: int
    count: int
    """The elements that each thread holds."""

    @staticmethod
    def of(extent: int, threads: int, stride: int, run: int) -> Spread:
        threads = min(threads, extent)
        count = extent // threads  # it need not be a power of two
        return Spread(threads, stride, math.gcd(run, count), count)

    @property
    def bits(self) -> int:
        """The mask of the bits of the thread index that this dim uses."""
        return (self.threads - 1) * self.stride

    def digit(self, thread: Size) -> Size:
        return thread // self.stride % self.threads

    def point(self, thread: Size, register: Size) -> Size:
        turn, within = register // self.run, register % self.run
        return (turn * self.threads + self.digit(thread)) * self.run + within


Layout: TypeAlias = dict[TileDim, Spread]


def sorted_dims(*roots: Expr) -> tuple[TileDim, ...]:
    """The dims of `roots` in a fixed order, so that a kernel always gives the same text."""
    return tuple(sorted(dims_of(*roots), key=lambda dim: dim.name))


class DimAccess(NamedTuple):
    """A memory access of `points` elements, described along its dim of least stride."""

    points: int
    itemsize: int
    step: int
    width: int
    """The elements in its widest vector."""


class Lead(NamedTuple):
    """What a schedule sets for the dim that neighbouring threads go along. 0 leaves it open."""

    run: int = 0
    lanes: int = 0


_OPEN = Lead()


def spreads_for(
    dims: Sequence[tuple[int, Sequence[DimAccess]]],
    threads: int,
    run_bytes: int,
    lead: Lead = _OPEN,
) -> list[Spread]:
    """A distribution for each extent, given its accesses. For coalescing, neighbouring threads go
    along the dim with the most contiguous bytes, or on a tie the last."""
    weights = [sum(u.points * u.itemsize / u.step for u in uses) for _, uses in dims]
    order = sorted(range(len(dims)), key=lambda at: (weights[at], at), reverse=True)
    extents = [dims[at][0] for at in order]
    near = [[use for use in dims[at][1] if use.step <= NEAR] for at in order]
    share, runs = max(math.prod(extents) // threads, 1), list[int]()
    for extent, uses in zip(extents, near, strict=True):
        wanted = lead.run if lead.run and not runs else _run(uses, run_bytes)
        runs.append(min(wanted, extent & -extent, share & -share))
        share //= runs[-1]
        if lead.lanes and len(runs) == 1:  # every thread beyond the lanes must find points
            share = min(share, max(math.prod(extents[1:]) * lead.lanes // threads, 1))
    # An odd factor of an extent stays within a thread.
    slots = [(extent & -extent) // run for extent, run in zip(extents, runs, strict=True)]
    if len(order) > 1 and near[1] and weights[order[1]] * 4 >= weights[order[0]]:
        # In a transposition a warp must reach along both dims.
        slots[0] = min(slots[0], max(_TRANSPOSED, threads // math.prod(slots[1:])))
    slots[:1] = [min(slot, lead.lanes or slot) for slot in slots[:1]]
    spreads, stride = {}, 1
    for at, extent, run, slot in zip(order, extents, runs, slots, strict=True):
        spreads[at] = Spread.of(extent, min(slot, threads // stride), stride, run)
        stride *= spreads[at].threads
    return [spreads[at] for at in range(len(dims))]


def _run(uses: Sequence[DimAccess], run_bytes: int) -> int:
    """How many consecutive elements a thread holds. Over one hurts the coalescing of scalar
    accesses, so at least half of the accesses must be vectors."""
    wide = [use for use in uses if use.width > 1]
    if not wide or 2 * len(wide) < len(uses):
        return 1
    return min(max(u.width for u in wide), 2 * run_bytes // max(u.itemsize for u in wide))


def arrange(
    dims: Sequence[TileDim],
    accesses: Sequence[MemoryAccess],
    threads: int,
    run_bytes: int,
    lead: Lead = _OPEN,
) -> Layout:
    uses: dict[TileDim, list[DimAccess]] = {dim: [] for dim in dims}
    for access in accesses:
        if own := sorted_dims(access.offset):
            dim = by_contiguity(own, access.offset)[-1]
            count, step = math.prod(each.extent for each in own), dim_step(dim, access.offset)
            width = run_along(access, dim, dim.extent, run_bytes).width
            uses[dim].append(DimAccess(count, access.itemsize, max(step, 1), width))
    spreads = spreads_for([(dim.extent, uses[dim]) for dim in dims], threads, run_bytes, lead)
    return dict(zip(dims, spreads, strict=True))


def thread_grid(rows: int, cols: int, threads: int) -> tuple[int, int]:
    """The rows and columns of threads over a product's tile, for a nearly square register tile."""
    across = 1
    while across < min(threads, cols) and across * across * rows < threads * cols:
        across *= 2
    return min(threads // across, rows), across


def home(body: tuple[Step, ...], threads: int, run_bytes: int, lead: Lead) -> Layout:
    """The main layout: the distribution of every dim that a variable or a store of `body` has."""
    every, roots = list(steps(body)), expressions(body)
    stores = [step for step in every if isinstance(step, Store)]
    shapes = [tile.dims for tile in find(Tile, *roots)]
    shapes += [step.dims for step in every if isinstance(step, Store | Check)]
    shapes += [tile.dims for step in every if (tile := getattr(step, "tile", None))]
    shapes += [(dim,) for step in every if (dim := getattr(step, "dim", None))]
    if dots := [step for step in every if isinstance(step, Dot)]:
        return _around(dots, shapes, stores, threads, run_bytes)
    dims = dict.fromkeys([*(dim for shape in shapes for dim in shape), *sorted_dims(*roots)])
    if placed := [dim for dim in dims if isinstance(dim, PlacedDim)]:
        return {dim: Spread.of(dim.extent, dim.threads, dim.stride, dim.run) for dim in placed}
    accesses = [*map(MemoryAccess.of, find(Load, *roots)), *map(MemoryAccess.of, stores)]
    layout = arrange(list(dims), accesses, threads, run_bytes, lead)
    for dim in (step.dim for step in every if isinstance(step, Scan)):
        if layout[dim].stride > 1:  # down columns a thread's terms may be neighbours, as one run
            layout[dim] = replace(layout[dim], run=layout[dim].count)
    return layout


def _around(
    dots: list[Dot],
    shapes: Iterable[tuple[TileDim, ...]],
    stores: list[Store],
    threads: int,
    run_bytes: int,
) -> Layout:
    """The layout of a body with products: threads form a 2-D grid, with each dim on one side."""
    largest = max((dot.tile for dot in dots), key=lambda t: t.dims[0].extent * t.dims[1].extent)
    rows, cols = largest.dims
    down, across = thread_grid(rows.extent, cols.extent, threads)
    sides = {dim: side for dot in dots for side, dim in enumerate(dot.tile.dims)}
    for pair in (shape for shape in shapes if len(shape) == 2):
        for dim, other in (pair, pair[::-1]):
            if other in sides:
                sides.setdefault(dim, 1 - sides[other])
    for dot in dots:  # an operand that is made from variables has its rows' side
        sides.setdefault(dot.k, int(bool(sorted_dims(*find(Tile, dot.a)))))
    is_transposed = any(len(s.dims) == 2 and sides[s.dims[-1]] == 0 for s in stores[-1:])
    grid = [(down, 1), (across, down)] if is_transposed else [(down, across), (across, 1)]
    run = max(run_bytes // largest.dtype.itemsize, 1)
    return {dim: Spread.of(dim.extent, *grid[side], run) for dim, side in sides.items()}
