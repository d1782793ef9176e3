"""Sizes that pass through floats, as `int(ceil(n / 2))` does, stay formulas of run-time sizes.

    Cast(Ceil(Div(Cast(n, float), 2.0)), int64)   ->   (n + 1) // 2

That holds only while the floats are exact, or a quotient is rounded at once. Any other such size is
worked out as a float, and the build is then for its present value.
"""

from __future__ import annotations

import math
import operator
from fractions import Fraction
from typing import Any

import numpy as np

from einsmith.graph.sizes import Dim, expanded
from einsmith.ir.dtypes import INT32, INT64
from einsmith.onnx.context import NodeContext
from einsmith.onnx.converters.shapes import divided
from einsmith.onnx.elements import element_of
from einsmith.onnx.values import OnnxTensor

_EXACT = 2**24
"""float32 has every integer up to here."""
_DEEPEST = 8
_UNIT = 1024
"""The greatest denominator."""


class _InexactError(Exception):
    pass


def _ratio(c: NodeContext, top: Dim, bottom: Dim) -> tuple[Dim, Dim]:
    sizes = expanded(top), expanded(bottom)
    if not (all(c.holds("le", 0, n) and c.holds("lt", n, _EXACT) for n in sizes) and bottom != 0):
        raise _InexactError
    return sizes


def _element(
    c: NodeContext, x: OnnxTensor, at: int, depth: int, is_rounded: bool
) -> tuple[Dim, Dim]:
    """Of a scalar or a vector, as a numerator and a denominator. Neither is negative."""
    if x.ndim > 1 or depth > _DEEPEST or (x.dtype.is_float and x.dtype.bits < 32):
        raise _InexactError
    if x.small is not None:
        value = x.small.flat[at % x.small.size]
        if not x.dtype.is_float:
            return _ratio(c, value if x.has_sizes else int(value), 1)
        if not math.isfinite(value) or Fraction(float(value)).denominator > _UNIT:
            raise _InexactError
        return _ratio(c, *float(value).as_integer_ratio())
    op, inputs, _ = x.origin or ("", (), {})
    if op in ("Floor", "Ceil"):
        top, bottom = _element(c, inputs[0], at, depth + 1, is_rounded=True)
        return divided(top + (bottom - 1) * int(op == "Ceil"), bottom), 1
    if op == "Cast" and x.dtype.is_float:
        return _element(c, inputs[0], at, depth + 1, is_rounded=False)
    if op not in ("Add", "Sub", "Mul", "Div") or not x.dtype.is_float:
        raise _InexactError
    (p, q), (r, s) = (_element(c, each, at, depth + 1, is_rounded=False) for each in inputs)
    if op == "Mul":
        return _ratio(c, p * r, q * s)
    if op != "Div":
        return _ratio(c, (operator.add if op == "Add" else operator.sub)(p * s, r * q), q * s)
    if not c.holds("lt", 0, r) or not (is_rounded or (isinstance(r, int) and r.bit_count() == 1)):
        raise _InexactError
    return _ratio(c, p * s, q * r)


def rounded_size(c: NodeContext, x: OnnxTensor, *, to: int, **options: Any) -> OnnxTensor | None:
    """For a `Cast` to integers."""
    dtype = element_of(to).dtype
    is_list = x.ndim < 2 and all(isinstance(n, int) and 0 < n <= _DEEPEST for n in x.shape)
    if dtype not in (INT32, INT64) or not (x.dtype.is_float and x.origin and is_list):
        return None
    try:
        ratios = [_element(c, x, at, 0, is_rounded=True) for at in range(math.prod(x.shape))]
    except _InexactError:
        return None
    sizes = np.array([divided(*ratio) for ratio in ratios], object)
    return OnnxTensor.of_sizes(sizes.reshape(x.shape), dtype)
