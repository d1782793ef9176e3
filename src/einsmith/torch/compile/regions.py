"""Cuts a graph into regions that the table lowers, with calls of ATen between them."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, Node

from einsmith.ops.array import Declined, require
from einsmith.runtime.layout import ALIGNMENT
from einsmith.torch.aten.table import table
from einsmith.torch.compile.masks import take_condition
from einsmith.torch.compile.rounding import is_tested
from einsmith.torch.compile.simplify import is_pure, is_view, restrides
from einsmith.torch.compile.sizes import Dim, Formula, Values, dim_of, symbols_in, volume
from einsmith.torch.compile.traits import Examiner
from einsmith.torch.compile.values import (
    Buffer,
    Operation,
    View,
    is_elementwise,
    leaves,
    mapped,
    view_of,
)

aten = torch.ops.aten

_SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(eq=False)
class Region:
    """Each input and output comes with the shape that the graph sees it in."""

    operations: dict[Operation, Node] = field(default_factory=dict)
    inputs: dict[Buffer, Buffer] = field(default_factory=dict)
    outputs: dict[Buffer, Buffer] = field(default_factory=dict)


class Cut:
    """`graph` takes a function for each of `regions`, as one list, before the source's inputs."""

    def __init__(
        self,
        source: Graph,
        hints: Values,
        alignments: Mapping[Node, int],
        refused: Mapping[Node, str],
    ) -> None:
        self.graph = Graph()
        self.regions: list[Region] = []
        self.fallbacks: list[tuple[Node, str]] = []
        self._hints, self._alignments, self._refused = hints, alignments, refused
        self._device = main_device(source)
        self._examiner = Examiner(hints)
        self._functions = self.graph.placeholder("einsmith_regions")
        self._copies: dict[Node, Node] = {}
        self._views: dict[Node, View] = {}
        self._roots: dict[Buffer, Node] = {}
        self._order: dict[Buffer, int] = {}
        self._region = Region()
        self._waiting: dict[Node, Buffer | None] = {}
        """The open region's results, and the views and sizes that are taken of them."""
        self._calls: list[tuple[Node, Region, list[Buffer]]] = []
        for node in source.nodes:
            self._take(node)
        self.graph.eliminate_dead_code()
        for call, region, buffers in self._calls:
            self._choose_outputs(call, region, buffers)

    def _take(self, node: Node) -> None:
        """A call of ATen closes the open region only if it reads from it or changes a tensor."""
        if node.op == "placeholder":
            self._copy(node)
        elif _is_free(node) and node not in self._waiting:
            if is_view(node) and _is_plain(node.meta.get("val")):
                self._alias(node)
            if self._waits(node):
                self._waiting[node] = None
            else:
                self._copy(node)
        elif node not in self._waiting and not self._lower(node):
            if self._waits(node) or not is_pure(node):
                self._close()
            self._copy(node)

    def _waits(self, node: Node) -> bool:
        return any(each in self._waiting for each in node.all_input_nodes)

    def _copy(self, node: Node) -> None:
        self._copies[node] = self.graph.node_copy(node, self._copies.__getitem__)

    def _view(self, node: Node) -> View:
        if node not in self._views:
            self._bind(node, Buffer.like(node.meta["val"]))
        return self._views[node]

    def _bind(self, node: Node, buffer: Buffer) -> None:
        buffer.alignment = self._alignments.get(node, ALIGNMENT)
        self._roots[buffer] = node
        self._order[buffer] = len(self._order)
        self._views[node] = view_of(node.meta["val"], buffer, node.meta["val"])

    def _alias(self, node: Node) -> None:
        source = node.all_input_nodes[0]
        if node.target is operator.getitem:
            source = source.all_input_nodes[0]
        buffer = self._view(source).buffer
        self._views[node] = view_of(node.meta["val"], buffer, self._roots[buffer].meta["val"])

    def _lower(self, node: Node) -> bool:
        if node.op != "call_function":
            return False
        try:
            require(node not in self._refused, self._refused.get(node, ""))
            operation, results = self._operation(node)
            operation.traits = self._examiner.traits(operation)
        except Declined as declined:
            if isinstance(node.target, OpOverload | HigherOrderOperator) and not is_view(node):
                self.fallbacks.append((node, str(declined)))
            return False
        self._region.operations[operation] = node
        self._waiting[node] = None
        for result, buffer in results.items():
            buffer.producer = operation
            self._bind(result, buffer)
            self._waiting[result] = buffer
        return True

    def _operation(self, node: Node) -> tuple[Operation, dict[Node, Buffer]]:
        op = node.target
        entry = table().get(op) if isinstance(op, OpOverload) else None
        require(entry is not None and not is_view(node), "it has no lowering")
        assert entry is not None
        require(not entry.is_procedure, "it takes several programs, driven by the host")
        require(is_pure(node), "it changes an argument")
        require(not restrides(node), "it depends on its argument's storage")
        operation = Operation(entry.op, *mapped((node.args, node.kwargs), self._argument))
        operation.rounds = is_tested(node)
        value: Any = node.meta.get("val")
        is_many = isinstance(value, tuple | list)
        operation.results = [None] * (len(value) if is_many else 1)
        results = {}
        for user in node.users if is_many else [node]:
            made: Any = user.meta.get("val")
            require(not is_many or user.target is operator.getitem, "its results are used as one")
            require(_is_plain(made), "a result is not a dense tensor")
            require(made.device == self._device, f"a result is not on {self._device}")
            at: Any = user.args[1] if is_many else 0
            require(operation.results[at] is None, "a result is taken twice")
            results[user] = operation.results[at] = Buffer.like(made)
        require(results, "nothing uses its results")
        require(_symbols(operation) <= self._hints.keys(), "a size depends on data")
        is_packed = all(buffer.is_packed(self._hints) for buffer in results.values())
        require(is_packed, "a result has gaps in its memory")
        if is_elementwise(entry.op):
            self._reframe(operation)
        take_condition(operation)
        return operation, results

    def _argument(self, argument: Any) -> Any:
        if not isinstance(argument, Node):
            return argument
        value = argument.meta.get("val")
        if isinstance(value, torch.SymInt | int) and not isinstance(value, bool):
            return dim_of(value)
        if isinstance(value, torch.SymFloat):
            return Formula(value.node.expr)
        require(_is_plain(value), "an argument is neither a dense tensor nor a size")
        return self._view(argument)

    def _reframe(self, operation: Operation) -> None:
        """Gives pointwise work the shape of its latest producer, which it can then fuse into."""
        result = operation.buffers[0]
        size = volume(result.shape)
        whole = [v for v in operation.operands if v.buffer.producer and v.shape == result.shape]
        whole = [view for view in whole if volume(view.buffer.shape) == size]
        if not whole or len(operation.results) > 1 or size in (0, 1):
            return
        latest = max(whole, key=lambda view: self._order[view.buffer])
        frame, order = latest.buffer.shape, latest.order
        if order is None or latest.dimensions is not None:
            return
        views = [view for view in (*operation.operands, result.whole) if view.shape]
        moved = {
            view: view.broadcast(result.shape).permuted(order).reshaped(frame) for view in views
        }
        if all(moved.values()):
            operation.args, operation.kwargs = mapped(
                (operation.args, operation.kwargs),
                lambda leaf: moved.get(leaf, leaf) if isinstance(leaf, View) else leaf,
            )
            laid = moved[result.whole]
            assert laid is not None
            result.shape, result.strides = laid.shape, laid.strides

    def _close(self) -> None:
        """Puts the open region's call in the graph, and after it the nodes that waited for it."""
        region, waiting = self._region, self._waiting
        self._region, self._waiting = Region(), {}
        if not region.operations:
            return
        buffers = [buffer for buffer in waiting.values() if buffer is not None]
        read = dict.fromkeys(view.buffer for each in region.operations for view in each.operands)
        region.inputs = {b: self._seen(b) for b in read if b.producer not in region.operations}
        arguments = [self._copies[self._roots[buffer]] for buffer in region.inputs]
        call = self.graph.call_function(_run, (self._functions, 0, *arguments))
        self._calls.append((call, region, buffers))
        lowered, places = set(region.operations.values()), {b: i for i, b in enumerate(buffers)}
        for node, buffer in waiting.items():
            if buffer is not None:
                pick = self.graph.call_function(operator.getitem, (call, places[buffer]))
                self._copies[node] = pick
            elif node not in lowered:
                self._copy(node)

    def _choose_outputs(self, call: Node, region: Region, buffers: list[Buffer]) -> None:
        """Only the results that the finished graph reads leave a region, and are numbered anew."""
        for at, pick in enumerate(list(call.users)):
            buffer = buffers[pick.args[1]]  # type: ignore[index]
            region.outputs[buffer] = self._seen(buffer)
            pick.args = call, at
        if region.outputs:
            call.update_arg(1, len(self.regions))
            self.regions.append(region)

    def _seen(self, buffer: Buffer) -> Buffer:
        return Buffer.like(self._roots[buffer].meta["val"])


