"""Restates operators that work row by row for one chunk of the rows.

In a chunk every tensor is a matrix with a row for each of the logits': as wide as they are, or one
column. So a reshape of the leading dimensions does nothing. A slice of those, as in a loss that
drops each text's last position, keeps its rows too, and their results are dropped afterwards.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from einsmith.graph.sizes import Dim, volume
from einsmith.ops.array import require
from einsmith.torch.compile.editing import (
    NodeWriter,
    arguments_of,
    elements_of,
    is_reshape,
    size_node,
    value_of,
)
from einsmith.torch.compile.row_statistics import is_zero, widened
from einsmith.torch.compile.saving import is_cheap, is_elementwise
from einsmith.torch.compile.tensors import dims_of

aten = torch.ops.aten

_FOLDS = (
    aten.sum.dim_IntList,
    aten.mean.dim,
    aten.amax.default,
    aten.amin.default,
    aten.logsumexp.default,
)
_PLACES = (aten.argmax.default, aten.argmin.default)
_ALONG = {aten.gather.default: 1, aten._softmax.default: 1, aten._softmax_backward_data.default: 2}
"""Where each takes its dimension."""
_FILLS = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)


def is_transpose(node: Node) -> bool:
    return node.target is aten.t.default


@dataclass(frozen=True)
class _Slice:
    """Of the rows, when those are seen in `shape`."""

    shape: tuple[int, ...]
    dim: int
    start: int
    stop: int

    @staticmethod
    def of(whole: Node, dim: int = 0, start: Any = 0, stop: Any = None, step: int = 1) -> _Slice:
        shape = _shape(whole)
        is_fixed = all(isinstance(each, int | None) for each in (*shape, start, stop, step))
        require(is_fixed and step == 1 and dim % len(shape) < len(shape) - 1, "it slices no rows")
        span = range(shape[dim])[start:stop]
        return _Slice(shape[:-1], dim % len(shape), span.start, span.stop)

    @property
    def kept(self) -> list[int]:
        return [self.stop - self.start if d == self.dim else n for d, n in enumerate(self.shape)]

    def padded(self, write: NodeWriter, x: Node) -> Node:
        widths = [0, 0] * (len(self.shape) - self.dim)
        widths += [self.start, self.shape[self.dim] - self.stop]
        x = write(aten.constant_pad_nd.default, write.reshape(x, [*self.kept, -1]), widths)
        return write.reshape(x, [volume(self.shape), -1])


class RowLayout:
    """Tells from a tensor's shape how it lies along the rows of `logits`."""

    def __init__(self, logits: Node, avoided: Container[Node]) -> None:
        """No run-time size is taken from the `avoided` nodes."""
        self.logits, self._avoided = logits, avoided
        self.rows, self.width = _shape(logits)
        self.slice: _Slice | None = None
        self._counts = {self.rows}
        pending = [logits]
        while pending and self.slice is None:
            node = pending.pop()
            pending += [u for u in node.users if u.args[:1] == (node,) and self.is_wide(u)]
            for user in node.users:
                if user.target is aten.slice.Tensor and not self.is_wide(user):
                    self.slice = _Slice.of(*arguments_of(user))
                    self._counts.add(volume(self.slice.kept))

    def sizes(self, shape: Sequence[Dim]) -> list[Any]:
        """As an operator's arguments."""
        output = self.logits.graph.output_node()
        found = [size_node(size, output, self._avoided) for size in shape]
        require(None not in found, "a size is known only from the logits")
        return found

    def is_wide(self, node: Node) -> bool:
        shape = _shape(node)
        return shape[-1:] == (self.width,) and volume(shape[:-1]) in self._counts

    def leading(self, node: Node) -> tuple[Dim, ...]:
        """The dimensions that count its rows."""
        shape = _shape(node)[:-1] if self.is_wide(node) else _shape(node)
        require(volume(shape) in self._counts, "it has no value for each row")
        return shape

    def flattened(self, write: NodeWriter, x: Node, count: Dim) -> Node:
        """With all the rows, where it has `count` of them."""
        if count == self.rows:
            return write.reshape(x, self.sizes([count, self.width if self.is_wide(x) else 1]))
        assert self.slice is not None
        return self.slice.padded(write, x)

    def joined(self, write: NodeWriter, node: Node, parts: Sequence[Node]) -> Node:
        """The rows that `node` has, from those of each chunk."""
        whole = write(aten.cat.default, [*parts])
        if elements_of(whole) == elements_of(node) or (cut := self.slice) is None:
            return whole
        whole = write.reshape(whole, [*cut.shape, -1])
        whole = write(aten.slice.Tensor, whole, cut.dim, cut.start, cut.stop)
        return write(aten.clone.default, whole, memory_format=torch.contiguous_format)


