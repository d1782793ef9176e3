"""Reinplacing: turns the copies that functionalization makes of a changed input back into writes.

new = index_copy(cache, 2, at, key)         index_copy_(cache, 2, at, key)
out = attention(query, new)            ->   out = attention(query, cache)
copy_(cache, new)
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from einsmith.torch.compile.simplify import base_of, is_view, readers_of, restrides
from einsmith.torch.compile.tensors import dim_of, dims_of, is_strided

aten = torch.ops.aten

_FEW_ELEMENTS = 256
"""A counter or a statistic is written last. Earlier, what reads it would have to be stored."""
_VIEWS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
"""What gives a copy of a tensor with one of its views replaced, and that view."""
_SCATTERS = (
    *("copy", "index_put", "index_copy", "index_add", "index_fill", "index_reduce"),
    *("scatter", "scatter_add", "scatter_reduce"),
)
_IN_PLACE = {
    getattr(packet, variant): getattr(writes, variant)
    for packet, writes in ((getattr(aten, name), getattr(aten, f"{name}_")) for name in _SCATTERS)
    for variant in {*packet.overloads()} & {*writes.overloads()}
}
FUNCTIONAL = {write: op for op, write in _IN_PLACE.items()}
"""The writes that reinplacing leaves, and the operator whose result each one stores."""


def reinplace(graph: Graph, *, saves_outputs: bool, placed: Collection[Node] = ()) -> None:
    """With `saves_outputs`, a backward pass reads the outputs, perhaps after later calls.

    The writes in `placed` stay where they are.
    """
    places = {node: at for at, node in enumerate(graph.nodes)}
    for final in graph.find_nodes(op="call_function", target=aten.copy_.default):
        tensor, value = final.all_input_nodes[0], final.all_input_nodes[-1]
        if (
            tensor.op == "placeholder"
            and value is not tensor
            and is_strided(tensor.meta.get("val"))
        ):
            _Reinplacer(tensor, final, places, saves_outputs).run(stays=final in placed)
    graph.eliminate_dead_code()


class _Reinplacer:
    """Takes the values that one input has in turn, and writes each over the one before."""

    def __init__(
        self, tensor: Node, final: Node, places: dict[Node, int], saves_outputs: bool
    ) -> None:
        self._tensor, self._final, self._places = tensor, final, places
        self._graph, self._saves_outputs = tensor.graph, saves_outputs

    def run(self, *, stays: bool) -> None:
        final = self._final
        final.replace_all_uses_with(final.args[1])  # type: ignore[arg-type]
        if self._saves_outputs:
            self._save_copies()
        versions = [final.all_input_nodes[-1]]
        while _is_write(versions[-1]) and versions[-1].args[0] is not self._tensor:
            versions.append(versions[-1].all_input_nodes[0])
        size = self._tensor.meta["val"].numel()
        is_small = isinstance(size, int) and size <= _FEW_ELEMENTS
        for version in reversed(versions):
            if stays or is_small or not self._may_overwrite(version):
                self._unalias(final)
                return
            with self._graph.inserting_before(version.next):
                users = list(version.users)
                self._write(self._tensor, version, self._places[version])
            for user in users:
                user.replace_input_with(version, self._tensor)
                _retrace(user)
            if not version.users:
                self._erase(version)
        self._graph.erase_node(final)

    def _save_copies(self) -> None:
        """The partitioner may save the input itself for its old values."""
        output = self._graph.output_node()
        for node in output.all_input_nodes:
            if base_of(node) is self._tensor:
                with self._graph.inserting_before(self._final):
                    copy = self._call(self._places[self._final], aten.clone.default, node)
                output.replace_input_with(node, copy)

    def _may_overwrite(self, version: Node) -> bool:
        """Whether the old values are dead by then, and the input can stand for the new ones."""
        old, new = self._tensor.meta["val"], version.meta.get("val")
        if version.op != "call_function" or is_view(version) or not is_strided(new):
            return False
        if (old.dtype, old.device, dims_of(old.shape)) != (
            new.dtype,
            new.device,
            dims_of(new.shape),
        ):
            return False
        readers = (each for each in readers_of(self._tensor) if each is not self._final)
        if any(self._places[each] > self._places[version] for each in readers):
            return False
        is_last = version is self._final.args[1]
        for reader in readers_of(version):
            is_late = self._places[reader] > self._places[self._final]
            if restrides(reader) or (is_late and not is_last):
                return False
            if reader.op == "output" and self._saves_outputs:
                return False
            if reader.target is aten.copy_.default and reader is not self._final:
                return False
        return dims_of(old.stride()) == dims_of(new.stride()) or not any(
            map(is_view, version.users)
        )

    def _write(self, view: Node, value: Node, place: int) -> None:
        """Makes `view`, a part of the input, hold `value`."""
        is_own = value.target in _VIEWS or value.target in _IN_PLACE
        is_own = is_own and (view is self._tensor or len(value.users) == 1)
        if not is_own or not self._is_same(value.all_input_nodes[0], view):
            self._unalias(self._call(place, aten.copy_.default, view, value))
        elif value.target in _VIEWS:
            part = self._call(place, _VIEWS[value.target], view, *value.args[2:], **value.kwargs)
            source: Any = value.args[1]
            self._write(part, source, place)
        else:
            write = _IN_PLACE[value.target]
            self._unalias(self._call(place, write, view, *value.args[1:], **value.kwargs))

    def _is_same(self, node: Node, view: Node) -> bool:
        return base_of(node) is self._tensor and _layout(node) == _layout(view)

    def _unalias(self, write: Node) -> None:
        """What a write reads of the input itself is copied first."""

        def apart(node: Node) -> Node:
            if base_of(node) is not self._tensor:
                return node
            with self._graph.inserting_before(write):
                return self._call(self._places[write], aten.clone.default, node)

        rest: Any = map_arg(write.args[1:], apart)
        write.args = (write.args[0], *rest)

    def _call(self, place: int, op: OpOverload, *args: Any, **kwargs: Any) -> Node:
        node = self._graph.call_function(op, args, kwargs)
        node.meta["val"] = args[0].meta["val"] if op._schema.is_mutable else _traced(node)
        self._places[node] = place
        return node

    def _erase(self, node: Node) -> None:
        """With what only it needed, which would otherwise count as reading the old values."""
        operands = node.all_input_nodes
        self._graph.erase_node(node)
        for each in operands:
            if not each.users and not each._erased and (_is_write(each) or is_view(each)):
                self._erase(each)


def _is_write(node: Node) -> bool:
    return node.target in _VIEWS or node.target in _IN_PLACE


def _layout(node: Node) -> object:
    x = node.meta["val"]
    return x.dtype, dims_of(x.shape), dims_of(x.stride()), dim_of(x.storage_offset())


def _traced(node: Node) -> Any:
    args: Any
    kwargs: Any
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    target: Any = node.target
    return target(*args, **kwargs)


def _retrace(node: Node) -> None:
    """A view that is now taken of the input lies at the input's offset in its storage."""
    if is_view(node):
        node.meta["val"] = _traced(node)
        for user in node.users:
            _retrace(user)
