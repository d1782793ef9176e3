"""Runs a wide product with its loss by chunks of rows, so that the logits are never stored whole.

    z = x @ w;  loss = sum(f(z))              for each chunk of rows:
    dz = g * f'(z)                     ->         z = x[rows] @ w;  losses[rows] = f(z);  dz = f'(z)
    dx = dz @ w.T;  dw = x.T @ dz                 dx[rows] = dz @ w.T;  dw += x[rows].T @ dz
                                              and in the backward graph:  g * dx,  g * dw

To compute the logits again would take a fourth product, so the gradients are taken in the forward
pass. They must therefore be linear in one scalar, `g`, which is all that is not yet known. The last
chunk's are left to the backward pass, where its product's epilogue also applies `g` to the others'.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Container
from contextlib import suppress
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from einsmith.ops.array import Declined, require
from einsmith.torch.compile.editing import (
    RESHAPES,
    NodeWriter,
    ancestors,
    arguments_of,
    descendants,
    elements_of,
    hint_of,
    results_of,
    size_node,
    sort_nodes,
    tangents_of,
    value_of,
)
from einsmith.torch.compile.row_chunks import RowChunk, RowLayout, is_transpose
from einsmith.torch.compile.row_statistics import is_zero, widened
from einsmith.torch.compile.simplify import is_pure, is_view
from einsmith.torch.compile.tensors import dim_of, dims_of

aten = torch.ops.aten

_LEAST_BYTES = 128 << 20
_LEAST_ROWS = 2048
"""With fewer in a chunk, adding to the weights' gradient takes longer than computing its terms."""
_LEAST_WIDENING, _TILE_ROWS = 4, 128
_MOST_NARROW_SUMS, _MOST_CHUNKS = 4, 16
"""More chunks than the first are summed in float32, since each partial sum is rounded."""
_TYPES = (torch.bfloat16, torch.float32, torch.float64)
"""float16 gradients may underflow unless they are first multiplied by the loss's scale."""
_LINEAR_IN_FIRST = frozenset(
    {"neg", "div", "sum", "mean", "_to_copy", "slice_backward", "_softmax_backward_data"}
    | {"tanh_backward", "sigmoid_backward", "threshold_backward", "softplus_backward"}
    | {"silu_backward", "gelu_backward", "hardtanh_backward", "log_sigmoid_backward"}
)


def chunk_losses(joint: Graph, result_count: int) -> None:
    forward = ancestors(results_of(joint, result_count))
    for node in [node for node in joint.nodes if node in forward and _is_wide_product(node)]:
        if node.users:
            with suppress(Declined):
                _LossRegion(node, joint.output_node()).rewrite()
            joint.eliminate_dead_code()


