"""Recurrences whose state mixes all of its elements at each step."""

from __future__ import annotations

import torch

import einsmith as es
from benchmarks.gallery.row import Calls, GalleryRow

_LSTM = """
zx[T, B, G, H] +=! x[T, B, D] * w[G, H, D]
zh[T, B, G, H] +=! h[T - 1, B, K].pad(0) * u[G, H, K]
z[T, B, G, H] = zx[T, B, G, H] + zh[T, B, G, H]
c[T, B, H] = sigmoid(z[T, B, 1, H]) * c[T - 1, B, H].pad(0) +
    sigmoid(z[T, B, 0, H]) * tanh(z[T, B, 2, H])
h[T, B, H] = sigmoid(z[T, B, 3, H]) * tanh(c[T, B, H])
"""
_VITERBI = "best[B, T, J] >=! best[B, T - 1, I].pad(0) + move[I, J] + emit[B, T, J]"


def _lstm(device: str, is_small: bool) -> Calls:
    length, batch, width = (5, 2, 8) if is_small else (256, 64, 512)
    dtype = torch.float16 if device == "cuda" else torch.float32
    peer = torch.nn.LSTM(width, width, bias=False).to(device, dtype).requires_grad_(False)
    w, u = (each.reshape(4, width, width).clone() for each in peer.parameters())
    x, op = torch.randn(length, batch, width, device=device, dtype=dtype), es.op(_LSTM)
    sizes = f"{length} steps, batch {batch}, width {width}, {str(dtype).removeprefix('torch.')}"
    return Calls(lambda: op(x, w, u), lambda: peer(x)[0], "`nn.LSTM`", sizes, tolerance=5e-3)


def _viterbi(device: str, is_small: bool) -> Calls:
    batch, length, states = (2, 5, 3) if is_small else (128, 1024, 64)
    move, op = torch.randn(states, states, device=device), es.op(_VITERBI)
    emit = torch.randn(batch, length, states, device=device)

    def loop() -> torch.Tensor:
        found = [torch.zeros_like(emit[:, 0])]
        for step in emit.unbind(1):
            found.append((found[-1][:, :, None] + move).amax(1) + step)
        return torch.stack(found[1:], 1)

    sizes = f"batch {batch}, {length:,} steps, {states} states"
    return Calls(lambda: op(move, emit), loop, "a loop in PyTorch", sizes)


ROWS = [GalleryRow("lstm", _lstm), GalleryRow("viterbi", _viterbi)]
