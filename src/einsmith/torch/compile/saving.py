"""Chooses what a forward graph saves and what its backward graph computes again, by a minimum cut.

Costs are in bytes moved. To save a tensor costs its reading, a price for its memory, and its
writing if it would otherwise stay inside a kernel. To compute it again costs little, unless a
product reads it: then it must be written and read after all.

PyTorch's own cut knows only the operators that Inductor decomposes to. So this one leaves its
answer as the marks of a checkpoint policy, which PyTorch's then follows.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterator, Sequence

import networkx
import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from einsmith.ops.registry import operators
from einsmith.torch.compile.editing import (
    ancestors,
    descendants,
    elements_of,
    results_of,
    tangents_of,
    value_of,
)
from einsmith.torch.compile.operators import entry_of
from einsmith.torch.compile.simplify import is_product, is_pure, is_view

aten = torch.ops.aten

RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)

# For each hundred bytes of a tensor.
_MOVING, _HOLDING, _OPERATION, _SECOND_OPERAND = 100, 50, 3, 25
_PROHIBITIVE = 1 << 70
_SOURCE, _SINK = "forward", "backward"
_COPIES = frozenset(
    {"arange", "full", "ones", "zeros", "scalar_tensor", "new_full", "new_ones", "new_zeros"}
    | {"full_like", "ones_like", "zeros_like", "lift_fresh_copy", "tril", "triu", "repeat"}
    | {"cat", "constant_pad_nd", "slice_scatter", "select_scatter", "index", "masked_fill"}
    | {"dropout_mask", "take_rows"}
)
"""With the elementwise operators, those whose elements each take a few reads and no sum."""


def mark_saved(joint: Graph, result_count: int, is_changed: Sequence[bool]) -> None:
    """`is_changed` says for each input whether the graph writes it."""
    inputs, output = joint.find_nodes(op="placeholder"), joint.output_node()
    changed = set(itertools.compress(inputs, is_changed))
    later = descendants(joint, tangents_of(joint))
    kept = (node for node in joint.nodes if node.is_impure() or _must_save(node))
    forward = ancestors([*results_of(joint, result_count), *(x for x in kept if x not in later)])
    backward = [node for node in joint.nodes if node not in forward and node is not output]
    network = _network(forward, backward, changed)
    beyond = networkx.minimum_cut(network, _SOURCE, _SINK)[1][1]
    again = {node for node in forward if (node.name, "in") in beyond}
    for node in ancestors(filter(_is_data, backward), forward - again) & forward:
        if node.op == "call_function" and _is_data(node) and "recompute" not in node.meta:
            policy = "MUST_RECOMPUTE" if node in again else "MUST_SAVE"
            node.meta["recompute"] = CheckpointPolicy[policy]


def _network(
    forward: Collection[Node], backward: list[Node], changed: Collection[Node]
) -> networkx.DiGraph:
    """Each tensor is an edge from `in` to `out`, cut to save it. Unstated capacity is infinite."""
    network = networkx.DiGraph()
    network.add_nodes_from([_SOURCE, _SINK])
    operands = (x for node in filter(_is_data, backward) for x in node.all_input_nodes)
    pending: list[tuple[Node, object]] = [(x, _SINK) for x in operands]
    seen: set[Node] = set()
    while pending:
        node, reader = pending.pop()
        if node not in forward or not _is_data(node):
            continue
        entry, end = (node.name, "in"), (node.name, "out")
        network.add_edge(end, reader)
        if node in seen:
            continue
        seen.add(node)
        network.add_edge(entry, end, capacity=_saving_cost(node, forward, changed))
        if node.meta.get("recompute") in RECOMPUTED:
            network.add_edge(entry, _SINK)
        elif _may_recompute(node):
            network.add_edge(_SOURCE, entry, capacity=_recomputing_cost(node, forward))
        else:
            network.add_edge(_SOURCE, entry)
            continue
        pending += [(x, entry) for x in node.all_input_nodes]
    return network


def _is_data(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor | tuple | list)


def _bytes(node: Node) -> int:
    return elements_of(node) and elements_of(node) * int(value_of(node).element_size())


def _saving_cost(node: Node, forward: Collection[Node], changed: Collection[Node]) -> int:
    """A view would hold all of its base, so that is saved instead."""
    if node in changed or is_view(node) or not isinstance(value_of(node), torch.Tensor):
        return _PROHIBITIVE
    if node.op != "call_function":
        return _bytes(node) * _MOVING
    readers = (pair for pair in _readers(node) if pair[0] in forward or pair[0].op == "output")
    is_written = any(not _fuses(node, *pair) for pair in readers)
    return _bytes(node) * (_HOLDING + _MOVING * (1 if is_written else 2))


def _recomputing_cost(node: Node, forward: Collection[Node]) -> int:
    if is_view(node):
        return 0
    readers = [pair for pair in _readers(node) if pair[0] not in forward]
    is_written = any(not _fuses(node, *pair) for pair in readers if pair[0].op != "output")
    wholes = sum(elements_of(x) >= elements_of(node) for x in node.all_input_nodes)
    moving = _bytes(node) * (_SECOND_OPERAND * (wholes > 1) + 2 * _MOVING * is_written)
    # A reader that broadcasts a float computes it for each of its own elements.
    spread = [_bytes(each) for each, _ in _readers(node) if is_elementwise(each)]
    is_computed = wholes and value_of(node).is_floating_point()
    return moving + _OPERATION * max([_bytes(node), *(spread if is_computed else ())])


def _may_recompute(node: Node) -> bool:
    return not _must_save(node) and (is_view(node) or is_cheap(node))


def _must_save(node: Node) -> bool:
    return node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE


def is_cheap(node: Node) -> bool:
    """Whether its readers can compute its elements as they need them."""
    entry = entry_of(node.target) if is_pure(node) else None
    if entry is None or entry.is_procedure or not elements_of(node):
        return False
    devices = {value_of(x).device for x in (node, *node.all_input_nodes) if elements_of(x)}
    is_local = len(devices) == 1 and "unbacked_bindings" not in node.meta
    return is_local and (is_elementwise(node) or entry.name in _COPIES)


def is_elementwise(node: Node) -> bool:
    """ATen's tags leave out many gradients, which the operator library knows."""
    if (entry := entry_of(node.target)) is None:
        return False
    own = operators().get(entry.op.__name__.removesuffix(".default"))
    return entry.is_elementwise or bool(own and own.is_elementwise)


def _readers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each with the view through which it reads."""
    for user in node.users:
        if is_view(user):
            yield from _readers(user)
        elif _is_data(user) or user.op == "output":
            yield user, node


def _fuses(node: Node, reader: Node, view: Node) -> bool:
    """Whether `node` needs no memory for this reader. Attention takes in masks and copies."""
    if reader.target is operator.getitem:
        return True
    if entry_of(reader.target) is None:
        return False
    if "attention" in str(reader.target):
        return node.target is aten.clone.default or view is _mask_of(reader)
    return not is_product(reader)


def _mask_of(attention: Node) -> object:
    assert isinstance(attention.target, OpOverload)
    names = (argument.name for argument in attention.target._schema.arguments)
    given = dict(zip(names, attention.args, strict=False)) | dict(attention.kwargs)
    return next((given[name] for name in ("mask", "attn_mask", "attn_bias") if name in given), None)
