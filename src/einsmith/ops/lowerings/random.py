"""Random operators. Their distributions are ATen's, but their streams are not."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from einsmith.ir.expr import Size
from einsmith.ops.array import (
    Array,
    broadcast_shape,
    call,
    full,
    require,
    where,
)
from einsmith.ops.builder import Builder
from einsmith.ops.generators import Generator
from einsmith.ops.philox import DIGITS, Draw, signed
from einsmith.ops.registry import lowers, lowers_elementwise
from einsmith.ops.types import floating, largest, result_type, widened


def _floats(b: Builder, x: Array, generator: Generator | None) -> Draw:
    require(x.dtype in DIGITS, "it makes floats")
    return Draw.of(b, x.shape, generator)


@lowers("uniform")
def uniform(
    b: Builder, x: Array, low: float = 0, high: float = 1, *, generator: Generator | None = None
) -> Array:
    unit = _floats(b, x, generator).unit(x.dtype)
    if (low, high) == (0, 1):
        return unit.to(x.dtype)
    most = largest(x.dtype)
    require(-most <= low <= high <= most and high - low <= most, "the range does not fit the type")
    start, stop = (b.number(float(each)).cast(x.dtype) for each in (low, high))
    value = (unit * (widened(stop) - start) + start).cast(x.dtype)
    return where(value < stop, value, start)


@lowers("normal_", "normal_functional")
def normal(
    b: Builder, x: Array, mean: float = 0, std: float = 1, *, generator: Generator | None = None
) -> Array:
    require(std >= 0, "the deviation is negative")
    noise = _floats(b, x, generator).normal(x.dtype)
    return (noise * b.number(float(std)) + b.number(float(mean))).to(x.dtype)


@lowers("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal_around(
    b: Builder, mean: Array | float, std: Array | float = 1.0, *, generator: Generator | None = None
) -> Array:
    given = [each for each in (mean, std) if isinstance(each, Array)]
    like = full(broadcast_shape(*(each.shape for each in given)), 0, given[0].dtype)
    require(result_type(b, *given) is like.dtype, "the types differ")
    require(isinstance(std, Array) or std >= 0, "the deviation is negative")
    if isinstance(std, Array):
        b.check(std >= 0, "normal expects all elements of std >= 0.0")
    mean, std = (each if isinstance(each, Array) else b.number(each) for each in (mean, std))
    return (_floats(b, like, generator).normal(like.dtype) * std + mean).to(like.dtype)


@lowers("exponential")
def exponential(
    b: Builder, x: Array, rate: float = 1.0, *, generator: Generator | None = None
) -> Array:
    require(rate > 0, "the rate is not positive")
    return (_floats(b, x, generator).exponential(x.dtype) / b.number(rate)).to(x.dtype)


@lowers("cauchy")
def cauchy(
    b: Builder,
    x: Array,
    median: float = 0.0,
    scale: float = 1.0,
    *,
    generator: Generator | None = None,
) -> Array:
    require(scale > 0, "the scale is not positive")
    angle = (_floats(b, x, generator).open_unit(x.dtype) - 0.5) * math.pi
    return (call("tan", angle) * b.number(scale) + b.number(median)).to(x.dtype)


@lowers("log_normal")
def log_normal(
    b: Builder, x: Array, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None
) -> Array:
    require(std > 0 and x.dtype in DIGITS, "it makes floats, with a positive deviation")
    return call("exp", normal(b, widened(x), mean, std, generator=generator)).to(x.dtype)


@lowers("geometric")
def geometric(b: Builder, x: Array, p: float, *, generator: Generator | None = None) -> Array:
    require(0 < p < 1 and x.dtype is not BOOL, "the probability is out of range")
    wait = Draw.of(b, x.shape, generator).exponential(FLOAT64) / b.number(-math.log1p(-p))
    return call("ceil", wait).cast(x.dtype)


def _chance(
    b: Builder, shape: Sequence[Size], p: Array | float, generator: Generator | None
) -> Array:
    require(p.dtype.is_float if isinstance(p, Array) else 0 <= p <= 1, "it is not a probability")
    if isinstance(p, Array):
        b.check((p >= 0) & (p <= 1), "a probability should be between 0 and 1")
    p = widened(p) if isinstance(p, Array) else b.number(float(p))
    return Draw.of(b, shape, generator).unit(FLOAT64 if p.dtype is FLOAT64 else FLOAT32) < p


@lowers("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def bernoulli(
    b: Builder, x: Array, p: Array | float | None = None, *, generator: Generator | None = None
) -> Array:
    hits = _chance(b, x.shape, x if p is None else p, generator)
    require(hits.shape == x.shape, "the probabilities do not broadcast")
    return hits.cast(x.dtype)


@lowers("native_dropout")
def dropout(b: Builder, x: Array, p: float, training: bool | None) -> tuple[Array, Array]:
    if training is False:
        return x, full(x.shape, True, BOOL)
    require(x.dtype.is_float, "dropout takes floats")
    is_kept = b.stored(_chance(b, x.shape, 1 - p, None), "kept")
    return dropout_backward(b, x, is_kept, 1 / (1 - p) if p < 1 else 0.0), is_kept


@lowers_elementwise("native_dropout_backward")
def dropout_backward(b: Builder, grad: Array, is_kept: Array, scale: float) -> Array:
    dtype = floating(b, grad.dtype)
    return grad.to(dtype) * is_kept.to(dtype) * b.number(float(scale))


@lowers("random", "random.to", "random.from")
def integers(b: Builder, x: Array, *ends: Any, generator: Generator | None = None) -> Array:
    """With no upper end, it stops where the type can no longer hold every integer."""
    low, high = ends[0] if len(ends) == 2 else 0, ends[-1] if ends else None
    dtype = x.dtype
    require(dtype in DIGITS or not dtype.is_float, "the type is too narrow")
    require(all(each is None or isinstance(each, int) for each in ends), "its range is not known")
    least, most = (-(2 ** DIGITS[dtype]), 2 ** DIGITS[dtype]) if dtype.is_float else dtype.limits
    high = most + 1 if high is None else high
    require(least <= low < high <= most + 1, "the range does not fit the type")
    count = None if high - low == 2**64 else b.number(signed(high - low))
    return Draw.of(b, x.shape, generator).integer(b.number(low), count).cast(dtype)


def _makers(name: str, fill: Callable[..., Array], default: DType | None, *overloads: str) -> None:
    """Registers `name`, which takes a shape last, and `name_like`, which takes a tensor first."""

    def new(b: Builder, *arguments: Any, **options: Any) -> Array:
        x = full(arguments[-1], 0, options.get("dtype") or default or b.default_float)
        return fill(b, x, *arguments[:-1], generator=options.get("generator"))

    def like(b: Builder, x: Array, *arguments: Any, **options: Any) -> Array:
        x = full(x.shape, 0, options.get("dtype") or x.dtype)
        return fill(b, x, *arguments, generator=options.get("generator"))

    lowers(name, f"{name}.generator", *(f"{name}.{each}" for each in overloads))(new)
    suffixed = (f"{name}_like.{each}_dtype" for each in overloads)
    lowers(f"{name}_like", f"{name}_like.generator", *suffixed)(like)


_makers("rand", uniform, None)
_makers("randn", normal, None)
_makers("randint", integers, INT64, "low", "low_generator")


@lowers("normal.float_float")
def new_normal(b: Builder, mean: float, std: float, shape: Sequence[Size], **options: Any) -> Array:
    x = full(shape, 0, options.get("dtype") or b.default_float)
    return normal(b, x, mean, std, generator=options.get("generator"))