def barrier(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """No kernel spans it, so one chunk's logits are freed before the next one's are made."""
    return tensors


def _is_wide_product(node: Node) -> bool:
    if node.target not in (aten.mm.default, aten.addmm.default) or "recompute" in node.meta:
        return False
    logits, weights = value_of(node), value_of(arguments_of(node)[-1])
    if not elements_of(node) or not all(isinstance(size, int) for size in weights.shape):
        return False
    is_large = elements_of(node) * logits.element_size() >= _LEAST_BYTES
    is_wide = weights.shape[1] >= _LEAST_WIDENING * weights.shape[0]
    return logits.dtype in _TYPES and is_large and is_wide and _chunk_count(node) > 1


def _chunk_count(logits: Node) -> int:
    """With as many rows as the product is deep, a chunk takes as much memory as the weights."""
    rows, depth = map(hint_of, value_of(arguments_of(logits)[-2]).shape)
    count = rows // max(depth, _LEAST_ROWS)
    return min(count, max(count // 2, _MOST_NARROW_SUMS), _MOST_CHUNKS)


class _LossRegion:
    """The tensors as wide as the logits that follow from them, and the *exits* that read those."""

    def __init__(self, logits: Node, output: Node) -> None:
        graph = logits.graph
        self._logits, self._write = logits, NodeWriter(output)
        _take_sizes_elsewhere(graph, descendants(graph, [logits, *tangents_of(graph)]))
        self._derived = descendants(graph, [logits])
        self._backward = descendants(graph, tangents_of(graph))
        self._layout = RowLayout(logits, self._derived | self._backward)
        wide, exits = {logits}, []
        for node in graph.nodes:
            if wide.isdisjoint(node.all_input_nodes) or is_zero(node):
                continue
            if is_transpose(node) or self._layout.is_wide(node):
                wide.add(node)
            else:
                exits.append(node)
        used = ancestors([output], exits)
        self._exits = [node for node in exits if node in used]
        require(output not in exits, "a wide tensor is a result")
        self._gradients = [node for node in self._exits if node in self._backward]
        require(0 < len(self._gradients) < len(self._exits), "it is no loss with its gradients")
        self._scale = self._find_scale()

    def _find_scale(self) -> Node:
        """The earliest scalar that the gradients are linear in, and that no logit comes after."""
        frontier = set(self._gradients)
        found: Node | None = None
        for node in reversed(self._logits.graph.nodes):
            if node not in frontier:
                continue
            if is_zero(node):  # it takes only its type from a gradient
                frontier.remove(node)
                continue
            if len(frontier) == 1 and elements_of(node) == 1:
                found = node
            moving = [x for x in node.all_input_nodes if x in self._backward]
            fixed = (x for x in node.all_input_nodes if x not in moving)
            waits = found and not self._derived.isdisjoint(fixed)
            if waits or not _is_linear(node, moving):
                break
            frontier = frontier - {node} | {*moving}
        require(found and found not in self._exits, "the gradients are not one scalar's multiples")
        assert found is not None
        return found

    def rewrite(self) -> None:
        write, layout, count = self._write, self._layout, _chunk_count(self._logits)
        *spans, last_span = itertools.pairwise(self._bounds(count))
        parts: dict[Node, list[Node]] = {node: [] for node in self._exits}
        inner, outer = self._split()
        for span in spans:
            chunk, made = RowChunk(layout, span, inner, outer, write), {}
            for node, earlier in parts.items():
                made[node], is_term = chunk.exit(node)
                if is_term:
                    term = widened(write, made[node]) if count > _MOST_NARROW_SUMS else made[node]
                    made[node] = write(aten.add.Tensor, earlier.pop(), term) if earlier else term
            passed = write(barrier, *made.values())
            for at, node in enumerate(made):
                parts[node].append(write(operator.getitem, passed, at))
        chunk, wholes = RowChunk(layout, last_span, inner, {}, write), {}
        scale = widened(write, write.reshape(self._scale, []))
        for node, earlier in parts.items():
            last, is_term = chunk.exit(node)
            if node in self._gradients:
                earlier = [write(aten.mul.Tensor, widened(write, each), scale) for each in earlier]
            if is_term:
                whole = write(aten.add.Tensor, *earlier, last)
            else:
                earlier = [write.cast(each, value_of(last).dtype) for each in earlier]
                whole = layout.joined(write, node, [*earlier, last])
            wholes[node] = write.reshape(whole, layout.sizes(dims_of(value_of(node).shape)))
        for node, whole in wholes.items():
            write.replace(node, whole)
        sort_nodes(self._logits.graph)

    def _bounds(self, count: int) -> list[Any]:
        """Where each chunk starts, and where the last one ends."""
        (rows,) = self._layout.sizes([self._layout.rows])
        if isinstance(rows, int):
            step = -(-rows // count)
            return [*range(0, rows, step + -step % min(_TILE_ROWS, _LEAST_ROWS)), rows]
        first = self._write(operator.floordiv, rows, count)
        return [0, first, *(self._write(operator.mul, first, at) for at in range(2, count)), rows]

    def _split(self) -> tuple[set[Node], dict[Node, Node]]:
        """The nodes that each chunk computes, and others as they would be at a scale of 1."""
        write, scale = self._write, self._scale
        zeros = set(filter(is_zero, self._backward))
        needed = ancestors(self._exits, {scale, *zeros}) - {scale}
        ones = write(aten.ones.default, value_of(scale).shape, **_options(scale))
        inner, outer = set[Node](), {scale: ones}
        for node in [node for node in self._logits.graph.nodes if node in needed]:
            is_filled = self._layout.is_wide(node) and is_zero(node)
            is_derived = node is self._logits or not inner.isdisjoint(node.all_input_nodes)
            is_spread = self._layout.is_wide(node) and _is_spread(node)
            if is_derived or is_filled or is_spread:
                inner.add(node)
            elif node in zeros:
                shape = self._layout.sizes(dims_of(value_of(node).shape))
                outer[node] = write(aten.zeros.default, shape, **_options(node))
            elif node in self._backward:
                require(is_pure(node), "a gradient passes through an unknown operator")
                args, kwargs = map_arg((node.args, node.kwargs), lambda x: outer.get(x, x))
                outer[node] = write(node.target, *args, **kwargs)
        return inner, outer


def _take_sizes_elsewhere(graph: Graph, avoided: Container[Node]) -> None:
    """A size that is read off the logits or a gradient would tie its readers to them."""
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        source = node in avoided and size_node(dim_of(value_of(node)), node, avoided)
        if isinstance(source, Node):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _is_spread(node: Node) -> bool:
    """Whether it is made by broadcasting, so that only a chunk of it need exist."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_smaller = all(elements_of(x) < elements_of(node) for x in node.all_input_nodes)
    return is_smaller and (is_pointwise or node.target is aten.expand.default)


def _options(node: Node) -> dict[str, Any]:
    return {"dtype": value_of(node).dtype, "device": value_of(node).device}


def _is_linear(node: Node, moving: Collection[Node]) -> bool:
    """Whether scaling all of `moving` scales its result alike. A custom gradient's need not."""
    if not (isinstance(node.target, OpOverload) and is_pure(node) and elements_of(node)):
        return False
    if value_of(node).dtype not in _TYPES:
        return False
    name = node.target.overloadpacket.__name__
    places = [at for at, x in enumerate(node.args) if isinstance(x, Node) and x in moving]

    def scales(x: Any) -> bool:
        return x in moving or is_zero(x) if isinstance(x, Node) else bool(x == 0)

    if name in ("mul", "mm"):
        return len(places) == 1
    if name in ("add", "sub", "slice_scatter"):
        return all(map(scales, node.args[:2]))
    if name == "where":
        return 0 not in places and all(map(scales, node.args[1:]))
    if name == "masked_fill":
        return places == [0] and scales(node.args[2])
    is_unary = name in _LINEAR_IN_FIRST or is_view(node) or node.target in RESHAPES
    return is_unary and places == [0] and not node.kwargs.get("rounding_mode")
