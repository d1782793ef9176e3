"""Sequences and optionals inside a model. They exist only while its graph is built."""

from __future__ import annotations

from typing import Any

import numpy as np

from einsmith.onnx.context import NodeContext, axis_of
from einsmith.onnx.converters.shapes import divided, pieces
from einsmith.onnx.registry import converts
from einsmith.onnx.structure import OnnxGraph
from einsmith.onnx.values import OnnxSequence, OnnxTensor, OnnxValue
from einsmith.ops.array import require
from einsmith.ops.views import replaced


def _position(c: NodeContext, xs: OnnxSequence, given: OnnxTensor | None, last: int) -> int:
    at, length = c.fixed(c.size(given)) if given else last, len(xs.members)
    require(-length <= at <= last and last >= 0, f"it has no position {at} among {length} tensors")
    return at + length if at < 0 else at


@converts("SequenceEmpty")
def empty(c: NodeContext, *, dtype: int = 1) -> OnnxSequence:
    return OnnxSequence(())


@converts("SequenceConstruct")
def construct(c: NodeContext, *xs: OnnxTensor) -> OnnxSequence:
    return OnnxSequence(xs)


@converts("SequenceLength")
def length_of(c: NodeContext, xs: OnnxSequence) -> OnnxTensor:
    return OnnxTensor.of_sizes(len(xs.members))


@converts("SequenceAt")
def member(c: NodeContext, xs: OnnxSequence, position: OnnxTensor) -> OnnxTensor:
    return xs.members[_position(c, xs, position, len(xs.members) - 1)]


@converts("SequenceInsert")
def insert(
    c: NodeContext, xs: OnnxSequence, x: OnnxTensor, position: OnnxTensor | None = None
) -> OnnxSequence:
    at = _position(c, xs, position, c.steps(len(xs.members)))
    return OnnxSequence((*xs.members[:at], x, *xs.members[at:]))


@converts("SequenceErase")
def erase(c: NodeContext, xs: OnnxSequence, position: OnnxTensor | None = None) -> OnnxSequence:
    return OnnxSequence(replaced(xs.members, _position(c, xs, position, len(xs.members) - 1)))


@converts("SplitToSequence")
def split(
    c: NodeContext, x: OnnxTensor, lengths: OnnxTensor | None = None, *, axis: int, keepdims: int
) -> OnnxSequence:
    dim = axis_of(axis, x.ndim)
    if lengths and lengths.ndim:
        return OnnxSequence(tuple(pieces(c, x, dim, c.sizes(lengths))))
    each, size = c.size(lengths) if lengths else 1, x.shape[dim]
    require(c.holds("lt", 0, each), "the length of its parts is not positive")
    count = c.steps(divided(size + each - 1, each))
    parts = pieces(c, x, dim, [*[each] * (count - 1), size - each * (count - 1)][:count])
    if not lengths and not keepdims:
        parts = [c.select(part, dim, 0) for part in parts]
    return OnnxSequence(tuple(parts))


@converts("ConcatFromSequence")
def concatenate(c: NodeContext, xs: OnnxSequence, *, axis: int, new_axis: int) -> OnnxTensor:
    require(xs.members, "its sequence is empty")
    dim = axis_of(axis, xs.members[0].ndim + bool(new_axis))
    return (c.stack if new_axis else c.concatenate)(xs.members, dim)


@converts("SequenceMap")
def map_over(c: NodeContext, *inputs: OnnxValue, body: OnnxGraph) -> Any:
    lengths = {len(xs.members) for xs in inputs if isinstance(xs, OnnxSequence)}
    require(len(lengths) == 1, "its sequences differ in length")
    rows: list[Any] = [
        c.subgraph(body, [x.members[at] if isinstance(x, OnnxSequence) else x for x in inputs])
        for at in range(lengths.pop())
    ]
    return [OnnxSequence(tuple(row[at] for row in rows)) for at in range(len(body.outputs))]


@converts("Optional")
def optional(c: NodeContext, x: OnnxValue = None, *, type: object = None) -> Any:
    return (x,)


@converts("OptionalHasElement")
def has_element(c: NodeContext, x: OnnxValue = None) -> OnnxTensor:
    return OnnxTensor.of(np.array(x is not None))


@converts("OptionalGetElement")
def get_element(c: NodeContext, x: OnnxValue) -> OnnxValue:
    require(x is not None, "its optional is empty")
    return x
