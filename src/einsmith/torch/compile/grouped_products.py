"""Grouped products of our own, which stand for ATen's or for `transformers`' in traced graphs.

PyTorch traces `_grouped_mm` only in bfloat16. For other types `transformers` calls an operator of
its own, which loops over the offsets on the host.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from einsmith.ops.lowerings import grouped_products as lowerings
from einsmith.torch.compile.operators import define

_LOOP = "transformers.grouped_mm_fallback"


def _fake(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    return x.new_empty((*offsets.shape[: y.ndim == 2], x.size(0), y.size(-1)))


def _by_groups(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    result = _fake(x, y, offsets).zero_()
    for group, (start, stop) in enumerate(pairwise([0, *offsets.tolist()])):
        if y.ndim == 2:
            result[group] = x[:, start:stop] @ y[start:stop]
        else:
            result[start:stop] = x[start:stop] @ y[group]
    return result


grouped_mm = define(
    "grouped_mm",
    "(Tensor x, Tensor y, Tensor offsets) -> Tensor",
    _by_groups,
    _fake,
    lowerings.grouped_product,
)
"""As `_grouped_mm` of a matrix `x`. It has a gradient where `y` is a batch."""
row_products = define(
    "row_mm",
    "(Tensor x, Tensor y, Tensor groups) -> Tensor",
    lambda x, y, groups: (x[:, None] @ y[groups])[:, 0],
    _fake,
    lowerings.row_products,
)
"""The same, given the group of each row in place of the offsets. It has no gradient."""
group_sums = define(
    "group_sums",
    "(Tensor x, Tensor offsets) -> Tensor",
    lambda x, offsets: _by_groups(x.new_ones(1, len(x)), x, offsets)[:, 0],
    lambda x, offsets: x.new_empty((*offsets.shape, x.size(1))),
    lowerings.group_sums,
)
"""The sum of each group's rows. It has no gradient."""


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x, y, offsets = ctx.saved_tensors
    is_transposed = y.stride(1) == 1  # the gradient is laid out as the weights are
    of_y = grouped_mm(grad.T, x, offsets).mT if is_transposed else grouped_mm(x.T, grad, offsets)
    return grouped_mm(grad, y.mT, offsets), of_y, None


torch.library.register_autograd(grouped_mm, _backward, setup_context=_remember)


def route_grouped_products(graph: Graph) -> None:
    """In TorchDynamo's graph, before its gradients are traced."""
    for node in graph.nodes:
        if node.op == "call_function" and str(node.target).removesuffix(".default") == _LOOP:
            node.target = _in_kernels


def _in_kernels(input: Tensor, weight: Tensor, offs: Tensor) -> Any:
    return grouped_mm(input, weight, offs.int())
