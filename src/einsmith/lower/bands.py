"""A product with the window that slides over its result, for a band of rows and a tile of channels.

    t = x[band] @ w, in the block's own memory;   for each row and pixel: y = fold(its window of t)

Along a row a window keeps its pixels in registers, and loads only those that it has not met.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.ir.build import TRUE, all_of, apply, const, maximum, minimum, promote
from einsmith.ir.expr import Axis, Expr, Read, Size, Tensor, as_expr, ceil_div
from einsmith.ir.walk import substitute
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.contract import choose_instruction, operand
from einsmith.lower.kernels import lower
from einsmith.lower.panels import stored_whole
from einsmith.lower.schedule import Schedule
from einsmith.lower.span import IndexEnv, Span
from einsmith.lower.staging import stage
from einsmith.lower.tile import Assign, Dot, Kernel, Tile, TileDim
from einsmith.lower.validate import misfit
from einsmith.plan.algebra import combined
from einsmith.plan.contraction import oriented
from einsmith.plan.group import Group, points
from einsmith.plan.stencil_tails import StencilTail

_Taps = dict[tuple[int, int], Tile]


def window_copies(tail: StencilTail, name: str) -> list[Group]:
    """The window's weights, with their channels innermost."""
    axes = tail.down.tap, tail.along.tap, tail.channel
    return [stored_whole(f"{name} window {at}", axes, w) for at, w in enumerate(tail.weights)]


def lower_banded(
    name: str, tail: StencilTail, s: Schedule, device: Device, plain: Callable[[Group], Schedule]
) -> list[Kernel]:
    """As `lower`, for the product and its tail."""
    copies, group = stage(tail.product, s, name)
    helpers = [
        kernel
        for copy in (*copies, *window_copies(tail, name))
        for kernel in lower(copy.writes[0].tensor.name, copy, plain(copy), device, plain)
    ]
    return [*helpers, _kernel(KernelBuilder(name, group, s, device), tail)]


def _kernel(builder: KernelBuilder, tail: StencilTail) -> Kernel:
    s, axes = builder.schedule, builder.group.axes
    pixels = tail.rows_for(s.band_rows) * points([tail.along.source])
    is_plain = s.split == 1 and not (s.winograd_side or s.row_box or s.col_box or s.resident)
    is_mapped = [axes[at] for at in s.cols] == [*tail.sides.cols] and s.skeleton == "contract"
    if s.band_rows < 1 or s.m < pixels or not is_plain or not is_mapped:
        raise misfit(builder.device, "a `band` takes a plain product whose `m` holds its pixels")
    bands = Axis("band", ceil_div(tail.down.pixel.extent, s.band_rows))
    cols = builder.span(tail.sides.cols, s.n)
    tensor = Tensor.dense(f"{tail.tensor.name} band", tail.tensor.dtype, (s.m, s.n))
    sources = tail.down.source, tail.along.source
    with builder.grid(Span((bands,), None), cols, sources) as (images, band, col):
        last = tail.down.source.extent - tail.rows_for(s.band_rows)
        top = minimum(maximum(band * s.band_rows * tail.down.step + tail.down.start, 0), last)
        own = _Band(
            builder, tail, builder.local(tensor), images, builder.bind("top", top, last + 1)
        )
        with builder.branch(TRUE):  # an emitter sees a whole product there
            own.multiply(pixels, cols, cols.env(col))
        own.slide(band * s.band_rows, col * s.n)
    return builder.kernel()


