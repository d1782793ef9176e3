"""The tuner's own copies of a program's tensors, with a guard band on each side."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from einsmith.backends.driver import Driver
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Tensor
from einsmith.ir.walk import hint
from einsmith.runtime.layout import ALIGNMENT

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

GUARD_BYTES = 4096
"""A page, so that rows start where they would in an array of the user's own."""


@dataclass(frozen=True)
class BufferLayout:
    """Where a tensor's elements lie in a flat store. Positions and lengths count elements."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    origin: int
    length: int

    @staticmethod
    def of(tensor: Tensor) -> BufferLayout:
        """With symbols at their hints, and no better aligned than the tensor promises."""
        shape, strides = tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.strides))
        reaches = [(n - 1) * step for n, step in zip(shape, strides, strict=True) if all(shape)]
        size = tensor.dtype.itemsize
        guard = GUARD_BYTES // size
        origin = guard + _round_up(-sum(min(reach, 0) for reach in reaches), guard)
        origin += max(tensor.alignment // size, 1) if tensor.alignment < ALIGNMENT else 0
        length = _round_up(origin + sum(max(reach, 0) for reach in reaches) + 1, guard) + guard
        return BufferLayout(tensor.dtype, shape, strides, origin, length)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.length * self.dtype.itemsize

    @property
    def bits(self) -> np.dtype[Any]:
        """The unsigned type that elements are compared in."""
        return np.dtype(f"u{self.dtype.itemsize}")

    def view(self, store: Array) -> Array:
        size = self.dtype.itemsize
        strides = [step * size for step in self.strides]
        bits = store.view(self.bits)
        tensor: Array = np.ndarray(self.shape, self.bits, bits.data, self.origin * size, strides)
        return tensor.view(self.dtype.numpy)

    def positions(self, points: Array) -> Array:
        return np.asarray(points @ np.array(self.strides, np.int64) + self.origin)

    def points(self, positions: Array) -> tuple[Array, Array]:
        """The index at each position, and whether an element lies there at all."""
        points = np.zeros((len(positions), len(self.shape)), np.int64)
        dims = [dim for dim, n in enumerate(self.shape) if n > 1 and self.strides[dim]]
        lowest = sum(min((self.shape[dim] - 1) * self.strides[dim], 0) for dim in dims)
        rest = positions - self.origin - lowest
        for dim in sorted(dims, key=lambda dim: -abs(self.strides[dim])):
            last, step = self.shape[dim] - 1, abs(self.strides[dim])
            steps = np.clip(rest // step, 0, last)
            rest = rest - steps * step
            points[:, dim] = steps if self.strides[dim] > 0 else last - steps
        return points, (rest == 0) & (self.count > 0)


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class RotatingBuffer:
    """Several stores of one layout on a device. Checks use the first; timings take them in turn."""

    def __init__(self, layout: BufferLayout, driver: Driver, copies: int) -> None:
        self.layout = layout
        self.copies = copies
        self.memory = driver.allocate(layout.bytes * copies)

    def address(self, copy: int) -> int:
        layout = self.layout
        return self.memory.address + copy * layout.bytes + layout.origin * layout.dtype.itemsize

    def write(self, store: Array, copies: int = 1) -> None:
        for copy in range(copies):
            self.memory.write(store.view(np.uint8), copy * self.layout.bytes)

    def read(self, start: int, count: int) -> Array:
        """Elements of the first store, as bits."""
        size = self.layout.dtype.itemsize
        return self.memory.read(start * size, count * size).view(self.layout.bits)
