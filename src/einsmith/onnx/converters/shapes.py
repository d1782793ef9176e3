"""Operators that only move elements. Most are views, and those of small known values fold."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from einsmith.graph.sizes import Dim, expanded, volume
from einsmith.ir.expr import Size
from einsmith.onnx.context import NodeContext, axes_in, axis_of, is_foldable
from einsmith.onnx.registry import converts, operator
from einsmith.onnx.values import OnnxTensor, OnnxValue
from einsmith.ops import views
from einsmith.ops.array import Array, call, define, full, require, where
from einsmith.ops.builder import Builder

_FAR = 2**31 - 1
"""Exporters write this, or more, for the end of a dimension of any size."""


@converts("Identity")
def identity(c: NodeContext, x: OnnxValue) -> Any:
    return (x,)


@converts("Reshape")
def reshape(c: NodeContext, x: OnnxTensor, shape: OnnxTensor, *, allowzero: int = 0) -> OnnxTensor:
    sizes = c.sizes(shape)
    if not allowzero:
        require(0 not in sizes[x.ndim :], "it copies the size of a dimension that is absent")
        sizes = [x.shape[dim] if size == 0 else size for dim, size in enumerate(sizes)]
    if -1 in sizes:
        at = sizes.index(-1)
        others = volume(views.replaced(sizes, at))
        require(c.holds("lt", 0, others), "a size of -1 is ambiguous")
        sizes[at] = divided(volume(x.shape), others)
    require(all(c.holds("le", 0, size) for size in sizes), "a size is negative")
    return c.reshape(x, sizes)


def divided(total: Dim, part: Dim) -> Dim:
    """Rounded down. Common factors cancel, so that equal sizes are spelt alike."""
    if isinstance(total, int) and isinstance(part, int):
        return total // part
    return expanded((total / part).cancel() // 1)


@converts("Flatten")
def flatten(c: NodeContext, x: OnnxTensor, *, axis: int) -> OnnxTensor:
    require(-x.ndim <= axis <= x.ndim, f"the axis {axis} is out of range for rank {x.ndim}")
    return c.reshape(x, (volume(x.shape[:axis]), volume(x.shape[axis:])))


@converts("Squeeze")
def squeeze(c: NodeContext, x: OnnxTensor, axes: OnnxTensor | None = None) -> OnnxTensor:
    listed = axes_in(c.integers(axes), x.ndim) if axes else []
    dims = listed or [dim for dim, size in enumerate(x.shape) if c.holds("eq", size, 1)]
    require(all(c.holds("eq", x.shape[dim], 1) for dim in dims), "a squeezed size is not 1")
    return c.reshape(x, [size for dim, size in enumerate(x.shape) if dim not in dims])


@converts("Unsqueeze")
def unsqueeze(c: NodeContext, x: OnnxTensor, axes: OnnxTensor) -> OnnxTensor:
    listed, sizes = c.integers(axes), iter(x.shape)
    rank = x.ndim + len(listed)
    new = set(axes_in(listed, rank))
    return c.reshape(x, [1 if dim in new else next(sizes) for dim in range(rank)])


@converts("Transpose")
def transpose(c: NodeContext, x: OnnxTensor, *, perm: Sequence[int] | None = None) -> OnnxTensor:
    order = axes_in(perm or range(x.ndim)[::-1], x.ndim)
    require(len(order) == x.ndim, f"its perm is not of rank {x.ndim}")
    return c.permute(x, order)


@converts("Expand")
def expand(c: NodeContext, x: OnnxTensor, shape: OnnxTensor) -> OnnxTensor:
    sizes = c.sizes(shape)
    require(all(c.holds("le", 0, size) for size in sizes), "a size is negative")
    return c.expand(x, sizes)


@converts("Tile")
def tile(c: NodeContext, x: OnnxTensor, repeats: OnnxTensor) -> Any:
    counts = c.sizes(repeats)
    require(len(counts) == x.ndim, "it needs a count for each dimension")
    require(all(c.holds("le", 0, count) for count in counts), "a count is negative")
    shape = [volume(pair) for pair in zip(x.shape, counts, strict=True)]
    if 0 in shape:
        return c.full(shape, 0, x)
    if all(1 in pair for pair in zip(x.shape, counts, strict=True)):
        return c.expand(x, shape)
    if x.small is not None and is_foldable(shape):
        return x.holding(np.tile(x.small, counts))
    return c.call("repeat", x, counts)


@converts("Concat")
def concat(c: NodeContext, *xs: OnnxTensor, axis: int) -> OnnxTensor:
    # Some exporters start from an empty vector, whatever the rank.
    parts = [x for x in xs if x.shape != (0,)] or [*xs]
    return c.concatenate(parts, axis_of(axis, parts[0].ndim))


def pieces(c: NodeContext, x: OnnxTensor, dim: int, lengths: Sequence[Dim]) -> list[OnnxTensor]:
    fits = all(c.holds("le", 0, n) for n in lengths) and c.holds("eq", sum(lengths), x.shape[dim])
    require(fits, f"its parts do not add up to the size {x.shape[dim]}")
    starts = accumulate(lengths, initial=0)
    return [c.narrow(x, dim, start, n) for start, n in zip(starts, lengths, strict=False)]


@converts("Split")
def split(
    c: NodeContext,
    x: OnnxTensor,
    lengths: OnnxTensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[OnnxTensor]:
    dim, count = axis_of(axis, x.ndim), len(c.wanted)
    if lengths and lengths.shape != (0,):
        sizes = c.sizes(lengths)
    else:
        each = divided(x.shape[dim], count)
        each = each if c.holds("eq", each * count, x.shape[dim]) else each + 1
        sizes = [c.clamped(x.shape[dim] - at * each, 0, each) for at in range(count)]
    require(len(sizes) == count == (num_outputs or count), "it has not one part for each output")
    return pieces(c, x, dim, sizes)


def _place(c: NodeContext, index: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    if isinstance(index, int) and abs(index) >= _FAR and not isinstance(size, int):
        c.holds("lt", size, _FAR)
        return high if index > 0 else low
    return c.clamped(index + size if c.holds("lt", index, 0) else index, low, high)


def flipped(c: NodeContext, x: OnnxTensor, dim: int) -> OnnxTensor:
    if x.small is not None:
        return x.holding(np.flip(x.small, dim))
    return x.holding(c.call("flip", x, [dim]).content)


@converts("Slice")
def slice_of(
    c: NodeContext,
    x: OnnxTensor,
    starts: OnnxTensor,
    ends: OnnxTensor,
    axes: OnnxTensor | None = None,
    steps: OnnxTensor | None = None,
) -> OnnxTensor:
    firsts, lasts = c.sizes(starts), c.sizes(ends)
    dims = axes_in(c.integers(axes) if axes else range(len(firsts)), x.ndim)
    paces = c.integers(steps) if steps else [1] * len(dims)
    require(len(firsts) == len(lasts) == len(dims) == len(paces), "its lists differ in length")
    for dim, first, last, step in zip(dims, firsts, lasts, paces, strict=True):
        require(step != 0, "a step is 0")
        size = x.shape[dim]
        if size == 0:
            continue
        if step > 0:
            start, stop = (_place(c, each, size, 0, size) for each in (first, last))
        else:
            x = flipped(c, x, dim)
            start = size - 1 - _place(c, first, size, 0, size - 1)
            stop = size - 1 - _place(c, last, size, -1, size - 1)
        length = divided(stop - start + abs(step) - 1, abs(step))
        x = c.narrow(x, dim, start, length if c.holds("le", start, stop) else 0, abs(step))
    return x


@operator
def pad(
    b: Builder, x: Array, value: Array | None, widths: Sequence[tuple[Size, Size]], mode: str
) -> Array:
    """A negative width cuts first."""
    if mode == "constant":
        return views.pad(x, widths, full((), 0, x.dtype) if value is None else value)

    def source(index: Array, size: Size, before: Size, after: Size) -> Array:
        cuts = [-width if b.holds("lt", width, 0) else 0 for width in (before, after)]
        kept, inner = size - sum(cuts), index - before - cuts[0]
        if b.holds("le", before, 0) and b.holds("le", after, 0):
            return index - before
        require(b.holds("lt", 0, kept), "it has no elements to pad with")
        if mode == "wrap":
            return inner % kept + cuts[0]
        if mode == "edge" or b.holds("eq", kept, 1):
            return call("clamp", inner, 0, kept - 1) + cuts[0]
        is_near = b.holds("lt", before, kept) and b.holds("lt", after, kept)
        turned = abs(inner) if is_near else inner % (2 * kept - 2)
        return kept - 1 - abs(kept - 1 - turned) + cuts[0]

    rows = [(size, *width) for size, width in zip(x.shape, widths, strict=True)]
    return define(
        [sum(row) for row in rows],
        lambda *at: x[[source(index, *row) for index, row in zip(at, rows, strict=True)]],
    )


@converts("Pad", mode=("constant", "reflect", "edge", "wrap"))
def padded(
    c: NodeContext,
    x: OnnxTensor,
    pads: OnnxTensor,
    value: OnnxTensor | None = None,
    axes: OnnxTensor | None = None,
    *,
    mode: str,
) -> Any:
    flat, dims = c.sizes(pads), axes_in(c.integers(axes) if axes else range(x.ndim), x.ndim)
    require(len(flat) == 2 * len(dims), "it needs two pads for each axis")
    given = {dim: (flat[at], flat[at + len(dims)]) for at, dim in enumerate(dims)}
    widths = [given.get(dim, (0, 0)) for dim in range(x.ndim)]
    shape = [size + sum(width) for size, width in zip(x.shape, widths, strict=True)]
    require(all(c.holds("le", 0, size) for size in shape), "it cuts more than there is")
    if all(size == 0 for size in flat):
        return x
    filler = c.scalar(value) if value and 0 not in value.shape and mode == "constant" else None
    return c.apply(pad, x, filler, widths, mode)


@operator
def triangle(b: Builder, x: Array, k: Array, upper: bool) -> Array:
    def element(*at: Array) -> Array:
        gap = at[-1] - at[-2]
        return where(gap >= k if upper else gap <= k, x[at], full((), 0, x.dtype))

    return define(x.shape, element)


@converts("Trilu")
def trilu(c: NodeContext, x: OnnxTensor, k: OnnxTensor | None = None, *, upper: int) -> Any:
    require(x.ndim >= 2, "it takes matrices")
    return c.apply(triangle, x, c.scalar(k) if k else OnnxTensor.of_sizes(0), bool(upper))


@converts("DepthToSpace", mode=("DCR", "CRD"))
def depth_to_space(c: NodeContext, x: OnnxTensor, *, blocksize: int, mode: str = "DCR") -> Any:
    require(x.ndim == 4 and blocksize > 0, "it takes images, and a positive blocksize")
    if mode == "DCR":
        x = _regrouped(c, x, blocksize**2, divided(x.shape[1], blocksize**2))
    return c.call("pixel_shuffle", x, blocksize)


@converts("SpaceToDepth", mode=("DCR", "CRD"))
def space_to_depth(c: NodeContext, x: OnnxTensor, *, blocksize: int, mode: str = "DCR") -> Any:
    require(x.ndim == 4 and blocksize > 0, "it takes images, and a positive blocksize")
    y = c.call("pixel_unshuffle", x, blocksize)
    return _regrouped(c, y, x.shape[1], blocksize**2) if mode == "DCR" else y


@operator
def channel_shuffle(b: Builder, x: Array, outer: Size, inner: Size) -> Array:
    return x.view(x.shape, lambda n, k, *at: (n, k % outer * inner + k // outer, *at))


def _regrouped(c: NodeContext, x: OnnxTensor, outer: Dim, inner: Dim) -> Any:
    require(c.holds("eq", outer * inner, x.shape[1]), "its blocks do not divide the channels")
    return c.call(channel_shuffle, x, outer, inner)
