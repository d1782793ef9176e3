"""Counts of the elements that fall in each of some equal bins."""

from __future__ import annotations

from einsmith.ir.dtypes import FLOAT64, INT64
from einsmith.ir.expr import Combine
from einsmith.ops.array import Array, Operand, as_array, call, full, known, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.registry import lowers


@lowers("histc")
def histc(b: Builder, x: Array, bins: int = 100, low: Operand = 0, high: Operand = 0) -> Array:
    """Equal limits stand for the least and the greatest element."""
    require(x.dtype.is_float, "it counts floats alone")
    require(bins > 0 and known(low) <= known(high), "it has no bins, or its limits are reversed")
    # An element on an edge must fall on ATen's side, so each step rounds as it does there.
    dtype = x.dtype if b.device == "cpu" else x.dtype.computed
    first, last = (as_array(each).to(FLOAT64).cast(dtype) for each in (low, high))
    result, x = x.dtype, x.to(dtype)
    if known(low) == known(high) and x.numel != 0:
        least, most = b.reduce(Combine.MIN, x), b.max(x)
        margin = where(least == most, 1, 0)
        first, last = (least - margin).rounded(), (most + margin).rounded()
    b.check(call("isfinite", first) & call("isfinite", last), "the range of histc is not finite")
    scaled = ((x - first).rounded() * as_array(bins).cast(dtype)).rounded()
    place = (scaled / (last - first).rounded()).rounded().cast(INT64)
    counts = b.scatter(
        full([bins], 0, INT64),
        [call("clamp", place, 0, bins - 1)],
        1,
        Combine.SUM,
        only=(x >= first) & (x <= last),
        checked=False,
    )
    return counts.cast(result)
