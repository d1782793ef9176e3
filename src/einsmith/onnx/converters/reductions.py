"""Reductions, scans and top-k."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from einsmith.ir.build import identity
from einsmith.ir.dtypes import FLOAT64
from einsmith.ir.expr import Combine
from einsmith.onnx.context import NodeContext, axis_of
from einsmith.onnx.converters.arithmetic import quotient
from einsmith.onnx.registry import OnnxOperator, converts, implements, named_operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops import views
from einsmith.ops.array import Array, call, full, require
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.copies import flip
from einsmith.ops.lowerings.reductions import logsumexp
from einsmith.ops.types import widened

Fold = Callable[[Builder, Array, list[int], bool], Array]


def _floats(x: Array) -> Array:
    return x if x.dtype.is_float else x.cast(FLOAT64)


def _mean(b: Builder, x: Array, dims: list[int], keeps: bool) -> Array:
    if x.dtype.is_float:
        return b.mean(x, dims, keeps)
    total = b.sum(x, dims, keeps)
    return quotient(total, b.count(x, dims).cast(total.dtype))


_FOLDS: dict[str, tuple[str, Fold]] = {
    "Sum": ("sum", Builder.sum),
    "Mean": ("mean", _mean),
    "Max": ("amax", Builder.max),
    "Min": ("amin", lambda b, x, *how: b.reduce(Combine.MIN, x, *how)),
    "Prod": ("prod", lambda b, x, *how: b.reduce(Combine.PRODUCT, x, *how)),
    "L1": ("l1_norm", lambda b, x, *how: b.sum(abs(x), *how)),
    "L2": ("l2_norm", lambda b, x, *how: call("sqrt", b.sum(_floats(x) ** 2, *how))),
    "SumSquare": ("sum_of_squares", lambda b, x, *how: b.sum(x * x, *how)),
    "LogSum": ("log_sum", lambda b, x, *how: call("log", b.sum(_floats(x), *how))),
    "LogSumExp": ("logsumexp", lambda b, x, *how: logsumexp(b, _floats(x), *how)),
}


def _fold(fold: Fold, b: Builder, x: Array, dims: list[int], keeps: bool) -> Array:
    """With no `dims`, each element is folded alone."""
    if not dims:
        x, dims, keeps = views.unsqueeze(x, -1), [-1], False
    result = fold(b, widened(x), dims, keeps)
    return result.to(x.dtype) if x.dtype.is_float else result.cast(x.dtype)


def _reduce(
    op: OnnxOperator,
    c: NodeContext,
    x: OnnxTensor,
    axes: OnnxTensor | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Any:
    dims = sorted({axis_of(axis, x.ndim) for axis in c.integers(axes)}) if axes else []
    return c.call(op, x, dims or [*range(x.ndim * (not noop_with_empty_axes))], bool(keepdims))


for _name, (_own, _function) in _FOLDS.items():
    _op = named_operator(_own, partial(_fold, _function), elementwise=False)
    converts(f"Reduce{_name}")(partial(_reduce, _op))


def _place(
    combine: Combine, b: Builder, x: Array, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Array:
    dim = axis_of(axis, x.ndim)
    require(b.holds("lt", 0, x.shape[dim]), "it has no elements")
    if not select_last_index:
        return b.reduce(combine, x, dim, bool(keepdims))
    return x.shape[dim] - 1 - b.reduce(combine, flip(b, x, [dim]), dim, bool(keepdims))


for _name, _combine in {"ArgMax": Combine.ARGMAX, "ArgMin": Combine.ARGMIN}.items():
    implements(_name)(named_operator(_name.lower(), partial(_place, _combine), elementwise=False))


def _scan(combine: Combine, b: Builder, x: Array, dim: int, exclusive: int, reverse: int) -> Array:
    terms = widened(flip(b, x, [dim]) if reverse else x)
    if exclusive:
        widths = [(1, -1) if each == dim else (0, 0) for each in range(x.ndim)]
        terms = views.pad(terms, widths, full((), identity(combine, x.dtype).value, terms.dtype))
    totals = b.scan(combine, terms, dim).cast(x.dtype)
    return flip(b, totals, [dim]) if reverse else totals


def _running(
    op: OnnxOperator,
    c: NodeContext,
    x: OnnxTensor,
    axis: OnnxTensor,
    *,
    exclusive: int,
    reverse: int,
) -> Any:
    return c.call(op, x, axis_of(c.fixed(c.size(axis)), x.ndim), exclusive, reverse)


for _name, _combine in {"CumSum": Combine.SUM, "CumProd": Combine.PRODUCT}.items():
    _op = named_operator(_name.lower(), partial(_scan, _combine), elementwise=False)
    converts(_name)(partial(_running, _op))


@converts("LogCumSumExp")
def running_logsumexp(c: NodeContext, x: OnnxTensor, *, axis: int) -> Any:
    return c.call("logcumsumexp", x, axis_of(axis, x.ndim))


@converts("TopK")
def top_k(
    c: NodeContext, x: OnnxTensor, k: OnnxTensor, *, axis: int, largest: int = 1, sorted: int = 1
) -> Any:
    return c.call("topk", x, c.fixed(c.size(k)), axis_of(axis, x.ndim), bool(largest))
