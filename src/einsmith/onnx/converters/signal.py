"""Fourier transforms, as products with a table of roots of unity, and the mel filter bank."""

from __future__ import annotations

from typing import Any

import numpy as np

from einsmith.ir.dtypes import FLOAT32, FLOAT64
from einsmith.ir.expr import Size
from einsmith.onnx.context import NodeContext, axis_of
from einsmith.onnx.converters.shapes import divided
from einsmith.onnx.elements import element_of
from einsmith.onnx.limits import within
from einsmith.onnx.registry import converts, operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, define, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.windows import summed

MAX_LENGTH = 2**15
"""The work grows with its square."""
MAX_FILTER_BANK = 2**24


@operator
def dft(b: Builder, x: Array, roots: Array, count: int, inverse: bool, is_real: bool) -> Array:
    """Of x[..., position, part]. `roots[m]` is the cosine and the sine of `m / length` turns.

    With `is_real`, `x` is half of a spectrum, whose inner terms count twice.
    """
    *batch, terms, parts = x.shape
    length, sign = roots.shape[0], 1 if inverse else -1

    def factor(k: Array, out: Array, j: Array, part: Array) -> Array:
        turn = k * j % length
        own = where(out == part, roots[turn, 0], roots[turn, 1] * ((out - part) * sign))
        own = where((j == 0) | (2 * j == length), own, 2 * own) if is_real else own
        return own / length if inverse else own

    matrix = b.stored(define((count, 1 if is_real else 2, terms, parts), factor))

    def term(*at: Array) -> Array:
        return x[*at[:-4], *at[-2:]].cast(roots.dtype) * matrix[at[-4:]]

    return summed(b, (*batch, *matrix.shape[:2]), (terms, parts), term).cast(x.dtype)


def _transform(c: NodeContext, x: OnnxTensor, length: int, inverse: bool, onesided: bool) -> Any:
    require(length > 0 and c.fixed(x.shape[-1]) in (1, 2), "it takes real or complex signals")
    within(length, MAX_LENGTH, "the length of a Fourier transform")
    angles, half = np.arange(length) * (2 * np.pi / length), length // 2 + 1
    roots = np.stack([np.cos(angles), np.sin(angles)], 1)
    roots[abs(roots) < 1e-15] = 0
    table = OnnxTensor.of(roots.astype((FLOAT64 if x.dtype is FLOAT64 else FLOAT32).numpy))
    terms = c.clamped(x.shape[-2], 0, half if inverse and onesided else length)
    count = half if onesided and not inverse else length
    return c.call(
        dft, c.narrow(x, x.ndim - 2, 0, terms), table, count, inverse, inverse and onesided
    )


@converts("DFT")
def fourier_transform(
    c: NodeContext,
    x: OnnxTensor,
    length: OnnxTensor | None = None,
    axis: OnnxTensor | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Any:
    dim = axis_of(c.fixed(c.size(axis)) if axis else -2, x.ndim)
    require(dim < x.ndim - 1, "its axis is that of the real and the imaginary part")
    require(onesided or not inverse, "inverse=1 is not supported without onesided=1")
    usual = 2 * (x.shape[dim] - 1) if inverse and onesided else x.shape[dim]
    size = c.fixed(c.size(length) if length else usual)
    return c.move(_transform(c, c.move(x, dim, -2), size, bool(inverse), bool(onesided)), -2, dim)


@operator
def frames(
    b: Builder, x: Array, window: Array | None, count: Size, step: int, length: int
) -> Array:
    def element(n: Array, frame: Array, j: Array, part: Array) -> Array:
        value = x[n, frame * step + j, part]
        return value if window is None else value * window[j]

    return define((x.shape[0], count, length, x.shape[2]), element)


@converts("STFT")
def short_time_transform(
    c: NodeContext,
    x: OnnxTensor,
    frame_step: OnnxTensor,
    window: OnnxTensor | None = None,
    frame_length: OnnxTensor | None = None,
    *,
    onesided: int,
) -> Any:
    x = c.unsqueeze(x, 2) if x.ndim == 2 else x
    require(x.ndim == 3, "it takes a batch of signals")
    require(not window or window.ndim == 1, "its window is not a vector")
    usual = window.shape[0] if window else x.shape[1]
    step, length = (
        c.fixed(c.size(frame_step)),
        c.fixed(c.size(frame_length) if frame_length else usual),
    )
    require(not window or c.same_shape(window.shape, [length]), "its window is not a frame long")
    require(step > 0 and c.holds("le", length, x.shape[1]), "its frames do not fit its signal")
    cut = c.call(frames, x, window, divided(x.shape[1] - length, step) + 1, step, length)
    return _transform(c, cut, length, False, bool(onesided))


@converts("MelWeightMatrix")
def mel_weight_matrix(c: NodeContext, *inputs: OnnxTensor, output_datatype: int) -> OnnxTensor:
    """A constant: its inputs are numbers that a model fixes."""
    count, length, rate = (c.fixed(c.size(x)) for x in inputs[:3])
    require(min(count, length, rate) > 0, "a size is not positive")
    within(count * (length // 2 + 1), MAX_FILTER_BANK, "the size of a filter bank")
    low, high = (np.log1p(c.real(x) / 700) for x in inputs[3:])
    hertz = 700 * np.expm1(low + np.arange(count + 2) * (high - low) / (count + 2))
    edges, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    rising, falling = (
        (bins - left) / np.maximum(peak - left, 1),
        (right - bins) / np.maximum(right - peak, 1),
    )
    weights = np.where(bins == peak, 1, np.maximum(np.where(bins < peak, rising, falling), 0))
    return OnnxTensor.of(weights.astype(element_of(output_datatype).dtype.numpy))
