"""The distances between all pairs of points: the two operators that `cdist` calls."""

from __future__ import annotations

import math

from einsmith.ir.dtypes import FLOAT32, FLOAT64
from einsmith.ops.array import Array, Operand, call, known, require, same
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.blas import matmul
from einsmith.ops.registry import lowers
from einsmith.ops.views import transpose, unsqueeze


def _require_points(x: Array, y: Array) -> None:
    require(x.dtype is y.dtype and x.dtype.is_float, "distances take floats of one type")
    require(min(x.ndim, y.ndim) >= 2 and same(x.shape[-1], y.shape[-1]), "the points differ")
    require(x.shape[-1] != 0, "the points have no coordinates")


@lowers("_euclidean_dist")
def euclidean_dist(b: Builder, x: Array, y: Array) -> Array:
    """By a product, as ATen does."""
    _require_points(x, y)
    wide = x.dtype.computed
    first, second = (b.sum(each.to(wide) * each.to(wide), -1) for each in (x, y))
    product = matmul(b, x, transpose(y, -1, -2), wide)
    square = unsqueeze(first, -1) + unsqueeze(second, -2) - 2 * product
    return call("sqrt", call("max", square, 0)).cast(x.dtype)


@lowers("_cdist_forward")
def cdist_forward(b: Builder, x: Array, y: Array, p: Operand, compute_mode: int | None) -> Array:
    _require_points(x, y)
    power, gap = known(p), unsqueeze(x, -2) - unsqueeze(y, -3)
    require(x.dtype in (FLOAT32, FLOAT64) and power >= 0, "ATen refuses this type or power")
    require(0 < power < math.inf, "ATen treats NaN in its own way at this power")
    if power == 2:
        return call("sqrt", b.sum(gap * gap, -1))
    return b.sum(abs(gap), -1) if power == 1 else b.sum(abs(gap) ** power, -1) ** (1 / power)
