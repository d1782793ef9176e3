"""The schedules of a ragged loop, for any general emitter.

Lengths are known only at run time. So the tile follows their mean, which the sizes imply, and the
skeleton deals with the rows that are far from it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from einsmith.devices.device import Device
from einsmith.ir.expr import Apply, Axis, ceil_pow2
from einsmith.ir.operations import COSTLY
from einsmith.ir.ragged import OWNER
from einsmith.ir.walk import find, hint, slope_hint
from einsmith.lower.ragged import has_lanes_in_order, ragged_problem
from einsmith.lower.ragged_pieces import unit_length
from einsmith.lower.schedule import Schedule
from einsmith.plan.cost import launch_seconds, operations, scalar_rate
from einsmith.plan.group import Group, points
from einsmith.plan.ragged_group import ragged_nest

_THREADS, _THREAD_POINTS = 128, 4
_WIDEST_GPU_TILE, _CPU_VECTORS = 128, 8
_LEAST_UNITS = 8
"""An axis with room for fewer is not worth the launches that cut its long rows."""
_MOST_PARTS = 1 << 22
_BLOCK_TERMS, _THREADED_TERMS = 1 << 13, 1 << 15
_PLAIN_VECTOR, _GATHERED_VECTOR = 3, 20
_CUT_TERMS = 1 << 18
_TRITON_SLOWDOWN = 1.3
"""It changes a tile's layout between the ends and the members, through shared memory."""
_UNLIKE = 0.05
"""How much slower a schedule is taken to be for each factor of two from the default."""


