"""What a converter works with: the graph's builder, in terms of ONNX's values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from operator import eq, le, lt, ne
from typing import Any

import numpy as np

from einsmith.graph.builder import GraphBuilder
from einsmith.graph.sizes import Dim, expanded, volume
from einsmith.graph.values import View, leaves, mapped
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Size
from einsmith.onnx.limits import MAX_DECIDING, MAX_FOLDED, MAX_STEPS, within
from einsmith.onnx.registry import InlineConstant, OnnxOperator, operator
from einsmith.onnx.structure import OnnxGraph
from einsmith.onnx.values import NumpyArray, OnnxTensor, OnnxValue
from einsmith.ops import views
from einsmith.ops.array import Array, full, require
from einsmith.ops.builder import Builder

_MOST_PARTS = 32
"""That one kernel joins. Each is an argument, and a branch for every element."""
_RELATIONS = {"lt": lt, "le": le, "eq": eq, "ne": ne}


@operator
def listed_sizes(b: Builder, sizes: Sequence[Size], shape: Sequence[int], dtype: DType) -> Array:
    return views.reshape(views.concatenate([full([1], n, dtype) for n in sizes], 0), shape)


@operator
def stored_cat(b: Builder, parts: Sequence[Array], dim: int) -> Array:
    return b.materialized(views.concatenate(parts, dim), "cat")


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"the axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_in(axes: Iterable[int], rank: int) -> list[int]:
    listed = [axis_of(axis, rank) for axis in axes]
    require(len(set(listed)) == len(listed), "an axis is repeated")
    return listed


class TensorGraph:
    """Small known values stay NumPy arrays, and any other is a view in the builder's graph."""

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self._constants: dict[int, tuple[NumpyArray, View]] = {}
        """By the array's identity, which the entry keeps alive."""
        self.values: Callable[[View], NumpyArray] = cache(builder.values)
        self.calls = Counter[str]()
        """How many operations of each name there are so far."""

    def view(self, x: OnnxTensor) -> View:
        content = x.content
        if isinstance(content, View):
            return content
        if id(content) not in self._constants:
            if x.has_sizes:
                made = self.builder.call(listed_sizes, [*content.flat], content.shape, x.dtype)
            else:
                made = self.builder.constant(np.asarray(content, order="C"))
            self._constants[id(content)] = content, made
        return self._constants[id(content)][1]


