"""Keeps from PyTorch's decompositions the calls of `interpolate` that they get wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule

from einsmith.ops.lowerings.upsampling import is_factor_disputed

_FUNCTIONS = (F.interpolate, F.upsample, F.upsample_nearest)
_OPERATORS = {
    "nearest": "upsample_nearest{}d",
    "nearest-exact": "_upsample_nearest_exact{}d",
    **{name: f"upsample_{name}{{}}d" for name in ("linear", "bilinear", "bicubic", "trilinear")},
}


def keep_interpolation_exact(module: GraphModule) -> None:
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in _FUNCTIONS:
            node.target = interpolate


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    options = mode, align_corners, recompute_scale_factor, antialias
    traced: Tensor = F.interpolate(input, size, scale_factor, *options)
    lengths, sizes, is_nearest = input.shape[2:], traced.shape[2:], mode.startswith("nearest")
    factors: list[float] = []
    if scale_factor is not None and not recompute_scale_factor and not align_corners:
        is_many = isinstance(scale_factor, tuple | list)
        factors = list(scale_factor) if is_many else [scale_factor] * len(sizes)
    dims = zip(lengths, sizes, factors, strict=False)
    is_disputed = any(is_factor_disputed(*dim, is_nearest) for dim in dims)
    # ATen finds a float64 image's coordinates in float64, and weighs bytes in fixed point.
    has_own_rounding = input.dtype is (torch.float64 if is_nearest else torch.uint8)
    if mode not in _OPERATORS or not (is_disputed or has_own_rounding):
        return traced
    name = _OPERATORS[mode].format(len(sizes))
    corners = None if is_nearest else bool(align_corners)
    name, factors = f"_{name}_aa" if antialias else name, [float(each) for each in factors]
    resized: Tensor = _resize(input, name, sizes, [], corners, factors)
    return resized


@torch.library.custom_op("einsmith::resize", mutates_args=())
def _resize(
    x: Tensor,
    name: str,
    sizes: Sequence[int],
    lengths: Sequence[int],
    corners: bool | None,
    factors: Sequence[float],
) -> Tensor:
    """ATen's operator `name`; or, with the `lengths` of its input, its gradient."""
    options = [*([] if corners is None else [corners]), *factors]
    if lengths:
        shape = [*x.shape[:2], *lengths]
        result: Tensor = getattr(torch.ops.aten, f"{name}_backward")(x, sizes, shape, *options)
    else:
        result = getattr(torch.ops.aten, name)(x, sizes, *options)
    return _empty(x, name, sizes, lengths).copy_(result)


def _empty(x: Tensor, name: str, sizes: Sequence[int], lengths: Sequence[int], *_: Any) -> Tensor:
    shape, layout = (*x.shape[:2], *(lengths or sizes)), suggest_memory_format(x)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, name, sizes, lengths, *options = inputs
    ctx.arguments = name, sizes, [] if lengths else x.shape[2:], *options


def _gradient(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    name, sizes, lengths, corners, factors = ctx.arguments
    return _resize(grad, name, sizes, lengths, corners, factors), None, None, None, None, None


_resize.register_fake(_empty)
_resize.register_autograd(_gradient, setup_context=_remember)
