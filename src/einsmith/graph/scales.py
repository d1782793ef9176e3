"""Folds batch norms, and constant scales of channels, into the weights before them.

batch_norm(convolution(x, w, b))   ->   convolution(x, w * scale, (b - mean) * scale + shift)

That rounds each weight once more, which a float32 sum's error bound covers, and a 16-bit one's does
not. A batch norm that cannot be folded still gets its scale worked out ahead.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from einsmith.graph.derived import as_constant, constant_values, derived
from einsmith.graph.folding import Elements
from einsmith.graph.graph import Graph, live
from einsmith.graph.values import Buffer, Operation, View
from einsmith.ir.dtypes import FLOAT32, FLOAT64
from einsmith.ops.array import Array
from einsmith.ops.builder import Builder
from einsmith.ops.registry import LibraryOperator, lookup
from einsmith.ops.types import widened
from einsmith.ops.views import along


class _Affine(NamedTuple):
    """`(x - mean) * scale + shift`, with a float64 for each channel."""

    mean: Elements
    scale: Elements
    shift: Elements


def _normalised(b: Builder, x: Array, *vectors: Array) -> Array:
    mean, scale, shift = (along(each, 1, x.ndim) for each in vectors)
    return ((widened(x) - mean) * scale + shift).to(x.dtype)


_NORMALISE = LibraryOperator("batch_norm.constant", _normalised)


def fold_scales(graph: Graph) -> None:
    """After `fold_constants`, which leaves the parameters as constants."""
    operations = live(graph.operations, graph.outputs)
    readers = Counter(view.buffer for each in operations for view in each.operands)
    readers.update(graph.outputs)
    folded = set()
    for each in operations:
        if each.target or any(readers[buffer] for buffer in each.buffers[1:]):
            continue
        is_norm = each.op.name == "_native_batch_norm_legit_no_training"
        x, affine = _batch_norm(graph, each) if is_norm else _scaling(graph, each)
        if x is None or affine is None:
            continue
        if readers[x.buffer] == 1 and _fold(graph, x, affine, each.buffers[0]):
            folded.add(each)
        elif is_norm:
            dtype = x.buffer.dtype.computed.numpy
            vectors = (as_constant(graph, derived(np.asarray, own, dtype)) for own in affine)
            each.op, each.args, each.results = _NORMALISE, (x, *vectors), each.results[:1]
    graph.operations = [each for each in operations if each not in folded]
    needed = {view.buffer for each in graph.operations for view in each.operands}
    graph.constants = {b: values for b, values in graph.constants.items() if b in needed}


def _batch_norm(graph: Graph, norm: Operation) -> tuple[View | None, _Affine | None]:
    if len(norm.args) != 7 or norm.results[0] is None or not isinstance(norm.args[6], float):
        return None, None
    x, *given, _, epsilon = norm.args
    gain, shift, mean, variance = vectors = [constant_values(graph, each) for each in given]
    is_known = all(v is not None or own is None for v, own in zip(vectors, given, strict=True))
    if mean is None or variance is None or not is_known:
        return None, None
    wide = (derived(_wide, each, len(mean)) for each in (mean, shift))
    return x, _Affine(next(wide), derived(_scale, gain, variance, epsilon), next(wide))


def _scaling(graph: Graph, operation: Operation) -> tuple[View | None, _Affine | None]:
    """A multiplication by a constant that varies only along dimension 1."""
    if operation.op.name != "mul" or len(operation.operands) != 2 or len(operation.args) != 2:
        return None, None
    x, factor = sorted(operation.operands, key=lambda view: view.buffer in graph.constants)
    result = operation.buffers[0]
    if x.shape != result.shape or len(x.shape) < 2 or factor.buffer.dtype is not result.dtype:
        return None, None
    spread = factor.broadcast(x.shape)
    steps = [step for dim, step in enumerate(spread.strides) if dim != 1]
    scale = constant_values(
        graph, View(spread.buffer, x.shape[1:2], spread.strides[1:2], spread.offset)
    )
    if any(steps) or scale is None:
        return None, None
    zeros = derived(_wide, None, len(scale))
    return x, _Affine(zeros, derived(_wide, scale, len(scale)), zeros)


def _fold(graph: Graph, x: View, affine: _Affine, result: Buffer) -> bool:
    """Has the product that makes `x` make `result` instead, if it can."""
    layer, dtype = x.buffer.producer, x.buffer.dtype
    if layer is None or x != x.buffer.whole or layer.target or layer.kwargs or layer.is_stored:
        return False
    if dtype not in (FLOAT32, FLOAT64) or result.dtype is not dtype:
        return False
    match layer.op.name, layer.args:
        case "convolution", (image, weights, bias, *rest) if not any(rest[3:4]):
            axis = 0
        case "addmm", (bias, image, weights):
            axis = 1
        case "mm", (image, weights) if len(x.shape) == 2:
            bias, axis = None, 1
        case _:
            return False
    values, offsets = constant_values(graph, weights), constant_values(graph, bias)
    if values is None or (bias and (offsets is None or offsets.shape != affine.scale.shape)):
        return False
    scaled = derived(_scaled, values, affine.scale, axis)
    shifted = derived(_shifted, offsets, *affine, dtype.numpy)
    if not derived(_keeps_range, values, scaled, affine.scale, shifted):
        return False
    weights, bias = as_constant(graph, scaled), as_constant(graph, shifted)
    if axis:
        layer.op, layer.args = lookup("addmm"), (bias, image, weights)
    else:
        layer.args = image, weights, bias, *rest
    layer.results, result.producer = [result], layer
    return True


def _wide(values: Elements | None, length: int) -> Elements:
    return np.zeros(length) if values is None else values.astype(np.float64)


def _scale(gain: Elements | None, variance: Elements, epsilon: float) -> Elements:
    deviation = np.sqrt(variance.astype(np.float64) + epsilon)
    return np.asarray((1 if gain is None else gain.astype(np.float64)) / deviation)


def _scaled(weights: Elements, scale: Elements, axis: int) -> Elements:
    return (weights * scale.reshape(-1, *[1] * (weights.ndim - 1 - axis))).astype(weights.dtype)


def _shifted(
    bias: Elements | None, mean: Elements, scale: Elements, shift: Elements, dtype: np.dtype[Any]
) -> Elements:
    return np.asarray((_wide(bias, len(mean)) - mean) * scale + shift, dtype)


def _keeps_range(weights: Elements, scaled: Elements, scale: Elements, bias: Elements) -> bool:
    """Whether all is finite, and no weight has become subnormal: such a one is coarse, and slow."""
    tiny = np.finfo(weights.dtype).tiny
    is_lost = (abs(scaled) < tiny) & (scaled != 0) & (abs(weights) >= tiny)
    return all(np.isfinite(each).all() for each in (scaled, scale, bias)) and not is_lost.any()
