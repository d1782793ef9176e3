"""Functions of one number."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from einsmith.ir.dtypes import BOOL
from einsmith.ir.operations import UNARY_MATH
from einsmith.ops.array import Array, call, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.registry import lowers_elementwise
from einsmith.ops.types import floating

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
    "signbit": lambda x: (call("copysign", 1.0, x) if x.dtype.is_float else x) < 0,
    "bitwise_not": lambda x: ~x,
    **dict.fromkeys(("sign", "sgn"), lambda x: x if x.dtype is BOOL else call("sign", x)),
}


def _of_floats(function: Callable[[Array], Array], b: Builder, x: Array) -> Array:
    return function(x.cast(floating(b, x.dtype)))


def _of_numbers(function: Callable[[Array], Array], b: Builder, x: Array) -> Array:
    require(x.dtype is not BOOL, "it takes no bool")
    return function(x)


def _of_any(function: Callable[[Array], Array], b: Builder, x: Array) -> Array:
    return function(x)


for _kind, _functions in (_of_floats, _OF_FLOATS), (_of_numbers, _OF_NUMBERS), (_of_any, _OF_ANY):
    for _name, _function in _functions.items():
        lowers_elementwise(_name)(partial(_kind, _function))


@lowers_elementwise("round.decimals")
def round_to(b: Builder, x: Array, decimals: int) -> Array:
    require(x.dtype.is_float, "it takes floats")
    scale = b.number(10.0 ** abs(decimals))
    return call("round", x * scale) / scale if decimals >= 0 else call("round", x / scale) * scale
