"""Losses and their gradients."""

from __future__ import annotations

from collections.abc import Callable

from einsmith.ir.dtypes import INT64, DType
from einsmith.ir.expr import Size
from einsmith.ops.array import Array, call, coordinates, full, require, same, where
from einsmith.ops.builder import Builder
from einsmith.ops.registry import lowers
from einsmith.ops.types import promoted, widened
from einsmith.ops.views import reshape, unsqueeze

_NONE, _MEAN = 0, 1
"""ATen's codes for `reduction`. Any other is the sum."""


def _reduced(b: Builder, terms: Array, reduction: int, dtype: DType) -> Array:
    if reduction != _NONE:
        terms = b.mean(terms) if reduction == _MEAN else b.sum(terms)
    return terms.to(dtype)


def _spread(b: Builder, grad: Array, slopes: Array, reduction: int, x: Array) -> Array:
    slopes = slopes * widened(grad)
    return (slopes / b.count(x) if reduction == _MEAN else slopes).to(x.dtype)


def _operands(b: Builder, x: Array, target: Array) -> tuple[Array, Array, DType]:
    x, target = promoted(b, x, target)
    require(x.dtype.is_float, "a loss takes floats")
    return widened(x), widened(target), x.dtype


def _of_difference(name: str, value: Callable[..., Array], slope: Callable[..., Array]) -> None:
    """Both functions take `x - target`, and then the loss's own parameter, if it has one."""

    @lowers(name)
    def forward(b: Builder, x: Array, target: Array, reduction: int = _MEAN, *edge: float) -> Array:
        require(all(each >= 0 for each in edge), "its parameter is negative")
        x, target, dtype = _operands(b, x, target)
        return _reduced(b, value(x - target, *map(b.number, edge)), reduction, dtype)

    @lowers(f"{name}_backward")
    def backward(
        b: Builder, grad: Array, x: Array, target: Array, reduction: int, *edge: float
    ) -> Array:
        wide, target, dtype = _operands(b, x, target)
        require(dtype is x.dtype is grad.dtype, "the types differ")
        return _spread(b, grad, slope(wide - target, *map(b.number, edge)), reduction, x)


_of_difference("mse_loss", lambda d: d * d, lambda d: d * 2)
_of_difference(
    "smooth_l1_loss",
    lambda d, beta=1.0: where(abs(d) < beta, 0.5 * d * d / beta, abs(d) - 0.5 * beta),
    lambda d, beta: where(d <= -beta, -1, where(d >= beta, 1, d / beta)),
)
_of_difference(
    "huber_loss",
    lambda d, delta=1.0: where(abs(d) < delta, 0.5 * d * d, delta * (abs(d) - 0.5 * delta)),
    lambda d, delta: call("clamp", d, -delta, delta),
)


def _weighted(terms: Array, weight: Array | None) -> Array:
    return terms if weight is None else terms * weight.to(terms.dtype).expand(terms.shape)


def _softplus(x: Array) -> Array:
    return call("max", x, 0) + call("log1p", call("exp", -abs(x)))


@lowers("binary_cross_entropy")
def binary_cross_entropy(
    b: Builder, x: Array, target: Array, weight: Array | None = None, reduction: int = _MEAN
) -> Array:
    x, target, dtype = _operands(b, x, reshape(target, x.shape))
    is_valid = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    b.check(is_valid, "all elements of input and target should be between 0 and 1")
    hit, miss = (call("max", each, -100) for each in (call("log", x), call("log1p", -x)))
    return _reduced(b, _weighted((target - 1) * miss - target * hit, weight), reduction, dtype)


@lowers("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    b: Builder, grad: Array, x: Array, target: Array, weight: Array | None, reduction: int
) -> Array:
    p, target, _ = _operands(b, x, reshape(target, x.shape))
    slopes = (p - target) / call("max", (1 - p) * p, 1e-12)
    return _spread(b, grad, _weighted(slopes, weight), reduction, x)


@lowers("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    b: Builder,
    x: Array,
    target: Array,
    weight: Array | None = None,
    boost: Array | None = None,
    reduction: int = _MEAN,
) -> Array:
    result = target.dtype
    require(result.is_float, "a loss takes floats")
    x, target, _ = _operands(b, x, target)
    surprise = _softplus(-x)
    if boost is not None:
        surprise = surprise * ((boost.expand(x.shape) - 1) * target + 1)
    return _reduced(b, _weighted((1 - target) * x + surprise, weight), reduction, result)


@lowers("soft_margin_loss")
def soft_margin_loss(b: Builder, x: Array, target: Array, reduction: int = _MEAN) -> Array:
    wide, target, _ = _operands(b, x, target)
    return _reduced(b, _softplus(-wide * target), reduction, x.dtype)


@lowers("soft_margin_loss_backward")
def soft_margin_backward(b: Builder, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    wide, target, _ = _operands(b, x, target)
    return _spread(b, grad, -target * call("sigmoid", -wide * target), reduction, x)


def _batched(x: Array, target: Array) -> tuple[Array, Array]:
    """With the classes along dimension 1."""
    require(x.dtype.is_float, "a loss takes floats")
    require(target.dtype in (INT64, DType.UINT8), "the targets are not classes")
    if x.ndim == 1:
        x, target = unsqueeze(x, 0), reshape(target, [1])
    places = (x.shape[0], *x.shape[2:])
    require(
        target.ndim == len(places) and all(map(same, target.shape, places)), "the shapes differ"
    )
    return x, target.to(INT64)


def _class_weights(b: Builder, x: Array, target: Array, weight: Array | None) -> Array:
    if weight is None:
        return full(target.shape, 1, x.dtype.computed)
    require(weight.dtype is x.dtype, "the types differ")
    return widened(b.gather(reshape(weight, [x.shape[1]]), [target]))


@lowers("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    b: Builder, scores: Array, target: Array, weight: Array | None, reduction: int, ignored: Size
) -> tuple[Array, Array]:
    x, target = _batched(scores, target)
    first, *rest = coordinates(target.shape)
    weights, counts = _class_weights(b, x, target, weight), target != ignored
    terms = where(counts, -widened(b.gather(x, (first, target, *rest))) * weights, 0)
    if reduction == _NONE and scores.ndim > 1:
        return terms.to(x.dtype), full((), 0, x.dtype)
    loss, total = b.sum(terms), b.sum(where(counts, weights, 0))
    return (loss / total if reduction == _MEAN else loss).to(x.dtype), total.to(x.dtype)


@lowers("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    b: Builder,
    grad: Array,
    scores: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignored: Size,
    total: Array,
) -> Array:
    x, target = _batched(scores, target)
    slopes = -_class_weights(b, x, target, weight) * widened(grad)
    slopes = slopes / widened(reshape(total, ())) if reduction == _MEAN else slopes
    target = unsqueeze(target, 1)
    is_hit = (target != ignored) & (target == coordinates(x.shape)[1])
    return reshape(where(is_hit, unsqueeze(slopes, 1), 0), scores.shape).to(x.dtype)
