"""Recurrences whose state stays on the chip."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import scipy.signal
import torch

import einsmith as es
from benchmarks.gallery.row import Calls, GalleryRow

_GATED = "h[B, T, D] = exp(g[B, T, D]) * h[B, T - 1, D].pad(0) + x[B, T, D]"
_FILTER = "y[T] = x[T] + 0.9 * y[T - 1].pad(0)"
_MAMBA = """
h[B, T, D, N] = exp(dt[B, T, D] * a[D, N]) * h[B, T - 1, D, N].pad(0) +
    dt[B, T, D] * u[B, T, D] * b[B, T, N]
s[B, T, D] +=! h[B, T, D, N] * c[B, T, N]
y[B, T, D] = (s[B, T, D] + skip[D] * u[B, T, D]) * silu(z[B, T, D])
"""
_DELTA_RULE = """
seen[B, T, H, V] +=! k[B, T, H, K] * s[B, T - 1, H, K, V].pad(0)
s[B, T, H, K, V] = s[B, T - 1, H, K, V].pad(0) +
    beta[B, T, H] * k[B, T, H, K] * (v[B, T, H, V] - seen[B, T, H, V])
o[B, T, H, V] +=! q[B, T, H, K] * s[B, T, H, K, V]
"""
_LOOP = "a loop in PyTorch"
_Sizes = tuple[int, ...]


def _sizes(device: str, is_small: bool, small: _Sizes, cpu: _Sizes, gpu: _Sizes) -> _Sizes:
    return small if is_small else gpu if device == "cuda" else cpu


def _maker(device: str) -> tuple[Callable[..., torch.Tensor], str]:
    name = "bfloat16" if device == "cuda" else "float32"
    return partial(torch.randn, device=device, dtype=getattr(torch, name)), name


def _gated(device: str, is_small: bool) -> Calls:
    shape = _sizes(device, is_small, (2, 5, 3), (8, 1024, 1024), (8, 4096, 4096))
    (randn, dtype), op = _maker(device), es.op(_GATED)
    g, x = -randn(shape).abs(), randn(shape)
    sizes = f"{list(shape)}, {dtype}"
    if device == "cuda":
        from fla.ops.hgrn import fused_recurrent_hgrn

        name = "`fla`'s `fused_recurrent_hgrn`"
        return Calls(lambda: op(g, x), lambda: fused_recurrent_hgrn(x, g)[0], name, sizes, 1e-2)

    def loop() -> torch.Tensor:
        found = [torch.zeros_like(x[:, 0])]
        for gate, step in zip(g.exp().unbind(1), x.unbind(1), strict=True):
            found.append(torch.addcmul(step, gate, found[-1]))
        return torch.stack(found[1:], 1)

    return Calls(lambda: op(g, x), loop, _LOOP, sizes)


def _filter(_: str, is_small: bool) -> Calls:
    x, op = torch.randn(50 if is_small else 10**7).numpy(), es.op(_FILTER)
    above, below = (torch.tensor(each).numpy() for each in ([1.0], [1.0, -0.9]))
    peer = partial(scipy.signal.lfilter, above, below, x)
    return Calls(lambda: op(x), peer, "SciPy's `lfilter`", f"{len(x):,} steps, float32")


def _mamba(device: str, is_small: bool) -> Calls:
    batch, length, width = _sizes(device, is_small, (2, 5, 3), (2, 512, 1024), (8, 2048, 2048))
    (randn, dtype), op, states = _maker(device), es.op(_MAMBA), 16
    (dt, u, z), (b, c) = randn(3, batch, length, width), randn(2, batch, length, states)
    dt, a, skip = dt.abs() / 10, -randn(width, states).float().abs(), randn(width).float()

    def loop() -> torch.Tensor:
        h, found = torch.zeros(batch, width, states, device=device), []
        for t in range(length):
            step = dt[:, t, :, None].float()
            h = (step * a).exp() * h + step * u[:, t, :, None] * b[:, t, None]
            found.append((h * c[:, t, None]).sum(2))
        return torch.mul(torch.stack(found, 1) + skip * u, torch.nn.functional.silu(z.float()))

    sizes = f"batch {batch}, {length:,} steps, width {width:,}, {states} states, {dtype}"
    return Calls(lambda: op(dt=dt, a=a, u=u, b=b, c=c, skip=skip, z=z), loop, _LOOP, sizes, 1e-2)


def _delta_rule(device: str, is_small: bool) -> Calls:
    shape = _sizes(device, is_small, (2, 5, 2, 3), (2, 512, 4, 64), (4, 2048, 16, 128))
    (randn, dtype), op = _maker(device), es.op(_DELTA_RULE)
    (q, k, v), beta = randn(3, *shape), randn(shape[:3]).sigmoid()
    k = torch.nn.functional.normalize(k, dim=3)
    ours = partial(op, k=k, beta=beta, v=v, q=q)
    sizes = "batch {}, {:,} steps, {} heads of {}, {}".format(*shape, dtype)
    if device == "cuda":
        from fla.ops.delta_rule import fused_recurrent_delta_rule

        peer = partial(fused_recurrent_delta_rule, q, k, v, beta, scale=1.0)
        return Calls(ours, lambda: peer()[0], "`fla`'s `fused_recurrent_delta_rule`", sizes, 1e-2)

    def loop() -> torch.Tensor:
        s, found = torch.zeros(shape[0], *shape[2:], shape[3]), []
        for t in range(shape[1]):
            error = v[:, t, :, None] - k[:, t, :, None] @ s
            s = s + k[:, t, :, :, None] @ (beta[:, t, :, None, None] * error)
            found.append((q[:, t, :, None] @ s)[:, :, 0])
        return torch.stack(found, 1)

    return Calls(ours, loop, _LOOP, sizes)


ROWS = [
    GalleryRow("gated_scan", _gated),
    GalleryRow("long_filter", _filter, ("cpu",)),
    GalleryRow("selective_scan", _mamba),
    GalleryRow("delta_rule", _delta_rule),
]
