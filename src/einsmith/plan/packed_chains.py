"""When a layer with constant weights leaves a chain, which would pack them at every call."""

from __future__ import annotations

from einsmith.ir.constants import is_constant
from einsmith.plan.chain import Chain
from einsmith.plan.group import Group, points

_DEEP, _MOST_GROWTH, _MOST_STORED = 64, 4, 1 << 26


def gains_packed_weights(group: Group, found: Chain) -> bool:
    """Not if its results would be a far larger trip through memory than the chain's own."""
    products = [product for product in found.scores.values() if product]
    if not any(is_constant(side) for each in products for side in (each.a, each.b)):
        return False
    depth = min(points(each.fold.axes) for each in products)
    is_narrow = points(group.reduced) <= _MOST_GROWTH * (depth + points(group.wide))
    fits = all(points(each.fold.free) <= _MOST_STORED for each in products)
    return fits and (is_narrow or depth >= _DEEP)
