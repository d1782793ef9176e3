"""Attention and rotary embeddings by their formulas, in float64."""

import math

import torch


def attend(q, k, v, left=-1, right=-1, cap=0, slopes=None, *, scale=None, empty=0, sinks=None):
    """One sequence of (tokens, heads, width)."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * (scale or q.shape[2] ** -0.5)
    scores = (scores / cap).tanh() * cap if cap else scores
    behind = (torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))).to(q.device)
    scores = scores if slopes is None else scores - slopes[:, None, None] * behind.abs()
    hidden = (behind > left) & (left >= 0) | (-behind > right) & (right >= 0)
    scores = scores.masked_fill(hidden, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    result = torch.einsum("hij,jhd->ihd", (scores.softmax(-1) * ~is_empty)[..., : len(k)], v)
    return result.to(q.dtype), scores.logsumexp(-1).masked_fill(is_empty[..., 0], empty).float()


def rotate(x, angles, interleaved, start=0):
    """`angles` are (..., pairs), for `x` of (..., heads, width). Other features stay."""
    stop = start + 2 * angles.shape[-1]
    part = x[..., start:stop].double()
    pair = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    y = torch.view_as_real(torch.complex(*pair) * (1j * angles.double()).exp()[..., None, :])
    turned = (y if interleaved else y.mT).flatten(-2).to(x.dtype)
    return torch.cat([x[..., :start], turned, x[..., stop:]], -1)
