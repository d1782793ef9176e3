"""Writing new keys and values into paged caches. A negative slot marks padding, and is skipped."""

from __future__ import annotations

import torch
from torch import Tensor

from einsmith.errors import ProgramError, ShapeError
from einsmith.ops.array import Array, Operand, call, coordinates, require
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.gathers import as_index
from einsmith.ops.types import largest, widened
from einsmith.ops.views import along, concatenate, narrow, reshape
from einsmith.torch.eager_ops.eager_op import EagerOp
from einsmith.torch.ops.inference import inference

Scale = Tensor | float

_E4M3 = torch.float8_e4m3fn, torch.float8_e4m3fnuz
_E5M2 = torch.float8_e5m2, torch.float8_e5m2fnuz
_FORMATS = {"fp8": _E4M3 + _E5M2, "fp8_e4m3": _E4M3, "fp8_e5m2": _E5M2}


def _written(
    b: Builder, cache: Array, slots: Array, scale: Operand, slot_dim: int, *parts: Array
) -> Array:
    """The cache is (blocks, ...), with slots along `slot_dim` and features along the rest."""
    require(slots.ndim == 1, "the slots are not a vector")
    require(b.holds("le", slots.numel, parts[0].shape[0]), "there are more slots than tokens")
    rows = concatenate([narrow(part, 0, 0, slots.numel) for part in parts], parts[0].ndim - 1)
    features = (*cache.shape[1:slot_dim], *cache.shape[slot_dim + 1 :])
    rows = reshape(rows, (slots.numel, *features))
    if cache.dtype.is_float and cache.dtype.bits == 8:
        most = largest(cache.dtype)
        if isinstance(scale, Array):  # one number, or one for each head
            is_single = scale.numel == 1 or rows.ndim < 3
            scale = (
                reshape(scale, ())
                if is_single
                else along(reshape(scale, features[:1]), 1, rows.ndim)
            )
        rows = call("clamp", widened(rows) / scale, -most, most)
    else:
        require(rows.dtype is cache.dtype, "the cache has another type than the tokens")
    token, *at = coordinates(rows.shape)
    slot, size = as_index(slots)[token], cache.shape[slot_dim]
    at.insert(slot_dim - 1, slot % size)
    return b.scatter(cache, (slot // size, *at), rows, only=slot >= 0)


_write = EagerOp(_written, written=[0])


@inference(writes=("cache",))
def _write_cache(
    cache: Tensor,
    slots: Tensor,
    first: Tensor,
    second: Tensor | None,
    slot_dim: int,
    dtype: torch.dtype,
    scale: Tensor | None,
    factor: float,
) -> None:
    parts = (first,) if second is None else (first, second)
    require(cache.ndim > max(slot_dim, 2), "the cache has too few dimensions")
    require(second is None or first.shape[:-1] == second.shape[:-1], "the parts differ in length")
    require(cache.itemsize == dtype.itemsize, "a float8 cache holds one byte for each element")
    typed = cache if cache.dtype == dtype else cache.view(dtype)
    _write(typed, slots, factor if scale is None else scale, slot_dim, *parts)


def _format(cache: Tensor, label: str) -> torch.dtype:
    """A float8 cache keeps its own type. A cache of bytes takes the label's first."""
    if label in ("auto", str(cache.dtype).removeprefix("torch.")):
        return cache.dtype
    if label not in _FORMATS:
        raise ProgramError(f"kv_cache_dtype is one of {['auto', *_FORMATS]}, not {label!r}")
    if not cache.is_floating_point() or cache.itemsize != 1:
        return _FORMATS[label][0]
    if cache.dtype not in _FORMATS[label]:
        raise ShapeError(f"kv_cache_dtype={label!r} does not describe a cache of {cache.dtype}")
    return cache.dtype


def _store(
    first: Tensor,
    cache: Tensor,
    slots: Tensor,
    label: str,
    scale: Scale,
    *,
    slot_dim: int,
    second: Tensor | None = None,
) -> None:
    """`label` is the `kv_cache_dtype`. A schema has no unions, so a scale takes two arguments."""
    scales = (scale, 1.0) if isinstance(scale, Tensor) else (None, float(scale))
    _write_cache(cache, slots, first, second, slot_dim, _format(cache, label), *scales)


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
) -> None:
    """The caches are (blocks, heads, width / x, slots, x) and (blocks, heads, width, slots)."""
    _store(key, key_cache, slot_mapping, kv_cache_dtype, k_scale, slot_dim=3)
    _store(value, value_cache, slot_mapping, kv_cache_dtype, v_scale, slot_dim=3)


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
) -> None:
    """Both caches are (blocks, slots, heads, width)."""
    _store(key, key_cache, slot_mapping, kv_cache_dtype, k_scale, slot_dim=1)
    _store(value, value_cache, slot_mapping, kv_cache_dtype, v_scale, slot_dim=1)


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    scale: Scale = 1.0,
) -> None:
    """`kv_cache` is (blocks, slots, width), and each token's row is `kv_c` and then `k_pe`."""
    _store(kv_c, kv_cache, slot_mapping, kv_cache_dtype, scale, slot_dim=1, second=k_pe)
