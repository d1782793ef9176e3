"""Takes a softmax's two statistics in one pass, where its rows are too long to stay in a cache.

top = amax(x);  total = sum(exp(x - top))   ->   top, total = row_statistics(x)
"""

from __future__ import annotations

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from einsmith.ops.lowerings.softmax import long_row_statistics
from einsmith.torch.compile.editing import NodeWriter, hint_of, value_of
from einsmith.torch.compile.operators import define

aten = torch.ops.aten

_LEAST_LENGTH = 1 << 14


def _statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    top = x.amax(-1, keepdim=True).contiguous()
    return top, (x - top).exp().sum(-1, keepdim=True).contiguous()


row_statistics = define(
    "row_statistics",
    "(Tensor x) -> (Tensor, Tensor)",
    _statistics,
    _statistics,
    long_row_statistics,
)


def read_long_rows_once(graph: Graph) -> None:
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if (top := _maximum_under(total)) is not None:
            write = NodeWriter(top)
            both = write(row_statistics, top.args[0])
            for at, node in enumerate((top, total)):
                write.replace(node, write(operator.getitem, both, at))
    graph.eliminate_dead_code()


def _maximum_under(total: Node) -> Node | None:
    """For a sum of `exp(x - amax(x))` along long rows, unless those are attention's scores."""
    weights = total.all_input_nodes[0]
    if weights.target is not aten.exp.default or total.kwargs or len(weights.users) > 1:
        return None
    shifted = weights.all_input_nodes[0]
    if shifted.target is not aten.sub.Tensor or shifted.kwargs or len(shifted.all_input_nodes) < 2:
        return None
    x, top = shifted.all_input_nodes
    if top.target is not aten.amax.default or top.args != (x, *total.args[1:]) or top.kwargs:
        return None
    value = value_of(x)
    is_last = top.args[1:] in [([-1], True), ([value.ndim - 1], True)] and value.ndim > 0
    is_long = is_last and hint_of(value.shape[-1]) >= _LEAST_LENGTH
    return top if is_long and value.dtype in (torch.float32, torch.float64) else None
