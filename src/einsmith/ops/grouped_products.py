"""Grouped matrix products, as a mixture of experts uses them.

Offsets cut one dimension into groups. Each group is padded to whole tiles, and the tiles of all
groups are the batch of one product, so the host never reads the offsets.
"""

from __future__ import annotations

from einsmith.ir.dtypes import INT32, INT64
from einsmith.ir.expr import Combine, Size, ceil_div
from einsmith.ir.walk import hint
from einsmith.ops.array import Array, call, coordinates, define, full, require, same, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.blas import matmul
from einsmith.ops.views import transpose, unsqueeze

_TALLEST_TILE = 128


class _Tiles:
    """Tiles of `height` rows over `length` rows in all. No tile holds rows of two groups."""

    def __init__(self, b: Builder, offsets: Array, length: Size, height: int) -> None:
        self._b, self._length, self._height = b, length, height
        self._last = offsets.numel - 1
        ends = self._ends = offsets.to(INT64)
        starts = self._starts = define(ends.shape, lambda g: where(g > 0, ends[g - 1], 0))
        b.check((starts <= ends) & (ends <= length), "the offsets fall, or pass the end")
        counts = (ends - starts + (height - 1)) // height
        stops = b.scan(Combine.SUM, counts, 0)
        self._first = b.stored(stops - counts, "first_tile")
        self.count = length // height + offsets.numel
        (tile,) = coordinates([self.count])
        self.group = b.stored(self._group(tile, stops), "group")
        """Of each tile. Those that no group needs are empty tiles of the last."""

    def _group(self, places: Array, ends: Array) -> Array:
        return call("min", self._b.sum(ends <= unsqueeze(places, -1), -1), self._last)

    def split(self, x: Array) -> Array:
        """(rows, columns) as (tiles, height, columns), padded with zeros."""
        tile, at, column = coordinates((self.count, self._height, x.shape[1]))
        group = self.group[tile]
        row = self._starts[group] + (tile - self._first[group]) * self._height + at
        is_inside = (row >= 0) & (row < self._length) & (row < self._ends[group])
        return where(is_inside, x[row, column], 0)

    def joined(self, x: Array) -> Array:
        """The inverse of `split`. Rows past the last offset are zeros."""
        (row,) = coordinates([self._length])
        group = self._b.stored(self._group(row, self._ends), "group")
        place = self._first[[group]] * self._height + row - self._starts[[group]]
        places = self._b.stored(where(row < self._ends[[group]], place, -1), "place")
        row, column = coordinates((self._length, x.shape[2]))
        at = places[row]
        is_inside = (at >= 0) & (at < self.count * self._height)
        return where(is_inside, x[at // self._height, at % self._height, column], 0)


def _mean_height(length: Size, groups: Size) -> int:
    """A power of two, so that similar sizes share a kernel."""
    return max(16, 1 << (hint(ceil_div(length, groups)) - 1).bit_length())


def _along_rows(b: Builder, x: Array, y: Array, offsets: Array) -> Array:
    require(same(offsets.numel, y.shape[0]), "the counts of offsets and of matrices differ")
    height = min(_mean_height(x.shape[0], offsets.numel), _TALLEST_TILE)
    tiles = _Tiles(b, offsets, x.shape[0], height)
    tile, k, column = coordinates((tiles.count, *y.shape[1:]))
    return tiles.joined(matmul(b, tiles.split(x), y[tiles.group[tile], k, column]))


def _along_sum(b: Builder, x: Array, y: Array, offsets: Array) -> Array:
    require(same(x.shape[1], y.shape[0]), "the inner sizes differ")
    tiles = _Tiles(b, offsets, y.shape[0], _mean_height(y.shape[0], offsets.numel))
    left, wide = transpose(tiles.split(transpose(x, 0, 1)), 1, 2), x.dtype.computed
    parts = matmul(b, left, tiles.split(y), wide)
    tile, *at = coordinates(parts.shape)
    zeros = full((offsets.numel, *parts.shape[1:]), 0, wide)
    return b.scatter(zeros, [tiles.group[tile], *at], parts, Combine.SUM, checked=False)


def grouped_product(b: Builder, x: Array, y: Array, offsets: Array | None) -> Array:
    """`offsets` cut a 2-D `x`'s rows, a 2-D `y`'s columns, or with both the inner size."""
    require({x.ndim, y.ndim} <= {2, 3}, "it takes matrices, or batches of them")
    require(x.dtype.is_float and y.dtype is x.dtype, "it takes floats of one type")
    require((offsets is None) == (x.ndim == y.ndim == 3), "only a matrix takes offsets")
    if offsets is None:
        return matmul(b, x, y).cast(x.dtype)
    require(offsets.ndim == 1 and offsets.dtype is INT32, "the offsets are not a vector of int32")
    require(0 not in (offsets.numel, *x.shape, *y.shape), "an operand is empty")
    if x.ndim == y.ndim:
        return _along_sum(b, x, y, offsets).cast(x.dtype)
    if x.ndim == 2:
        return _along_rows(b, x, y, offsets).cast(x.dtype)
    product = _along_rows(b, transpose(y, 0, 1), transpose(x, 1, 2), offsets)
    return transpose(product, 0, 1).cast(x.dtype)
