"""Arithmetic on counts of elements and of bytes."""

from __future__ import annotations

from collections.abc import Mapping

from einsmith.ir.expr import Tensor
from einsmith.ir.walk import evaluate_size


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def require_inside(offset: int, size: int, whole: int) -> None:
    if not 0 <= offset <= whole - size:
        raise ValueError(f"{size} bytes at {offset} do not fit in {whole}")


def byte_span(tensor: Tensor, sizes: Mapping[str, int]) -> tuple[int, int]:
    """The bytes that hold a tensor, as a range of offsets from its element at index zero."""
    shape = [evaluate_size(extent, sizes) for extent in tensor.shape]
    if 0 in shape:
        return 0, 0
    pairs = zip(shape, tensor.strides, strict=True)
    reaches = [(extent - 1) * evaluate_size(stride, sizes) for extent, stride in pairs]
    low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return low * tensor.dtype.itemsize, (high + 1) * tensor.dtype.itemsize
