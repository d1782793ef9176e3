"""Winograd's minimal filtering, F(m x m, 3 x 3) (Lavin and Gray, CVPR 2016): where it applies, and
its three transforms. A patch of m + 2 pixels each way gives m by m results from (m + 2)^2 products.

y[P, Q, F] +=! x[P + R, Q + S, C] * w[F, C, R, S]   ->   y = At (sum over C of (Bt x B) (G w Gt)) A
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from einsmith.ir.build import apply, const
from einsmith.ir.constants import SpreadFilters
from einsmith.ir.dtypes import FLOAT32
from einsmith.ir.expr import Axis, Expr, Read
from einsmith.ir.walk import substitute
from einsmith.plan.contraction import Contraction, Product, contraction
from einsmith.plan.group import Group

TAPS = 3
POINTS = {2: (1.0,), 4: (0.6875, 1.5)}
"""For each m: the transforms interpolate at 0, at these points and their negatives, and at
infinity. The usual 1 and 2 would give F(4, 3) four to nine times the error."""


_LEAST_SPREAD = 2.0


def are_spread(filters: np.ndarray[Any, Any]) -> bool:
    """Whether these are 3 by 3 filters that each give weight to many terms, even at a corner.

    The transforms err in proportion to a whole filter. One that only shifts a channel would then
    give noise where that channel is 0, which a plain sum does not.
    """
    if filters.ndim != 4 or filters.shape[2:] != (TAPS, TAPS) or filters.dtype != np.float32:
        return False
    taps = np.abs(filters).sum(1, np.float64)
    corners = [taps[:, r : r + 2, s : s + 2].sum((1, 2)) for r in (0, 1) for s in (0, 1)]
    norms = np.sqrt(np.square(filters, dtype=np.float64).sum((1, 2, 3)))
    return bool((np.min(corners, 0) >= _LEAST_SPREAD * norms).all())


@dataclass(frozen=True)
class Filtering:
    """A product whose left operand depends on each pixel and its tap only through their sum."""

    product: Product
    images: tuple[Axis, ...]
    pixels: tuple[Axis, Axis]
    taps: tuple[Axis, Axis]
    channel: Axis
    filter: Axis

    @property
    def has_spread_filters(self) -> bool:
        b, axes = self.product.b, {self.channel, *self.taps}
        if not isinstance(b, Read) or not isinstance(b.tensor, SpreadFilters):
            return False
        is_whole = b.tensor.shape[1] == self.channel.extent and {*b.indices[1:]} == axes
        return is_whole and b.indices[0] is self.filter


@lru_cache(maxsize=256)
def filtering(group: Group) -> Filtering | None:
    found = contraction(group)
    if found is None or len(found.products) > 1 or found.scales or group.partials:
        return None
    if group.folds[0].dtype is not FLOAT32 or len(group.reduced) != 3:
        return None
    return _filtering(group, found) or _filtering(group, found.swapped())


def _filtering(group: Group, sides: Contraction) -> Filtering | None:
    (product,), taps = sides.products, [axis for axis in group.reduced if axis.extent == TAPS]
    if len(sides.cols) != 1 or len(sides.rows) + 1 != len(group.axes):
        return None
    slides = [
        (pixel, tap)
        for pixel, tap in itertools.product(sides.rows, taps)
        if substitute(product.a, {pixel: pixel + 1, tap: tap - 1}) is product.a
    ]
    if len(slides) != 2 or len({*slides[0], *slides[1]}) != 4:
        return None
    (p, r), (q, s) = slides
    (channel,) = (axis for axis in group.reduced if axis not in (r, s))
    images = tuple(axis for axis in sides.rows if axis not in (p, q))
    return Filtering(product, images, (p, q), (r, s), channel, sides.cols[0])


def transformed_pixels(pixels: Sequence[Expr]) -> list[Expr]:
    """Bt d. The rows of a point and its negative share their even and odd parts."""
    points = POINTS[len(pixels) - 2]
    rows = [_polynomial(points, pixels)]
    for point in points:
        others = [each for each in points if each != point]
        odd, even = (_polynomial(others, pixels[first:]) for first in (1, 2))
        rows += [_plus(even, sign * point, odd) for sign in (1, -1)]
    return [*rows, _polynomial(points, pixels[1:])]


def filter_matrix(side: int) -> list[list[float]]:
    """G, with a row for each point."""
    points = [0.0, *(sign * point for point in POINTS[side] for sign in (1, -1))]
    scales = (math.prod(p - q for q in points if q != p) for p in points)
    rows = (
        [p**tap / scale for tap in range(TAPS)] for p, scale in zip(points, scales, strict=True)
    )
    return [*rows, [0.0, 0.0, 1.0]]


def transformed_sums(sums: Sequence[Expr]) -> list[Expr]:
    """At m."""
    side = len(sums) - 2
    pairs = [*zip(sums[1:-1:2], sums[2:-1:2], strict=True)]
    parts = [[apply(name, *pair) for pair in pairs] for name in ("add", "sub")]
    results = []
    for power in range(side):
        total = {0: sums[0], side - 1: sums[-1]}.get(power)
        for point, part in zip(POINTS[side], parts[power % 2], strict=True):
            total = _plus(total, point**power, part)
        assert total is not None
        results.append(total)
    return results


def _polynomial(points: Sequence[float], pixels: Sequence[Expr]) -> Expr:
    """The product of `x^2 - point^2` over the points, where x^i stands for pixel i."""
    factors = [1.0]
    for point in points:
        factors = [a - point**2 * b for a, b in zip([0, *factors], [*factors, 0], strict=True)]
    total = pixels[2 * len(points)]
    for power, factor in enumerate(factors[:-1]):
        total = _plus(total, factor, pixels[2 * power])
    return total


def _plus(total: Expr | None, factor: float, term: Expr) -> Expr:
    if total is None:
        return term if factor == 1 else apply("mul", term, const(factor, FLOAT32))
    if abs(factor) == 1:
        return apply("add" if factor > 0 else "sub", total, term)
    return apply("fma", term, const(factor, FLOAT32), total)
