"""Random numbers for operators, from Philox's bits.

Element `n` of a call takes the block whose counter is the call's offset and `n`, as thread `n` does
in ATen's CUDA kernels. The two therefore share a generator without ever sharing a block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from einsmith.ir.dtypes import FLOAT64, INT64, DType
from einsmith.ir.expr import Size, product
from einsmith.ir.philox import PAIR, philox
from einsmith.ops.array import Array, call, define
from einsmith.ops.builder import Builder
from einsmith.ops.generators import Generator
from einsmith.ops.views import reshape

DIGITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT32: 24, FLOAT64: 53}


def signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


@dataclass(frozen=True)
class Draw:
    """128 random bits for each element. Use a draw for one distribution only."""

    words: Sequence[Array]

    @staticmethod
    def of(b: Builder, shape: Sequence[Size], generator: Generator | None) -> Draw:
        """Each call of the program advances the generator, or else the builder's."""
        stream = (generator or b.generator).stream(b.device, b.index)
        block = None if stream.block is None else b.supplied(stream.block, int, "block")
        seed = b.supplied(stream.seed, int, "seed")
        return Draw.at(seed, b.number(0) if block is None else block, shape)

    @staticmethod
    def at(seed: Array, block: Array, shape: Sequence[Size]) -> Draw:
        """A function of two 64-bit scalars."""
        return Draw(
            philox(seed, block, reshape(define([product(tuple(shape))], lambda n: n), shape))
        )

    def _pair(self, first: int = 0) -> Array:
        return self.words[first].cast(PAIR) << 32 | self.words[first + 1].cast(PAIR)

    def _fraction(self, digits: int, dtype: DType, first: int) -> Array:
        bits, width = (self._pair(first), 64) if digits > 32 else (self.words[first], 32)
        return (bits >> (width - digits)).cast(dtype.computed) * 2.0**-digits

    def unit(self, dtype: DType, first: int = 0) -> Array:
        """From 0, and under 1 even when rounded to `dtype`."""
        return self._fraction(DIGITS[dtype], dtype, first)

    def open_unit(self, dtype: DType) -> Array:
        """Strictly between 0 and 1. It is finer near 0, where a logarithm makes the tail."""
        width = 64 if dtype is FLOAT64 else 32
        fraction = self._fraction(width, dtype, 0) + 2.0 ** -(width + 1)
        return call("min", fraction, 1 - 2.0 ** -DIGITS[dtype.computed])

    def exponential(self, dtype: DType) -> Array:
        return -call("log", self.open_unit(dtype))

    def normal(self, dtype: DType) -> Array:
        angle = self.unit(dtype.computed, 2) * (2 * math.pi)
        return call("sqrt", self.exponential(dtype) * 2) * call("cos", angle)

    def integer(self, low: Array, count: Array | None) -> Array:
        """`count` is taken as unsigned. None stands for 2**64."""
        offset = self._pair() if count is None else self._pair() % count.cast(PAIR)
        return offset.cast(INT64) + low
