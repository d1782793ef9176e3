"""Functions of one number."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch

from einsmith.ir.dtypes import BOOL
from einsmith.ir.operations import UNARY_MATH
from einsmith.ops.array import Array, call, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.views import concatenate, unsqueeze
from einsmith.torch.eager_ops.eager_op import EagerOp
from einsmith.torch.lowerings.table import lowers, performs
from einsmith.torch.symbolic.types import floating

_ROUNDINGS = ("floor", "ceil", "trunc", "round")

_OF_FLOATS: dict[str, Callable[[Array], Array]] = {
    **{name: partial(call, name) for name in sorted(UNARY_MATH.difference(_ROUNDINGS))},
    "reciprocal": lambda x: 1 / x,
    "angle": lambda x: where(x != x, x, where(x < 0, math.pi, 0.0)),
}
_OF_NUMBERS: dict[str, Callable[[Array], Array]] = {
    **{name: partial(call, name) for name in (*_ROUNDINGS, "abs", "relu")},
    "neg": lambda x: -x,
}
_OF_ANY: dict[str, Callable[[Array], Array]] = {
    "isnan": partial(call, "isnan"),
    "isinf": partial(call, "isinf"),
    "bitwise_not": lambda x: ~x,
    **dict.fromkeys(("sign", "sgn"), lambda x: x if x.dtype is BOOL else call("sign", x)),
}


def _of_floats(function: Callable[[Array], Array], b: Builder, x: Array) -> Array:
    return function(x.cast(floating(x.dtype)))


def _of_numbers(function: Callable[[Array], Array], b: Builder, x: Array) -> Array:
    require(x.dtype is not BOOL, "it takes no bool")
    return function(x)


def _of_any(function: Callable[[Array], Array], b: Builder, x: Array) -> Array:
    return function(x)


for _kind, _functions in (_of_floats, _OF_FLOATS), (_of_numbers, _OF_NUMBERS), (_of_any, _OF_ANY):
    for _name, _function in _functions.items():
        lowers(_name)(partial(_kind, _function))


@lowers("round.decimals")
def round_to(b: Builder, x: Array, decimals: int) -> Array:
    require(x.dtype.is_float, "it takes floats")
    scale = b.number(10.0 ** abs(decimals))
    return call("round", x * scale) / scale if decimals >= 0 else call("round", x / scale) * scale


@EagerOp
def _parts(b: Builder, radius: Array, angle: Array) -> Array:
    parts = [unsqueeze(radius * call(name, angle), -1) for name in ("cos", "sin")]
    return concatenate(parts, parts[0].ndim - 1)


@performs("polar")
def polar(radius: torch.Tensor, angle: torch.Tensor) -> torch.Tensor:
    is_real = radius.dtype in (torch.float32, torch.float64)
    require(is_real and angle.dtype == radius.dtype, "it takes float32 or float64")
    return torch.view_as_complex(_parts(radius, angle))
