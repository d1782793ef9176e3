"""Restates two spellings of a softmax before it is differentiated, so that it can join attention.

    softmax(s - s.amax(-1, keepdim=True), -1)   ->   softmax(s, -1)
    softmax(cat([s, sink], -1), -1)[..., :-1]   ->   exp(s) / (sum(exp(s)) + exp(sink)), shifted

The maximum's gradient is zero, but every score would be saved to find its place. Each operand is
copied where it was read, since the graph may change it afterwards.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from einsmith.torch.compile.editing import arguments_of
from einsmith.torch.compile.tensors import dim_of

_SOFTMAXES = ("softmax", torch.softmax, F.softmax)
_DIFFERENCES = ("sub", torch.sub, operator.sub)
_MAXIMA = ("amax", "max", torch.amax, torch.max)
_ALL_BUT_LAST = (Ellipsis, slice(None, -1))


def restate_softmaxes(graph: Graph) -> None:
    for node in [node for node in graph.nodes if _calls(node, _SOFTMAXES)]:
        if _is_along_rows(node) and getattr(_example(node), "requires_grad", False):
            x = _given(node, "input")["input"]
            if len(x.users) == 1:
                _drop_shift(x)
                _split_sink(node, x)


def _calls(node: Any, targets: tuple[object, ...]) -> bool:
    return isinstance(node, Node) and node.op.startswith("call") and node.target in targets


def _given(node: Node, *names: str) -> dict[str, Any]:
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _is_along_rows(node: Node) -> bool:
    given = _given(node, "input", "dim")
    x = _example(given.get("input"))
    return isinstance(x, Tensor) and x.ndim > 1 and given.get("dim") in (-1, x.ndim - 1)


def _drop_shift(x: Node) -> None:
    if not _calls(x, _DIFFERENCES) or x.kwargs or len(x.args) != 2:
        return
    scores, *steps = arguments_of(x)
    if _calls(steps[0], (getattr, operator.getitem)) and steps[0].args[1] in ("values", 0):
        if not isinstance(_example(steps[0].args[0]), tuple):
            return
        steps.append(steps[0].args[0])
    if _calls(steps[-1], _MAXIMA) and _is_along_rows(steps[-1]):
        given = _given(steps[-1], "input", "dim", "keepdim")
        is_own = given["input"] is scores and given.get("keepdim") is True
        if is_own and all(len(each.users) == 1 for each in steps):
            x.op, x.target, x.args = "call_method", "clone", (scores,)
            for each in steps:
                x.graph.erase_node(each)


def _split_sink(softmax: Node, x: Node) -> None:
    graph, steps = softmax.graph, [softmax, x]
    if _calls(x, ("clone",)):
        steps.append(arguments_of(x)[0])
    joined, (result, *others) = steps[-1], [*softmax.users] or [softmax]
    is_cut = _calls(result, (operator.getitem,)) and result.args[1] == _ALL_BUT_LAST
    if others or not is_cut or not _calls(joined, (torch.cat,)) or len(joined.users) > 1:
        return
    given = _given(joined, "tensors", "dim")
    parts, rank = given["tensors"], _example(softmax).ndim
    is_pair = isinstance(parts, list | tuple) and len(parts) == 2
    if not is_pair or given.get("dim") not in (-1, rank - 1) or graph.output_node() in result.users:
        return
    scores, sink = map(_example, parts)
    is_known = isinstance(scores, Tensor) and isinstance(sink, Tensor) and sink.ndim == scores.ndim
    if is_known and dim_of(sink.size(-1)) == 1 and dim_of(scores.size(-1)) != 0:
        with graph.inserting_before(joined):
            copies = [graph.call_method("clone", (each,)) for each in parts]
        result.target, result.args = softmax_with_sink, (*copies, _example(softmax).dtype)
        for each in steps:
            graph.erase_node(each)


def softmax_with_sink(scores: Tensor, sink: Tensor, dtype: torch.dtype) -> Tensor:
    scores, sink = (x.to(torch.promote_types(dtype, torch.float32)) for x in (scores, sink))
    top = torch.maximum(scores.amax(-1, keepdim=True), sink).detach()
    weights = (scores - top).exp()
    return (weights * (weights.sum(-1, keepdim=True) + (sink - top).exp()).reciprocal()).to(dtype)
