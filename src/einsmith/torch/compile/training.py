"""Splits a training graph into its forward and backward halves."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from functorch.compile import default_partition, min_cut_rematerialization_partition
from torch._functorch import config
from torch._functorch.compile_utils import fx_graph_cse, get_aten_target, rand_ops
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from einsmith.torch.compile.aliasing import changed_inputs
from einsmith.torch.compile.checkpoints import is_random, only_seems_random, unwrap_idle_draws
from einsmith.torch.compile.chunked_loss import chunk_losses
from einsmith.torch.compile.dropout import draw_seeds_together
from einsmith.torch.compile.flex import simplify_block_masks
from einsmith.torch.compile.long_rows import read_long_rows_once
from einsmith.torch.compile.masks import mark_masks
from einsmith.torch.compile.pool_indices import narrow_pool_indices
from einsmith.torch.compile.rounding import mark_tested, round_alike
from einsmith.torch.compile.routing import rewrite_routing
from einsmith.torch.compile.row_statistics import expose_row_statistics
from einsmith.torch.compile.saving import RECOMPUTED, mark_saved
from einsmith.torch.compile.simplify import is_view
from einsmith.torch.compile.written_attention import recompute_scores

aten = torch.ops.aten

_EQUALITIES = (aten.eq.Tensor, aten.ne.Tensor)
_LEAST_BUDGET = 1e-9


def partition(joint: GraphModule, inputs: Any, **options: Any) -> Any:
    """Rewrites the graph and cuts it. Random numbers are saved, and floats tested for equality.

    The gradient of a maximum goes to the elements that equal it. Computed again, and fused another
    way, none might, and the gradient would be 0 / 0.
    """
    narrow_pool_indices(joint.graph)
    rewrite_routing(joint.graph)
    count = options["num_fwd_outputs"]
    expose_row_statistics(joint.graph)
    chunk_losses(joint.graph, count)
    recompute_scores(joint.graph, count)
    mark_tested(joint.graph)  # the backward half may test what the forward one saves
    tests = (node for node in joint.graph.nodes if node.target in _EQUALITIES)
    saved = [each for test in tests for x in test.all_input_nodes for each in _exact_sources(x)]
    simplify_block_masks(joint.graph)
    mark_masks(joint.graph)
    draw_seeds_together(joint.graph)
    draws = _draws(joint)
    # Under a checkpoint, PyTorch restores the generator before it draws again.
    saved += [node for node in draws if node.meta.get("recompute") not in RECOMPUTED]
    for node in saved:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    settings: dict[str, object] = {}
    if saved and config.activation_memory_budget == 0:  # at 0 it heeds no mark
        settings["activation_memory_budget"] = _LEAST_BUDGET
    if any(get_aten_target(node) not in rand_ops for node in draws):  # it would merge two of these
        settings["cse"] = False
    if config.activation_memory_budget == 1:
        if settings.get("cse", config.cse):  # merged later, two nodes would keep one's mark
            joint.graph = fx_graph_cse(joint.graph)
        mark_saved(joint.graph, count, changed_inputs())
    if any(map(only_seems_random, joint.graph.nodes)):  # for a wrapper that can be undone
        settings["graphsafe_rng_functionalization"] = False
    with config.patch(settings):
        halves = min_cut_rematerialization_partition(joint, inputs, **options)
    halves = halves if _is_sound(*halves) else default_partition(joint, inputs, **options)
    unwrap_idle_draws(*halves)
    for half in halves:
        read_long_rows_once(half.graph)
    round_alike(*(half.graph for half in halves))
    return halves


def _is_sound(forward: GraphModule, backward: GraphModule) -> bool:
    """Under a memory budget, PyTorch may still draw again, or save a marked operator's tuple."""
    saved = (node.meta.get("val") for node in backward.graph.find_nodes(op="placeholder"))
    first, second = ({node.name for node in _draws(half)} for half in (forward, backward))
    return first.isdisjoint(second) and not any(isinstance(each, tuple | list) for each in saved)


def _draws(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if is_random(node.target, node.args, node.kwargs)]


def _exact_sources(node: Node) -> Iterator[Node]:
    """The floats that `node` gives with no arithmetic that could round."""
    if is_view(node) or node.target is aten.abs.default:
        yield from _exact_sources(node.all_input_nodes[0])
    elif isinstance(value := node.meta.get("val"), torch.Tensor) and value.is_floating_point():
        # PyTorch heeds a mark only on the operator that gives several results.
        yield node.all_input_nodes[0] if node.target is operator.getitem else node
