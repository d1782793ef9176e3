"""Operators by the names that users know them by."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from einsmith.api.options import suggestion
from einsmith.errors import ProgramError
from einsmith.torch.aten.table import table

_COMPOSITE = "CompositeImplicitAutograd"
_CONVOLUTION = ("convolution",)
_ATTENTION = (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
)
_UPSAMPLING = (
    "nearest1d",
    "nearest2d",
    "nearest3d",
    "linear1d",
    "bilinear2d",
    "bicubic2d",
    "trilinear3d",
)
THROUGH: dict[str, tuple[str, ...]] = {
    "absolute": ("abs",),
    "alias_copy": ("clone",),
    "allclose": ("eq", "sub", "abs", "le", "all"),
    "arcsinh": ("asinh",),
    "arctanh": ("atanh",),
    "batch_norm": ("native_batch_norm",),
    "celu": ("elu",),
    "clip": ("clamp",),
    "contiguous": ("clone",),
    "conv1d": _CONVOLUTION,
    "conv2d": _CONVOLUTION,
    "conv3d": _CONVOLUTION,
    "cross_entropy_loss": ("_log_softmax", "nll_loss_forward"),
    "diag": ("diag_embed", "clone"),
    "diagonal_backward": ("zeros", "copy_"),
    "divide": ("div",),
    "dropout": ("native_dropout", "bernoulli"),
    "embedding_backward": ("embedding_dense_backward",),
    "gather_backward": ("new_zeros", "scatter_add"),
    "greater": ("gt",),
    "group_norm": ("native_group_norm",),
    "hstack": ("cat",),
    "instance_norm": ("native_batch_norm",),
    "__ior__": ("bitwise_or_",),
    "_is_all_true": ("all",),
    "isclose": ("eq", "sub", "abs", "le"),
    "isfinite": ("eq", "abs", "ne", "mul"),
    "kron": ("mul",),
    "layer_norm": ("native_layer_norm",),
    "linear": ("addmm", "mm"),
    "log_sigmoid": ("log_sigmoid_forward",),
    "log_softmax": ("_log_softmax",),
    "margin_ranking_loss": ("sub", "neg", "mul", "add", "clamp_min", "mean"),
    "matmul": ("mm", "bmm", "mv", "dot"),
    "nll_loss": ("nll_loss_forward", "nll_loss2d_forward"),
    "one_hot": ("zeros", "scatter"),
    "__or__": ("bitwise_or",),
    "outer": ("mul",),
    "pad": ("constant_pad_nd",),
    "prelu": ("_prelu_kernel",),
    "quantile": ("sort", "gather", "lerp"),
    "relu6": ("hardtanh",),
    "resolve_neg": ("clone",),
    "rms_norm": ("_fused_rms_norm",),
    "rrelu_with_noise_backward": ("mul", "leaky_relu_backward"),
    "scaled_dot_product_attention": tuple(f"_scaled_dot_product_{name}" for name in _ATTENTION),
    "select_backward": ("zeros", "copy_"),
    "selu": ("elu",),
    "slice_backward": ("zeros", "copy_"),
    "softmax": ("_softmax",),
    "square": ("pow",),
    "t_copy": ("clone",),
    "tile": ("repeat",),
    "to": ("_to_copy",),
    "true_divide": ("div",),
    "unique": ("_unique", "_unique2"),
    "upsample": tuple(f"upsample_{name}" for name in _UPSAMPLING),
    "vector_norm": ("linalg_vector_norm",),
    "vstack": ("cat",),
    "weight_norm": ("_weight_norm_interface",),
}
"""The functions that PyTorch runs as other operators, before any kernel is chosen."""


def plain_name(operator: Any) -> str:
    """`add`, from `aten::add.Tensor`, `torch.ops.aten.add` or `torch.add`."""
    text = operator if isinstance(operator, str) else getattr(operator, "__name__", "")
    return re.sub(r"^(torch\.)?(ops\.)?(aten(::|\.))?", "", text).partition(".")[0]


@cache
def table_names() -> frozenset[str]:
    return frozenset(op.overloadpacket.__name__ for op in table())


def excluded(only: Iterable[Any] | str | None, skip: Iterable[Any] | str | None) -> frozenset[str]:
    chosen = table_names() if only is None else _covered(only, "only")
    return table_names() - (chosen - _covered(() if skip is None else skip, "skip"))


def _covered(operators: Iterable[Any] | str, option: str) -> frozenset[str]:
    """A name covers the operator's in-place form, and what PyTorch runs it as."""
    is_many = isinstance(operators, Iterable) and not isinstance(operators, str)
    is_many = is_many and not hasattr(operators, "__name__")
    found: set[str] = set()
    for operator in operators if is_many else [operators]:
        name = plain_name(operator)
        if name not in THROUGH and not (name.isidentifier() and hasattr(torch.ops.aten, name)):
            advice = suggestion(name, sorted({*table_names(), *THROUGH}))
            raise ProgramError(f"{option}= names {operator!r}, which is not an operator; {advice}")
        forms = {each + form for each in (name, *THROUGH.get(name, ())) for form in ("", "_")}
        if forms.isdisjoint(table_names()) and _is_composite(name):
            warnings.warn(
                f"{option}={name!r} has no effect, since PyTorch runs it as other operators:"
                " name those that the log counts for it",
                stacklevel=1,
            )
        found |= forms
    return frozenset(found)


def _is_composite(name: str) -> bool:
    full, dispatcher = f"aten::{name}", torch._C
    is_known = dispatcher._dispatch_has_kernel(full)
    return is_known and dispatcher._dispatch_has_kernel_for_dispatch_key(full, _COMPOSITE)
