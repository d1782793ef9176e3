"""Random operators. They follow PyTorch's generators, but their streams are not ATen's."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from einsmith.ir.expr import Combine, Size
from einsmith.ops.array import (
    Array,
    as_array,
    broadcast_shape,
    call,
    coordinates,
    full,
    require,
    where,
)
from einsmith.ops.builder import Builder
from einsmith.ops.ordering import count_before
from einsmith.torch.eager_ops.eager_op import EagerOp
from einsmith.torch.lowerings.sorting import ranked
from einsmith.torch.lowerings.table import lowers, performs
from einsmith.torch.symbolic.philox import DIGITS, Draw, signed
from einsmith.torch.symbolic.types import dtype_of, finfo, floating, result_type, widened

Generator = torch.Generator | None


def _floats(b: Builder, x: Array, generator: Generator) -> Draw:
    require(x.dtype in DIGITS, "it makes floats")
    return Draw.of(b, x.shape, generator)


@lowers("uniform")
def uniform(
    b: Builder, x: Array, low: float = 0, high: float = 1, *, generator: Generator
) -> Array:
    unit = _floats(b, x, generator).unit(x.dtype)
    if (low, high) == (0, 1):
        return unit.to(x.dtype)
    most = finfo(x.dtype).max
    require(-most <= low <= high <= most and high - low <= most, "the range does not fit the type")
    start, stop = (b.number(float(each)).cast(x.dtype) for each in (low, high))
    value = (unit * (widened(stop) - start) + start).cast(x.dtype)
    return where(value < stop, value, start)


@lowers("normal_", "normal_functional")
def normal(b: Builder, x: Array, mean: float = 0, std: float = 1, *, generator: Generator) -> Array:
    require(std >= 0, "the deviation is negative")
    noise = _floats(b, x, generator).normal(x.dtype)
    return (noise * b.number(float(std)) + b.number(float(mean))).to(x.dtype)


@lowers("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal_around(
    b: Builder, mean: Array | float, std: Array | float, *, generator: Generator
) -> Array:
    given = [each for each in (mean, std) if isinstance(each, Array)]
    like = full(broadcast_shape(*(each.shape for each in given)), 0, given[0].dtype)
    require(result_type(*given) is like.dtype, "the types differ")
    require(isinstance(std, Array) or std >= 0, "the deviation is negative")
    if isinstance(std, Array):
        b.check(std >= 0, "normal expects all elements of std >= 0.0")
    mean, std = (each if isinstance(each, Array) else b.number(each) for each in (mean, std))
    return (_floats(b, like, generator).normal(like.dtype) * std + mean).to(like.dtype)


@lowers("exponential")
def exponential(b: Builder, x: Array, rate: float, *, generator: Generator) -> Array:
    require(rate > 0, "the rate is not positive")
    return (_floats(b, x, generator).exponential(x.dtype) / b.number(rate)).to(x.dtype)


@lowers("cauchy")
def cauchy(b: Builder, x: Array, median: float, scale: float, *, generator: Generator) -> Array:
    require(scale > 0, "the scale is not positive")
    angle = (_floats(b, x, generator).open_unit(x.dtype) - 0.5) * math.pi
    return (call("tan", angle) * b.number(scale) + b.number(median)).to(x.dtype)


@lowers("log_normal")
def log_normal(b: Builder, x: Array, mean: float, std: float, *, generator: Generator) -> Array:
    require(std > 0 and x.dtype in DIGITS, "it makes floats, with a positive deviation")
    return call("exp", normal(b, widened(x), mean, std, generator=generator)).to(x.dtype)


@lowers("geometric")
def geometric(b: Builder, x: Array, p: float, *, generator: Generator) -> Array:
    require(0 < p < 1 and x.dtype is not BOOL, "the probability is out of range")
    wait = Draw.of(b, x.shape, generator).exponential(FLOAT64) / b.number(-math.log1p(-p))
    return call("ceil", wait).cast(x.dtype)


def _chance(b: Builder, shape: Sequence[Size], p: Array | float, generator: Generator) -> Array:
    require(p.dtype.is_float if isinstance(p, Array) else 0 <= p <= 1, "it is not a probability")
    if isinstance(p, Array):
        b.check((p >= 0) & (p <= 1), "a probability should be between 0 and 1")
    p = widened(p) if isinstance(p, Array) else b.number(float(p))
    return Draw.of(b, shape, generator).unit(FLOAT64 if p.dtype is FLOAT64 else FLOAT32) < p


@lowers("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def bernoulli(
    b: Builder, x: Array, p: Array | float | None = None, *, generator: Generator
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


@lowers("native_dropout_backward")
def dropout_backward(b: Builder, grad: Array, is_kept: Array, scale: float) -> Array:
    dtype = floating(grad.dtype)
    return grad.to(dtype) * is_kept.to(dtype) * b.number(float(scale))


@lowers("random", "random.to", "random.from")
def integers(b: Builder, x: Array, *ends: Any, generator: Generator) -> Array:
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


def _made_type(options: Mapping[str, Any], default: DType | None) -> DType:
    given = options["dtype"]  # a schema gives its default as a number
    return dtype_of(given if isinstance(given, torch.dtype) else None, default)


def _makers(name: str, fill: Callable[..., Array], default: DType | None, *overloads: str) -> None:
    """Registers `name`, which takes a shape last, and `name_like`, which takes a tensor first."""

    def new(b: Builder, *arguments: Any, **options: Any) -> Array:
        x = full(arguments[-1], 0, _made_type(options, default))
        return fill(b, x, *arguments[:-1], generator=options.get("generator"))

    def like(b: Builder, x: Array, *arguments: Any, **options: Any) -> Array:
        x = full(x.shape, 0, dtype_of(options["dtype"], x.dtype))
        return fill(b, x, *arguments, generator=options.get("generator"))

    lowers(name, f"{name}.generator", *(f"{name}.{each}" for each in overloads))(new)
    suffixed = (f"{name}_like.{each}_dtype" for each in overloads)
    lowers(f"{name}_like", f"{name}_like.generator", *suffixed)(like)


_makers("rand", uniform, None)
_makers("randn", normal, None)
_makers("randint", integers, INT64, "low", "low_generator")


@lowers("normal.float_float")
def new_normal(b: Builder, mean: float, std: float, shape: Sequence[Size], **options: Any) -> Array:
    x = full(shape, 0, dtype_of(options["dtype"]))
    return normal(b, x, mean, std, generator=options["generator"])


@EagerOp
def _keys(b: Builder, count: int, generator: Generator, *, device: object) -> Array:
    return Draw.of(b, [count], generator).integer(as_array(0), None)


_converted = EagerOp(lambda b, x, dtype: x.cast(dtype))


@performs("randperm", "randperm.generator")
def randperm(count: int, **options: Any) -> Any:
    """The order of random 64-bit keys."""
    dtype = _made_type(options, INT64)
    is_plain = options.get("layout") in (None, torch.strided) and not options.get("pin_memory")
    require(is_plain and "device" in options, "it needs a device and an ordinary tensor")
    most = 2 ** DIGITS.get(dtype, 0) if dtype.is_float else dtype.limits[1]
    require(0 <= count <= most + 1 and dtype is not BOOL, "the type cannot hold the indices")
    keys = _keys(count, options.get("generator"), device=options["device"])
    order = ranked(keys, 0, 0, count)[1]
    return order if dtype is INT64 else _converted(order, dtype)


@EagerOp
def _are_weights(b: Builder, x: Array) -> Array:
    require(x.dtype in DIGITS, "the weights are not floats")
    is_sound = b.reduce(Combine.MIN, (x >= 0) & (x < math.inf), -1) & (b.max(x, -1) > 0)
    return b.reduce(Combine.MIN, is_sound)


def _races(b: Builder, x: Array, generator: Generator) -> Array:
    """In descending order, these are a weighted draw without replacement."""
    return widened(x) / Draw.of(b, x.shape, generator).exponential(x.dtype)


_race = EagerOp(_races)
_winner = EagerOp(
    lambda b, x, generator: b.reduce(Combine.ARGMAX, _races(b, x, generator), -1, keepdim=True)
)


@EagerOp
def _with_replacement(b: Builder, x: Array, count: int, generator: Generator) -> Array:
    """Totals are whole numbers: rounding in a parallel scan could give a weight of 0 a share."""
    length = x.shape[-1]
    shares = x.to(FLOAT64) / b.sum(x.to(FLOAT64), -1, keepdim=True)
    totals = b.scan(Combine.SUM, (shares * 2.0**52).cast(INT64), x.ndim - 1)
    *row, _ = coordinates((*x.shape[:-1], count))
    draw = Draw.of(b, (*x.shape[:-1], count), generator)
    points = b.stored(draw.integer(as_array(0), totals[*row, length - 1]))
    return count_before(b, points, length, lambda place: totals[*row, place], ties=True)


@performs("multinomial")
def multinomial(x: torch.Tensor, count: int, replacement: bool, *, generator: Generator) -> Any:
    require(x.ndim in (1, 2) and x.shape[-1] and count > 0, "the sizes are out of range")
    require(replacement or count <= x.shape[-1], "it asks for more than there is")
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    require(not is_captured, "a CUDA graph is being captured")
    require(_are_weights(x), "the weights are not a distribution")
    if count == 1:
        return _winner(x, generator)
    if replacement:
        return _with_replacement(x, count, generator)
    return ranked(_race(x, generator), -1, 0, count, descending=True)[1]