def _shape(node: Node) -> tuple[Dim, ...]:
    return dims_of(value_of(node).shape) if elements_of(node) else (0,)


class RowChunk:
    """Computes the `inner` nodes for its rows. Others are sliced, after `outer` has replaced them.

    Raises `Declined` for an operator that mixes rows.
    """

    def __init__(
        self,
        layout: RowLayout,
        span: tuple[int | Node, int | Node],
        inner: Container[Node],
        outer: Mapping[Node, Node],
        write: NodeWriter,
    ) -> None:
        self._layout, self._span, self._write = layout, span, write
        self._inner, self._outer = inner, outer
        self._made: dict[Node, Node] = {}

    def exit(self, node: Node) -> tuple[Node, bool]:
        """For a reader of a wide tensor: its rows, or else its term of a sum over all chunks."""
        write, layout = self._write, self._layout
        if node.target is aten.mm.default:
            return self._product(*arguments_of(node))
        x = node.all_input_nodes[0]
        if node.target in (aten.sum.default, aten.mean.default, aten.sum.dim_IntList):
            require(layout.is_wide(x) and value_of(x).is_floating_point(), "it sums no floats")
            rank = value_of(x).ndim
            given: Any = node.args[1] if node.args[1:] else None
            dims = {dim % rank for dim in given or range(rank)}
            if dims >= {*range(rank - 1)}:
                require(self._is_whole(x), "it sums a slice")
                terms = widened(write, self._rows(x))
                total = write(aten.sum.dim_IntList, terms, [0, 1] if rank - 1 in dims else [0])
                for size in layout.sizes(_shape(x)) if node.target is aten.mean.default else ():
                    total = write(aten.div.Scalar, total, size)
                return total, True
        return self._rows(node), False

    def _product(self, a: Node, b: Node) -> tuple[Node, bool]:
        write = self._write
        if a in self._inner and not is_transpose(a):
            require(b not in self._inner and self._is_whole(a), "it mixes rows")
            return write(aten.mm.default, self._rows(a), self._outer.get(b, b)), False
        wide = a.all_input_nodes[0] if a in self._inner else b
        require(not is_transpose(wide) and self._is_whole(wide), "it mixes rows")
        require(a not in self._inner or b not in self._inner, "it multiplies logits by logits")
        if wide is b:
            factors = self._sliced(self._outer.get(a, a), 1), self._rows(b)
        else:
            factors = write(aten.t.default, self._rows(wide)), self._sliced(self._outer.get(b, b))
        return write(aten.mm.default, *factors), True

    def _is_whole(self, node: Node) -> bool:
        return self._layout.is_wide(node) and volume(_shape(node)[:-1]) == self._layout.rows

    def _sliced(self, x: Node, dim: int = 0) -> Node:
        return self._write(aten.slice.Tensor, x, dim, *self._span)

    def _rows(self, node: Node) -> Node:
        if node not in self._made:
            if node in self._inner:
                self._made[node] = self._computed(node)
            else:
                count, whole = volume(self._layout.leading(node)), self._outer.get(node, node)
                self._made[node] = self._sliced(self._layout.flattened(self._write, whole, count))
        return self._made[node]

    def _computed(self, node: Node) -> Node:
        write, layout, op = self._write, self._layout, node.target
        assert callable(op)
        if node is layout.logits:
            *bias, x, w = arguments_of(node)
            require(all(value_of(b).ndim < 2 for b in bias), "its bias has rows")
            return write(op, *bias, self._sliced(x), w, **node.kwargs)
        is_wide = layout.is_wide(node)
        require(is_wide or layout.leading(node), "it has no rows")
        size = [write.size(self._rows(layout.logits), 0), layout.width if is_wide else 1]
        if is_zero(node):
            return write(aten.expand.default, write.zero(node), size)
        x, *rest = arguments_of(node)
        require(isinstance(x, Node), "it reads no tensor")
        if is_reshape(node):
            require(layout.is_wide(x) == is_wide, "it reshapes across rows")
            return self._rows(x)
        if op is aten.expand.default:
            return write(op, self._operand(x, node), size)
        if op is aten.slice.Tensor:
            is_idle = _shape(x) == _shape(node)
            require(is_idle or (is_wide and _Slice.of(x, *rest) == layout.slice), "it slices")
            return self._rows(x)
        if op is aten.slice_scatter.default:
            return self._scattered(x, *rest)
        if rest and op in (*_FOLDS, *_PLACES, *_ALONG):
            return self._along_row(node, x)
        require(is_cheap(node) and (is_elementwise(node) or op in _FILLS), "it mixes rows")
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: self._operand(each, node))
        return write.cast(write(op, *args, **kwargs), value_of(node).dtype)

    def _scattered(self, x: Node, source: Node, *where: Any) -> Node:
        write, cut = self._write, self._layout.slice
        if _shape(source) == _shape(x):
            return self._rows(source)
        require(self._is_whole(x) and _Slice.of(x, *where) == cut, "it writes another slice")
        assert cut is not None
        ones = write(aten.ones.default, cut.kept, dtype=torch.bool, device=value_of(x).device)
        is_kept = self._sliced(cut.padded(write, ones))
        return write(aten.where.self, is_kept, self._rows(source), self._rows(x))

    def _along_row(self, node: Node, x: Node) -> Node:
        op: Any = node.target
        layout, at, args = self._layout, _ALONG.get(op, 1), [*node.args]
        last, dims = value_of(x).ndim - 1, args[at] if op in _FOLDS else [args[at]]
        require(layout.is_wide(x) and dims in ([-1], [last]), "it folds across rows")
        alike = (_shape(each)[:-1] == _shape(x)[:-1] for each in node.all_input_nodes)
        counts = {volume(layout.leading(each)) for each in (node, *node.all_input_nodes)}
        require(all(alike) and len(counts) == 1, "it takes several values from a row")
        args[at:] = [[1] if op in _FOLDS else 1, *(args[at + 1 :] if op in _ALONG else [True])]
        return self._write(op, *map_arg(args, self._rows), **node.kwargs)

    def _operand(self, x: Node, reader: Node) -> Node:
        """`x` as an elementwise reader broadcasts it."""
        layout, shape = self._layout, _shape(reader)
        if isinstance(value_of(x), torch.SymInt | torch.SymFloat) and x not in self._inner:
            return x
        require(elements_of(x), "an operand is neither a tensor nor a size")
        leading = layout.leading(reader)
        own = (*[1] * (len(shape) - len(_shape(x))), *_shape(x))
        columns = own[len(leading) :]
        if own[: len(leading)] == leading:
            require(layout.is_wide(x) == (columns == (layout.width,)), "its rows are ambiguous")
            return self._rows(x)
        require(x not in self._inner, "it mixes rows")
        x = self._outer.get(x, x)
        if volume(own[: len(leading)]) == 1:
            return self._write.reshape(x, columns) if value_of(x).ndim else x
        spread = self._write(aten.expand.default, x, layout.sizes([*leading, *columns]))
        return self._sliced(layout.flattened(self._write, spread, volume(leading)))
