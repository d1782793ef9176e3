"""Tells a layer's own numbers, such as its scales, from those that spell a formula.

A number in a kernel's source lets `x ** 2` be a product. But a quantised model has other scales in
each layer, and each layer would then need kernels of its own.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from einsmith.onnx.structure import OnnxGraph
from einsmith.onnx.values import OnnxTensor

_ROUND = 1024
"""A multiple of its reciprocal is taken for part of a formula."""


def with_weights_marked(graph: OnnxGraph) -> OnnxGraph:
    """A weight is an initializer of one float that is not round, and that only one node has."""
    scalars = {
        name: x
        for name, x in graph.initializers.items()
        if isinstance(x, OnnxTensor) and x.dtype.is_float and x.number is not None
    }
    uses = Counter(scalars[n].number for node in graph.nodes for n in node.inputs if n in scalars)
    weights = {
        name: replace(x, is_weight=True)
        for name, x in scalars.items()
        if uses[x.number] == 1 and (x.number or 0) * _ROUND % 1 > 0
    }
    return replace(graph, initializers={**graph.initializers, **weights})
