"""Batch normalisation under each of ATen's names for it, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einsmith.ir.dtypes import DType
from einsmith.ops.array import Array, call, full, require, same
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.norms import (
    Gradients,
    MaybeArray,
    affine,
    statistics_type,
    wanted,
)
from einsmith.ops.lowerings.reductions import moments
from einsmith.ops.registry import lowers
from einsmith.ops.types import widened
from einsmith.ops.views import along, reshape


def _per_channel(x: Array, *vectors: MaybeArray) -> list[Any]:
    given = (each for each in vectors if each is not None)
    require(x.ndim > 1 and x.numel != 0, "it has no batch to normalise")
    require(all(v.ndim == 1 and same(v.shape[0], x.shape[1]) for v in given), "a bad shape")
    return [None if each is None else along(widened(each), 1, x.ndim) for each in vectors]


def _others(x: Array) -> list[int]:
    return [0, *range(2, x.ndim)]


def _moved(old: MaybeArray, new: Array, rate: Array) -> MaybeArray:
    """A running statistic after one more batch."""
    if old is None:
        return None
    return (widened(old) * (1 - rate) + reshape(new, old.shape) * rate).to(old.dtype)


@lowers("_native_batch_norm_legit_functional")
def functional(
    b: Builder,
    x: Array,
    weight: MaybeArray,
    bias: MaybeArray,
    old_mean: MaybeArray,
    old_variance: MaybeArray,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Any, ...]:
    """The result, the saved mean and scale, and the new running mean and variance."""
    kind = statistics_type(b, x, weight, bias, old_mean, old_variance)
    gain, shift, mean, variance = _per_channel(x, weight, bias, old_mean, old_variance)
    running = [old_mean, old_variance]
    require((old_mean is None) == (old_variance is None), "one running statistic is absent")
    require(training or old_mean is not None, "it has no statistics")
    if training:
        mean, squares = moments(b, x, _others(x))
        count, rate = b.count(x, _others(x)), b.number(momentum)
        variance = squares / count
        running = [_moved(old_mean, mean, rate), _moved(old_variance, squares / (count - 1), rate)]
    scale = call("rsqrt", variance + b.number(eps))
    y = affine((widened(x) - mean) * affine(scale, gain), None, shift).to(x.dtype)
    saved = [reshape(each, x.shape[1:2]).to(kind) for each in (mean, scale)]
    if not training and b.device == "cpu":
        saved = [full([0], 0, kind)] * 2
    return y, *saved, *running


@lowers("native_batch_norm", "_native_batch_norm_legit")
def batch_norm(
    b: Builder, x: Array, weight: MaybeArray, bias: MaybeArray, *rest: Any
) -> tuple[Any, ...]:
    results = functional(b, x, weight, bias, *rest)
    for old, new in zip(rest[:2], results[3:], strict=True):
        if new is not old:
            b.update(old, new)
    return results[:3]


@lowers("_native_batch_norm_legit.no_stats")
def without_statistics(
    b: Builder, x: Array, weight: MaybeArray, bias: MaybeArray, *rest: Any
) -> Any:
    return batch_norm(b, x, weight, bias, None, None, *rest)


@lowers("_native_batch_norm_legit_no_training")
def inference(b: Builder, x: Array, *rest: Any) -> tuple[Any, ...]:
    weight, bias, mean, variance, momentum, eps = rest
    return batch_norm(b, x, weight, bias, mean, variance, False, momentum, eps)


@lowers("cudnn_batch_norm")
def cudnn_batch_norm(b: Builder, x: Array, *rest: Any) -> tuple[Any, ...]:
    y, *saved = batch_norm(b, x, *rest)
    *_, training, _momentum, _eps = rest
    saved = saved if training else [full([0], 0, saved[0].dtype)] * 2
    return y, *saved, full([0], 0, DType.UINT8)


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    b: Builder,
    grad: Array,
    x: Array,
    weight: MaybeArray,
    running_mean: MaybeArray,
    running_variance: MaybeArray,
    saved_mean: MaybeArray,
    saved_scale: MaybeArray,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> Gradients:
    statistics = (saved_mean, saved_scale) if training else (running_mean, running_variance)
    gain, mean, scale = _per_channel(x, weight, *statistics)
    require(mean is not None and scale is not None, "it has no statistics")
    scale = scale if training else call("rsqrt", scale + b.number(eps))
    grad, gaps, dims = widened(grad), widened(x) - mean, _others(x)
    # The parameters' gradients are also the two sums that the input's needs.
    for_bias = b.sum(grad, dims, keepdim=True)
    for_weight = b.sum(grad * gaps, dims, keepdim=True) * scale
    if training:
        count = b.count(x, dims)
        grad = grad - for_bias / count - gaps * (for_weight / count * scale)
    kind = (x if weight is None else weight).dtype
    for_parameters = (reshape(each, x.shape[1:2]).to(kind) for each in (for_weight, for_bias))
    return wanted(mask, (grad * affine(scale, gain)).to(x.dtype), *for_parameters)


@lowers("cudnn_batch_norm_backward")
def cudnn_batch_norm_backward(b: Builder, x: Array, grad: Array, *rest: Any) -> Gradients:
    weight, running_mean, running_variance, mean, scale, eps, _ = rest
    return batch_norm_backward(
        b, grad, x, weight, running_mean, running_variance, mean, scale, True, eps, [True] * 3
    )
