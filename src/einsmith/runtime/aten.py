"""The vendor library's operators. Each fills `out`, or returns a tensor of its own in its place."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from einsmith.runtime.locks import Lock

_SWITCH = Lock()
"""PyTorch keeps the precision of products in one setting for all threads."""


def _float32_products(sample: Tensor, tf32: bool) -> AbstractContextManager[None]:
    """The program decides how exact float32 is, whatever PyTorch has been told."""
    if sample.dtype != torch.float32:
        return nullcontext()
    if sample.is_cuda:
        return _held(torch.backends.cuda.matmul, "tf32" if tf32 else "ieee")
    backend: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _SWITCH:
        is_exact = _precision(backend) == "ieee"
    # No call of ours makes the CPU's products rougher, so exact ones can run side by side.
    return nullcontext() if is_exact else _held(backend, "ieee")


def _precision(backend: Any) -> str:
    setting: str = backend.fp32_precision
    return "ieee" if setting == "none" else setting


@contextmanager
def _held(backend: Any, wanted: str) -> Iterator[None]:
    with _SWITCH:
        if _precision(backend) == wanted:
            yield
            return
        before, backend.fp32_precision = backend.fp32_precision, wanted
        try:
            yield
        finally:
            backend.fp32_precision = before


def _product(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    tf32: bool,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> None:
    multiply, multiply_add = (torch.mm, torch.addmm) if a.ndim == 2 else (torch.bmm, torch.baddbmm)
    with _float32_products(a, tf32):
        if alpha == 0 or beta == 0:  # the library would skip that term, and lose its NaNs
            multiply(a, b, out=out).mul_(alpha)
            if bias is not None:
                out.add_(bias * beta)
        elif bias is not None:
            multiply_add(bias, a, b, alpha=alpha, beta=beta, out=out)
        elif alpha != 1:
            multiply_add(out, a, b, alpha=alpha, beta=0, out=out)
        else:
            multiply(a, b, out=out)


def _int_mm(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch._int_mm(a, b, out=out)


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    if scale_a is None or scale_b is None:
        one = torch.ones((1, 1), dtype=torch.float32, device=a.device)
        scale_a, scale_b = (one if each is None else each for each in (scale_a, scale_b))
    torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=out.dtype, out=out)


def _convolution(
    x: Tensor,
    w: Tensor,
    out: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    output_padding: list[int],
    transposed: bool,
    groups: int,
    tf32: bool,
    bias: Tensor | None = None,
) -> Tensor:
    geometry = stride, padding, dilation, transposed, output_padding, groups
    # The flags: let cuDNN time its algorithms, and keep to those that repeat their bits.
    result = torch._convolution(x, w, bias, *geometry, True, True, True, tf32)
    return result if result.shape == out.shape else result[tuple(map(slice, out.shape))]


def _attention(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, is_causal: bool, tf32: bool
) -> Tensor:
    with _float32_products(q, tf32):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )


OPERATORS: dict[str, Callable[..., Tensor | None]] = {
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm"), _product),
    "_int_mm": _int_mm,
    "_scaled_mm": _scaled_mm,
    "convolution": _convolution,
    "scaled_dot_product_attention": _attention,
}
