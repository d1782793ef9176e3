"""Sends `scaled_dot_product_attention` to our own operator, before PyTorch picks one of ATen's.

For those, PyTorch turns a mask into a tensor of floats, and spells out whatever none of them takes.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from einsmith.api.pytorch import is_traced
from einsmith.torch.compile import operators
from einsmith.torch.compile.editing import hint_of
from einsmith.torch.compile.masks import is_long, is_over_cache
from einsmith.torch.compile.tensors import dim_of, dims_of, order_of

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_RESHAPES = frozenset({"reshape", "view", "flatten", "contiguous", "clone"})
_HEAD_MULTIPLE = 8


def route_attention(module: GraphModule, *, is_lowered: bool, for_gpu: bool = False) -> None:
    """Where no kernel of ours will run, ATen's operators are the faster.

    A graph that is traced on the CPU `for_gpu` has no use for the CPU's operator.
    """
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given: dict[str, Any] = dict(zip(_NAMES, node.args, strict=False)) | dict(node.kwargs)
        result, mask = _example(node), given.get("attn_mask")
        with graph.inserting_before(node):
            if is_lowered and _is_served(given, result) and (for_gpu or _gains(given, result)):
                _share_heads(graph, given)
                node.target, node.args, node.kwargs = attend, (order_of(result),), given
            elif (x := _example(mask)) is not None and x.ndim and dim_of(x.stride(-1)) != 1:
                # On a GPU, PyTorch would spell this out in float32.
                node.replace_input_with(mask, graph.call_method("contiguous", (mask,)))


def attend(order: list[int], **given: Any) -> Tensor:
    """Takes the arguments of `scaled_dot_product_attention` by name."""
    tensors = [given.get(name) for name in _NAMES[:4]]
    if not is_traced(tensors) or forward_ad._current_level >= 0:  # the graph runs in eager mode
        return F.scaled_dot_product_attention(**given)
    q = given["query"]
    if torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        tensors = [x.to(dtype) if x is not None and x.dtype in _FLOATS[:3] else x for x in tensors]
    p, causal, scale = float(given.get("dropout_p", 0)), given.get("is_causal"), given.get("scale")
    options = p, bool(causal), None if scale is None else float(scale)
    seed = operators.draw_seed(q) if p else None
    if q.ndim != 4:
        tensors, order = [_in_four_dimensions(x, q) for x in tensors], [0, 1, 2, 3]
    result: Tensor = operators.attention(*tensors, None, seed, *options, order)[0]
    return result if q.ndim == 4 else result.view(*q.shape[:-1], result.size(3))


def _in_four_dimensions(x: Tensor | None, q: Tensor) -> Tensor | None:
    """All of the queries' dimensions before their heads become one."""
    if x is None or x.ndim <= 3:
        return x if x is None else x[(None,) * (4 - x.ndim)]
    return x.expand(*q.shape[:-3], *x.shape[-3:]).flatten(0, -4)


def _example(argument: object) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else None


def _is_served(given: dict[str, Any], result: Any) -> bool:
    """Subclasses, `vmap` and broadcast samples are left to PyTorch."""
    q, k, v, mask = (_example(given.get(name)) for name in _NAMES[:4])
    tensors = [result, q, k, v, *([] if given.get("attn_mask") is None else [mask])]
    if any(type(x) is not FakeTensor or x.is_nested or x.device != q.device for x in tensors):
        return False
    p = given.get("dropout_p", 0)
    if any(x.ndim != result.ndim or x.dtype not in _FLOATS for x in (q, k, v)):
        return False
    if q.ndim != 4 and order_of(result) != sorted(order_of(result)):
        return False
    if not isinstance(p, Node) and not 0 <= p <= 1:
        return False
    facts = [x.numel() > 0 for x in (q, k, v)]
    facts += [result.size(dim) == q.size(dim) for dim in range(q.ndim - 1)]
    facts += [k.size(dim) == v.size(dim) for dim in range(q.ndim - 1)]
    facts += [q.size(dim) == k.size(dim) for dim in range(q.ndim - 3)]
    facts += [q.size(0) == k.size(0)] * (q.ndim == 3)
    return all(map(statically_known_true, facts))


def _gains(given: dict[str, Any], result: Tensor) -> bool:
    """In inference on a CPU, ATen's operator keeps a short mask: see `masks.take_condition`."""
    mask = _example(given.get("attn_mask"))
    if result.requires_grad or given.get("dropout_p") or _is_spelled_out(given):
        return True
    if mask is None or mask.dtype is not torch.bool:
        return False
    return result.is_cuda or is_long(mask) or is_over_cache(mask, result)


def _is_spelled_out(given: dict[str, Any]) -> bool:
    """Whether none of ATen's fused operators takes the operands as they are."""
    q, k, v = (_example(given[name]) for name in _NAMES[:3])
    if q.ndim != 4 or any(dim_of(x.stride(-1)) != 1 for x in (q, k, v)):
        return True
    is_wide_group = given.get("enable_gqa") and q.dtype.itemsize > 2
    is_odd = any(hint_of(x.size(-1)) % _HEAD_MULTIPLE for x in (q, v))
    return bool(q.is_cuda and (is_wide_group or is_odd))


def _share_heads(graph: Graph, given: dict[str, Any]) -> None:
    """Takes keys and values as they were before each head was repeated for its group."""
    if _example(given["query"]).ndim != 4:
        return
    sources = [_before_repeating(given[name]) for name in ("key", "value")]
    first, second = (source and _example(source).size(1) for source in sources)
    if None in sources or not statically_known_true(first == second):
        return
    for name, source in zip(("key", "value"), sources, strict=True):
        is_wrapped = _example(source).ndim == 5
        given[name] = graph.call_method("squeeze", (source, 2)) if is_wrapped else source
    given["enable_gqa"] = True


def _before_repeating(repeated: Node) -> Node | None:
    """The `x` of `x.repeat_interleave(n, 1)`, or of `x.expand(b, h, n, s, d).reshape(...)`."""
    node: Any = repeated
    while _name(node) in _RESHAPES and node.args and not _is_written(node):
        node = node.args[0]
    source: Any = node.args[0] if node.args else None
    made = _example(node)
    are_tensors = isinstance(made, Tensor) and isinstance(_example(source), Tensor)
    if not are_tensors or _is_written(node) or _is_written(source):
        return None
    wanted, own = dims_of(_example(repeated).shape), dims_of(_example(source).shape)
    if _name(node) == "repeat_interleave":
        named = dict(zip(("repeats", "dim"), node.args[1:], strict=False)) | dict(node.kwargs)
        is_even = isinstance(named.get("repeats"), int) and named.get("dim") in (1, -3)
        return source if is_even and dims_of(made.shape) == wanted else None
    if _name(node) != "expand" or made.ndim != 5:
        return None
    return source if own == (wanted[0], dim_of(made.size(1)), 1, *wanted[2:]) else None


def _name(node: Node) -> str:
    if node.op not in ("call_method", "call_function"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.partition(".")[0]


def _is_written(node: Node) -> bool:
    """Whether any call in the graph writes to its memory, so that a copy of it may differ."""
    return isinstance(x := _example(node), Tensor) and not x.is_inference() and x._version > 0
