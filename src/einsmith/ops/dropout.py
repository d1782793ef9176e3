"""Dropout's mask as a hash of a seed and each element's position, so that only the seed is saved.

Philox would cost attention more than its products do. This is a Weyl sequence under the two rounds
of MurmurHash3's finaliser. Half of the seed starts the sequence, and half enters the first round.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from einsmith.ir.dtypes import BOOL, DType
from einsmith.ir.expr import Size
from einsmith.ops.array import Array, as_array, define, full, require

_WORD = DType.UINT32
_GOLDEN = 0x9E3779B9
_MULTIPLIERS = 0x85EBCA6B, 0xC2B2AE35


@dataclass(frozen=True)
class Dropout:
    seed: Array
    """Two integers of 32 random bits."""
    p: float

    def __post_init__(self) -> None:
        require(0 <= self.p <= 1, "it is not a probability")

    def kept(self, shape: Sequence[Size]) -> Array:
        if self.p == 1:
            return full(shape, False, BOOL)
        sizes = tuple(shape) or (1,)

        def element(*at: Array) -> Array:
            row = as_array(0)
            for index, size in zip(at[:-1], sizes[1:], strict=True):
                row = (row + index) * size
            words = (self.seed[0], self.seed[1], row, row // 2**32, at[-1] if at else as_array(0))
            kept: Array = is_kept(self.p, *(word.cast(_WORD) for word in words))
            return kept

        return define(shape, element)


def is_kept(p: float, first: Any, second: Any, low: Any, high: Any, column: Any) -> Any:
    """For arrays of uint32, ours or NumPy's: the halves of the seed and of a row's offset.

    The rounds see the sum of a row's part and a column's, so a tile pays one addition for it.
    """
    bits = (first + low * _GOLDEN) + column * _GOLDEN
    bits = (bits ^ (bits >> 16) ^ (second + high * _GOLDEN)) * _MULTIPLIERS[0]
    bits = (bits ^ (bits >> 13)) * _MULTIPLIERS[1]
    return bits >= min(round(p * 2**32), 2**32 - 1)


def survivor_scale(p: float) -> float:
    """What keeps the mean as it was."""
    return 1 / (1 - p) if p < 1 else 0.0
