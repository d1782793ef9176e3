"""Compiling for a device that is not there: kernels are generated for a report, and never run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from einsmith.graph.sizes import Values, value_at
from einsmith.torch.compile.tensors import dims_of


def is_meta(inputs: Sequence[Any]) -> bool:
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    return bool(tensors) and all(each.is_meta for each in tensors)


def move_to_cpu(module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Gives fake CPU tensors to trace a model with no data on.

    On `meta` itself PyTorch spells attention out, forgets layouts and lacks some gradients.
    """

    def moved(value: Any) -> Any:
        is_device = isinstance(value, torch.device | str) and str(value) == "meta"
        return torch.device("cpu") if is_device else value

    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.nodes:
                node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)
            for node in part.graph.find_nodes(op="call_function", target=torch.histc):
                is_integer = not node.meta["example_value"].is_floating_point()
                node.target = _count_integers if is_integer else node.target
            part.recompile()

    def fake(given: Any, traced: Any) -> Any:
        if not isinstance(given, torch.Tensor):
            return given
        x = torch.empty_strided(traced.shape, traced.stride(), dtype=given.dtype, device="cpu")
        x.requires_grad_(given.requires_grad)
        return x if given.is_leaf else x.clone()

    traced = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    mode = torch._guards.TracingContext.get().fake_mode
    assert mode is not None
    with mode:
        return [*map(fake, inputs, traced)]


def _count_integers(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """`histc`, which takes integers on any device but the CPU."""
    return torch.histc(x.double(), *args, **kwargs).to(x.dtype)


def meta_results(module: GraphModule, values: Values) -> Any:
    """The graph's results at these sizes, with no data."""

    def result(node: torch.fx.Node) -> Any:
        x = node.meta.get("val")
        if isinstance(x, torch.SymInt):
            return value_at(dims_of([x])[0], values)
        if not isinstance(x, torch.Tensor):
            return x
        shape, strides = ([value_at(n, values) for n in dims_of(s)] for s in (x.shape, x.stride()))
        return torch.empty_strided(shape, strides, dtype=x.dtype, device="meta")

    return torch.fx.node.map_arg(module.graph.output_node().args[0], result)
