"""Shape arithmetic: NumPy works out small known values, whose integers may be run-time sizes.

    Reshape(x, Concat(Gather(Shape(x), 0), Mul(Gather(Shape(x), 1), 4)))   ->   a view [n, 4 * m]

Operators that only move elements fold in their converters. What is not here becomes an operation
on constants, which the model's build evaluates.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from einsmith.graph.sizes import Dim
from einsmith.ir.dtypes import BOOL, INT32, INT64
from einsmith.onnx.context import NodeContext, axes_in, is_foldable
from einsmith.onnx.values import NumpyArray, OnnxTensor
from einsmith.ops.array import require


def _divided(x: NumpyArray, y: NumpyArray) -> Any:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


_OF_NUMBERS: Mapping[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": _divided,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *xs: reduce(np.maximum, xs),
    "Min": lambda *xs: reduce(np.minimum, xs),
    "Mod": lambda x, y, fmod=0: np.fmod(x, y) if fmod else np.mod(x, y),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": lambda x, y: np.power(x, y).astype(x.dtype) if x.dtype.kind == "f" else None,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
    "Xor": np.logical_xor,
}


def _magnitude(c: NodeContext, x: Dim) -> Dim:
    return x if c.holds("le", 0, x) else -x


def _floored(c: NodeContext, x: Dim, y: Dim) -> Dim:
    require(c.holds("ne", y, 0), "a size is divided by zero")
    if isinstance(x, int) and isinstance(y, int):
        return x // y
    return (x / y).cancel() // 1


def _truncated(c: NodeContext, x: Dim, y: Dim) -> Dim:
    quotient = _floored(c, _magnitude(c, x), _magnitude(c, y))
    return quotient if c.holds("le", 0, x) == c.holds("le", 0, y) else -quotient


_OF_SIZES: Mapping[str, Callable[..., Any]] = {
    "Abs": _magnitude,
    "Add": lambda c, x, y: x + y,
    "Div": _truncated,
    "Max": lambda c, *xs: reduce(lambda x, y: x if c.holds("le", y, x) else y, xs),
    "Min": lambda c, *xs: reduce(lambda x, y: x if c.holds("le", x, y) else y, xs),
    "Mod": lambda c, x, y, fmod=0: x - y * (_truncated if fmod else _floored)(c, x, y),
    "Mul": lambda c, x, y: x * y,
    "Neg": lambda c, x: -x,
    "Sub": lambda c, x, y: x - y,
    "Where": lambda c, condition, x, y: x if condition else y,
}
_TESTS_OF_SIZES: Mapping[str, Callable[..., bool]] = {
    "Equal": lambda c, x, y: c.holds("eq", x, y),
    "Greater": lambda c, x, y: c.holds("lt", y, x),
    "GreaterOrEqual": lambda c, x, y: c.holds("le", y, x),
    "Less": lambda c, x, y: c.holds("lt", x, y),
    "LessOrEqual": lambda c, x, y: c.holds("le", x, y),
}
_REDUCTIONS: Mapping[str, Callable[..., Dim]] = {
    "ReduceProd": lambda c, x, y: operator.mul(x, y),
    "ReduceSum": _OF_SIZES["Add"],
    "ReduceMax": _OF_SIZES["Max"],
    "ReduceMin": _OF_SIZES["Min"],
}
_MOST_TERMS = 64
"""A polynomial's terms double with each product, so a large one is fixed at its value."""


def folded(
    c: NodeContext, op: str, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> OnnxTensor | None:
    """None where it is left to the graph."""
    given = [x for x in inputs if x is not None]
    if not given or not all(isinstance(x, OnnxTensor) and x.small is not None for x in given):
        return None
    if op == "Clip" and given[0].dtype.is_integer:
        x: OnnxTensor | None = given[0]
        for name, limit in zip(("Max", "Min"), inputs[1:], strict=False):
            x = folded(c, name, [x, c.scalar(limit)], {}) if x and limit else x
        return x
    if op in _REDUCTIONS:
        return _reduced(c, _REDUCTIONS[op], *inputs, **attributes)
    if op not in _OF_NUMBERS or not is_foldable(c.broadcast_shape(*(x.shape for x in given))):
        return None
    if any(x.has_sizes for x in given):
        return _of_sizes(c, op, given, attributes)
    is_narrow = given[-1].dtype.is_narrow_float
    arrays = [x.small.astype(np.float32) if x.dtype.is_narrow_float else x.small for x in given]
    with np.errstate(all="ignore"):
        result = _OF_NUMBERS[op](*arrays, **attributes)
        if result is None:
            return None
        like = given[0] if op == "Pow" else given[-1]
        if result.dtype != bool and (is_narrow or op == "Pow"):
            result = result.astype(like.dtype.numpy)
    made = OnnxTensor.of(result)
    return OnnxTensor(made.content, made.element, is_weight=any(x.is_weight for x in given))


def _of_sizes(
    c: NodeContext, op: str, inputs: Sequence[OnnxTensor], attributes: Mapping[str, Any]
) -> OnnxTensor | None:
    function = _TESTS_OF_SIZES.get(op) or _OF_SIZES.get(op)
    if function is None:
        return None
    arrays = np.broadcast_arrays(*(np.asarray(x.content).astype(object) for x in inputs))
    results = [
        function(c, *row, **attributes) for row in zip(*(a.flat for a in arrays), strict=True)
    ]
    if op in _TESTS_OF_SIZES:
        return OnnxTensor.of(np.array(results, BOOL.numpy).reshape(arrays[0].shape))
    return _sizes(c, results, arrays[0].shape, inputs[-1])


def _sizes(c: NodeContext, flat: list[Dim], shape: Sequence[int], like: OnnxTensor) -> OnnxTensor:
    low, high = like.dtype.limits

    def tame(size: Dim) -> Dim:
        is_large = not isinstance(size, int) and (
            size.count_ops() > _MOST_TERMS or not low <= c.graph.builder.hint(size) <= high
        )
        size = c.fixed(size) if is_large else size
        return (size - low) % (high - low + 1) + low if isinstance(size, int) else size

    return OnnxTensor.of_sizes(np.array([*map(tame, flat)], object).reshape(shape), like.dtype)


def _reduced(
    c: NodeContext,
    merge: Callable[..., Dim],
    x: OnnxTensor,
    axes: OnnxTensor | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> OnnxTensor | None:
    """Of a vector of sizes."""
    listed = axes_in(c.integers(axes), x.ndim) if axes else []
    is_idle = noop_with_empty_axes and not listed
    if x.dtype not in (INT32, INT64) or x.ndim != 1 or not x.shape[0] or is_idle:
        return None
    total = reduce(lambda left, right: merge(c, left, right), c.sizes(x))
    return _sizes(c, [total], (1,) if keepdims else (), x)
