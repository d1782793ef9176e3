"""A 3 by 3 convolution by Winograd's transforms, in one kernel.

    for each patch: V = Bt x B;   for each panel of filters: M = V @ U, point by point;  y = At M A

V and M are a block's own, so they stay in its cache. A pre-pass makes U of the filters.

The transforms mix a patch's pixels, so each result takes the rounding errors of the largest. A
patch whose pixels differ too much in size, or whose results are not finite, is summed term by term.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from einsmith.ir.build import TRUE, all_of, apply, cast, const, is_finite, minimum, select
from einsmith.ir.dtypes import FLOAT32, FLOAT64
from einsmith.ir.expr import Axis, Combine, Expr, Size, Tensor, as_expr, ceil_div
from einsmith.ir.walk import substitute
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.panels import stored_whole
from einsmith.lower.schedule import Schedule
from einsmith.lower.span import IndexEnv, digits
from einsmith.lower.tile import Assign, Dot, Load, Reduce, Store, Tile, TileDim
from einsmith.plan.group import Group, label
from einsmith.plan.winograd import (
    POINTS,
    TAPS,
    Filtering,
    filter_matrix,
    filtering,
    transformed_pixels,
    transformed_sums,
)

_OVER_PIXEL, _OVER_PEAK = 0.75, 3.0
"""Each result's nine pixels must together be so many times the patch's largest pixel, and its
largest element. A pixel's size is the sum of its channels' magnitudes."""

_ZERO = const(0, FLOAT32)
_LINE = 16
"""The elements between a block's planes, which would otherwise share a few sets of the cache."""


def winograd_problem(group: Group, s: Schedule) -> str:
    found = filtering(group)
    if found is None or s.skeleton != "contract" or s.winograd_side not in POINTS:
        return "`winograd` is 2 or 4, for a 3 by 3 convolution of float32 with steps of 1"
    is_plain = s.split == s.unroll == 1 and not (any(s.staged) or s.row_box or s.col_box)
    channels = found.channel.extent
    if not is_plain or channels != s.k or not s.panel_shape or s.n % s.panel_shape[0]:
        return "`winograd` takes all the channels at once, whole panels, and no other pre-pass"
    return ""


