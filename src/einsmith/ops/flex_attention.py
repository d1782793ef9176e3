"""FlexAttention: attention whose scores pass through a function of their value and position."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Protocol

from einsmith.ir.build import apply, const, promote
from einsmith.ir.dtypes import FLOAT32, DType
from einsmith.ir.expr import Apply, Const, Expr
from einsmith.ir.walk import rewrite
from einsmith.language.values import Value
from einsmith.ops.array import Array, call, elementwise
from einsmith.ops.attention import Attention, ScoreTerms
from einsmith.ops.types import largest, widened

_APPROXIMATED = frozenset({"tanh", "sigmoid", "exp", "exp2"})
_MODERATE = 2.0**16
"""Constant factors within this of 1 may change places, as a product's scale may."""


class ScoreFunction(Protocol):
    """Its arrays have an element for each (sample, head, query, key)."""

    def __call__(self, scores: Array) -> Array: ...

    def gradient(self, scores: Array, grad: Array) -> Array: ...


@dataclass(frozen=True)
class FlexAttention(Attention):
    function: ScoreFunction = field(kw_only=True)
    has_empty_rows: bool = True
    empty_logsumexp: float = -math.inf

    def gradients(
        self, grad: Array, result: Array, logsumexp: Array, logsumexp_grad: Array | None
    ) -> tuple[Array, Array, Array, ScoreTerms]:
        """As `backward`. The function may make all of a row's scores -inf, where no mask does."""
        floor = -largest(logsumexp.dtype) / 2
        return self.backward(grad, result, call("max", logsumexp, floor), logsumexp_grad)

    def scaled(self, products: Array) -> Array:
        """What the function takes."""
        return widened(products) * self._factor

    def _scores(self, products: Array) -> Array:
        return _for_type(self.function(self.scaled(products)), products.dtype)

    def _through_scores(self, products: Array, grad: Array) -> Array:
        return _for_type(self.function.gradient(self.scaled(products), grad), products.dtype)


def _for_type(x: Array, dtype: DType) -> Array:
    """A function of scores in attention's type. For 16 bits, with as few operations as may be."""
    if not dtype.is_narrow_float:
        return x.cast(dtype)

    def cheaper(value: Value) -> Value:
        rest, factor = _split(rewrite(value.expr, lambda node: _cheaper(node, dtype)))
        return Value(_times(promote(rest, dtype), factor))

    return elementwise(cheaper, x.cast(FLOAT32))


def _cheaper(node: Expr, dtype: DType) -> Expr | None:
    """Constant factors move outwards and merge. A function of a narrow float is approximate."""
    match node:
        case Apply(name, (value,)) if name in _APPROXIMATED and node.dtype is FLOAT32:
            return promote(apply(name, promote(value, dtype)), FLOAT32)
        case Apply("mul" | "div" as name, args) if node.dtype is FLOAT32:
            (left, first), (right, second) = map(_split, args)
            factor = first * second if name == "mul" else first / second
            if not _is_moderate(factor):
                return None
            if right is _ONE or (left is _ONE and name == "mul"):
                return _times(left if right is _ONE else right, factor)
            return _times(apply(name, left, right), factor)
    return None


_ONE = const(1, FLOAT32)


def _split(expr: Expr) -> tuple[Expr, float]:
    match expr:
        case Const(float(factor)) if _is_moderate(factor):
            return _ONE, factor
        case Apply("mul", (rest, Const(float(factor)))) if _is_moderate(factor):
            return rest, factor
    return expr, 1.0


def _is_moderate(factor: float) -> bool:
    return 1 / _MODERATE <= abs(factor) <= _MODERATE


def _times(expr: Expr, factor: float) -> Expr:
    constant = const(factor, expr.dtype)
    return expr if constant.value == 1 else apply("mul", expr, constant)
