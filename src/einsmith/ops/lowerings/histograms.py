"""Counts of the elements that fall in each of some equal bins."""

from __future__ import annotations

import math

from einsmith.ir.dtypes import BOOL, INT64
from einsmith.ir.expr import Combine
from einsmith.ops.array import Array, Operand, as_array, call, full, known, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.registry import lowers
from einsmith.ops.types import fitted


@lowers("histc")
def histc(b: Builder, x: Array, bins: int = 100, low: Operand = 0, high: Operand = 0) -> Array:
    """Equal limits stand for the least and the greatest element."""
    result, limits = x.dtype, [known(low), known(high)]
    require(result.is_float or (b.device != "cpu" and result is not BOOL), "it counts floats alone")
    is_range = all(map(math.isfinite, limits)) and limits[0] <= limits[1]
    require(bins > 0 and is_range, "it has no bins, or its limits are not a finite range")
    # An element on an edge must fall on ATen's side, so each step rounds as it does there.
    dtype = INT64 if result.is_integer else result if b.device == "cpu" else result.computed
    x, first, last = x.to(dtype), fitted(low, dtype), fitted(high, dtype)
    limits = limits if result.is_float else [*map(int, limits)]
    if limits[0] == limits[1] and x.numel != 0:
        least, most = b.reduce(Combine.MIN, x), b.max(x)
        margin = where(least == most, 1, 0)
        first, last = (least - margin).rounded(), (most + margin).rounded()
        b.check(call("isfinite", first) & call("isfinite", last), "histc's range is not finite")
    scaled = ((x - first).rounded() * as_array(bins).cast(dtype)).rounded()
    place = call("/" if dtype.is_float else "//", scaled, (last - first).rounded())
    counts = b.scatter(
        full([bins], 0, INT64),
        [call("clamp", place.rounded().cast(INT64), 0, bins - 1)],
        1,
        Combine.SUM,
        only=(x >= first) & (x <= last),
        checked=False,
    )
    return counts.cast(result)
