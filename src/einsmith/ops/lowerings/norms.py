"""Layer, group, RMS and weight normalisation, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.ir.dtypes import FLOAT32, DType
from einsmith.ir.expr import Size
from einsmith.ops.array import Array, call, full, require, same
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.reductions import moments
from einsmith.ops.registry import lowers
from einsmith.ops.types import epsilon, widened
from einsmith.ops.views import along, dimension, reshape

MaybeArray = Array | None
Gradients = tuple[MaybeArray, ...]


def statistics_type(b: Builder, x: Array, *parameters: MaybeArray) -> DType:
    """That of the saved statistics. Narrow floats may have float32 parameters."""
    types = {each.dtype for each in parameters if each is not None} or {x.dtype}
    is_mixed = types == {FLOAT32} and x.dtype.is_narrow_float
    require(x.dtype.is_float and (types == {x.dtype} or is_mixed), "the types do not agree")
    return x.dtype.computed if is_mixed or b.device != "cpu" else x.dtype


def standardised(b: Builder, x: Array, dims: Sequence[int], eps: float) -> tuple[Array, ...]:
    """With the mean and the reciprocal of the deviation, which keep their dimensions."""
    mean, squares = moments(b, x, dims)
    scale = call("rsqrt", squares / b.count(x, dims) + b.number(eps))
    return (widened(x) - mean) * scale, mean, scale


def affine(x: Array, weight: MaybeArray, bias: MaybeArray = None) -> Array:
    x = x if weight is None else x * widened(weight)
    return x if bias is None else x + widened(bias)


def through_statistics(b: Builder, grad: Array, unit: Array, dims: Sequence[int]) -> Array:
    """The gradient of standardising, but for its scale. `unit` is the standardised input."""
    return grad - b.mean(grad, dims, keepdim=True) - unit * b.mean(grad * unit, dims, keepdim=True)


def wanted(mask: Sequence[bool], *gradients: MaybeArray) -> Gradients:
    return tuple(
        each if is_wanted else None for each, is_wanted in zip(gradients, mask, strict=True)
    )


def _trailing(x: Array, shape: Sequence[Size], *parameters: MaybeArray) -> list[int]:
    dims = list(range(x.ndim - len(shape), x.ndim))
    for other in (x.shape[-len(shape) :], *(each.shape for each in parameters if each is not None)):
        require(shape and len(other) == len(shape) and all(map(same, other, shape)), "a bad shape")
    return dims


def _over_rows(b: Builder, x: Array, dims: Sequence[int], like: MaybeArray) -> MaybeArray:
    if like is None:
        return None
    return (b.sum(x, range(dims[0])) if dims[0] else x).to(like.dtype)


@lowers("native_layer_norm")
def layer_norm(
    b: Builder,
    x: Array,
    shape: Sequence[Size],
    weight: MaybeArray = None,
    bias: MaybeArray = None,
    eps: float = 1e-05,
) -> tuple[Array, Array, Array]:
    kind, dims = statistics_type(b, x, weight, bias), _trailing(x, shape, weight, bias)
    unit, mean, scale = standardised(b, x, dims, eps)
    mean = full(mean.shape, 0, kind) if 0 in shape else mean
    return affine(unit, weight, bias).to(x.dtype), mean.to(kind), scale.to(kind)


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    b: Builder,
    grad: Array,
    x: Array,
    shape: Sequence[Size],
    mean: Array,
    scale: Array,
    weight: MaybeArray,
    bias: MaybeArray,
    mask: Sequence[bool],
) -> Gradients:
    dims, grad = _trailing(x, shape), widened(grad)
    mean, scale = (
        widened(reshape(s, [*x.shape[: dims[0]], *[1] * len(dims)])) for s in (mean, scale)
    )
    unit = (widened(x) - mean) * scale
    for_x = through_statistics(b, affine(grad, weight), unit, dims) * scale
    for_weight, for_bias = _over_rows(b, grad * unit, dims, weight), _over_rows(b, grad, dims, bias)
    return wanted(mask, for_x.to(x.dtype), for_weight, for_bias)


@lowers("_fused_rms_norm")
def rms_norm(
    b: Builder, x: Array, shape: Sequence[Size], weight: MaybeArray = None, eps: float | None = None
) -> tuple[Array, Array]:
    require(x.dtype.is_float, "it takes floats")
    dims, wide = _trailing(x, shape, weight), widened(x)
    eps = epsilon(wide.dtype) if eps is None else eps
    scale = call("rsqrt", b.mean(wide * wide, dims, keepdim=True) + b.number(eps))
    return affine(wide * scale, weight).to(x.dtype), scale


@lowers("_fused_rms_norm_backward")
def rms_norm_backward(
    b: Builder,
    grad: Array,
    x: Array,
    shape: Sequence[Size],
    scale: Array,
    weight: MaybeArray,
    mask: Sequence[bool],
) -> Gradients:
    dims, grad = _trailing(x, shape), widened(grad)
    scale = reshape(scale, [*x.shape[: dims[0]], *[1] * len(dims)])
    unit, scaled = widened(x) * scale, affine(grad, weight)
    for_x = (scaled - unit * b.mean(scaled * unit, dims, keepdim=True)) * scale
    return wanted(mask, for_x.to(x.dtype), _over_rows(b, grad * unit, dims, weight))


class _Groups:
    """Lays tensors out as batch, group, channel of the group and whatever follows."""

    def __init__(self, x: Array, count: int) -> None:
        require(x.ndim > 1 and count > 0, "it has no groups")
        self.shape = (x.shape[0], count, x.shape[1] // count, *x.shape[2:])
        self.dims = list(range(2, len(self.shape)))

    def of(self, x: Array) -> Array:
        return widened(reshape(x, self.shape))

    def per_channel(self, x: MaybeArray) -> MaybeArray:
        return None if x is None else reshape(x, (*self.shape[1:3], *[1] * (len(self.dims) - 1)))

    def per_group(self, x: Array) -> Array:
        return widened(reshape(x, (*self.shape[:2], *[1] * len(self.dims))))


@lowers("native_group_norm")
def group_norm(
    b: Builder,
    x: Array,
    weight: MaybeArray,
    bias: MaybeArray,
    batch: Size,
    channels: Size,
    area: Size,
    count: int,
    eps: float,
) -> tuple[Array, ...]:
    kind, groups = statistics_type(b, x, weight, bias), _Groups(x, count)
    kind = kind if b.device == "cpu" else x.dtype
    unit, *statistics = standardised(b, groups.of(x), groups.dims, eps)
    y = affine(unit, groups.per_channel(weight), groups.per_channel(bias))
    saved = (reshape(each, groups.shape[:2]).to(kind) for each in statistics)
    return reshape(y, x.shape).to(x.dtype), *saved


@lowers("native_group_norm_backward")
def group_norm_backward(
    b: Builder,
    grad: Array,
    x: Array,
    mean: Array,
    scale: Array,
    weight: MaybeArray,
    batch: Size,
    channels: Size,
    area: Size,
    count: int,
    mask: Sequence[bool],
) -> Gradients:
    groups = _Groups(x, count)
    grad, scale = groups.of(grad), groups.per_group(scale)
    unit = (groups.of(x) - groups.per_group(mean)) * scale
    for_x = (
        through_statistics(b, affine(grad, groups.per_channel(weight)), unit, groups.dims) * scale
    )
    kind = (x if weight is None else weight).dtype
    sums = (b.sum(each, [0, *groups.dims[1:]]) for each in (grad * unit, grad))
    for_parameters = (reshape(each, x.shape[1:2]).to(kind) for each in sums)
    return wanted(mask, reshape(for_x, x.shape).to(x.dtype), *for_parameters)


def _across(b: Builder, x: Array, dim: int) -> Array:
    """The sum over every other dimension."""
    others = [other for other in range(x.ndim) if other != dim]
    return b.sum(x, others, keepdim=True) if others else x


@lowers("_weight_norm_interface")
def weight_norm(b: Builder, v: Array, g: Array, dim: int = 0) -> tuple[Array, Array]:
    require(v.dtype.is_float and g.dtype is v.dtype, "it takes floats of one type")
    dim, wide = dimension(dim, v.ndim), widened(v)
    norms = call("sqrt", _across(b, wide * wide, dim))
    gains = along(reshape(widened(g), [v.shape[dim]]), dim, v.ndim)
    return (wide * (gains / norms)).to(v.dtype), reshape(norms, g.shape)


@lowers("_weight_norm_interface_backward")
def weight_norm_backward(
    b: Builder, grad: Array, v: Array, g: Array, norms: Array, dim: int
) -> tuple[Array, Array]:
    dim, grad = dimension(dim, v.ndim), widened(grad)
    gains, norms = (along(reshape(widened(x), [v.shape[dim]]), dim, v.ndim) for x in (g, norms))
    unit = widened(v) / norms
    for_g = _across(b, grad * unit, dim)
    return (gains / norms * (grad - unit * for_g)).to(v.dtype), reshape(for_g, g.shape).to(g.dtype)
