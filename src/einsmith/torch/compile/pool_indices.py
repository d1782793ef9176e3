"""Saves a maximum pool's indices for its gradient in the narrowest type that holds them."""

from __future__ import annotations

import math

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

_RANKS = {
    aten.max_pool2d_with_indices_backward.default: 2,
    aten.max_pool3d_with_indices_backward.default: 3,
}


def narrow_pool_indices(joint: Graph) -> None:
    """Casts them there and back, so that the cut between the two passes lies between the casts."""
    for gradient in [node for node in joint.nodes if node.target in _RANKS]:
        image, indices = gradient.args[1], gradient.args[-1]
        is_backward = gradient.meta.get("partitioner_tag") == "is_backward"
        if not is_backward or not isinstance(image, Node) or not isinstance(indices, Node):
            continue
        places = math.prod(image.meta["val"].shape[-_RANKS[gradient.target] :])
        for dtype in (torch.int16, torch.int32):
            if statically_known_true(places <= torch.iinfo(dtype).max):
                with joint.inserting_after(indices):
                    narrow = _cast(indices, dtype, beside=indices)
                with joint.inserting_before(gradient):
                    wide = _cast(narrow, torch.int64, beside=gradient)
                wide.meta["partitioner_tag"] = "must_be_in_backward"
                gradient.replace_input_with(indices, wide)
                break


def _cast(x: Node, dtype: torch.dtype, beside: Node) -> Node:
    """It takes the marks of the node `beside` it, which say what half of the graph it is in."""
    node = x.graph.call_function(aten._to_copy.default, (x,), {"dtype": dtype})
    node.meta = {**beside.meta, "val": x.meta["val"].to(dtype)}
    node.meta.pop("tensor_meta", None)
    return node
