"""Value range analysis: the least and the greatest element of a graph's integer tensors.

ids = topk(scores[:, :64], 8).indices  is in [0, 63],  so  ids >= 64  is in [0, 0]
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from einsmith.torch.compile.editing import value_of
from einsmith.torch.compile.simplify import is_view, restrides

aten = torch.ops.aten

Range = tuple[int, int]

_PICKS = {aten.clone, aten._to_copy, aten.index, aten.index_select, aten.gather, aten.repeat}
"""Each element of their result is one of their first argument's."""
_ORDERS = {aten.topk, aten.sort, aten.max, aten.min, aten.kthvalue}
"""They give such elements, and their indices along one dimension."""
_MONOTONIC: dict[Any, Callable[[int, int], int]] = {
    aten.add: operator.add,
    aten.sub: operator.sub,
    aten.mul: operator.mul,
    aten.maximum: max,
    aten.minimum: min,
    aten.clamp_min: max,
    aten.clamp_max: min,
    aten.ge: operator.ge,
    aten.gt: operator.gt,
    aten.le: operator.le,
    aten.lt: operator.lt,
}
"""In either operand while the other is fixed, so that their extremes are at the corners."""


def packet_of(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def named_arguments(node: Node) -> dict[str, Any]:
    """Those of a call of an operator, with its defaults."""
    arguments = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {each.name: each.default_value for each in arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def floor_divisor(node: Node) -> int | None:
    """The positive number by which it divides its first argument, rounding down."""
    is_floor = packet_of(node) is aten.div and node.kwargs.get("rounding_mode") == "floor"
    divisor = node.args[1] if is_floor or packet_of(node) is aten.floor_divide else None
    return divisor if isinstance(divisor, int) and divisor > 0 else None


class ValueRanges:
    """For a graph without mutations. Of what it cannot follow, it knows the type's limits."""

    def __init__(self) -> None:
        self._known: dict[Node, Range | None] = {}

    def assume(self, node: Node, found: Range | None) -> None:
        self._known[node] = found

    def of(self, x: Any) -> Range | None:
        """None for what is neither an integer nor a tensor of integers or bools."""
        if not isinstance(x, Node):
            return (x, x) if isinstance(x, int) else None
        if x not in self._known:
            limits = _limits(value_of(x))
            found = self._derived(x) if limits and x.op == "call_function" else None
            fits = found and limits and limits[0] <= found[0] and found[1] <= limits[1]
            self._known[x] = found if fits else limits  # else it wraps
        return self._known[x]

    def _derived(self, node: Node) -> Range | None:
        packet, sources = packet_of(node), node.all_input_nodes
        if is_view(node):
            source = (
                sources[0].all_input_nodes[0] if node.target is operator.getitem else sources[0]
            )
            is_same = not restrides(node) and value_of(source).dtype is value_of(node).dtype
            return self.of(source) if is_same else None
        if node.target is operator.getitem and packet_of(sources[0]) in _ORDERS:
            return _indices(sources[0]) if node.args[1] else self.of(sources[0].args[0])
        if packet in _PICKS:
            return self.of(node.args[0])
        if packet in (aten.argmax, aten.argmin):
            return _indices(node)
        if packet in (aten.where, aten.masked_fill, aten.cat):
            return self._choice(node)
        if packet is aten.clamp:
            return self._clamped(*named_arguments(node).values())
        return self._arithmetic(node) if len(node.args) == 2 else None

    def _choice(self, node: Node) -> Range | None:
        args: Any = node.args
        choices = {aten.cat: args[0], aten.where: args[1:], aten.masked_fill: args[::2]}
        ranges = [self.of(each) for each in choices[packet_of(node)]]
        lows, highs = zip(*(each or (-(2**63), 2**64) for each in ranges), strict=True)
        return min(lows), max(highs)

    def _clamped(self, x: Node, least: Any, most: Any) -> Range | None:
        found = self.of(x)
        for end, function in ((least, max), (most, min)):
            found = found if end is None else _corners(function, found, self.of(end))
        return found

    def _arithmetic(self, node: Node) -> Range | None:
        packet = packet_of(node)
        if floor_divisor(node):
            function: Callable[[int, int], int] = operator.floordiv
        elif packet in _MONOTONIC and not node.kwargs:
            function = _MONOTONIC[packet]
        else:
            base = self.of(node.args[1]) if packet is aten.remainder else None
            return (0, base[1] - 1) if base and base[0] > 0 and self._is_exact(node) else None
        return _corners(function, *map(self.of, node.args)) if self._is_exact(node) else None

    def _is_exact(self, node: Node) -> bool:
        """Whether its operands keep their values in the type that they are brought to."""
        ranges = [self.of(each) for each in node.args]
        if not all(ranges) or not node.all_input_nodes:
            return False
        operands: Any = map_arg(node.args, value_of)
        least, most = _type_limits(torch.result_type(*operands))
        return all(each and least <= each[0] and each[1] <= most for each in ranges)


def _limits(value: Any) -> Range | None:
    if not isinstance(value, torch.Tensor) or value.is_floating_point() or value.is_complex():
        return None
    return None if value.is_quantized else _type_limits(value.dtype)


def _type_limits(dtype: torch.dtype) -> Range:
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _indices(node: Node) -> Range | None:
    source, dim = value_of(node.all_input_nodes[0]), named_arguments(node).get("dim")
    size = source.numel() if dim is None or not source.ndim else source.shape[dim]
    return (0, max(size - 1, 0)) if isinstance(size, int) else None


def _corners(
    function: Callable[[int, int], int], left: Range | None, right: Range | None
) -> Range | None:
    values = [int(function(a, b)) for a in left or () for b in right or ()]
    return (min(values), max(values)) if values else None
