"""Finds the fused 16-bit values that must be rounded, as eager mode rounds each one.

Extra digits are harmless in arithmetic. A test turns them into another answer: a product that
overflows float16 is not infinite until it is rounded.
"""

from __future__ import annotations

import operator

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from einsmith.graph.values import leaves
from einsmith.torch.compile.simplify import is_product

_MARK = "einsmith_is_tested"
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