@dataclass(frozen=True)
class NodeContext:
    graph: TensorGraph
    opset: int
    wanted: Sequence[bool]
    """For each of the node's outputs, whether anything reads it."""
    subgraph: Callable[[OnnxGraph, Sequence[OnnxValue]], list[OnnxValue]]

    def wants(self, at: int) -> bool:
        return at < len(self.wanted) and self.wanted[at]

    def call(self, name: str | OnnxOperator, *args: Any, **kwargs: Any) -> Any:
        """An operation whose tensors are all read from memory. It gives one or a tuple of them."""

        def operand(leaf: Any) -> Any:
            return self.graph.view(leaf) if isinstance(leaf, OnnxTensor) else leaf

        args, kwargs = mapped((args, kwargs), operand)
        results = self.graph.builder.call(name, *args, **kwargs)
        self.graph.calls[name if isinstance(name, str) else name.name] += 1
        return mapped(results, lambda view: view and OnnxTensor.of(view))

    def apply(self, op: OnnxOperator, *args: Any, **kwargs: Any) -> Any:
        """As `call`, but a tensor of one known number is compiled in."""
        tensors = [each for each in leaves(args) if isinstance(each, OnnxTensor)]
        inline = {x for x in tensors if x.number is not None and not x.is_weight}
        if op.is_elementwise:  # which may be given another shape, so a constant has no rank
            rank = max((x.ndim for x in tensors if x not in inline), default=0)
            inline = {x for x in inline if x.ndim <= rank}

        def operand(x: Any) -> Any:
            if not isinstance(x, OnnxTensor) or x not in inline or x.number is None:
                return x
            return InlineConstant(x.number, x.dtype, () if op.is_elementwise else x.shape)

        return self.call(op, *mapped(args, operand), **kwargs)

    # Sizes. Each answer about one that varies becomes a guard of the build.

    def holds(self, relation: str, left: Dim, right: Dim) -> bool:
        if isinstance(left, int) and isinstance(right, int):
            return bool(_RELATIONS[relation](left, right))
        return self.graph.builder.holds(relation, expanded(left), expanded(right))

    def same_shape(self, left: Sequence[Dim], right: Sequence[Dim]) -> bool:
        pairs = zip(left, right, strict=False)
        return len(left) == len(right) and all(self.holds("eq", *pair) for pair in pairs)

    def fixed(self, size: Dim) -> int:
        """Of `n % 2`, the build holds for every `n` that has the same remainder."""
        value = self.graph.builder.hint(expanded(size))
        self.holds("eq", size, value)
        return value

    def steps(self, size: Dim) -> int:
        """The length of something that is unrolled."""
        within(self.fixed(size), MAX_STEPS, "the number of steps to unroll")
        return self.fixed(size)

    def clamped(self, size: Dim, low: Dim, high: Dim) -> Dim:
        if not self.holds("le", size, high):
            size = high
        return expanded(size if self.holds("le", low, size) else low)

    def broadcast_shape(self, *shapes: Sequence[Dim]) -> tuple[Dim, ...]:
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for dim, size in enumerate(shape, len(result) - len(shape)):
                if size == 1 or (result[dim] != 1 and self.holds("eq", result[dim], size)):
                    continue
                if result[dim] == 1 or self.holds("eq", result[dim], 1):
                    result[dim] = size
                else:
                    require(self.holds("eq", size, 1), "the shapes do not broadcast")
        return tuple(result)

    # Values that decide a shape. Where they come from inputs, the build holds for those alone.

    def array(self, x: OnnxTensor) -> NumpyArray:
        content = x.content
        if isinstance(content, View):
            count = self.graph.builder.hint(volume(x.shape))
            within(count, MAX_DECIDING, "the size of a tensor that decides a shape")
            return self.graph.values(content)
        if x.has_sizes:
            return np.array([*map(self.fixed, content.flat)], x.dtype.numpy).reshape(x.shape)
        return content

    def sizes(self, x: OnnxTensor) -> list[Dim]:
        count = self.fixed(volume(x.shape))
        require(count <= MAX_STEPS, f"it has a list of {count} sizes")
        return [*np.asarray(x.content).flat] if x.has_sizes else [*map(int, self.array(x).flat)]

    def size(self, x: OnnxTensor) -> Dim:
        require(self.holds("eq", volume(x.shape), 1), "a scalar input has several elements or none")
        return self.sizes(x)[0]

    def integers(self, x: OnnxTensor) -> list[int]:
        return [*map(self.fixed, self.sizes(x))]

    def real(self, x: OnnxTensor) -> float:
        return float(self.array(self.scalar(x)).item())

    # Views

    def scalar(self, x: OnnxTensor) -> OnnxTensor:
        require(self.holds("eq", volume(x.shape), 1), "a scalar input has several elements or none")
        return self.reshape(x, ())

    def reshape(self, x: OnnxTensor, sizes: Sequence[Dim]) -> OnnxTensor:
        shape = tuple(map(expanded, sizes))
        if shape == x.shape:
            return x
        fits = self.holds("eq", volume(shape), volume(x.shape))
        require(fits, f"the shape {list(x.shape)} cannot become {list(shape)}")
        if x.small is not None and all(isinstance(size, int) for size in shape):
            return x.holding(x.small.reshape(shape))
        if 0 in shape:
            return self.full(shape, 0, x)
        return x.holding(self.graph.builder.reshape(self.graph.view(x), shape))

    def permute(self, x: OnnxTensor, order: Sequence[int]) -> OnnxTensor:
        if x.small is not None:
            return x.holding(x.small.transpose(order))
        return x.holding(self.graph.view(x).permuted(list(order)))

    def move(self, x: OnnxTensor, source: int, target: int) -> OnnxTensor:
        order = [dim for dim in range(x.ndim) if dim != source % x.ndim]
        order.insert(target % x.ndim, source % x.ndim)
        return self.permute(x, order)

    def unsqueeze(self, x: OnnxTensor, dim: int) -> OnnxTensor:
        return self.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))

    def expand(self, x: OnnxTensor, sizes: Sequence[Dim]) -> OnnxTensor:
        shape = self.broadcast_shape(x.shape, sizes)
        if shape == x.shape:
            return x
        if x.small is not None and is_foldable(shape):
            return x.holding(np.broadcast_to(x.small, shape))
        if x.number is not None and not x.is_weight:
            return self.full(shape, x.number, x)
        view = self.graph.view(x)
        pairs = zip(view.shape, shape[len(shape) - x.ndim :], strict=True)
        own = tuple(to if size != 1 and self.holds("eq", size, to) else 1 for size, to in pairs)
        return x.holding(replace(view, shape=own).broadcast(shape))

    def narrow(self, x: OnnxTensor, dim: int, start: Dim, length: Dim, step: int = 1) -> OnnxTensor:
        """The caller keeps it within bounds. The step is positive."""
        start, length = expanded(start), expanded(length)
        shape = views.replaced(x.shape, dim, length)
        if shape == x.shape:
            return x
        if x.small is not None and isinstance(start, int) and isinstance(length, int):
            return x.holding(x.small.take(start + step * np.arange(length), dim))
        if 0 in shape:
            return self.full(shape, 0, x)
        view = self.graph.view(x)
        stride = view.strides[dim]
        strides = views.replaced(view.strides, dim, volume([stride, 1 if length == 1 else step]))
        offset = expanded(view.offset + start * stride)
        return x.holding(replace(view, shape=shape, strides=strides, offset=offset))

    def select(self, x: OnnxTensor, dim: int, index: Dim) -> OnnxTensor:
        return self.reshape(self.narrow(x, dim, index, 1), views.replaced(x.shape, dim))

    def full(self, shape: Sequence[Dim], value: bool | int | float, like: OnnxTensor) -> OnnxTensor:
        if is_foldable(shape):
            return OnnxTensor(np.full(shape, value, like.dtype.numpy), like.element)
        return OnnxTensor(self.call("full", list(shape), value, like.dtype).content, like.element)

    def concatenate(self, parts: Sequence[OnnxTensor], dim: int) -> OnnxTensor:
        first, others = parts[0], views.replaced(parts[0].shape, dim)
        for x in parts:
            is_alike = x.ndim == first.ndim and x.element == first.element
            is_alike = is_alike and self.same_shape(views.replaced(x.shape, dim), others)
            require(is_alike, f"the shapes {list(first.shape)} and {list(x.shape)} do not join")
        parts = [x for x in parts if x.shape[dim] != 0] or [first]
        if len(parts) == 1:
            return parts[0]
        known = [x.small for x in parts if x.small is not None]
        if len(known) == len(parts):
            like = next((x for x in parts if x.has_sizes), first)
            return like.holding(np.concatenate(known, dim))
        if len(parts) > _MOST_PARTS:
            starts = range(0, len(parts), _MOST_PARTS)
            runs = (self.call(stored_cat, parts[at : at + _MOST_PARTS], dim) for at in starts)
            return first.holding(self.concatenate([*runs], dim).content)
        return first.holding(self.call("cat", parts, dim).content)

    def stack(self, parts: Sequence[OnnxTensor], dim: int) -> OnnxTensor:
        return self.concatenate([self.unsqueeze(x, dim) for x in parts], dim)


def is_foldable(shape: Sequence[Dim]) -> bool:
    return all(isinstance(size, int) for size in shape) and volume(shape) <= MAX_FOLDED
