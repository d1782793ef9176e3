"""Adds calls to a traced graph, each with the fake value that tracing would have given it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._pytree import tree_leaves

from einsmith.graph.sizes import Dim
from einsmith.torch.compile.tensors import dim_of, dims_of

aten = torch.ops.aten

RESHAPES = frozenset(
    {aten.view.default, aten._unsafe_view.default, aten.detach.default, aten.alias.default}
    | {aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze.default}
    | {aten.clone.default, aten.expand.default}
)
"""These keep the row-major order of elements, if they keep their number."""

_INHERITED = ("recompute", "ac_graph_id", "partitioner_tag", "stack_trace", "custom")


class NodeWriter:
    """Writes before `anchor`. The new nodes are in its checkpoint, and in its half of the graph."""

    def __init__(self, anchor: Node) -> None:
        self._anchor = anchor
        self._meta = {key: anchor.meta[key] for key in _INHERITED if key in anchor.meta}
        values = map(value_of, anchor.graph.nodes)
        self._mode = next(value for value in values if isinstance(value, FakeTensor)).fake_mode

    def __call__(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        graph = self._anchor.graph
        with graph.inserting_before(self._anchor):
            node = graph.call_function(op, args, kwargs)
        values, options = map_arg((args, kwargs), value_of)
        with self._mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
            node.meta = self._meta | {"val": (value := op(*values, **options))}
        if isinstance(value, torch.Tensor):
            node.meta["tensor_meta"] = _extract_tensor_metadata(value)
        return node

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if value_of(x).dtype is dtype else self(aten._to_copy.default, x, dtype=dtype)

    def zero(self, like: Node) -> Node:
        value = value_of(like)
        return self(aten.scalar_tensor.default, 0, dtype=value.dtype, device=value.device)

    def size(self, x: Node, dim: int) -> int | Node:
        size = value_of(x).shape[dim]
        return size if isinstance(size, int) else self(aten.sym_size.int, x, dim % value_of(x).ndim)

    def shape(self, x: Node) -> list[int | Node]:
        return [self.size(x, dim) for dim in range(value_of(x).ndim)]

    def reshape(self, x: Node, shape: Iterable[int | Node]) -> Node:
        shape = [*shape]
        if dims_of(value_of(x).shape) == dims_of(map_arg(shape, value_of)):
            return x
        if not value_of(x).is_contiguous():
            x = self(aten.clone.default, x, memory_format=torch.contiguous_format)
        return self(aten.view.default, x, shape)

    def replace(self, old: Node, new: Node) -> None:
        """The readers of `old` were traced with its type and strides, so `new` is given them."""
        wanted = value_of(old)
        new = self.cast(new, wanted.dtype)
        if _steps(value_of(new)) != _steps(wanted):
            order = sorted(range(wanted.ndim), key=lambda dim: -hint_of(wanted.stride(dim)))
            new = self(aten.permute.default, new, order)
            new = self(aten.clone.default, new, memory_format=torch.contiguous_format)
            new = self(aten.permute.default, new, [*map(order.index, range(wanted.ndim))])
        old.replace_all_uses_with(new)


def _steps(x: torch.Tensor) -> list[object]:
    pairs = zip(dims_of(x.shape), dims_of(x.stride()), strict=True)
    return [step for size, step in pairs if size != 1]


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def arguments_of(node: Node) -> tuple[Any, ...]:
    return node.args


def hint_of(size: Any) -> int:
    """A size as it was when the graph was traced, or 0 if it depends on data."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def elements_of(node: Node) -> int:
    """0 for what is not one dense tensor."""
    value = value_of(node)
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return hint_of(value.numel()) if is_dense and not value.is_nested else 0


def is_reshape(node: Node) -> bool:
    if node.target not in RESHAPES:
        return False
    ours, theirs = dims_of(value_of(each).numel() for each in (node, node.all_input_nodes[0]))
    return bool(ours == theirs)


def ancestors(roots: Iterable[Node], ends: Container[Node] = ()) -> set[Node]:
    """With the roots, and with those of `ends` that it reaches, but not with what lies beyond."""
    found = set(roots)
    pending = [*found]
    while pending:
        node = pending.pop()
        fresh = [] if node in ends else [x for x in node.all_input_nodes if x not in found]
        found.update(fresh)
        pending += fresh
    return found


def descendants(graph: Graph, roots: Iterable[Node]) -> set[Node]:
    """With the roots."""
    found = set(roots)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def tangents_of(joint: Graph) -> list[Node]:
    """The gradients that a joint graph takes. PyTorch too knows them only by their names."""
    return [node for node in joint.find_nodes(op="placeholder") if "tangents" in str(node.target)]


def results_of(joint: Graph, count: int) -> list[Node]:
    """The forward half's, which are the first `count` of a joint graph's."""
    results = tree_leaves(joint.output_node().args)[:count]
    return [each for each in results if isinstance(each, Node)]


def size_node(size: Dim, before: Node, avoided: Container[Node]) -> int | Node | None:
    """A node for a run-time size, taken from one that is not `avoided`, if there is one."""
    if isinstance(size, int):
        return size
    nodes: Iterable[Node] = before.graph.nodes
    for node in itertools.takewhile(lambda each: each is not before, nodes):
        value = None if node in avoided else value_of(node)
        if isinstance(value, torch.SymInt) and dim_of(value) == size:
            return node
        if value is not None and elements_of(node) and size in (shape := dims_of(value.shape)):
            return NodeWriter(before).size(node, shape.index(size))
    return None


def sort_nodes(graph: Graph) -> None:
    """Moves each node that is read too early, with what it needs, to just before its reader."""
    places, done = {node: at for at, node in enumerate(graph.nodes)}, set[Node]()
    for node in places:
        if node not in done:
            early = ancestors(node.all_input_nodes, done) - done
            for each in sorted(early, key=places.__getitem__):
                node.prepend(each)
            done.update(early, [node])
