"""Top-k and sorting along a dimension of any length, as one program.

Cut a row into blocks, and order them by their best elements. The best k elements lie in the best k
blocks, since each of those has an element that beats all of a later block. So one pass finds every
block's best; the k blocks that win are cut into smaller ones; and so on down to single elements.
Ties go to the earlier block. The work does not depend on the data.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

from einsmith.ir.build import maximum
from einsmith.ir.expr import Combine, Size, ceil_div, ceil_pow2, product
from einsmith.ir.walk import hint
from einsmith.ops.array import Array, coordinates, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.ranking import Costs, Method, Work, best_method, first_numbers
from einsmith.ops.sort_keys import Entries, key_bits, sort_keys
from einsmith.ops.views import permute, replaced

_LONGEST = 1 << 30
_WIDEST_BLOCK = 1 << 13
_ROW_STEP = 8
"""Calls whose rows differ by less than this mostly share their kernels."""


@dataclass(frozen=True)
class Level:
    """One round of selection, among blocks of `width` elements."""

    width: int
    method: Method


@dataclass(frozen=True)
class Selection:
    levels: tuple[Level, ...]
    work: Work


def plan_selection(costs: Costs, length: int, count: int, may_extract: bool) -> Selection:
    """The cheapest series of ever narrower blocks."""

    def starting(width: int, blocks: int) -> Selection:
        (method, work), rest = best_method(costs, blocks, count, may_extract), within(width)
        work += Work(1, blocks * width * costs.element) + rest.work
        return Selection((Level(width, method), *rest.levels), work)

    last = Selection((), Work(1, count * costs.placement))  # gathers the values

    def best(options: Iterable[Selection]) -> Selection:
        return min(options, key=lambda each: costs.score(each.work), default=last)

    @cache
    def within(wide: int) -> Selection:
        return best(starting(width, count * wide // width) for width in widths if width < wide)

    widest = min(max(length // (2 * count), 1), _WIDEST_BLOCK)
    widths = [1 << shift for shift in range(widest.bit_length())]
    return best(starting(width, -(-length // width)) for width in widths)


def selection_for(b: Builder, x: Array, dim: int, count: Size, costs: Costs) -> Selection:
    length, count = (_shared(b, size) for size in (x.shape[dim], count))
    may_extract = isinstance(count, int) and x.dtype.bits < 64
    return plan_selection(costs, max(hint(length), 1), max(hint(count), 1), may_extract)


def _shared(b: Builder, size: Size) -> Size:
    """For a program that is to serve other sizes: rounded up to 1 or 1.5 times a power of two."""
    if not b.size_dynamic or not isinstance(size, int):
        return size
    most = ceil_pow2(size)
    return most * 3 // 4 if size <= most * 3 // 4 else most


def _levels(b: Builder, x: Array, dim: int, count: Size) -> tuple[Level, ...]:
    rows = product(replaced(x.shape, dim))
    usual = max(hint(rows), 1)
    usual = _ROW_STEP ** round(math.log(usual, _ROW_STEP)) if b.size_dynamic else usual
    costs = Costs.of(b.device, usual, x.dtype.bits, b.size_dynamic)
    levels = selection_for(b, x, dim, count, costs).levels
    if not all(level.method.extracts for level in levels):
        # Few rows spend comparisons to save launches, so far larger sizes need a new plan.
        b.holds("le", rows, _ROW_STEP * ceil_pow2(usual))
        b.holds("le", count, 2 * ceil_pow2(hint(count)))
    return levels


def first_places(
    b: Builder, x: Array, dim: int, count: Size, descending: bool, *, any_length: bool = False
) -> Array:
    """The indices of the stable order along `dim`: the first `count`, and perhaps some more.

    With `any_length` and a fixed count, it is right even where `b.assumptions` do not hold.
    """
    levels = _levels(b, x, dim, count)
    length, count = (_shared(b, size) for size in (x.shape[dim], count))
    limit, wide, bits = ceil_pow2(hint(length)), levels[0].width, key_bits(x.dtype)
    require(limit <= _LONGEST, "the rows are too long")
    total = ceil_div(length, wide)
    if any_length and not isinstance(length, int):
        limit, total = _LONGEST, maximum(total, count)
        levels = (replace(levels[0], method=levels[0].method.opened()), *levels[1:])
    b.holds("le", length, limit)
    b.holds("le", count, total)
    keys = sort_keys(permute(x, [*replaced(range(x.ndim), dim), dim]), descending)
    rows = keys.shape[:-1]
    blocks = coordinates((*rows, total))[-1]
    for at, level in enumerate(levels):
        if at:
            parts, wide = wide // level.width, level.width
            *row, place = coordinates((*rows, count * parts))
            blocks = blocks[*row, place // parts] * parts + place % parts
        entries = Entries.of(_least(b, keys, blocks, wide, bits), blocks, bits, limit)
        blocks = first_numbers(b, entries, count, level.method)
    return permute(blocks, [*range(dim), x.ndim - 1, *range(dim, x.ndim - 1)])


def _least(b: Builder, keys: Array, blocks: Array, width: int, bits: int) -> Array:
    """Each block's least key. Past the row's end are the greatest, which lose every tie."""
    if width == 1:
        row, at = coordinates(blocks.shape)[:-1], blocks
    else:
        *row, block, place = coordinates((*blocks.shape, width))
        at = blocks[*row, block] * width + place
    own = where(at < b.number(keys.shape[-1]), keys[*row, at], 2 ** (bits - 1) - 1)
    return own if width == 1 else b.reduce(Combine.MIN, own, -1)
