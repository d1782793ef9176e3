"""Draws of indices along the last dimension, in proportion to their weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from einsmith.ir.dtypes import FLOAT64, INT64
from einsmith.ir.expr import Combine, Size, ceil_div
from einsmith.ir.walk import hint
from einsmith.ops.array import Array, Shape, as_array, coordinates, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.ordering import count_before
from einsmith.ops.philox import DIGITS, Draw
from einsmith.ops.selection import first_places
from einsmith.ops.types import widened
from einsmith.ops.views import narrow

_BLOCK, _LONG_ROW = 256, 4096


def are_weights(b: Builder, x: Array) -> Array:
    """Whether each row is finite, nowhere negative, and somewhere positive."""
    require(x.dtype in DIGITS, "the weights are not floats")
    return b.reduce(Combine.MIN, (x >= 0) & (x < math.inf), -1) & (b.max(x, -1) > 0)


def is_possible(weight: Array) -> Array:
    return (weight > 0) & (weight < math.inf)


def weighted_draws(
    b: Builder, x: Array, count: Size, replacement: bool, draw: Callable[[Shape], Draw]
) -> Array:
    """Without replacement, the winners of a race in which each weight is a rate.

    A weight that is negative or not finite wins any race, so the first draw shows a bad row.
    """
    if replacement and count != 1:
        return _with_replacement(b, x, draw((*x.shape[:-1], count)))
    if count == 1 and hint(x.shape[-1]) > _LONG_ROW:
        return _by_blocks(b, widened(x), draw)
    speeds = _speeds(widened(x), draw(x.shape).exponential(x.dtype))
    if count == 1:
        return b.reduce(Combine.ARGMAX, speeds, -1, keepdim=True)
    return narrow(first_places(b, speeds, x.ndim - 1, count, descending=True), -1, 0, count)


def _speeds(x: Array, waits: Array) -> Array:
    return where(is_possible(x), x / waits, where(x == 0, -1.0, math.nan))


def _by_blocks(b: Builder, x: Array, draw: Callable[[Shape], Draw]) -> Array:
    """A race of the blocks' totals, and then one within the winner, need far fewer numbers."""
    *rows, length = x.shape
    blocks = ceil_div(length, _BLOCK)
    waits = draw((*rows, _BLOCK + blocks)).exponential(x.dtype)

    def weights(row: Sequence[Array], at: Array) -> Array:
        return where(at < b.number(length), x[*row, at], 0)

    *row, block, place = coordinates((*rows, blocks, _BLOCK))
    terms = weights(row, block * _BLOCK + place)
    totals = b.materialized(b.sum(where(terms >= 0, terms, math.nan), -1), "totals")
    speeds = _speeds(totals, narrow(waits, -1, _BLOCK, blocks))
    start = b.reduce(Combine.ARGMAX, speeds, -1, keepdim=True) * _BLOCK
    *row, place = coordinates((*rows, _BLOCK))
    speeds = _speeds(weights(row, start + place), narrow(waits, -1, 0, _BLOCK))
    return start + b.reduce(Combine.ARGMAX, speeds, -1, keepdim=True)


def _with_replacement(b: Builder, x: Array, draw: Draw) -> Array:
    """Totals are whole numbers: rounding in a parallel scan could give a weight of 0 a share."""
    length = x.shape[-1]
    shares = x.to(FLOAT64) / b.sum(x.to(FLOAT64), -1, keepdim=True)
    totals = b.scan(Combine.SUM, (shares * 2.0**52).cast(INT64), x.ndim - 1)
    *row, _ = coordinates(draw.words[0].shape)
    points = b.stored(draw.integer(as_array(0), totals[*row, length - 1]))
    return count_before(b, points, length, lambda place: totals[*row, place], ties=True)
