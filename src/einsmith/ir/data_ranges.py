"""Ranges from data: an axis that is cut into short ranges, whose ends are read at run time.

`range_of(t, row, start, stop, count, length)` has the value `t`. It promises that the ranges from
`start` up to `min(stop, start + length)`, for each `t` below `count`, hold every row once, and that
this `t` is the one that holds `row`. So a kernel may loop over the ranges in place of the rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from einsmith.ir.build import apply
from einsmith.ir.expr import Apply, Expr, Size, as_size
from einsmith.ir.walk import find, substitute

_NAME = "range_of"


def range_of(
    number: Expr, row: Expr, ends: Callable[[Expr], tuple[Expr, Expr]], count: Size, length: int
) -> Expr:
    """`ends` gives the start and the stop of a range, from its number."""
    whole = apply("pin", number)  # the simplifier must not merge it into the ends
    return apply(_NAME, whole, row, *ends(whole), count, length)


@dataclass(frozen=True)
class DataRanges:
    """The parts of one `range_of`."""

    node: Apply

    @property
    def row(self) -> Expr:
        return self.node.args[1]

    @property
    def count(self) -> Size:
        return as_size(self.node.args[4])

    @property
    def length(self) -> Size:
        return as_size(self.node.args[5])

    def ends(self, number: Expr) -> tuple[Expr, Expr]:
        own, _, start, stop = self.node.args[:4]
        return substitute(start, {own: number}), substitute(stop, {own: number})


def data_ranges(*roots: Expr) -> list[DataRanges]:
    return [DataRanges(node) for node in find(Apply, *roots) if node.name == _NAME]