class RaggedSpace:
    def __init__(self, group: Group, device: Device, kind: type[Schedule], language: str) -> None:
        self._slowdown = _TRITON_SLOWDOWN if language == "triton" else 1
        self.group, self.device, self.kind = group, device, kind
        self.nest = ragged_nest(group)
        self.usual, self.terms = self.nest.usual_lengths[0], self.nest.terms(group)
        self._options = {each.name for each in fields(kind)}

    def candidates(self) -> list[Schedule]:
        default = self._default
        return [*dict.fromkeys([default, replace(default, split=1), *self.neighbours(default)])]

    @cached_property
    def _default(self) -> Schedule:
        group, nest = self.group, self.nest
        others = [axis for axis in group.axes if axis not in nest.rows]
        near = [axis for axis in others if self._is_contiguous(axis)]
        cols = [*(axis for axis in others if axis not in near), *near] if near else []
        is_dense = (
            not cols and points(nest.inner) >= 4 and any(map(self._is_contiguous, nest.inner))
        )
        depth = nest.inner if is_dense else (nest.loops[0].axis,)
        base = self.kind.of(
            Schedule(
                "ragged",
                tuple(map(group.axes.index, nest.rows)),
                tuple(map(group.axes.index, cols)),
                tuple(map(group.reduced.index, depth)),
            )
        )
        deep = points(nest.inner) if is_dense else self.usual
        sized = self._on_gpu if self.device.is_gpu else self._on_cpu
        s = sized(base, points(cols), deep)
        if nest.is_serial:
            return replace(s, m=1, k=s.k if has_lanes_in_order(group, s, self.device) else 1)
        return replace(s, split=self._pieces(s))

    def _is_contiguous(self, axis: Axis) -> bool:
        """Whether an access that each member has of its own runs along the axis."""
        ranged = {each.axis for each in self.nest.loops}
        moving = (read for read in self.nest.reads if read.free & ranged)
        return any(slope_hint(read.tensor.offset(read.indices), axis) == 1 for read in moving)

    def _with(self, s: Schedule, **options: Any) -> Schedule:
        """With those of the options that its emitter has."""
        return replace(
            s, **{name: value for name, value in options.items() if name in self._options}
        )

    def _on_gpu(self, s: Schedule, cols: int, deep: int) -> Schedule:
        threads = min(_THREADS, self.device.max_threads)
        n = min(ceil_pow2(cols), _WIDEST_GPU_TILE)
        lanes = max(threads * _THREAD_POINTS // n, 1)
        is_along = n == 1 and self.group.reduced[s.depth[0]] is self.nest.loops[0].axis
        # Most rows take one step, in which each thread has several loads of one row in flight.
        wanted = ceil_pow2(deep + deep // 2 * is_along)
        k = min(wanted, max(lanes // 8, 1) if n > 1 else min(_WIDEST_GPU_TILE, lanes))
        m = min(lanes // k, ceil_pow2(points(self.nest.rows)))
        k = lanes // m if deep > k else k
        warps = max(threads // self.device.warp, 1)
        s = replace(s, m=m, n=n, k=k, unroll=1 if n == 1 else 4)
        sharers = max(threads // m, 1) if is_along and m > 1 else 0
        return self._with(s, warps=warps, lanes=sharers, overlap="pdl" in self.device.features)

    def _on_cpu(self, s: Schedule, cols: int, deep: int) -> Schedule:
        vector = self.device.vector_bytes // max(self.nest.body.dtype.itemsize, 4)
        n = min(cols, _CPU_VECTORS * vector)
        k = 1 if n > 1 or deep < self._least_vector else vector * (4 if deep >= 16 * vector else 1)
        rows = points(self.nest.rows)
        each = max(self.terms // points(self.group.axes) * n, 1)
        turns = max(min(_BLOCK_TERMS // each, rows // (8 * self.device.units)), 1)
        return self._with(replace(s, n=n, k=k, turns=turns), threaded=self.terms >= _THREADED_TERMS)

    @property
    def _least_vector(self) -> int:
        """The shortest rows that gain from vectors. A gather takes as long for few lanes as all."""
        ranged = {each.axis for each in self.nest.loops}
        indices = (index for read in self.nest.reads for index in read.indices)
        gathers = any(not index.is_index and index.free & ranged for index in indices)
        is_light = not any(op.name in COSTLY for op in find(Apply, self.nest.body))
        return _GATHERED_VECTOR if gathers and is_light else _PLAIN_VECTOR

    def _pieces(self, s: Schedule) -> int:
        loop, device = self.nest.loops[0], self.device
        longest = 2 * self.usual if loop.is_static else hint(loop.axis.extent)
        units = longest // unit_length(self.group, s, device)
        is_small = not device.is_gpu and self.terms < _CUT_TERMS
        if loop.test.name == OWNER or units < _LEAST_UNITS or device.units == 1 or is_small:
            return 1
        others = points(self.group.axes) // points(self.nest.rows)
        wanted = max(4 * device.units * s.n // others, device.units // 4, 2)
        return max(min(wanted, units * points(self.nest.rows), _MOST_PARTS // others), 1)

    def estimate(self, s: Schedule) -> float:
        device, default = self.device, self._default
        moved = self.nest.traffic(self.group) / device.bandwidth
        work = self.terms * (operations(self.nest.body) + 2) / scalar_rate(device)
        seconds = max(moved, work) + launch_seconds(device) * (3 if default.split > 1 else 1)
        seconds *= self._slowdown
        names = ["m", "n", "k", "turns", "unroll", "split", *self._options & {"warps"}]
        ratios = (getattr(s, name) / getattr(default, name) for name in names)
        return seconds * (1 + _UNLIKE * sum(min(abs(math.log2(each)), 2) for each in ratios))

    def neighbours(self, s: Schedule) -> list[Schedule]:
        fitting = (
            each for each in self._around(s) if not ragged_problem(self.group, each, self.device)
        )
        return [each for each in fitting if each != s and not each.option_problem()]

    def _around(self, s: Schedule) -> Iterator[Schedule]:
        is_gpu = self.device.is_gpu

        def sizes(size: int) -> list[int]:
            return [size * 2, size // 2] if size > 1 else [2]

        yield from (replace(s, k=k) for k in sizes(s.k))
        yield from (replace(s, n=n) for n in sizes(s.n) if s.cols and n > 1)
        yield from (replace(s, unroll=each) for each in (1, 2, 4, 8))
        yield from (replace(s, split=each) for each in (1, s.split * 2) if s.split > 1)
        if not is_gpu:
            yield replace(s, k=1 if s.k > 1 else self.device.vector_bytes // 4)
            yield from (replace(s, turns=each) for each in (s.turns * 4, max(s.turns // 4, 1)))
            return
        yield from (replace(s, m=m) for m in sizes(s.m))
        yield from (replace(s, m=m, k=max(s.k * s.m // m, 1)) for m in sizes(s.m))
        if sharers := getattr(s, "lanes", 0):
            yield from (self._with(s, lanes=each) for each in sizes(sharers) if each <= s.k)
        for warps in sizes(getattr(s, "warps", 1)):
            if warps * self.device.warp <= min(self.device.max_threads, 512):
                yield self._with(s, warps=warps)
