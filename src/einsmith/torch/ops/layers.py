"""Gated activations, norms with a residual, and rotary embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from einsmith.api.op import Op, op
from einsmith.api.pytorch import records_gradients
from einsmith.errors import ProgramError, ShapeError
from einsmith.ops.array import Array, call, require
from einsmith.ops.builder import Builder
from einsmith.ops.types import widened
from einsmith.torch.eager_ops.eager_op import EagerOp
from einsmith.torch.ops.inference import inference

_SILU = op("z[R, C] = x[R, C] * sigmoid(x[R, C]) * y[R, C]")
_GELUS = {
    "none": op("z[R, C] = 0.5 * x[R, C] * (1 + erf(x[R, C] * sqrt(0.5))) * y[R, C]"),
    "tanh": op(
        "z[R, C] = x[R, C] * sigmoid((x[R, C] + 0.044715 * x[R, C] ** 3) * sqrt(8 / pi)) * y[R, C]"
    ),
}
_SKIP_LAYER_NORM = op(
    """
    s[R, C] = const(0, 'float32') + x[R, C] + residual[R, C]
    mean[R] +=! s[R, C] / C.val()
    variance[R] +=! (s[R, C] - mean[R]) ** 2 / C.val()
    y[R, C] = ((s[R, C] - mean[R]) * rsqrt(variance[R] + eps) * weight[C] + bias[C]).cast(x.dtype)
    """
)


def _rows(x: Tensor, rank: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:]))


def _gated(program: Op, x: Tensor, y: Tensor | None) -> Tensor:
    if y is None:
        if x.ndim == 0 or x.shape[-1] % 2:
            raise ShapeError(f"x has the shape {tuple(x.shape)}, and so no halves to multiply")
        x, y = x.tensor_split(2, -1)
    elif x.shape != y.shape:
        try:
            x, y = torch.broadcast_tensors(x, y)  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            raise ShapeError(f"x and y do not broadcast: {error}") from None
    result: Tensor = program(_rows(x), _rows(y))
    return result.view(x.shape)


def silu_and_mul(x: Tensor, y: Tensor | None = None) -> Tensor:
    """`silu(x) * y`. Without `y`, the two are the halves of the last dimension of `x`."""
    return _gated(_SILU, x, y)


def gelu_and_mul(x: Tensor, y: Tensor | None = None, approximate: str = "none") -> Tensor:
    """`gelu(x) * y`. Without `y`, the two are the halves of the last dimension of `x`."""
    if approximate not in _GELUS:
        raise ProgramError(f"approximate is 'none' or 'tanh', not {approximate!r}")
    return _gated(_GELUS[approximate], x, y)


def _normalized_rank(shape: int | Sequence[int], x: Tensor, residual: Tensor, *own: Tensor) -> int:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    shapes = [tuple(each.shape) for each in (x, residual, *own)]
    tails = [shapes[0][-len(shape) :], *shapes[2:]]
    if not shape or shapes[0] != shapes[1] or any(tail != shape for tail in tails):
        raise ShapeError(f"tensors of the shapes {shapes} cannot be normalized over {shape}")
    return len(shape)


def skip_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-5,
) -> Tensor:
    """`layer_norm(x + residual)`."""
    rank = _normalized_rank(normalized_shape, x, residual, weight, bias)
    rows = _rows(x, rank), _rows(residual, rank)
    result: Tensor = _SKIP_LAYER_NORM(*rows, float(eps), weight.reshape(-1), bias.reshape(-1))
    return result.view(x.shape)


def _rms_norm(b: Builder, out: Array, x: Array, weight: Array, eps: Array) -> Array:
    x = widened(x)
    square = b.mean(x * x, range(-weight.ndim, 0), keepdim=True)
    return x * call("rsqrt", square + eps) * weight


_accumulate = EagerOp(lambda b, total, x: total + x, written=[0])
_normalize = EagerOp(_rms_norm, symbolic=[3], written=[0])


@inference(writes=("x", "residual"))
def _fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    require(x.is_floating_point() and residual.is_floating_point(), "it takes floats")
    require(not x.numel() or x.data_ptr() != residual.data_ptr(), "x and residual are one tensor")
    _accumulate(residual, x)
    _normalize(x, residual, weight, eps)


def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """In place: `residual += x`, and then `x = rms_norm(residual)`. It returns the two."""
    _normalized_rank(normalized_shape, x, residual, weight)
    if records_gradients((x, residual, weight)):  # autograd would not see the kernels' writes
        total = residual + x
        residual.copy_(total)
        wide = total.to(torch.promote_types(total.dtype, torch.float32))
        x.copy_(torch.rms_norm(wide, weight.shape, eps=eps) * weight)
    else:
        _fused_add_rms_norm(x, residual, weight, float(eps))
    return x, residual


def _rotation(interleaved: bool, has_positions: bool) -> Op:
    pair, other = ("F, S", "F, 1 - S") if interleaved else ("S, F", "1 - S, F")
    row = "positions[B, T]" if has_positions else "T"
    return op(
        f"""
        turned[B, T, H, {pair}] = x[B, T, H, {other}] * (2 * S - 1) where S in 2
        y[B, T, H, {pair}] = (
            x[B, T, H, {pair}] * cos[{row}, F] + turned[B, T, H, {pair}] * sin[{row}, F]
        ).cast(x.dtype)
        """,
        inputs=("x", "cos", "sin", *["positions"] * has_positions),
    )


_ROTATIONS = {(a, b): _rotation(a, b) for a in (False, True) for b in (False, True)}


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    rotary_interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """Turns each pair of features by its position's angle.

    `q` and `k` are (..., tokens, heads, width), `cos` and `sin` are (positions, width / 2), and
    `position_ids` is (..., tokens). A pair is half the width apart, or else interleaved.
    """
    shapes = [tuple(each.shape) for each in (q, k, cos, sin)]
    fits = min(q.ndim, k.ndim) > 2 and q.shape[:-2] == k.shape[:-2] and cos.ndim == 2
    if not (fits and cos.shape == sin.shape and q.shape[-1] == k.shape[-1] == 2 * cos.shape[1]):
        raise ShapeError(f"q, k, cos and sin have the shapes {shapes}, which do not fit each other")
    tokens, half = (math.prod(q.shape[:-3]), q.shape[-3]), cos.shape[1]
    if position_ids is None:
        if len(cos) < tokens[1]:
            raise ShapeError(f"cos and sin hold {len(cos)} positions, for {tokens[1]} tokens")
        tables = [cos[: tokens[1]], sin[: tokens[1]]]
    elif position_ids.shape == q.shape[:-2]:
        tables = [cos, sin, position_ids.reshape(tokens)]
    else:
        raise ShapeError(f"position_ids needs the shape {tuple(q.shape[:-2])}, one for each token")
    rotation = _ROTATIONS[bool(rotary_interleaved), position_ids is not None]
    pair = (half, 2) if rotary_interleaved else (2, half)
    q, k = (rotation(x.reshape(*tokens, x.shape[-2], *pair), *tables).view(x.shape) for x in (q, k))
    return q, k
