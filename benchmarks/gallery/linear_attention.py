"""Linear attention and Mamba-2. On a GPU their peer is flash-linear-attention (`fla-core`)."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.nn import functional

import einsmith as es
from benchmarks.gallery.row import Calls, GalleryRow

_ATTENTION = """
s[B, T, H, K, V] = exp(GATE) * s[B, T - 1, H, K, V].pad(0) + k[B, T, H, K] * v[B, T, H, V]
o[B, T, H, V] +=! q[B, T, H, K] * s[B, T, H, K, V] * scale
"""
_MAMBA2 = """
s[B, T, H, P, N] = exp(dt[B, T, H] * a[H]) * s[B, T - 1, H, P, N].pad(0) +
    dt[B, T, H] * x[B, T, H, P] * b[B, T, N]
z[B, T, H, P] +=! c[B, T, N] * s[B, T, H, P, N]
y[B, T, H, P] = z[B, T, H, P] + d[H] * x[B, T, H, P]
"""
_CHUNK = 64


def _in_chunks(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor | None = None,
    g_gamma: torch.Tensor | None = None,
    scale: float = 1,
) -> tuple[torch.Tensor]:
    """The chunked form in PyTorch, with the arguments of `chunk_simple_gla`."""
    gates = g_gamma.expand(q.shape[:3]) if g_gamma is not None else g
    assert gates is not None
    q, k, v, sums = (torch.unflatten(x.transpose(1, 2), 2, (-1, _CHUNK)) for x in (q, k, v, gates))
    sums = sums.cumsum(-1)[..., None]
    within = (q @ k.mT * (sums - sums.mT).tril().exp()).tril() @ v
    added = (k * (sums[..., -1:, :] - sums).exp()).mT @ v
    states = [torch.zeros_like(added[:, :, 0])]
    for at in range(added.shape[2] - 1):
        states.append(states[-1] * sums[:, :, at, -1:].exp() + added[:, :, at])
    whole = within + sums.exp() * (q @ torch.stack(states, 2))
    return (whole.flatten(2, 3).transpose(1, 2) * scale,)


def _peer(device: str) -> tuple[Callable[..., Any], str]:
    if device == "cuda":
        return import_module("fla.ops.simple_gla").chunk_simple_gla, "`fla`'s `chunk_simple_gla`"
    return _in_chunks, "chunks in PyTorch"


def _sizes(device: str, is_small: bool) -> tuple[tuple[int, int, int], torch.dtype]:
    if device == "cuda":
        return (4, 8192, 16), torch.bfloat16
    return (1, 2 * _CHUNK, 2) if is_small else (1, 8192, 8), torch.float32


def _attention(has_backward: bool, device: str, is_small: bool) -> Calls:
    """With its backward pass the decay is constant: on Hopper, `fla` refuses a gate's gradient
    under Triton 3.4 to 3.7.0."""
    (rows, dtype), width = _sizes(device, is_small), 16 if is_small else 128
    q, k, v, seed = (torch.randn(*rows, width, device=device, dtype=dtype) for _ in range(4))
    g = functional.logsigmoid(torch.randn(rows[2:] if has_backward else rows, device=device) + 3)
    g, scale, (chunked, name) = g.to(dtype), width**-0.5, _peer(device)
    op = es.op(_ATTENTION.replace("GATE", "g[H]" if has_backward else "g[B, T, H]"))
    gate = {"g_gamma" if has_backward else "g": g.float()}
    leaves = [each.requires_grad_(has_backward) for each in (q, k, v)]

    def finished(o: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (o, *torch.autograd.grad(o, leaves, seed)) if has_backward else (o,)

    sizes = f"batch {rows[0]}, {rows[1]:,} steps, {rows[2]} heads of {width}"
    return Calls(
        lambda: finished(op(q=q, k=k, v=v, g=g, scale=scale)),
        lambda: finished(chunked(q, k, v, scale=scale, **gate)[0]),
        name,
        f"{sizes}, {str(dtype).removeprefix('torch.')}",
        tolerance=1e-2 if device == "cuda" else 1e-4,
    )


def _mamba2(device: str, is_small: bool) -> Calls:
    (batch, length, heads), dtype = _sizes(device, is_small)
    heads, width, depth = (heads, 8, 16) if is_small else (2 * heads, 64, 128)
    random = partial(torch.randn, device=device, dtype=dtype)
    x, b, c = random(batch, length, heads, width), *random(2, batch, length, depth)
    dt, a, d = functional.softplus(random(batch, length, heads) - 3), *-random(2, heads).exp()
    op, (chunked, name) = es.op(_MAMBA2), _peer(device)

    def peer() -> torch.Tensor:
        q, k = (each[:, :, None].expand(-1, -1, heads, -1) for each in (c, b))
        z = chunked(q, k, x * dt[..., None], g=dt.float() * a, scale=1)[0]
        return torch.addcmul(z, d[:, None], x)

    sizes = f"batch {batch}, {length:,} steps, {heads} heads of {width}, state {depth}"
    return Calls(
        lambda: op(dt=dt, a=a, x=x, b=b, c=c, d=d),
        peer,
        name,
        f"{sizes}, {str(dtype).removeprefix('torch.')}",
        tolerance=1e-2 if device == "cuda" else 1e-4,
    )


ROWS = [
    GalleryRow("gated_linear_attention", partial(_attention, False)),
    GalleryRow("linear_attention_backward", partial(_attention, True)),
    GalleryRow("mamba2", _mamba2),
]
