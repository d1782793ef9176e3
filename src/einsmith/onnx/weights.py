"""Tells a layer's own numbers, such as its scales, from those that spell a formula.

A number in a kernel's source lets `x ** 2` be a product. But a quantised model has other scales in
each layer, and each layer would then need kernels of its own.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from einsmith.onnx.structure import OnnxGraph, OnnxNode
from einsmith.onnx.values import OnnxTensor

_ROUND = 1024
"""A multiple of its reciprocal is taken for part of a formula."""
_FEW = 16
"""So many numbers cost few kernels."""


def with_weights_marked(graph: OnnxGraph) -> OnnxGraph:
    """A weight is a constant of one float that is not round, and that only one node has."""
    given = {**graph.initializers, **{n.outputs[0]: x for n in graph.nodes if (x := _value(n))}}
    scalars = {
        name: x
        for name, x in given.items()
        if isinstance(x, OnnxTensor) and x.dtype.is_float and x.number is not None
    }
    uses = Counter(scalars[n].number for node in graph.nodes for n in node.inputs if n in scalars)
    weights = {
        name: replace(x, is_weight=True)
        for name, x in scalars.items()
        if uses[x.number] == 1 and (x.number or 0) * _ROUND % 1 > 0
    }
    if len(weights) <= _FEW:
        return graph
    nodes = tuple(node for node in graph.nodes if node.outputs[0] not in weights)
    return replace(graph, nodes=nodes, initializers={**graph.initializers, **weights})


def _value(node: OnnxNode) -> OnnxTensor | None:
    if node.key != ("", "Constant", "") or (len(node.attributes), len(node.outputs)) != (1, 1):
        return None
    number, tensor = node.attributes.get("value_float"), node.attributes.get("value")
    if isinstance(number, float):
        return OnnxTensor.of(np.float32(number))
    return tensor if isinstance(tensor, OnnxTensor) else None
