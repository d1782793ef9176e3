"""Finds the fused 16-bit values that must be rounded, as eager mode rounds each one.

Extra digits are harmless in arithmetic. A test turns them into another answer: a product that
overflows float16 is not infinite until it is rounded.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from einsmith.graph.values import leaves
from einsmith.ops.builder import Builder
from einsmith.ops.operator import Operator
from einsmith.torch.aten.table import table
from einsmith.torch.compile.simplify import is_product
from einsmith.torch.dtypes import dtype_of

_MARK, _UNROUNDED = "einsmith_is_tested", "einsmith_is_unrounded"
_JUMPS = frozenset(
    {"sign", "sgn", "angle", "floor", "ceil", "trunc", "round", "frac", "nan_to_num", "heaviside"}
    | {"fmod", "remainder", "floor_divide", "threshold", "hardshrink", "xlogy"}
    | {"atan2", "logit", "bernoulli", "binary_cross_entropy"}
)
"""The operators from floats to floats that test their operands."""
_SEAMLESS = 10
"""From this threshold on, softplus's two branches meet within a 16-bit float's rounding."""
_MASKED_GRADIENTS = frozenset(
    f"{name}_backward"
    for name in ("threshold", "hardtanh", "leaky_relu", "elu", "hardsigmoid", "hardswish", "logit")
)


def mark_tested(graph: Graph) -> None:
    """Marks all that a test depends on, back to the products, whose operands are stored.

    A wide float that is returned, or written to an input, counts as tested, since it would
    carry the digits out.
    """
    for node in reversed(graph.nodes):
        for operand in _tested_operands(node):
            operand.meta[_MARK] = True


def is_tested(node: Node) -> bool:
    return _MARK in node.meta


def round_alike(forward: Graph, backward: Graph) -> None:
    """What the backward half computes again must agree with the statistics that were saved."""
    mark_tested(forward)
    names = {node.name for node in forward.nodes if is_tested(node)}
    for node in backward.nodes:
        if node.name in names:
            node.meta[_MARK] = True


def mark_unrounded(cast: Node) -> Node:
    """For a cast that a rewrite has added, which only changes a float's type."""
    cast.meta[_UNROUNDED] = True
    return cast


def unrounded_call(node: Node) -> tuple[Operator, tuple[Any, ...]] | None:
    """What a cast with that mark is lowered as. A product is made in the new type at once."""
    if _UNROUNDED not in node.meta:
        return None
    source, dtype = node.all_input_nodes[0], node.meta["val"].dtype
    if source.target in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
        return table()[source.target.overloadpacket.dtype], (*source.args, dtype)
    return _Retype(), (source, dtype)


@dataclass(frozen=True)
class _Retype:
    name = "to_copy"
    is_elementwise = True

    def lower(self, builder: Builder, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return args[0].to(dtype_of(args[1]))


def _tested_operands(node: Node) -> list[Node]:
    operands = node.all_input_nodes
    if node.op == "output" or node.target is torch.ops.aten.copy_.default:
        return [x for x in operands if not {torch.float32, torch.float64}.isdisjoint(_types(x))]
    if not isinstance(node.target, OpOverload):
        return operands if node.target is operator.getitem and is_tested(node) else []
    name = node.target.overloadpacket.__name__
    if is_product(node):
        return []
    if is_tested(node) or _is_test(node, name):
        return operands
    return operands[-1:] if name in _MASKED_GRADIENTS else []


def _is_test(node: Node, name: str) -> bool:
    if name in _JUMPS or node.kwargs.get("rounding_mode"):
        return True
    if name == "softplus":
        return any(not isinstance(t, int | float) or t < _SEAMLESS for t in node.args[2:])
    if name == "linalg_vector_norm":
        return node.args[1:2] == (0,)
    results = node.users if isinstance(node.meta.get("val"), tuple | list) else [node]
    types = (dtype for each in results for dtype in _types(each))
    return name != "native_dropout" and not all(dtype.is_floating_point for dtype in types)


def _types(node: Node) -> list[torch.dtype]:
    return [x.dtype for x in leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]
