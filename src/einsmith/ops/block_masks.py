"""FlexAttention's block masks, as conditions by which a chain skips tiles.

A block mask lists, for each row of blocks, those that are partly and those that are fully visible.
A kernel runs from a row's first listed block to its last, and masks nothing in its first run of
full ones. Both follow from the conditions here: see `lower.masks`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from einsmith.ir.dtypes import INT32, INT64
from einsmith.ir.expr import Combine, Size, ceil_div
from einsmith.ir.walk import hint
from einsmith.ops.array import Array, coordinates, define, full, require, same, where
from einsmith.ops.builder import Builder
from einsmith.ops.views import concatenate, reshape, unsqueeze

_HIDDEN, _PARTIAL, _FULL = 0, 1, 2

BlockList = tuple[Array, Array]
"""For each (sample, head, row of blocks): how many blocks count, and the blocks' columns."""


@dataclass(frozen=True)
class BlockMask:
    b: Builder
    condition: Array
    """For each (sample, head, query, key), whether it is visible if its block is partly so."""
    sides: tuple[int, int]
    lists: Sequence[BlockList]
    """The partly visible blocks, and then the fully visible ones if they are told apart."""

    def visible(self, along: int) -> Array:
        """The mask, spelt for a loop over the queries (2) or the keys (3)."""
        b, kinds = self.b, self._kinds
        place, count = coordinates(kinds.shape)[along], kinds.shape[along]

        def first_where(condition: Array) -> Array:
            places = where(condition, place, count).cast(INT32)
            return b.reduce(Combine.MIN, places, along, keepdim=True)

        first, first_full = first_where(kinds != _HIDDEN), first_where(kinds == _FULL)
        stop = b.max(where(kinds != _HIDDEN, place + 1, 0).cast(INT32), along, keepdim=True)
        stop_full = first_where((place >= first_full) & (kinds != _FULL))

        def element(n: Array, head: Array, i: Array, j: Array) -> Array:
            planes = zip((n, head), self.condition.shape, kinds.shape, strict=False)
            block = [at if same(size, own) else at % own for at, size, own in planes]
            block += [i // self.sides[0], j // self.sides[1]]

            def of_block(table: Array) -> Array:
                return table.expand(kinds.shape)[block].to(INT64)

            def is_between(low: Array, high: Array) -> Array:
                return (of_block(low) <= block[along]) & (block[along] < of_block(high))

            kind = kinds[block]
            is_listed = (kind == _FULL) | ((kind == _PARTIAL) & self.condition[n, head, i, j])
            return is_between(first, stop) & (is_between(first_full, stop_full) | is_listed)

        return define(self.condition.shape, element)

    @cached_property
    def _kinds(self) -> Array:
        """How much of each (sample, head, row of blocks, column of blocks) is visible."""
        sizes = zip(self.condition.shape[2:], self.sides, strict=True)
        rows, columns = (ceil_div(size, side) for size, side in sizes)
        entries = [_entries(*pair, rows, kind) for kind, pair in enumerate(self.lists, _PARTIAL)]
        planes = entries[0][0].shape[:2]
        for column, _ in entries:
            require(all(map(same, column.shape, planes)), "its lists of blocks differ in shape")
        column, kind = (concatenate(parts, 3) for parts in zip(*entries, strict=True))
        places = *coordinates(column.shape)[:3], column
        hidden = full((*planes, rows, columns), _HIDDEN, INT32)
        counts = (kind != _HIDDEN) & (column < columns)
        return self.b.scatter(hidden, places, kind, Combine.MAX, only=counts)


def _entries(counts: Array, columns: Array, rows: Size, kind: int) -> tuple[Array, Array]:
    """For each entry of a list, its column, and `kind` if it counts."""
    require(2 <= columns.ndim == counts.ndim + 1 <= 4, "a list of blocks has the wrong rank")
    columns = reshape(columns, (*[1] * (4 - columns.ndim), *columns.shape))
    require(hint(columns.shape[2]) >= hint(rows), "its block mask has too few rows")
    counts = unsqueeze(counts, -1).expand(columns.shape)
    shape = (*columns.shape[:2], rows, columns.shape[3])
    return (
        define(shape, lambda *at: columns[at].to(INT64)),
        define(shape, lambda *at: where(at[3] < counts[at], kind, _HIDDEN)),
    )
