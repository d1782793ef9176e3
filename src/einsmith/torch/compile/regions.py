"""Imports an FX graph as regions that the table lowers, with calls of ATen between them."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph as FxGraph
from torch.fx import Node
from torch.fx.node import has_side_effect

from einsmith.api.library import HOST
from einsmith.api.pytorch import place_of
from einsmith.graph.graph import Graph, LoweringContext
from einsmith.graph.reframe import reframe, reframe_fold
from einsmith.graph.sizes import Formula, Values
from einsmith.graph.traits import Examiner
from einsmith.graph.values import Buffer, Operation, View, leaves, mapped
from einsmith.ops.array import Declined, require
from einsmith.ops.operator import Operator
from einsmith.runtime.layout import ALIGNMENT
from einsmith.torch.compile.dropout import draws_seeds, run_seeds
from einsmith.torch.compile.flex import flex_call, is_flex
from einsmith.torch.compile.long_rows import row_statistics
from einsmith.torch.compile.masks import take_condition
from einsmith.torch.compile.operators import entry_of
from einsmith.torch.compile.positions import Positions
from einsmith.torch.compile.reinplace import FUNCTIONAL
from einsmith.torch.compile.rounding import is_tested, unrounded_call
from einsmith.torch.compile.simplify import (
    base_of,
    is_pure,
    is_view,
    restrides,
    scatters_into_packed,
)
from einsmith.torch.compile.tensors import buffer_like, dim_of, view_of
from einsmith.torch.eager_ops.entry import Entry

aten = torch.ops.aten

_SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(eq=False)
class Region:
    graph: Graph
    device: torch.device
    nodes: dict[Operation, Node] = field(default_factory=dict)
    seen: dict[Buffer, Buffer] = field(default_factory=dict)
    """Each input and output, in the shape that the FX graph has it in."""


class Cut:
    """`graph` takes two lists: a function for each of `regions`, and the source's inputs.

    It empties the second, and gives each function a list, so that a tensor dies at its last use.
    """

    def __init__(
        self,
        source: FxGraph,
        hints: Values,
        alignments: Mapping[Node, int],
        refused: Mapping[Node, str],
    ) -> None:
        self.graph = FxGraph()
        self.regions: list[Region] = []
        self.fallbacks: list[tuple[Node, str]] = []
        self._hints, self._alignments, self._refused = hints, alignments, refused
        self._device = main_device(source)
        stamp = f"{torch.__version__} {torch.get_default_dtype()}"
        self._context = LoweringContext(self._device.type, self._device.index or 0, stamp)
        self._examiner = Examiner(hints, self._context)
        self._positions = Positions(source)
        self._functions = self.graph.placeholder("einsmith_regions")
        given = self.graph.placeholder("einsmith_inputs")
        self._copies: dict[Node, Node] = {
            node: self.graph.call_function(operator.getitem, (given, at))
            for at, node in enumerate(source.find_nodes(op="placeholder"))
        }
        self.graph.call_function(_clear, (given,))
        self._views: dict[Node, View] = {}
        self._roots: dict[Buffer, Node] = {}
        self._order: dict[Buffer, int] = {}
        self._updated: set[Buffer] = set()
        self._aliased: set[Node] = set()
        self._region = self._new_region()
        self._waiting: dict[Node, Buffer | None] = {}
        """The open region's results, and the views and sizes that are taken of them."""
        self._calls: list[tuple[Node, Region, list[Buffer]]] = []
        for node in filter(draws_seeds, source.nodes):
            self._take_seeds(node)
        for node in filterfalse(draws_seeds, source.nodes):
            self._take(node)
        self.graph.eliminate_dead_code()
        for call, region, buffers in self._calls:
            self._choose_outputs(call, region, buffers)

    def _new_region(self) -> Region:
        return Region(Graph(self._context), self._device)

    def _take(self, node: Node) -> None:
        """A call of ATen closes the open region only if it reads from it or changes a tensor."""
        if self._writes_under_an_alias(node):
            self._close()
        if node.op == "placeholder":
            return
        if _is_free(node) and node not in self._waiting:
            if is_view(node) and _is_plain(node.meta.get("val")):
                with suppress(Declined):  # for its type, which each reader is then declined for
                    self._alias(node)
            if self._waits(node):
                self._waiting[node] = None
            else:
                self._copy(node)
        elif node not in self._waiting and not self._lower(node):
            if self._waits(node) or not is_pure(node) or self._reads_an_update(node):
                self._close()
            self._copy(node)

    def _take_seeds(self, node: Node) -> None:
        """In a region of their own, so that the others do the same at each call."""
        self._take(node)
        if self._waiting:
            self._close()
            call, seeds = self._calls[-1][0], node.meta["val"]
            call.target = run_seeds
            call.kwargs = {"size": tuple(seeds.shape), "device": seeds.device}

    def _waits(self, node: Node) -> bool:
        return any(each in self._waiting for each in node.all_input_nodes)

    def _reads_an_update(self, node: Node) -> bool:
        views = (self._views.get(base_of(each)) for each in node.all_input_nodes)
        return any(view and view.buffer in self._region.graph.updated for view in views)

    def _writes_under_an_alias(self, node: Node) -> bool:
        """Whether it writes an input that is also read as another buffer, as by `as_strided`."""
        if not isinstance(node.target, OpOverload) or is_pure(node) or not node.all_input_nodes:
            return False
        return base_of(node.all_input_nodes[0]) in self._aliased

    def _copy(self, node: Node) -> None:
        self._copies[node] = self.graph.node_copy(node, self._copies.__getitem__)

    def _view(self, node: Node) -> View:
        if node not in self._views:
            self._bind(node, buffer_like(node.meta["val"]))
        return self._views[node]

    def _bind(self, node: Node, buffer: Buffer) -> None:
        buffer.alignment = self._alignments.get(node, ALIGNMENT)
        buffer.is_passed = node.meta["val"].device != self._device
        if is_view(node):
            self._aliased.add(base_of(node))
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
        self._region.graph.append(operation)
        self._region.nodes[operation] = node
        self._waiting[node] = None
        for result, buffer in results.items():
            buffer.producer = operation
            self._bind(result, buffer)
            ages = (
                self._order.get(view.buffer, 0)
                for view in operation.operands
                if view.buffer.producer
            )
            if operation.op.is_elementwise and max(ages, default=-1) < 0:
                self._order[buffer] = -1  # made of inputs alone, it suits any shape
            self._waiting[result] = buffer
        return True

    def _operation(self, node: Node) -> tuple[Operation, dict[Node, Buffer]]:
        op, *arguments = _call(node)
        args, kwargs = self._region.graph.latest(mapped(arguments, self._argument))
        operation = Operation(op, args, kwargs)
        self._positions.replace(node, operation)
        if not is_pure(node):
            self._make_update(node, operation)
            return operation, {}
        operation.rounds, operation.is_stored = is_tested(node), node.target is row_statistics
        operation.results = [None] * _count(node.meta.get("val"))
        results = {}
        for user, at in _results(node):
            made: Any = user.meta.get("val")
            require(_is_plain(made), "a result is not a dense tensor")
            require(made.device == self._device, f"a result is not on {self._device}")
            require(operation.results[at] is None, "a result is taken twice")
            results[user] = operation.results[at] = buffer_like(made)
        require(results, "nothing uses its results")
        require(operation.symbols <= self._hints.keys(), "a size depends on data")
        is_packed = all(buffer.is_packed(self._hints) for buffer in results.values())
        require(is_packed, "a result has gaps in its memory")
        if operation.op.is_elementwise:
            reframe(operation, self._order)
        else:
            reframe_fold(operation)
        if isinstance(op, Entry):
            take_condition(op.op, operation, self._updated)
        return operation, results

    def _make_update(self, node: Node, operation: Operation) -> None:
        """For a write to an input, as reinplacing leaves them."""
        base = base_of(node.all_input_nodes[0])
        is_simple = node.target in FUNCTIONAL and base.op == "placeholder" and not node.users
        require(is_simple, "it changes an argument")
        target, *others = operation.operands
        require(target.buffer.memory is self._view(base).buffer, "it writes in another type")
        require(not target.buffer.is_passed, f"a result is not on {self._device}")
        require(all(each.buffer is not target.buffer for each in others), "it reads what it writes")
        self._updated.add(target.buffer.memory)
        operation.update_in_place()
        require(operation.symbols <= self._hints.keys(), "a size depends on data")
        require(not target.buffer.whole.may_overlap(self._hints), "its target's elements overlap")

    def _argument(self, argument: Any) -> Any:
        if not isinstance(argument, Node):
            return argument
        value = argument.meta.get("val")
        if isinstance(value, torch.SymInt | int) and not isinstance(value, bool):
            return dim_of(value)
        if isinstance(value, torch.SymFloat):
            return Formula(value.node.expr)
        require(_is_plain(value), "an argument is neither a dense tensor nor a size")
        view = self._view(argument)
        if self._is_foreign_constant(view) and not is_view(argument) and self._lower(argument):
            view = self._view(argument)
        is_scalar = not view.shape and argument.meta["val"].is_cpu
        require(is_scalar or not view.buffer.is_passed, "its devices differ")
        return view

    def _is_foreign_constant(self, view: View) -> bool:
        """Whether an earlier region made it from nothing, as this one can too without a load."""
        maker = view.buffer.producer
        if maker is None or maker in self._region.nodes or view.buffer.overwrites:
            return False
        return maker.traits.is_repeatable and not maker.operands

    def _close(self) -> None:
        """Puts the open region's call in the graph, and after it the nodes that waited for it."""
        region, waiting = self._region, self._waiting
        self._region, self._waiting = self._new_region(), {}
        graph = region.graph
        if not graph.operations:
            return
        buffers = [buffer for buffer in waiting.values() if buffer is not None]
        read = dict.fromkeys(view.buffer for each in graph.operations for view in each.operands)
        graph.inputs = [buffer for buffer in read if buffer.producer not in region.nodes]
        region.seen = {buffer: self._seen(buffer) for buffer in graph.inputs}
        arguments = [self._copies[self._roots[buffer]] for buffer in graph.inputs]
        run = _run_updates if graph.updated else _run
        listed = self.graph.call_function(list, (tuple(arguments),))
        call = self.graph.call_function(run, (self._functions, 0, listed))
        self._calls.append((call, region, buffers))
        lowered, places = set(region.nodes.values()), {b: i for i, b in enumerate(buffers)}
        for node, buffer in waiting.items():
            if buffer is not None:
                pick = self.graph.call_function(operator.getitem, (call, places[buffer]))
                self._copies[node] = pick
            elif node not in lowered and not _is_inner_tuple(node, lowered):
                self._copy(node)

    def _choose_outputs(self, call: Node, region: Region, buffers: list[Buffer]) -> None:
        """Only the results that the finished graph reads leave a region, and are numbered anew."""
        for at, pick in enumerate(list(call.users)):
            buffer = buffers[pick.args[1]]  # type: ignore[index]
            region.graph.outputs.append(buffer)
            region.seen[buffer] = self._seen(buffer)
            pick.args = call, at
        if region.graph.outputs or region.graph.updated:
            call.update_arg(1, len(self.regions))
            self.regions.append(region)

    def _seen(self, buffer: Buffer) -> Buffer:
        return replace(buffer_like(self._roots[buffer].meta["val"]), alignment=buffer.alignment)


