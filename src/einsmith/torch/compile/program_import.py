"""Imports a traced program as one graph. What torch.compile would leave to ATen is refused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.fx import Node

from einsmith.errors import ProgramError
from einsmith.graph.builder import GraphBuilder
from einsmith.graph.graph import live
from einsmith.graph.sizes import Dim, Formula, Values, expanded, is_symbolic, value_at
from einsmith.graph.values import Buffer, Operation, View, mapped
from einsmith.ops.array import Declined
from einsmith.torch.compile.program_trace import ProgramTrace
from einsmith.torch.compile.regions import Cut
from einsmith.torch.compile.simplify import is_view, restrides
from einsmith.torch.compile.tensors import is_strided

_RANDOM = "it draws random numbers; a module must be in eval() mode"


class WholeGraph(Cut):
    """A cut with one region, which is never closed. Raises for all that it cannot hold."""

    def __init__(self, trace: ProgramTrace, hints: Values, problems: Iterable[str] = ()) -> None:
        self.trace, source = trace, trace.module.graph
        self._unserved: dict[Node, str] = {}
        values = {symbol: value_at(dim, hints) for symbol, dim in trace.sizes.items()}
        super().__init__(source, values, {}, {})
        for operation, node in self._region.nodes.items():
            if operation.traits.is_random:
                self._unserved[node] = _RANDOM
        refuse([*problems, *_described([*self.fallbacks, *self._unserved.items()])])
        graph, results = self._region.graph, source.output_node().args[0]
        self._results: list[View] = graph.latest([*map(self._view, results)])  # type: ignore[arg-type]
        self._operations = live(graph.operations, [view.buffer for view in self._results])
        self._inputs = source.find_nodes(op="placeholder")
        self.changed = [
            node in self._views and self._views[node].buffer in graph.updated
            for node in self._inputs
        ]
        """For each input, whether the graph writes it."""
        self.used = [bool(node.users) for node in self._inputs]

    def _take(self, node: Node) -> None:
        if not (is_view(node) and restrides(node)):
            return super()._take(node)
        try:  # every buffer lies as it was traced, so its storage is known
            return self._alias(node)
        except Declined as declined:
            self._unserved[node] = str(declined)
            return None

    def _copy(self, node: Node) -> None:
        value = node.meta.get("val")
        if is_view(node) and is_strided(value) and node not in self._views:
            self._unserved[node] = f"there is no such view of {value.dtype}"

    def _close(self) -> None:
        """Nothing runs between its operations."""

    def copy_to(
        self, b: GraphBuilder, given: Callable[[int], View], constant: Callable[[Any], View]
    ) -> list[View]:
        """Appends its operations, over the builder's sizes, and gives its outputs.

        `given` has the view for an input's place, and `constant` that for a tensor.
        """
        sizes = {symbol: sympy.sympify(dim) for symbol, dim in self.trace.sizes.items()}
        places = {node: at for at, node in enumerate(self._inputs)}
        device, buffers = torch.device(b.context.device), dict[Buffer, Buffer]()
        for guard in self.trace.guards:
            if not b.sizes.holds(b.sizes.size(guard.xreplace(sizes))):
                raise ProgramError(f"the program needs {guard.xreplace(sizes)}")

        @cache
        def dim(size: Dim) -> Dim:
            return size if isinstance(size, int) else expanded(size.xreplace(sizes))

        def dims(own: Sequence[Dim]) -> tuple[Dim, ...]:
            return tuple(map(dim, own))

        def buffer(old: Buffer) -> Buffer:
            if old not in buffers:
                node = self._roots[old]
                if node.op == "get_attr":
                    tensor = torch.fx.graph_module._get_attr(self.trace.module, str(node.target))
                    buffers[old] = constant(_in_memory_order(tensor)).buffer
                else:
                    buffers[old] = given(places[node]).buffer
            return buffers[old]

        def argument(leaf: Any) -> Any:
            if isinstance(leaf, View):
                layout = dims(leaf.shape), dims(leaf.strides), dim(leaf.offset)
                return View(buffer(leaf.buffer), *layout)
            if isinstance(leaf, Formula):
                expr = leaf.expr.xreplace(sizes)
                return Formula(expr) if expr.free_symbols else float(expr)
            if isinstance(leaf, torch.device):
                return device
            return dim(leaf) if is_symbolic(leaf) else leaf

        for old in self._operations:
            args, kwargs = mapped((old.args, old.kwargs), argument)
            new = Operation(old.op, args, kwargs, rounds=old.rounds, is_stored=old.is_stored)
            if old.target:
                new.update_in_place()
            else:
                new.results = [
                    x and replace(x, shape=dims(x.shape), strides=dims(x.strides), producer=new)
                    for x in old.results
                ]
            buffers.update(zip(old.buffers, new.buffers, strict=True))
            b.append(new)
        return [*map(argument, self._results)]


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Views were traced on its own strides, which the constant must keep."""
    return tensor.permute(sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim]))


def _described(unserved: Iterable[tuple[Node, str]]) -> list[str]:
    counts = Counter((_name(node), reason) for node, reason in unserved)
    return [
        f"{name}{f' ({count} times)' * (count > 1)}: {reason}"
        for (name, reason), count in counts.items()
    ]


def _name(node: Node) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target).removesuffix(".default")
    return str(getattr(node.target, "__name__", node.target))


def refuse(problems: Sequence[str]) -> None:
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise ProgramError(f"the model has operators or types that Einsmith lacks:{listed}")
