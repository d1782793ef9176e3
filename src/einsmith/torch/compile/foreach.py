"""Decomposes `_foreach_*` into one operator for each tensor.

_foreach_mul([a, b], 2)   ->   [mul(a, 2), mul(b, 2)]

Each tensor's operators then fuse as any others do, and `graph/batches.py` gathers equal kernels
into one launch.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten

_SAME_NAME = """abs acos add asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp
expm1 floor frac lerp lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid
sign sin sinh sqrt sub tan tanh trunc"""


def _with_value(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, left, right, value=1: op(x, left, right, value=value)


_PER_TENSOR: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(aten, name) for name in _SAME_NAME.split()},
    "addcdiv": _with_value(aten.addcdiv),
    "addcmul": _with_value(aten.addcmul),
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "norm": lambda x, ord=2, dtype=None: aten.linalg_vector_norm(x, ord, dtype=dtype),
    "zero": aten.zeros_like,
}
_PACKED_SCALARS = {aten._foreach_addcdiv.Tensor, aten._foreach_addcmul.Tensor}
"""These read their numbers from one tensor on the host."""


def foreach_decompositions() -> dict[OpOverload, Callable[..., list[Tensor]]]:
    found: dict[OpOverload, Callable[..., list[Tensor]]] = {}
    for name, function in _PER_TENSOR.items():
        if packet := getattr(aten, f"_foreach_{name}", None):  # older releases lack some
            for op in (getattr(packet, overload) for overload in packet.overloads()):
                if not op._schema.is_mutable and op not in _PACKED_SCALARS:
                    found[op] = partial(_for_each, function)
    return found


def _for_each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = next(len(each) for each in args if isinstance(each, list | tuple))
    columns = [each if isinstance(each, list | tuple) else [each] * count for each in args]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]