def _run(functions: Sequence[Callable[..., Any]], at: int, *tensors: torch.Tensor) -> Any:
    return functions[at](tensors)


def main_device(graph: Graph) -> torch.device:
    """The GPU that most results are on, if any is."""
    values = leaves([node.meta.get("val") for node in graph.nodes])
    gpus = Counter(v.device for v in values if isinstance(v, torch.Tensor) and v.is_cuda)
    return gpus.most_common(1)[0][0] if gpus else torch.device("cpu")


def _is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return False
    return not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())


def _is_free(node: Node) -> bool:
    """Whether it computes no element: a view, a part of a tuple, or arithmetic on sizes."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if is_view(node):
        call = node.all_input_nodes[0] if node.target is operator.getitem else node
        source: Any = call.all_input_nodes[0].meta.get("val")
        results = list(leaves(call.meta.get("val")))
        if restrides(node) or not all(map(_is_plain, [source, *results])):
            return False
        return all(result.dtype == source.dtype for result in results)
    if isinstance(node.target, OpOverload):
        return node.target.overloadpacket in _SIZE_QUERIES
    return node.target is operator.getitem or isinstance(node.meta.get("val"), _SYMBOLIC)


def _symbols(operation: Operation) -> set[sympy.Symbol]:
    sizes: list[Dim] = [size for buffer in operation.buffers for size in buffer.whole.sizes]
    for leaf in leaves((operation.args, operation.kwargs)):
        if isinstance(leaf, View):
            sizes += [*leaf.sizes, *leaf.buffer.whole.sizes]
        elif isinstance(leaf, sympy.Expr):
            sizes.append(leaf)
        elif isinstance(leaf, Formula):
            sizes.append(leaf.expr)
    return symbols_in(sizes)
