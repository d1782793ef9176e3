"""Gated activations, norms with a residual, and rotary embeddings."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from einsmith.api.op import Op, op
from einsmith.api.pytorch import records_gradients
from einsmith.errors import ProgramError, ShapeError
from einsmith.ops.array import Array, call, require
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.activations import gelu, silu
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


def halves(x: Tensor) -> tuple[Tensor, Tensor]:
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ShapeError(f"a tensor has the shape {tuple(x.shape)}, and so no halves")
    first, second = x.tensor_split(2, -1)
    return first, second


def _gated(program: Op, x: Tensor, y: Tensor | None) -> Tensor:
    if y is None:
        x, y = halves(x)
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


def _gate(b: Builder, out: Array, x: Array, y: Array, kind: str) -> Array:
    require(x.dtype.is_float and out.dtype.is_float, "it takes floats")
    return (silu(x) if kind == "silu" else gelu(x, kind)) * y


_write_gated = EagerOp(_gate, written=[0])


@inference(writes=("out",))
def _gate_into(out: Tensor, x: Tensor, y: Tensor, kind: str) -> None:
    _write_gated(out, x, y, kind)


def gate_into(out: Tensor, kind: str, x: Tensor, y: Tensor) -> None:
    """`kind` is "silu", or an `approximate` of `gelu`."""
    if records_gradients((out, x, y)):  # autograd would not see the kernel's writes
        out.copy_(_gated(_SILU if kind == "silu" else _GELUS[kind], x, y))
    else:
        _gate_into(out, x, y, kind)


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


@inference(writes=("out",))
def _rms_norm_into(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    require(x.is_floating_point() and out.is_floating_point(), "it takes floats")
    _normalize(out, x, weight, eps)


def rms_norm_into(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    _normalized_rank(weight.shape, x, out)
    if records_gradients((out, x, weight)):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        out.copy_(torch.rms_norm(wide, weight.shape, eps=eps) * weight)
    else:
        _rms_norm_into(out, x, weight, float(eps))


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
        rms_norm_into(x, total, weight, eps)
    else:
        _fused_add_rms_norm(x, residual, weight, float(eps))
    return x, residual


def _rotation(interleaved: bool, has_positions: bool, inverse: bool) -> Op:
    pair, other = ("F, S", "F, 1 - S") if interleaved else ("S, F", "1 - S, F")
    sign = "1 - 2 * S" if inverse else "2 * S - 1"
    row = "positions[B, T]" if has_positions else "T"
    return op(
        f"""
        turned[B, T, H, {pair}] = x[B, T, H, {other}] * ({sign}) where S in 2
        y[B, T, H, {pair}] = (
            x[B, T, H, {pair}] * cos[{row}, F] + turned[B, T, H, {pair}] * sin[{row}, F]
        ).cast(x.dtype)
        """,
        inputs=("x", "cos", "sin", *["positions"] * has_positions),
    )


_ROTATIONS = {flags: _rotation(*flags) for flags in itertools.product((False, True), repeat=3)}


def rotated(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    inverse: bool = False,
) -> Tensor:
    """One tensor of `apply_rotary_pos_emb`. The `inverse` turns the other way."""
    if not (cos.ndim == 2 and cos.shape == sin.shape and x.shape[-1] == 2 * cos.shape[1]):
        shapes = [tuple(each.shape) for each in (x, cos, sin)]
        raise ShapeError(f"a tensor, cos and sin have the shapes {shapes}, which do not fit")
    tokens, half = (math.prod(x.shape[:-3]), x.shape[-3]), cos.shape[1]
    if positions is None:
        if len(cos) < tokens[1]:
            raise ShapeError(f"cos and sin hold {len(cos)} positions, for {tokens[1]} tokens")
        tables = [cos[: tokens[1]], sin[: tokens[1]]]
    elif positions.shape == x.shape[:-2]:
        tables = [cos, sin, positions.reshape(tokens)]
    else:
        raise ShapeError(f"the positions need the shape {tuple(x.shape[:-2])}, one for each token")
    rotation = _ROTATIONS[bool(interleaved), positions is not None, bool(inverse)]
    pair = (half, 2) if interleaved else (2, half)
    result: Tensor = rotation(x.reshape(*tokens, x.shape[-2], *pair), *tables)
    return result.view(x.shape)


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    rotary_interleaved: bool = False,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """Turns each pair of features by its position's angle.

    `q` and `k` are (..., tokens, heads, width), `cos` and `sin` are (positions, width / 2), and
    `position_ids` is (..., tokens). A pair is half the width apart, or else interleaved.
    """
    if min(q.ndim, k.ndim) < 3 or q.shape[:-2] != k.shape[:-2]:
        raise ShapeError(f"q and k have the shapes {q.shape} and {k.shape}, which do not fit")
    new_q, new_k = (rotated(x, cos, sin, position_ids, rotary_interleaved) for x in (q, k))
    return (q.copy_(new_q), k.copy_(new_k)) if inplace else (new_q, new_k)
