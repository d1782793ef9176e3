"""Splits a training graph into its forward and backward halves."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from einsmith.torch.compile.simplify import is_view

aten = torch.ops.aten

_EQUALITIES = (aten.eq.Tensor, aten.ne.Tensor)


def partition(joint: GraphModule, inputs: Any, **options: Any) -> Any:
    """PyTorch's cut, but floats that are tested for equality are saved.

    The gradient of a maximum goes to the elements that equal it. Computed again, and fused another
    way, none might, and the gradient would be 0 / 0.
    """
    for node in joint.graph.nodes:
        if node.target in _EQUALITIES:
            for operand in node.all_input_nodes:
                for source in _exact_sources(operand):
                    source.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, inputs, **options)


def _exact_sources(node: Node) -> Iterator[Node]:
    """The floats that `node` gives with no arithmetic that could round."""
    if is_view(node) or node.target is aten.abs.default:
        yield from _exact_sources(node.all_input_nodes[0])
    elif isinstance(value := node.meta.get("val"), torch.Tensor) and value.is_floating_point():
        # PyTorch heeds a mark only on the operator that gives several results.
        yield node.all_input_nodes[0] if node.target is operator.getitem else node
