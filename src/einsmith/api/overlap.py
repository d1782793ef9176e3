"""Arrays that share memory. Kernels assume that what they write is reached in one way only."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from einsmith.api.library import Array
from einsmith.errors import ShapeError
from einsmith.ir.expr import Tensor
from einsmith.runtime.layout import known, span

_MOST_WORK = 100_000


class Overlap(Exception):
    """The call must be made again, with copies of the inputs that `names` lists."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


def overlap_check(
    tensors: Sequence[Tensor], written: Sequence[int]
) -> Callable[[Sequence[int]], None]:
    """A test of the addresses of `tensors`, of which those at `written` are written."""
    for position in written:
        _require_distinct_elements(tensors[position])
    spans = [span(tensor) for tensor in tensors]
    pairs = [
        (first, second, spans[second][0] - spans[first][1], spans[second][1] - spans[first][0])
        for first in written
        for second in range(len(tensors))
        if spans[first][1] and spans[second][1] and (second not in written or second > first)
    ]

    def resolve(addresses: Sequence[int]) -> None:
        shared = set()
        for first, second, _, _ in pairs:
            if _share(*(_outline(tensors[each], addresses[each]) for each in (first, second))):
                if second in written:
                    raise ShapeError(
                        f"the op writes to both {tensors[first].name} and {tensors[second].name},"
                        " so they must not share memory"
                    )
                shared.add(tensors[second].name)
        if shared:
            raise Overlap(shared)

    def check(addresses: Sequence[int]) -> None:
        for first, second, low, high in pairs:
            if low < addresses[first] - addresses[second] < high:
                return resolve(addresses)
        return None

    return check


def _outline(tensor: Tensor, address: int) -> Array:
    """An array that has the tensor's addresses, and is never read."""
    size = tensor.dtype.itemsize
    interface = {
        "version": 3,
        "typestr": f"<u{size}",
        "data": (address, True),
        "shape": known(tensor.shape),
        "strides": tuple(step * size for step in known(tensor.strides)),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(first: Array, second: Array) -> bool:
    work: Any = _MOST_WORK  # NumPy's stubs allow only its two special values
    return bool(np.may_share_memory(first, second, max_work=work))


def _require_distinct_elements(tensor: Tensor) -> None:
    shape, strides = known(tensor.shape), known(tensor.strides)
    dims = sorted((abs(step), size) for step, size in zip(strides, shape, strict=True) if size > 1)
    reach, nested = 0, True
    for step, size in dims:
        nested &= step > reach
        reach += step * (size - 1)
    if nested or 0 in shape:
        return
    count = math.prod(shape)
    if count <= min(reach + 1, _MOST_WORK * 100):
        offsets = sum(np.ix_(*(np.arange(size) * step for step, size in dims)))
        if np.unique(offsets).size == count:
            return
    raise ShapeError(
        f"the op writes to {tensor.name}, but its elements overlap in memory"
        f" (shape {shape}, strides {strides}); pass a copy"
    )
