"""Decomposes dropout and `multinomial` into a seed, and operators that are functions of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node

from einsmith.ops.dropout import survivor_scale
from einsmith.torch.compile import operators
from einsmith.torch.compile.editing import NodeWriter, value_of
from einsmith.torch.compile.multinomial import multinomial, seeded_multinomial
from einsmith.torch.compile.simplify import is_view
from einsmith.torch.compile.tensors import order_of

aten = torch.ops.aten

_MARK = "einsmith_draws_seeds"
_SEEDED = (operators.attention, operators.dropout_mask, multinomial)
_SEEDS = ("philox_seed", "rng_state")
"""What ATen's attention calls the result that its gradient draws from again."""


def draw_seeds_together(graph: Graph) -> None:
    """One launch then draws for a whole pass. A checkpoint too saves its seeds."""
    seeds: dict[object, list[Node]] = {}
    for node in graph.find_nodes(op="call_function", target=aten.randint.low):
        if node.args == operators.SEED_WORDS and _is_seed(node):
            is_backward = node.meta.get("partitioner_tag") == "is_backward"
            seeds.setdefault((value_of(node).device, is_backward), []).append(node)
    low, high, shape = operators.SEED_WORDS
    for own in seeds.values():
        for node in own:
            node.meta.pop("recompute", None)
        write = NodeWriter(own[0])
        drawn = write(aten.randint.low, low, high, [len(own), *shape], **own[0].kwargs)
        drawn.meta[_MARK] = True
        for node, seed in [
            (node, write(aten.select.int, drawn, 0, at)) for at, node in enumerate(own)
        ]:
            node.replace_all_uses_with(seed)
            graph.erase_node(node)


def _is_seed(node: Node) -> bool:
    return any(x.target in _SEEDED or (is_view(x) and _is_seed(x)) for x in node.users)


def draws_seeds(node: Node) -> bool:
    return _MARK in node.meta and node.target is aten.randint.low


def run_seeds(
    functions: Sequence[Callable[..., Any]], at: int, tensors: list[Any], **draw: Any
) -> Any:
    """Calls the region that draws seeds. A captured CUDA graph can replay only ATen's draws."""
    if draw["device"].type == "cuda" and torch.cuda.is_current_stream_capturing():
        return [torch.randint(*operators.SEED_WORDS[:2], **draw)]
    return functions[at](tensors)


def _dropout(x: Tensor, p: float, training: bool | None) -> Any:
    if training is False or not x.is_floating_point():
        return NotImplemented
    p = float(p)
    kept = operators.dropout_mask(operators.draw_seed(x), x.shape, p)
    return x * kept * survivor_scale(p), kept


def _named(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    names = (each.name.rstrip("_") for each in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def _operands(given: dict[str, Any], seed: Tensor) -> tuple[Any, ...]:
    tensors = (given.get(name) for name in ("query", "key", "value", "attn_bias"))
    options = float(given["dropout_p"]), given.get("is_causal", False), given.get("scale")
    return *tensors, None, seed, *options


def _is_served(op: OpOverload, given: dict[str, Any]) -> bool:
    """The same for a call and its gradient. FlashAttention's causal mask ends at the last key."""
    if not given.get("dropout_p"):
        return False
    is_shifted = "flash" in str(op) and given.get("is_causal")
    return not is_shifted or bool(given["query"].size(2) == given["key"].size(2))


def _attention(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    given = _named(op, args, kwargs)
    if not _is_served(op, given):
        return NotImplemented
    if given.get("return_debug_mask"):
        raise NotImplementedError("Einsmith's attention with dropout has no debugging mask")
    q, k = given["query"], given["key"]
    seed = operators.draw_seed(q)
    result, logsumexp = operators.attention(*_operands(given, seed), order_of(q))
    known = {"max_q": q.size(2), "max_k": k.size(2), **dict.fromkeys(_SEEDS, seed)}
    rest = (known.get(each.name, q.new_empty(0)) for each in op._schema.returns[2:])
    return result, logsumexp, *rest


def _attention_backward(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    given = _named(op, args, kwargs)
    if not _is_served(op, given):
        return NotImplemented
    saved = (given[name] for name in ("grad_out", "out", "logsumexp"))
    grads = operators.attention_backward(*saved, *_operands(given, given["philox_seed"]))
    if "grad_input_mask" not in given:
        return grads[:3]
    return *grads[:3], grads[3] if given["grad_input_mask"][3] else None


def dropout_decompositions() -> dict[Any, Callable[..., Any]]:
    found: dict[Any, Callable[..., Any]] = {aten.native_dropout.default: _dropout}
    found[aten.multinomial.default] = seeded_multinomial
    for kind in ("flash", "efficient", "cudnn"):
        for suffix, function in (("", _attention), ("_backward", _attention_backward)):
            op = getattr(aten, f"_scaled_dot_product_{kind}_attention{suffix}").default
            found[op] = partial(function, op)
    return found
