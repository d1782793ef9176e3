"""Frees a checkpoint's attention from the generator, where it has no dropout.

PyTorch wraps each recomputed operator that might draw, so that its second run draws the same:

state, y = run_and_save_rng_state(attention, q, k, v)   ->   y = attention(q, k, v)
y = run_with_rng_state(state, attention, q, k, v)       ->   y = attention(q, k, v)

A wrapped operator runs in ATen.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._ops import OpOverload
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.fx import GraphModule, Node


def is_random(op: object, args: Any, kwargs: Any) -> bool:
    """Attention is tagged as random even where it has no dropout."""
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    return "dropout_p" not in names or bool(given.get("dropout_p"))


def only_seems_random(node: Node) -> bool:
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged and not is_random(node.target, node.args, node.kwargs)


def unwrap_idle_draws(forward: GraphModule, backward: GraphModule) -> None:
    """The forward half's saved states are in the order in which the backward half takes them."""
    output = forward.graph.output_node()
    results: Any = output.args[0]
    states = [each for each in results if _is_saved_state(each)]
    inputs = backward.graph.find_nodes(op="placeholder")
    restored = [x for x in inputs if any(_restores(user, x) for user in x.users)]
    if len(states) != len(restored):
        return
    for state, given in zip(states, restored, strict=True):
        first, (second,) = state.all_input_nodes[0], given.users
        if is_random(first.args[0], first.args[1:], first.kwargs):
            continue
        results = tuple(each for each in results if each is not state)
        output.args = (results,)
        forward.graph.erase_node(state)
        (value,) = first.users
        first.target, first.args, first.meta = first.args[0], first.args[1:], value.meta
        value.replace_all_uses_with(first)
        forward.graph.erase_node(value)
        second.target, second.args, second.meta = second.args[1], second.args[2:], {**first.meta}
        backward.graph.erase_node(given)
    forward.recompile()
    backward.recompile()


def _is_saved_state(result: object) -> bool:
    if not isinstance(result, Node) or result.target is not operator.getitem:
        return False
    is_first = bool(result.args[1] == 0)
    return is_first and result.all_input_nodes[0].target is run_and_save_rng_state


def _restores(node: Node, state: Node) -> bool:
    return node.target is run_with_rng_state and node.args[0] is state
