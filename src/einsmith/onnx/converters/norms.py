"""Normalisations and softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from einsmith.graph.sizes import volume
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Combine
from einsmith.onnx.context import NodeContext, axis_of
from einsmith.onnx.elements import element_of
from einsmith.onnx.registry import converts, implements, operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, call, coordinates, define, require, same, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.norms import affine, standardised
from einsmith.ops.lowerings.reductions import moments
from einsmith.ops.lowerings.windows import inside
from einsmith.ops.types import widened
from einsmith.ops.views import along, reshape


@operator
def hardmax(b: Builder, x: Array, dim: int) -> Array:
    first = b.reduce(Combine.ARGMAX, x, dim, keepdim=True)
    return (coordinates(x.shape)[dim] == first).cast(x.dtype)


def log_total(b: Builder, gaps: Array, dims: Sequence[int], keepdim: bool) -> Array:
    """`log(sum(exp(gaps)))`, for gaps below a maximum. Terms far under its own 1 still count."""
    is_top = gaps == 0
    ties = b.sum(is_top.cast(gaps.dtype), dims, keepdim)
    rest = b.sum(where(is_top, 0, call("exp", gaps)), dims, keepdim)
    return where(ties > 0, call("log1p", rest + (ties - 1)), call("log", rest))


@operator
def log_softmax(b: Builder, x: Array, dim: int) -> Array:
    gaps = widened(x) - b.max(widened(x), dim, keepdim=True)
    return (gaps - log_total(b, gaps, [dim], keepdim=True)).to(x.dtype)


def _over_rows(op: Any, c: NodeContext, x: OnnxTensor, *, axis: int) -> Any:
    """Before opset 13, a row is all the dimensions from the axis on."""
    dim = axis_of(axis, x.ndim)
    if 0 in x.shape:
        return x
    if c.opset >= 13 or dim == x.ndim - 1:
        return c.call(op, x, dim)
    rows = c.reshape(x, (*x.shape[:dim], volume(x.shape[dim:])))
    return c.reshape(c.call(op, rows, dim), x.shape)


for _name, _op in {"Softmax": "_softmax", "LogSoftmax": log_softmax, "Hardmax": hardmax}.items():
    converts(_name)(partial(_over_rows, _op))


def _fitted(parameter: Array | None, x: Array) -> Array | None:
    return None if parameter is None else parameter.expand(x.shape)


@operator
def layer_norm(
    b: Builder,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    dim: int,
    epsilon: float,
    stash: DType | None,
) -> Array | tuple[Array, ...]:
    """With `stash`, the mean and the reciprocal of the deviation too, in that type."""
    unit, *statistics = standardised(b, x, range(dim, x.ndim), epsilon)
    y = affine(unit, _fitted(scale, x), _fitted(bias, x)).to(x.dtype)
    return (y, *(each.cast(stash) for each in statistics)) if stash else y


@converts("LayerNormalization")
def layer_normalization(
    c: NodeContext,
    x: OnnxTensor,
    scale: OnnxTensor,
    bias: OnnxTensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> Any:
    stash = element_of(stash_type).dtype if c.wants(1) or c.wants(2) else None
    return c.call(layer_norm, x, scale, bias, axis_of(axis, x.ndim), epsilon, stash)


@implements("RMSNormalization")
@operator
def rms_norm(
    b: Builder, x: Array, scale: Array, *, axis: int, epsilon: float, stash_type: int
) -> Array:
    wide = widened(x)
    mean = b.mean(wide * wide, range(axis_of(axis, x.ndim), x.ndim), keepdim=True)
    return affine(wide * call("rsqrt", mean + epsilon), _fitted(scale, x)).cast(scale.dtype)


def _by_channel(x: Array, *vectors: Array) -> list[Array]:
    require(x.ndim > 1, "it takes a batch of channels")
    fits = all(v.ndim == 1 and same(v.shape[0], x.shape[1]) for v in vectors)
    require(fits, "a parameter does not have one value for each channel")
    return [along(v.cast(x.dtype.computed), 1, x.ndim) for v in vectors]


@operator
def batch_norm(
    b: Builder, x: Array, *parameters: Array, epsilon: float, momentum: float | None
) -> Array | tuple[Array, ...]:
    """With a momentum it trains, and gives the new running statistics too."""
    scale, bias, mean, variance = _by_channel(x, *parameters)
    running = []
    if momentum is not None:
        dims = [0, *range(2, x.ndim)]
        centre, squares = moments(b, x, dims)
        old, (mean, variance) = (mean, variance), (centre, squares / b.count(x, dims))
        for before, now, like in zip(old, (mean, variance), parameters[2:], strict=True):
            moved = before * momentum + now * (1 - momentum)
            running.append(reshape(moved, like.shape).cast(like.dtype))
    y = ((widened(x) - mean) * (call("rsqrt", variance + epsilon) * scale) + bias).to(x.dtype)
    return (y, *running) if running else y


@converts("BatchNormalization", spatial=(1,), is_test=(1,))
def batch_normalization(
    c: NodeContext,
    x: OnnxTensor,
    *parameters: OnnxTensor,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> Any:
    require(training_mode or not any(c.wanted[1:]), "training is not supported before opset 14")
    if training_mode or 0 in x.shape or any(each.dtype is not x.dtype for each in parameters):
        rate = momentum if training_mode else None
        return c.call(batch_norm, x, *parameters, epsilon=epsilon, momentum=rate)
    return c.call("_native_batch_norm_legit_no_training", x, *parameters, momentum, epsilon)[0]


def _normalised_groups(b: Builder, x: Array, count: Any, epsilon: float) -> Array:
    require(x.ndim > 1 and b.holds("lt", 0, count), "it takes a batch of channels, in groups")
    require(same(x.shape[1] % count, 0), "its groups do not divide the channels")
    groups = reshape(x, (x.shape[0], count, x.shape[1] // count, *x.shape[2:]))
    return reshape(standardised(b, groups, range(2, groups.ndim), epsilon)[0], x.shape)


@implements("InstanceNormalization")
@operator
def instance_norm(b: Builder, x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    require(x.ndim > 2, "it takes a batch of channels of at least one dimension")
    unit = standardised(b, x, range(2, x.ndim), epsilon)[0]
    return affine(unit, *_by_channel(x, scale, bias)).to(x.dtype)


@implements("GroupNormalization")
@operator
def group_norm(
    b: Builder,
    x: Array,
    scale: Array,
    bias: Array,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: int = 1,
) -> Array:
    unit = _normalised_groups(b, x, num_groups, epsilon)

    def spread(v: Array) -> Array:
        """Before opset 21 there is one value for each group."""
        if v.shape != (num_groups,):
            return v
        return define(x.shape[1:2], lambda k: v[k // (x.shape[1] // num_groups)])

    return affine(unit, *_by_channel(x, spread(scale), spread(bias))).to(x.dtype)


@implements("LpNormalization", p=(1, 2))
@operator
def normalize(b: Builder, x: Array, *, axis: int, p: int) -> Array:
    root: Callable[[Array], Array] = partial(call, "sqrt") if p == 2 else abs
    norm = root(b.sum(abs(widened(x)) ** p, axis_of(axis, x.ndim), keepdim=True))
    return where(norm == 0, 0, widened(x) / norm).to(x.dtype)


@implements("LRN")
@operator
def local_response_norm(
    b: Builder, x: Array, *, alpha: float, beta: float, bias: float, size: int
) -> Array:
    require(x.ndim > 1 and 0 < size < 2**30, "it takes channels, and a positive size")
    n, channel, *at, tap = coordinates((*x.shape, size))
    near = channel + tap - (size - 1) // 2
    squares = b.sum(where(inside(near, x.shape[1]), widened(x)[n, near, *at] ** 2, 0), -1)
    return (widened(x) * (bias + alpha / size * squares) ** -beta).to(x.dtype)
