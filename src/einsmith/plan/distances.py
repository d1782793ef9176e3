"""A chain's scores that are distances, whose operands a tile reuses as a product's does."""

from __future__ import annotations

from einsmith.ir.distances import Difference
from einsmith.ir.expr import Combine, Fold
from einsmith.plan.chain import Chain


def distances_of(found: Chain) -> dict[Fold, Difference]:
    """In each, only `a` depends on the rows, and only `b` on the middle axes."""
    sums = (fold for fold in found.scores if fold.combine is Combine.SUM and found.rows)
    terms = {fold: Difference.of(fold.body, frozenset(found.middle)) for fold in sums}
    return {
        fold: term
        for fold, term in terms.items()
        if term and found.rows[-1] in term.a.free and term.b.free.isdisjoint(found.rows)
    }