def _call(node: Node) -> tuple[Operator, Any, Any]:
    """The operator that serves it, with its positional and its named arguments."""
    if is_flex(node):
        return *flex_call(node), {}
    op = FUNCTIONAL.get(node.target, node.target)
    entry = entry_of(op)
    require(entry is not None and not is_view(node), "it has no lowering")
    assert entry is not None
    require(not entry.is_procedure, "it takes several programs, driven by the host")
    is_plain = not restrides(node) or scatters_into_packed(node)
    require(is_plain, "it depends on its argument's storage")
    unrounded = unrounded_call(node)
    return (*unrounded, {}) if unrounded else (entry, node.args, node.kwargs)


def _results(node: Node, start: int = 0) -> Iterator[tuple[Node, int]]:
    """The node of each result that is used, and its place once nested tuples are flattened."""
    value = node.meta.get("val")
    if not isinstance(value, tuple | list):
        yield node, start
        return
    for user in node.users:
        require(user.target is operator.getitem, "its results are used as one")
        at: Any = user.args[1]
        yield from _results(user, start + _count(value[:at]))


def _count(value: Any) -> int:
    return len([*leaves(value)])


def _is_inner_tuple(node: Node, lowered: Container[Node]) -> bool:
    return node.target is operator.getitem and node.all_input_nodes[0] in lowered


def _run(functions: Sequence[Callable[..., Any]], at: int, tensors: list[Any]) -> Any:
    return functions[at](tensors)


@has_side_effect
def _run_updates(functions: Sequence[Callable[..., Any]], at: int, tensors: list[Any]) -> Any:
    return functions[at](tensors)


@has_side_effect
def _clear(inputs: list[Any]) -> None:
    inputs.clear()


def main_device(graph: FxGraph) -> torch.device:
    """The GPU that most results are on, if any is."""
    values = leaves([node.meta.get("val") for node in graph.nodes])
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    gpus = Counter(device for device in devices if place_of(device) != HOST)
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
