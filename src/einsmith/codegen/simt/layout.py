"""Which thread holds which points of a tile.

A lane has one spread wherever it appears, and lanes that meet in a tile use different digits of the
thread's number. So broadcasting moves no data: threads that differ in an unused digit hold copies.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from einsmith.codegen.simt.runs import Access, run_along
from einsmith.ir.expr import Expr, Size
from einsmith.ir.walk import find
from einsmith.lower.span import by_contiguity, lane_step
from einsmith.lower.tile import (
    Check,
    Dot,
    Lane,
    Load,
    Step,
    Store,
    Tile,
    expressions,
    lanes_of,
    steps,
)

NEAR = 4
"""Up to this many elements apart, neighbouring threads still share cache lines."""
_TURNED = 8
"""The threads along the first lane of a transposition, unless the others cannot use the rest."""


@dataclass(frozen=True)
class Spread:
    """A lane is dealt in runs of `run` points to `threads` threads, which lie `stride` apart."""

    threads: int
    stride: int
    run: int
    count: int
    """The points that each thread holds."""

    @staticmethod
    def of(extent: int, threads: int, stride: int, run: int) -> Spread:
        threads = min(threads, extent)
        return Spread(threads, stride, min(run, extent // threads), extent // threads)

    @property
    def bits(self) -> int:
        """Those of a thread's number that tell its points."""
        return (self.threads - 1) * self.stride

    def digit(self, thread: Size) -> Size:
        return thread // self.stride % self.threads

    def point(self, thread: Size, register: Size) -> Size:
        turn, within = register // self.run, register % self.run
        return (turn * self.threads + self.digit(thread)) * self.run + within


Layout: TypeAlias = dict[Lane, Spread]


def sorted_lanes(*roots: Expr) -> tuple[Lane, ...]:
    """In a fixed order, so that the same kernel always gives the same text."""
    return tuple(sorted(lanes_of(*roots), key=lambda lane: lane.name))


class Use(NamedTuple):
    """An access of `points` elements, as the lane along which it moves least sees it."""

    points: int
    itemsize: int
    step: int
    width: int
    """The elements in its widest vector."""


def spreads_for(
    lanes: Sequence[tuple[int, Sequence[Use]]], threads: int, run_bytes: int
) -> list[Spread]:
    """A spread for each extent, given its uses. Neighbouring threads go along the lane on which
    most bytes lie close, or between equals the last."""
    weights = [sum(u.points * u.itemsize / u.step for u in uses) for _, uses in lanes]
    order = sorted(range(len(lanes)), key=lambda at: (weights[at], at), reverse=True)
    extents = [lanes[at][0] for at in order]
    near = [[use for use in lanes[at][1] if use.step <= NEAR] for at in order]
    share, runs = max(math.prod(extents) // threads, 1), []
    for extent, uses in zip(extents, near, strict=True):
        runs.append(min(_run(uses, run_bytes), extent, share))
        share //= runs[-1]
    slots = [extent // run for extent, run in zip(extents, runs, strict=True)]
    if len(order) > 1 and near[1] and weights[order[1]] * 4 >= weights[order[0]]:
        # In a transposition a warp must reach along both lanes.
        slots[0] = min(slots[0], max(_TURNED, threads // math.prod(slots[1:])))
    spreads, stride = {}, 1
    for at, extent, run, slot in zip(order, extents, runs, slots, strict=True):
        spreads[at] = Spread.of(extent, min(slot, threads // stride), stride, run)
        stride *= spreads[at].threads
    return [spreads[at] for at in range(len(lanes))]


def _run(uses: Sequence[Use], run_bytes: int) -> int:
    """A run spreads single accesses over more cache lines, so most must be vectors."""
    wide = [use for use in uses if use.width > 1]
    if not wide or 2 * len(wide) < len(uses):
        return 1
    return min(max(u.width for u in wide), 2 * run_bytes // max(u.itemsize for u in wide))


def arrange(
    lanes: Sequence[Lane], accesses: Sequence[Access], threads: int, run_bytes: int
) -> Layout:
    uses: dict[Lane, list[Use]] = {lane: [] for lane in lanes}
    for access in accesses:
        if own := sorted_lanes(access.offset):
            lane = by_contiguity(own, access.offset)[-1]
            count, step = math.prod(each.extent for each in own), lane_step(lane, access.offset)
            width = run_along(access, lane, lane.extent, run_bytes).width
            uses[lane].append(Use(count, access.itemsize, max(step, 1), width))
    spreads = spreads_for([(lane.extent, uses[lane]) for lane in lanes], threads, run_bytes)
    return dict(zip(lanes, spreads, strict=True))


def thread_grid(rows: int, cols: int, threads: int) -> tuple[int, int]:
    """The threads down and across a product's tile, so that each one's part is nearly square."""
    across = 1
    while across < min(threads, cols) and across * across * rows < threads * cols:
        across *= 2
    return min(threads // across, rows), across


def home(body: tuple[Step, ...], threads: int, run_bytes: int) -> Layout:
    """The spread of every lane that a variable or a store of `body` has."""
    every, roots = list(steps(body)), expressions(body)
    stores = [step for step in every if isinstance(step, Store)]
    shapes = [tile.lanes for tile in find(Tile, *roots)]
    shapes += [step.lanes for step in every if isinstance(step, Store | Check)]
    shapes += [tile.lanes for step in every if (tile := getattr(step, "tile", None))]
    shapes += [(lane,) for step in every if (lane := getattr(step, "lane", None))]
    if dots := [step for step in every if isinstance(step, Dot)]:
        return _around(dots, shapes, stores, threads, run_bytes)
    lanes = dict.fromkeys([*(lane for shape in shapes for lane in shape), *sorted_lanes(*roots)])
    accesses = [*map(Access.of, find(Load, *roots)), *map(Access.of, stores)]
    return arrange(list(lanes), accesses, threads, run_bytes)


def _around(
    dots: list[Dot],
    shapes: Iterable[tuple[Lane, ...]],
    stores: list[Store],
    threads: int,
    run_bytes: int,
) -> Layout:
    """The threads form a grid, and each lane lies along one of its two sides."""
    largest = max((dot.tile for dot in dots), key=lambda t: t.lanes[0].extent * t.lanes[1].extent)
    rows, cols = largest.lanes
    down, across = thread_grid(rows.extent, cols.extent, threads)
    sides = {lane: side for dot in dots for side, lane in enumerate(dot.tile.lanes)}
    for pair in (shape for shape in shapes if len(shape) == 2):
        for lane, other in (pair, pair[::-1]):
            if other in sides:
                sides.setdefault(lane, 1 - sides[other])
    for dot in dots:  # an operand that is made from variables has its rows' side
        sides.setdefault(dot.k, int(bool(sorted_lanes(*find(Tile, dot.a)))))
    is_turned = any(len(s.lanes) == 2 and sides[s.lanes[-1]] == 0 for s in stores[-1:])
    grid = [(down, 1), (across, down)] if is_turned else [(down, across), (across, 1)]
    run = max(run_bytes // largest.dtype.itemsize, 1)
    return {lane: Spread.of(lane.extent, *grid[side], run) for lane, side in sides.items()}
