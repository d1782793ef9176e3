"""Skinny products: a long side that is read once, times a few vectors. Memory bounds them.

y[B, N] +=! x[B, K] * w[N, K], with B up to 32   ->   rows N, columns B
"""

from __future__ import annotations

from einsmith.plan.contraction import Contraction, contraction, matrix_vector
from einsmith.plan.group import Group, points

MOST_COLUMNS = 32


def skinny_product(group: Group) -> Contraction | None:
    """The group's products with their long side first, if the other side is short."""
    found = contraction(group) or matrix_vector(group)
    if found is None:
        return None
    found = found.swapped() if points(found.rows) < points(found.cols) else found
    return found if points(found.cols) <= MOST_COLUMNS else None
