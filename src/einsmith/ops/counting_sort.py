"""A stable counting sort, for integer keys that are known to be small, such as experts' numbers."""

from __future__ import annotations

from einsmith.ir.dtypes import INT32
from einsmith.ir.expr import Combine, ceil_div, ceil_pow2
from einsmith.ops.array import Array, coordinates, full, where
from einsmith.ops.builder import Builder

_SHORTEST_CHUNK = 128


def counting_sort(b: Builder, keys: Array, bound: int) -> tuple[Array, Array, Array]:
    """Of a vector of keys from 0 to below `bound`, three vectors of int32.

    They are the keys' indices in sorted order, each key's place in that order, and how many keys
    have each value.
    """
    keys, chunk = keys.cast(INT32), max(ceil_pow2(bound), _SHORTEST_CHUNK)
    if b.holds("le", keys.numel, chunk):
        return _one_chunk(b, keys, bound)
    length, chunks = keys.numel, ceil_div(keys.numel, chunk)

    def is_key(at: Array, value: Array) -> Array:
        return where(at < length, keys[[at]] == value, False)

    value, part, at = coordinates((bound, chunks, chunk))
    counts = b.sum(is_key(part * chunk + at, value.cast(INT32)).cast(INT32), -1)
    so_far = b.scan(Combine.SUM, counts, 1)
    totals = so_far.view([bound], lambda value: (value, chunks - 1))

    # A key comes after all the smaller ones, and after its equals but for those from itself on.
    own, at = coordinates((length, chunk))
    other = own // chunk * chunk + at
    smaller = where((at < bound) & (at.cast(INT32) < keys[own]), totals[at], 0)
    later = ((other >= own) & is_key(other, keys[own])).cast(INT32)
    (own,) = coordinates([length])
    places = b.stored(b.sum(smaller - later, -1) + so_far[keys, own // chunk], "places")
    order = b.scatter(full([length], 0, INT32), [places], own, checked=False, unique=True)
    return order, places, totals


def _one_chunk(b: Builder, keys: Array, bound: int) -> tuple[Array, Array, Array]:
    own, other = coordinates((keys.numel, keys.numel))
    is_ahead = where(other < own, keys[other] <= keys[own], keys[other] < keys[own])
    places = b.sum(is_ahead.cast(INT32), -1)
    order = b.sum(where(places[other] == own.cast(INT32), other.cast(INT32), 0), -1)
    value, other = coordinates((bound, keys.numel))
    return order, places, b.sum((keys[other] == value.cast(INT32)).cast(INT32), -1)
