"""Cuts a ragged batch into items of about equal work, on the device, as FlashInfer's plan does.

Lay the sequences end to end, and cut the whole into runs of equal length. A sequence gets an item
for each run that it reaches, so the items number at most the sequences plus the runs:

    lengths 700, 10, 90 in runs of 200   ->   items 0 to 3, item 4, and items 5 and 6
"""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.ir.dtypes import INT32, INT64
from einsmith.ir.expr import Size
from einsmith.ir.walk import hint
from einsmith.ops.array import Array, Operand, as_array, coordinates, define, where
from einsmith.ops.builder import Builder
from einsmith.ops.ordering import count_before, search_steps


@dataclass(frozen=True)
class WorkList:
    """`ends` are the running sums of the sequences' `lengths`, which `runs` of `run` cover."""

    lengths: Array
    ends: Array
    run: Operand
    runs: Size

    @property
    def firsts(self) -> Array:
        """Each sequence's first item."""
        return coordinates(self.ends.shape)[0] + (self.ends - self.lengths) // self.run

    @property
    def counts(self) -> Array:
        """How many each has: more than its length has whole runs."""
        return self.ends // self.run - (self.ends - self.lengths) // self.run + 1

    def items(self, b: Builder) -> tuple[Array, Array]:
        """Each item's sequence, and its number among that one's. Spare items go to the last."""
        count = self.ends.numel
        following = coordinates([count])[0] + 1 + self.ends // self.run
        owners = owners_of(b, following, count + self.runs, count - 1)
        return owners, coordinates(owners.shape)[0] - self.firsts[owners]


def owners_of(b: Builder, ends: Array, places: Size, count: Size) -> Array:
    """For each place, how many of the first `count` ends are not past it.

    The count is no constant of the search, so one kernel serves batches of many sizes.
    """
    most, limit = 2 ** search_steps(max(hint(count), 1)) - 1, b.number(count)

    def end(at: Array) -> Array:
        return where(at < limit, ends[at], as_array(INT32.limits[1]).to(INT64))

    return count_before(b, define([places], lambda at: at).to(INT64), most, end, ties=True)