class _Band:
    def __init__(
        self, builder: KernelBuilder, tail: StencilTail, local: Tensor, images: IndexEnv, top: Size
    ) -> None:
        """`local` holds the product's rows from `top` on, pixel by pixel."""
        self.builder, self.tail, self.local, self.images, self.top = (
            builder,
            tail,
            local,
            images,
            top,
        )
        self.width = tail.along.source.extent
        self.lanes = TileDim("channel", builder.device.vector_bytes // 4)

    def multiply(self, pixels: int, cols: Span, across: IndexEnv) -> None:
        builder, tail, nest = self.builder, self.tail, self.builder.nest()
        found, rows = oriented(builder.group, tail.sides.rows), TileDim("pixel", builder.schedule.m)
        assert found is not None and cols.dim is not None and nest.span.dim is not None
        (product,), (write,), dims = found.products, builder.group.writes, (rows, cols.dim)
        place: dict[Expr, Size] = {
            tail.down.source: self.top + rows // self.width,
            tail.along.source: rows % self.width,
        }
        env = self.images & across & IndexEnv(place, apply("lt", rows, pixels))
        total = builder.let("sum", const(0, product.fold.dtype.computed), dims)
        instruction, dtype = choose_instruction(builder, product)
        with builder.steps(nest, self.images) as terms:
            for term in terms:
                at = IndexEnv(env.values | term.values, term.valid)
                a, b = (operand(builder, side, at, dtype) for side in (product.a, product.b))
                sizes = pixels, across.filled, term.filled
                builder.emit(Dot(total, a, b, nest.span.dim, instruction.name, *sizes))
        env.values[product.fold] = promote(total, product.fold.dtype)
        builder.write(replace(write, tensor=self.local, indices=dims), env, dims)

    def slide(self, first_row: Size, first_channel: Size) -> None:
        builder, tail, s, lanes = self.builder, self.tail, self.builder.schedule, self.lanes
        channels = minimum(tail.channel.extent - first_channel, s.n)
        runs, rows = ceil_div(s.n, lanes.extent), tail.down.pixel.extent - first_row
        with builder.loop("channels", runs, 0, ceil_div(channels, lanes.extent)) as run:
            lane = run * lanes.extent + lanes
            values: dict[Expr, Size] = {own: self.images.values[x] for x, own in tail.shared[:-1]}
            values[tail.channel] = first_channel + lane
            inside = apply("lt", first_channel + lane, tail.channel.extent), apply("lt", lane, s.n)
            env = IndexEnv(values, all_of(inside))
            copies = zip(tail.weights, window_copies(tail, builder.name), strict=True)
            weights = {weight: self._weights(copy, env) for weight, copy in copies}
            with builder.loop("row", s.band_rows, 0, minimum(rows, s.band_rows)) as row:
                self._row(env & IndexEnv({tail.down.pixel: first_row + row}), lane, weights)

    def _taps(self, columns: int) -> list[tuple[int, int]]:
        return [*itertools.product(range(points([self.tail.down.tap])), range(columns))]

    def _weights(self, copy: Group, env: IndexEnv) -> _Taps:
        def weight(*tap: int) -> Tile:
            read = Read(copy.writes[0].tensor, (*map(as_expr, tap), self.tail.channel))
            return self.builder.let("weight", self.builder.value(read, env), (self.lanes,))

        return {tap: weight(*tap) for tap in self._taps(points([self.tail.along.tap]))}

    def _row(self, env: IndexEnv, lane: Size, weights: dict[Expr, _Taps]) -> None:
        builder, tail, dims = self.builder, self.tail, (self.lanes,)
        down, along, (fold,) = tail.down, tail.along, tail.reader.folds
        columns = points([along.tap])

        def at(column: Size, r: int, s: int) -> dict[Expr, Size]:
            return {**env.values, along.pixel: column, down.tap: r, along.tap: s}

        def pixel(column: Size, r: int, s: int) -> Tile:
            row = env.values[down.pixel] * down.step + r + down.start - self.top
            place = row * self.width + column * along.step + s + along.start
            held = Read(self.local, (as_expr(place), as_expr(lane)))
            value = builder.value(tail.pixel, IndexEnv({**at(column, r, s), tail.reads[0]: held}))
            return builder.let("pixel", value, dims)

        kept = {tap: pixel(0, *tap) for tap in self._taps(columns - along.step)}
        with builder.loop("column", along.pixel.extent) as column:
            window = {tap: kept.get(tap) or pixel(column, *tap) for tap in self._taps(columns)}

            def term(tap: tuple[int, int]) -> Expr:
                known = {w: promote(own[tap], w.dtype) for w, own in weights.items()}
                known[tail.pixel] = promote(window[tap], tail.pixel.dtype)
                return substitute(fold.body, {**at(column, *tap), **known})

            lines = itertools.groupby(window, lambda tap: tap[0])
            total = combined(
                fold.combine, (combined(fold.combine, map(term, own)) for _, own in lines)
            )
            result = builder.let("total", builder.value(total, IndexEnv({})), dims)
            point = env & IndexEnv({along.pixel: column, fold: promote(result, fold.dtype)})
            for write in tail.reader.writes:
                builder.write(write, point, dims)
            for (r, s), tile in kept.items():
                builder.emit(Assign(tile, window[r, s + along.step]))
