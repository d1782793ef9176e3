"""Blocked summation with Kahan compensation, which keeps a long float sum accurate.

for K: total += x[K]   ->   for each 64 terms: add their sum to total, with compensation
"""

from __future__ import annotations

from einsmith.ir.build import apply, const, is_finite, select
from einsmith.ir.expr import Combine, Fold, Size
from einsmith.ir.linear import bounds
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.tile import Assign, Tile

BLOCK = 64
"""How many terms are added one after another without compensation."""
_NARROW_BLOCK = 1024
"""The same for a narrow float, whose rounding hides far more drift."""


def block_length(fold: Fold) -> int:
    return _NARROW_BLOCK if fold.dtype.is_narrow_float else BLOCK


def may_drift(fold: Fold, terms: Size) -> bool:
    """Whether a plain running sum of so many terms would lose too much accuracy."""
    is_inexact = fold.combine is Combine.SUM and fold.dtype.is_float
    return is_inexact and bounds(terms)[1] > block_length(fold)


def compensate(builder: KernelBuilder, total: Tile, recent: Tile) -> None:
    """Adds `recent` to `total`, and leaves in it what that rounded off (Kahan)."""
    merged = builder.let("merged", apply("add", total, recent), total.dims)
    finite = is_finite(merged)
    # Choosing first keeps a shader compiler, which may reassociate, from cancelling the terms.
    lost = apply("sub", recent, apply("sub", select(finite, merged, recent), total))
    builder.emit(Assign(recent, select(finite, lost, const(0, total.dtype))))
    builder.emit(Assign(total, merged))
