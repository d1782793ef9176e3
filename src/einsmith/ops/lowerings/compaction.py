"""Stream compaction: the positions of a tensor's nonzero elements, by a scan and a scatter."""

from __future__ import annotations

from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Combine, Size, product
from einsmith.ops.array import (
    Array,
    Operand,
    Shape,
    coordinates,
    define,
    full,
    where,
)
from einsmith.ops.builder import Builder
from einsmith.ops.registry import lowers
from einsmith.ops.views import concatenate, reshape, transpose, unsqueeze


def running_count(b: Builder, flags: Array) -> Array:
    return b.scan(Combine.SUM, reshape(flags != 0, [flags.numel]).to(INT64), 0)


def _before(running: Array) -> Array:
    return define(running.shape, lambda i: where(i > 0, running[i - 1], 0))


def places(b: Builder, running: Array, count: Size, fill: Operand = 0) -> Array:
    """Where the running count of flags steps up. `fill`, which is at most 0, follows the last."""
    (place,) = coordinates(running.shape)
    is_kept = (running > _before(running)) & (running <= count)
    start = full([count], fill, INT64)
    return b.scatter(start, [running - 1], place, Combine.MAX, only=is_kept, checked=False)


def unravelled(place: Array, shape: Shape) -> Array:
    """A row of indices for each dimension."""
    rows = [unsqueeze(place // product(shape[d + 1 :]) % size, 0) for d, size in enumerate(shape)]
    return concatenate(rows, 0) if rows else full((0, place.numel), 0, INT64)


@lowers("nonzero_static")
def nonzero_static(b: Builder, x: Array, *, size: Size, fill_value: int = -1) -> Array:
    place = places(b, running_count(b, x), size, -1)
    return transpose(where(place < 0, fill_value, unravelled(place, x.shape)), 0, 1)