def filter_copies(group: Group, s: Schedule, name: str) -> list[Group]:
    """The transformed filters and the plain ones, both in panels."""
    found = filtering(group)
    assert found is not None
    width, matrix = s.panel_shape[0], filter_matrix(s.winograd_side)
    panel = Axis("panel", ceil_div(found.filter.extent, s.n) * (s.n // width))
    lane, place = Axis("lane", width), panel * width + Axis("lane", width)
    weight = substitute(found.product.b, {found.filter: place})
    weight = select(apply("lt", place, found.filter.extent), weight, _ZERO)
    points = Axis("row", len(matrix)), Axis("column", len(matrix))

    def combined(point: Axis, terms: Sequence[Expr]) -> Expr:
        total: Expr = const(0, FLOAT64)
        for tap, term in enumerate(terms):
            factor: Expr = const(matrix[-1][tap], FLOAT64)
            for at, row in enumerate(matrix[:-1]):
                factor = select(apply("eq", point, at), const(row[tap], FLOAT64), factor)
            total = apply("add", total, apply("mul", factor, term))
        return total

    def row_of(r: int) -> Expr:
        taps = (dict(zip(found.taps, (r, at), strict=True)) for at in range(TAPS))
        return combined(points[1], [cast(substitute(weight, tap), FLOAT64) for tap in taps])

    value = cast(combined(points[0], [*map(row_of, range(TAPS))]), FLOAT32)
    return [
        stored_whole(f"{name} transformed filters", (panel, *points, found.channel, lane), value),
        stored_whole(f"{name} filters", (panel, *found.taps, found.channel, lane), weight),
    ]


def lower_winograd(builder: KernelBuilder) -> None:
    found = filtering(builder.group)
    assert found is not None
    _Block(builder, found).write()


def _load(tensor: Tensor, *indices: Size) -> Load:
    return Load(tensor, tuple(map(as_expr, indices)), TRUE, _ZERO)


class _Block:
    """It takes `m` patches and `n` filters."""

    def __init__(self, builder: KernelBuilder, found: Filtering) -> None:
        self.builder, self.found, s = builder, found, builder.schedule
        self.side, self.reach, self.width = s.winograd_side, s.winograd_side + 2, s.panel_shape[0]
        copies = filter_copies(builder.group, s, builder.name)
        self.transformed, self.plain = (copy.writes[0].tensor for copy in copies)
        self.corners = [
            Axis(f"{label(p)}_patch", ceil_div(p.extent, self.side)) for p in found.pixels
        ]
        self.patches = builder.span((*found.images, *self.corners), s.m)
        vector = builder.device.vector_bytes // FLOAT32.itemsize
        self.channels = TileDim("channel", 2 * vector if s.k % (2 * vector) == 0 else vector)
        self.filters = TileDim("filter", math.gcd(self.width, 2 * vector))
        self.lanes = TileDim("panel_lane", self.width)
        depth = ceil_div(s.k, self.channels.extent) * self.channels.extent
        self.inputs = self._planes("transformed patches", depth)
        self.sums = self._planes("sums", self.width)
        self.halfway = self._local("halfway", self.reach, self.reach, 2 * vector)
        self.results = self._local("results", self.side, self.side, self.width)
        self.margins = self._local("margins", s.m)

    def _local(self, name: str, *shape: Size) -> Tensor:
        return self.builder.local(Tensor.dense(f"{self.builder.name} {name}", FLOAT32, shape))

    def _planes(self, name: str, length: Size) -> Tensor:
        rows, plane = self.builder.schedule.m, self.builder.schedule.m * length + _LINE
        shape, strides = (
            (self.reach, self.reach, rows, length),
            (self.reach * plane, plane, length, 1),
        )
        return self.builder.local(Tensor(f"{self.builder.name} {name}", FLOAT32, shape, strides))

    def _store(self, tensor: Tensor, indices: Sequence[Size], value: Expr, *dims: TileDim) -> None:
        self.builder.emit(Store(tensor, tuple(map(as_expr, indices)), value, dims))

    def write(self) -> None:
        builder, found, s = self.builder, self.found, self.builder.schedule
        cols, each = builder.span((found.filter,), s.n), s.n // self.width
        with builder.grid(self.patches, cols, found.pixels) as (_, row, col):
            count = self.patches.env(row).filled
            with builder.loop("patch", s.m, 0, count) as patch:
                self._transform_patch(patch, self._place(row, patch))
            panels = minimum(ceil_div(found.filter.extent, self.width) - col * each, each)
            with builder.loop("panel", each, 0, panels) as turn:
                self._multiply(col * each + turn, count)
                with builder.loop("patch", s.m, 0, count) as patch:
                    self._finish_patch(patch, self._place(row, patch), col * each + turn)

    def _place(self, row: Size, patch: Size) -> dict[Expr, Size]:
        """A patch's image, and its first result along each pixel axis."""
        axes = self.patches.axes
        indices = digits(row * self.builder.schedule.m + patch, [axis.extent for axis in axes])
        bound = [
            self.builder.bind(label(a), i, a.extent) for a, i in zip(axes, indices, strict=True)
        ]
        values = [*bound[:-2], *(corner * self.side for corner in bound[-2:])]
        return dict(zip((*self.found.images, *self.found.pixels), values, strict=True))

    def _moved(self, place: dict[Expr, Size], down: Size, along: Size) -> dict[Expr, Size]:
        p, q = self.found.pixels
        return {**place, p: place[p] + down, q: place[q] + along}

    def _pixel(self, place: dict[Expr, Size], channel: Size) -> Expr:
        """Zero past the last one that any result reads."""
        found = self.found
        inside = [apply("lt", place[p], p.extent + TAPS - 1) for p in found.pixels]
        inside.append(apply("lt", channel, found.channel.extent))
        values = {**place, found.taps[0]: 0, found.taps[1]: 0, found.channel: channel}
        pixel = select(all_of(inside), substitute(found.product.a, values), _ZERO)
        return self.builder.value(pixel, IndexEnv({}))

    def _transform_patch(self, patch: Size, place: dict[Expr, Size]) -> None:
        builder, lanes, reach = self.builder, self.channels, self.reach
        points = TileDim("point", reach * reach)
        sizes = self._local("sizes by lane", points.extent, lanes.extent)
        self._store(sizes, (points, lanes), _ZERO, points, lanes)
        with builder.loop("channels", self.inputs.shape[-1] // lanes.extent) as run:
            channel = run * lanes.extent + lanes
            with builder.loop("column", reach) as j:
                column = (self._pixel(self._moved(place, i, j), channel) for i in range(reach))
                pixels = [builder.let("pixel", each, (lanes,)) for each in column]
                for i, pixel in enumerate(pixels):
                    size = apply("add", _load(sizes, i * reach + j, lanes), apply("abs", pixel))
                    self._store(sizes, (i * reach + j, lanes), size, lanes)
                for i, value in enumerate(transformed_pixels(pixels)):
                    self._store(self.halfway, (i, j, lanes), value, lanes)
            with builder.loop("row", reach) as row:
                for at, value in enumerate(self._along_row(transformed_pixels, row, lanes)):
                    self._store(self.inputs, (row, at, patch, channel), value, lanes)
        total = self._folded(Combine.SUM, _load(sizes, points, lanes), lanes, points)
        peaks = self._folded(Combine.MAX, _load(sizes, points, lanes), points, lanes)
        needed = apply(
            "max",
            apply("mul", self._folded(Combine.MAX, total, points), const(_OVER_PIXEL, FLOAT32)),
            apply("mul", self._folded(Combine.MAX, peaks, lanes), const(_OVER_PEAK, FLOAT32)),
        )
        margin = apply("sub", self._least_window(total, points, place), needed)
        self._store(self.margins, (patch,), margin)

    def _along_row(
        self, transform: Callable[[Sequence[Expr]], list[Expr]], i: Size, lanes: TileDim
    ) -> list[Expr]:
        row = (_load(self.halfway, i, j, lanes) for j in range(self.reach))
        return transform([self.builder.let("half", each, (lanes,)) for each in row])

    def _folded(self, combine: Combine, value: Expr, dim: TileDim, *kept: TileDim) -> Tile:
        tile = self.builder.tile(combine.name.lower(), kept, FLOAT32)
        self.builder.emit(Reduce(tile, combine, value, dim))
        return tile

    def _least_window(self, size: Tile, points: TileDim, place: dict[Expr, Size]) -> Expr:
        """Of the sums of the sizes of each result's nine pixels."""
        reach, corner = self.reach, TileDim("corner", (self.side - 1) * self.reach + self.side)
        sizes = self._local("sizes", points.extent + 2 * _LINE)
        self._store(sizes, (points,), size, points)
        window: Expr = _ZERO
        for r, s in itertools.product(range(TAPS), repeat=2):
            window = apply("add", window, _load(sizes, corner + r * reach + s))
        result = self._moved(place, corner // reach, corner % reach)
        counts = [apply("lt", result[p], p.extent) for p in self.found.pixels]
        counts.append(apply("lt", corner % reach, self.side))
        window = select(all_of(counts), window, const(math.inf, FLOAT32))
        return self._folded(Combine.MIN, window, corner)

    def _multiply(self, panel: Size, count: Size) -> None:
        builder, lanes, rows = self.builder, self.lanes, self.patches.dim
        assert rows is not None
        k = TileDim("term", builder.schedule.k)
        with builder.loop("row", self.reach) as i, builder.loop("column", self.reach) as j:
            a, b = _load(self.inputs, i, j, rows, k), _load(self.transformed, panel, i, j, k, lanes)
            total = builder.tile("sum", (rows, lanes), FLOAT32)
            builder.emit(Dot(total, a, b, k, "fma", count, lanes.extent, k.extent, fresh=True))
            self._store(self.sums, (i, j, rows, lanes), total, rows, lanes)

    def _finish_patch(self, patch: Size, place: dict[Expr, Size], panel: Size) -> None:
        builder, found, lanes = self.builder, self.found, self.filters
        every = builder.let("every", _ZERO, (lanes,))
        with builder.loop("filters", self.width // lanes.extent) as run:
            lane = run * lanes.extent + lanes
            with builder.loop("column", self.reach) as j:
                column = (_load(self.sums, i, j, patch, lane) for i in range(self.reach))
                sums = [builder.let("point", each, (lanes,)) for each in column]
                for i, value in enumerate(transformed_sums(sums)):
                    self._store(self.halfway, (i, j, lanes), value, lanes)
            with builder.loop("row", self.side) as row:
                own = self._along_row(transformed_sums, row, lanes)
                results = [builder.let("result", each, (lanes,)) for each in own]
                for at, result in enumerate(results):
                    self._store(self.results, (row, at, lane), result, lanes)
                # Between them, the first and the last take every sum.
                builder.emit(
                    Assign(every, apply("add", every, apply("add", *results[:: self.side - 1])))
                )
        is_sound = is_finite(self._folded(Combine.SUM, every, lanes))
        is_sound = all_of([is_sound, apply("le", _ZERO, _load(self.margins, patch))])
        with builder.branch(apply("not", is_sound)):
            self._by_terms(place, panel)
        stops = [minimum(p.extent - place[p], self.side) for p in found.pixels]
        with (
            builder.loop("down", self.side, 0, stops[0]) as down,
            builder.loop("along", self.side, 0, stops[1]) as along,
        ):
            filter_ = panel * self.width + self.lanes
            values = {**self._moved(place, down, along), found.filter: filter_}
            values[found.product.fold] = _load(self.results, down, along, self.lanes)
            env = IndexEnv(values, apply("lt", filter_, found.filter.extent))
            for write in builder.group.plain_writes:
                builder.write(write, env, (self.lanes,))

    def _by_terms(self, place: dict[Expr, Size], panel: Size) -> None:
        builder, lanes = self.builder, self.lanes
        with builder.loop("down", self.side) as i:
            totals = [builder.let("plain_sum", _ZERO, (lanes,)) for _ in range(self.side)]
            with (
                builder.loop("tap_row", TAPS) as r,
                builder.loop("tap_column", TAPS) as s,
                builder.loop("term", builder.schedule.k) as c,
            ):
                weight = builder.let("weight", _load(self.plain, panel, r, s, c, lanes), (lanes,))
                for j, total in enumerate(totals):
                    pixel = self._pixel(self._moved(place, i + r, j + s), c)
                    builder.emit(Assign(total, apply("fma", pixel, weight, total)))
            for j, total in enumerate(totals):
                self._store(self.results, (i, j, lanes), total, lanes)
