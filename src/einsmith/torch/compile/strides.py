"""Gives the tensors of TorchDynamo's graph the strides that they have in eager mode.

Tracing takes them from meta kernels and decompositions. Where those differ from ATen's kernels, a
later `view` fails, or a `reshape` copies and loses what is written to it.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from einsmith.torch.eager_ops.strides import Layout, aten_device, observed

_HARMLESS_MODULES = frozenset(
    {"_operator", "torch", "torch.functional", "torch.nn.functional"}
    | {"torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"}
)
_RESHAPING_IN_PLACE = frozenset(
    {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "resize_"}
    | {"resize_as_", "as_strided_", "set_"}
)
_UNKNOWN = object()


def keep_eager_strides(module: GraphModule) -> None:
    # After such a call, a node's example no longer shows what the node gave.
    if not any(node.target in _RESHAPING_IN_PLACE for node in module.graph.nodes):
        with _disable_current_modes():
            _Follower(module.graph).correct()


def laid_out(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    """The copy fuses into the operator that makes `x`."""
    moved = x.permute(order)
    if moved.is_contiguous():
        return x
    return moved.contiguous().permute([order.index(dim) for dim in range(x.ndim)])


class _Follower:
    """Follows eager mode's layouts through a graph, at the sizes of its first call."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._values: dict[Node, Any] = {}
        self._departing: set[Node] = set()
        """The nodes whose layout is not the traced one."""
        self._observed: dict[str, Any] = {}

    def correct(self) -> None:
        corrections = []
        for node in self._graph.nodes:
            traced = tree_map(_concrete, node.meta.get("example_value", _UNKNOWN))
            follows = not self._departing.isdisjoint(node.all_input_nodes)
            eager = self._eager(node, traced, follows)
            if eager is None and follows and node.target == "view":
                node.target = "reshape"  # the traced strides may have chosen this branch
            self._values[node] = traced if eager is None else eager
            if eager is not None and tree_leaves(eager) != tree_leaves(traced):
                self._departing.add(node)
            if isinstance(eager, Layout) and eager.is_new and (follows or eager != traced):
                corrections.append((node, eager.order))
        for node, order in corrections:
            with self._graph.inserting_after(node):
                corrected = self._graph.call_function(laid_out, (node, order))
            corrected.meta = dict(node.meta)
            for user in [each for each in node.users if each is not corrected]:
                user.replace_input_with(node, corrected)

    def _eager(self, node: Node, traced: Any, follows: bool) -> Any:
        """None where the traced layouts must do."""
        if not _is_harmless(node) or not _shapes(traced):
            return None
        args: Any = map_arg(node.args, self._values.__getitem__)
        kwargs: Any = map_arg(node.kwargs, self._values.__getitem__)
        if node.target is operator.getitem and isinstance(args[0], tuple | list):
            return args[0][args[1]] if isinstance(args[1], int) else None
        given: list[Any] = []
        torch.fx.node.map_aggregate((args, kwargs), given.append)
        is_usual = all(each.is_usual for each in given if isinstance(each, Layout))
        if any(each is _UNKNOWN for each in given) or (is_usual and not follows):
            return None
        key = repr((node.target, args, kwargs))
        if key not in self._observed:
            target: Any = node.target
            name = target if isinstance(target, str) else target.__name__.partition(".")[0]
            function = getattr(torch.Tensor, name, None) if target is name else target
            self._observed[key] = function and observed(name, function, args, kwargs)
        return self._observed[key] if _shapes(self._observed[key]) == _shapes(traced) else None


def _is_harmless(node: Node) -> bool:
    """Whether it is PyTorch's own computation, which may be run one more time."""
    target = node.target
    if node.op != "call_function":
        return node.op == "call_method"
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target).startswith("aten.")
    return target is getattr or getattr(target, "__module__", None) in _HARMLESS_MODULES


def _shapes(value: Any) -> list[tuple[int, ...]]:
    return [each.shape for each in tree_leaves(value) if isinstance(each, Layout)]


def _concrete(value: Any) -> Any:
    """A layout for a dense tensor, and a number for a symbol."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return _UNKNOWN if value.node.hint is None else value.node.hint
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, int | float | None) else _UNKNOWN
    is_plain = isinstance(value, torch._subclasses.FakeTensor) and value.layout is torch.strided
    if not is_plain or value.is_nested:
        return _UNKNOWN
    shape, strides = (tuple(map(_concrete, each)) for each in (value.shape, value.stride()))
    if _UNKNOWN in (*shape, *strides):
        return _UNKNOWN
    return Layout(value.dtype, aten_device(value.device), shape, strides)
