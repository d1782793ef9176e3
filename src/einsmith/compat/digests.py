"""Antares's fixed test data, and the one number that it sums each result to."""

from __future__ import annotations

import numpy as np

from einsmith.api.spec import element_type
from einsmith.compat.compute import Compute, byte_count
from einsmith.ir.dtypes import BOOL, DTYPES, INT32, INT64, DType
from einsmith.ir.expr import Tensor
from einsmith.runtime.layout import known
from einsmith.tune.buffers import Array

_VALUES, _WEIGHTS = 71, 83
_CHUNK = _WEIGHTS << 14


def period_of(dtype: DType, place: int | None) -> tuple[bytes, int]:
    """The bytes that input `place` repeats, in units of how many. Ones follow the last unit."""
    if place is None or dtype in (DType.INT16, INT32, INT64):
        return b"\0", 1
    values = (np.arange(_VALUES) + place + 1) % _VALUES
    if dtype.is_float and dtype.bits > 8:
        return values.astype(dtype.numpy).tobytes(), 1
    return (values != 0 if dtype is BOOL else values).astype("<i4").tobytes(), 4


def fixed_inputs(compute: Compute) -> dict[str, Array]:
    places = compute.places
    return {each.name: _filled(each, places.get(each.name)) for each in compute.program.inputs}


def _filled(tensor: Tensor, place: int | None) -> Array:
    period, unit = period_of(tensor.dtype, place)
    size = byte_count(tensor)
    data = np.tile(np.frombuffer(period, np.uint8), size // len(period) + 1)[:size]
    data[size - size % unit :] = 1
    return data.view(tensor.dtype.numpy).reshape(known(tensor.shape))


def reading_of(dtype: DType) -> str:
    """The type that a result's bytes are read as."""
    is_kept = dtype in (INT32, INT64) or (dtype.is_float and dtype.bits > 8)
    return dtype.label if is_kept else "uint8"


def digest(result: Array) -> float:
    """The sum of `((x + 1) % 83) * result[x]`. An integer product wraps at 64 unsigned bits."""
    dtype = DTYPES[reading_of(element_type(result.dtype, "a result"))]
    flat = np.ascontiguousarray(result).reshape(-1).view(dtype.numpy)
    kind = np.float64 if dtype.is_float else np.uint64
    weights: Array = (np.arange(min(len(flat), _CHUNK), dtype=kind) + 1) % _WEIGHTS
    total = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, len(flat), _CHUNK):
            part = flat[start : start + _CHUNK].astype(kind)
            total += float((part * weights[: len(part)]).sum(dtype=np.float64))
    return total
