"""Code sinking for pointwise updates: each parameter's arithmetic moves down to its writes.

m1 = f(m); n1 = f(n); p1 = g(p, m1); q1 = g(q, n1)       m1 = f(m); p1 = g(p, m1)
copy_(p, p1); copy_(q, q1)                          ->   copy_(p, p1); copy_(m, m1)
copy_(m, m1); copy_(n, n1)                               n1 = f(n); q1 = g(q, n1)
                                                         copy_(q, q1); copy_(n, n1)

Writes that stand together become one kernel, and parameters of one shape give equal kernels.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from einsmith.torch.aten.table import table
from einsmith.torch.compile.simplify import is_pure, readers_of
from einsmith.torch.compile.tensors import dims_of, is_strided

aten = torch.ops.aten

_POINTWISE = {
    aten._to_copy.default,
    aten.clone.default,
    aten.copy.default,
    aten.full_like.default,
    aten.zeros_like.default,
}
"""Beside those that the table calls elementwise."""


def sink_updates(graph: Graph, device: torch.device) -> set[Node]:
    """Gives the writes that it has placed, which must stay where they are."""
    nodes = [*graph.nodes]
    start = next((at for at, node in enumerate(nodes) if _mutates(node)), len(nodes))
    finals = nodes[start:-1]
    if not finals or any(node.target is not aten.copy_.default for node in finals):
        return set()
    writes = {node for node in finals if _may_rise(node, device)}
    sinking = set(writes)
    for node in reversed(nodes[:start]):
        if node.users and sinking.issuperset(node.users) and _is_pointwise(node, device):
            sinking.add(node)
    order = _in_order([node for node in finals if node in writes], sinking, nodes)
    anchor = next(node for node in nodes[start:] if node not in writes)
    for node in order:
        anchor.prepend(node)
    return {node for node in writes if node.args[1] in sinking}


def _mutates(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _may_rise(write: Node, device: torch.device) -> bool:
    """Whether it may pass the other writes: none of them reads what it changes."""
    target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
    if write.users or target.op != "placeholder" or not _is_pointwise(value, device):
        return False
    return all(each is write or not _mutates(each) for each in readers_of(target))


def _is_pointwise(node: Node, device: torch.device) -> bool:
    op, value = node.target, node.meta.get("val")
    if not (isinstance(op, OpOverload) and is_pure(node) and is_strided(value)):
        return False
    entry = table().get(op)
    is_known = op in _POINTWISE or (entry is not None and entry.is_elementwise)
    return is_known and value.device == device and torch.Tag.nondeterministic_seeded not in op.tags


def _in_order(writes: list[Node], sinking: set[Node], nodes: list[Node]) -> Iterable[Node]:
    """Each write comes after its value, and after whatever reads the values that it replaces."""
    places = {node: at for at, node in enumerate(nodes)}
    needs = {w: {w.all_input_nodes[-1], *readers_of(w.all_input_nodes[0])} - {w} for w in writes}
    placed: dict[Node, None] = {}

    def by_place(found: Iterable[Node]) -> list[Node]:
        return sorted(found, key=places.__getitem__)

    def by_value(found: Iterable[Node]) -> list[Node]:
        """AOTAutograd's own order of writes differs from one parameter to the next."""
        return sorted(found, key=lambda write: places[write.all_input_nodes[-1]])

    groups = [by_value(group) for group in _groups(writes, sinking)]
    for group in sorted(groups, key=lambda group: not _shape(group[0])):
        if group[0] in placed:
            continue
        cone: set[Node] = set()
        pending = [node for write in group for node in needs[write]]
        while pending:
            if (node := pending.pop()) in sinking and node not in placed and node not in cone:
                cone.add(node)
                pending += node.all_input_nodes
        placed |= dict.fromkeys([*by_place(cone), *group])
        # A step counter is written as soon as its parameter has been.
        ready = {user for node in cone for user in node.users if user in needs and not _shape(user)}
        ready = {w for w in ready if all(n in placed for n in needs[w] & sinking)}
        placed |= dict.fromkeys(by_value(ready))
    return placed


def _groups(writes: list[Node], sinking: set[Node]) -> Iterator[list[Node]]:
    """The writes that are connected through values or inputs of their own shape."""
    seen: set[Node] = set()
    changed = {write.all_input_nodes[0] for write in writes}
    for write in writes:
        shape, found, pending = _shape(write), [], [write]
        while pending:
            node = pending.pop()
            if node not in seen and (node in sinking or node in changed) and _shape(node) == shape:
                seen.add(node)
                found += [node] * _mutates(node)
                pending += [*node.all_input_nodes, *node.users] if shape else []
        if found:
            yield found


def _shape(node: Node) -> tuple[object, ...]:
    return dims_of((node.all_input_nodes[0] if _mutates(node) else node).meta["val"].shape)
