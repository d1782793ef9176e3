"""Convolutions. The library's pads both sides alike, so any more padding is an operation before."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from einsmith.ir.expr import Size, product
from einsmith.onnx.context import NodeContext
from einsmith.onnx.converters.arithmetic import OPERATORS
from einsmith.onnx.converters.shapes import pad
from einsmith.onnx.converters.windows import (
    AUTO_PADS,
    SlidingWindow,
    Steps,
    given_windows,
    windows_over,
)
from einsmith.onnx.registry import OnnxOperator, converts, operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, require, same, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.windows import inside, summed


def filter_widths(c: NodeContext, filters: OnnxTensor, kernel_shape: Steps) -> list[int]:
    widths = [*map(c.fixed, filters.shape[2:])]
    require(not kernel_shape or [*kernel_shape] == widths, "its kernel_shape is not its weights'")
    return widths


def convolved(
    c: NodeContext,
    x: OnnxTensor,
    filters: OnnxTensor,
    bias: OnnxTensor | None,
    windows: Sequence[SlidingWindow],
    group: int,
    op: str | OnnxOperator = "convolution",
) -> Any:
    rooms = (window.room(size) for window, size in zip(windows, x.shape[2:], strict=True))
    require(all(c.holds("le", 0, room) for room in rooms), "its window is larger than its input")
    both = [min(each.before, each.after) for each in windows]
    more = [(w.before - n, w.after - n) for w, n in zip(windows, both, strict=True)]
    if any(map(any, more)):
        x = c.call(pad, x, None, [(0, 0), (0, 0), *more], "constant")
    _, strides, dilations, *_ = map(list, zip(*windows, strict=True))
    return c.call(op, x, filters, bias, strides, both, dilations, False, [0], group)


@converts("Conv", auto_pad=AUTO_PADS)
def conv(
    c: NodeContext,
    x: OnnxTensor,
    filters: OnnxTensor,
    bias: OnnxTensor | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Steps = None,
    kernel_shape: Steps = None,
    pads: Steps = None,
    strides: Steps = None,
) -> Any:
    widths = filter_widths(c, filters, kernel_shape)
    windows = windows_over(c, x.shape, widths, strides, dilations, pads, auto_pad)
    return convolved(c, x, filters, bias, windows, group)


@converts("ConvTranspose", auto_pad=AUTO_PADS)
def conv_transpose(
    c: NodeContext,
    x: OnnxTensor,
    filters: OnnxTensor,
    bias: OnnxTensor | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Steps = None,
    kernel_shape: Steps = None,
    output_padding: Steps = None,
    output_shape: Steps = None,
    pads: Steps = None,
    strides: Steps = None,
) -> Any:
    widths = filter_widths(c, filters, kernel_shape)
    windows, rank = given_windows(widths, strides, dilations, pads), len(widths)
    extras = output_padding or [0] * rank
    require(x.ndim == rank + 2 and len(extras) == rank, "its ranks differ")
    for at, (window, length, extra) in enumerate(zip(windows, x.shape[2:], extras, strict=True)):
        if output_shape:
            whole = (c.fixed(length) - 1) * window.stride + window.reach + extra
            total = whole - output_shape[at - rank]
            window = window.with_padding(max(total, 0), auto_pad)
            window = window._replace(after=window.after + min(total, 0))
        elif auto_pad.startswith("SAME"):
            window = window.with_padding(max(window.reach + extra - window.stride, 0), auto_pad)
        windows[at] = window._replace(after=window.after - extra)
    _, steps, gaps, befores, afters = map(list, zip(*windows, strict=True))
    added = [before - after for before, after in zip(befores, afters, strict=True)]
    if all(0 <= n < max(step, gap) for n, step, gap in zip(added, steps, gaps, strict=True)):
        return c.call("convolution", x, filters, bias, steps, befores, gaps, True, added, group)
    y = c.call("convolution", x, filters, None, steps, [0], gaps, True, [0], group)
    cuts = [(0, 0), (0, 0), *((-window.before, -window.after) for window in windows)]
    y = c.call(pad, y, None, cuts, "constant")
    return c.call(OPERATORS["Add"], y, c.reshape(bias, [y.shape[1], *[1] * rank])) if bias else y


@operator
def col2im(b: Builder, x: Array, sizes: Sequence[Size], steps: Sequence[Sequence[int]]) -> Array:
    """Each pixel sums over the taps that reach it."""
    windows, rank = [SlidingWindow(*each) for each in steps], len(sizes)
    counts = [w.room(size) // w.stride + 1 for w, size in zip(windows, sizes, strict=True)]
    widths = [window.width for window in windows]
    block = math.prod(widths)
    fits = x.ndim == 3 and same(x.shape[1] % block, 0) and same(x.shape[2], product(counts))
    require(fits, "its input does not hold those blocks")

    def term(n: Array, row: Array, *rest: Array) -> Array:
        place, is_hit = n * 0, n >= 0
        for w, count, pixel, tap in zip(windows, counts, rest[:rank], rest[rank:], strict=True):
            gap = pixel + w.before - tap * w.dilation
            is_hit &= (gap % w.stride == 0) & inside(gap // w.stride, count)
            row, place = row * w.width + tap, place * count + gap // w.stride
        return where(is_hit, x[n, row, place], 0)

    return summed(b, (x.shape[0], x.shape[1] // block, *sizes), widths, term).cast(x.dtype)


@converts("Col2Im")
def columns_to_image(
    c: NodeContext,
    x: OnnxTensor,
    image_shape: OnnxTensor,
    block_shape: OnnxTensor,
    *,
    dilations: Steps = None,
    pads: Steps = None,
    strides: Steps = None,
) -> Any:
    windows = given_windows(c.integers(block_shape), strides, dilations, pads)
    sizes = c.sizes(image_shape)
    require(len(sizes) == len(windows), "its image_shape and its block_shape differ in rank")
    return c.call(col2im, x, sizes, windows)
