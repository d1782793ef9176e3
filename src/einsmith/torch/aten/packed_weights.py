"""Products with int4 weights, whose packed layouts depend on the build of PyTorch or on a library.

Each layout is an index map from a weight's row `n` and depth `k` to its four bits.
"""

from __future__ import annotations

import platform
from collections.abc import Callable
from typing import Any

import torch

from einsmith.ir.dtypes import INT32, DType
from einsmith.ir.expr import Size
from einsmith.ir.walk import hint
from einsmith.ops.array import Array, require, same, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.quantised import int4_mm
from einsmith.ops.views import reshape, select
from einsmith.torch.aten.table import decomposes

_MIDDLE = 8
"""ATen stores a level from -8 to 7 with this added."""
_FEW_ROWS = 4
_INTERLEAVED_ROWS = {"AVX512": 64, "AVX2": 32}


def _nibble(word: Array, place: Array) -> Array:
    return word.to(INT32) >> (place * 4).cast(INT32) & 15


def _paired(pairs: Array, width: Size) -> tuple[Array, Array]:
    """The scales and the zeros, which ATen keeps side by side."""
    fits = pairs.ndim == 3 and same(pairs.shape[1], width) and same(pairs.shape[2], 2)
    require(fits, "its scales and zeros are not pairs for each row")
    return select(pairs, 2, 0), select(pairs, 2, 1)


@decomposes("_weight_int4pack_mm")
def tile_packed_mm(b: Builder, x: Array, words: Array, group: int, pairs: Array) -> Array:
    """The words are in the order of `mma.m16n8k16`'s right operand.

    A tile has 8 rows, with 4 lanes to each. Of every 32 terms a lane's word holds 4 pairs, 8 apart:
    their first terms in its low half, and their second ones in its high half.
    """
    require(not torch.version.hip, "ROCm packs for other matrix instructions")
    require(words.ndim == 4 and same(words.shape[2], 32), "its weights are not packed in tiles")
    run = 8 * hint(words.shape[3])
    b.holds("eq", 8 * words.shape[3], run)  # the layout is fixed, though other sizes may vary
    deep = 4 * run
    require(same(x.shape[-1], words.shape[1] * deep), "the inner sizes differ")

    def level(n: Array, k: Array) -> Array:
        word = words[n // 8, k // deep, n % 8 * 4 + k % 8 // 2, k % deep // 32]
        return _nibble(word, k % 32 // 8 + k % 2 * 4) - _MIDDLE

    def level_as_stored(n: Array, at: Array) -> Array:
        word = words[n // 8, at // deep, n % 8 * 4 + at % deep // run, at % run // 8]
        return _nibble(word, at % 8 // 2 + at % 2 * 4) - _MIDDLE

    def term_as_stored(row: Size, at: Size) -> tuple[Size, Size]:
        word, lane = at % run // 8, at % deep // run
        return row, at // deep * deep + word * 32 + at % 8 // 2 * 8 + lane * 2 + at % 2

    scales, zeros = _paired(pairs, 8 * words.shape[0])
    has_few_rows = x.ndim == 2 and isinstance(x.shape[0], int) and x.shape[0] <= _FEW_ROWS
    if has_few_rows and group % deep == 0:
        # Memory bounds such a product, so it sums in the weights' order, and `x` is permuted.
        return int4_mm(b, x.view(x.shape, term_as_stored), level_as_stored, scales, zeros, group)
    return int4_mm(b, x, level, scales, zeros, group)


@decomposes("_weight_int4pack_mm_for_cpu")
def panel_packed_mm(b: Builder, x: Array, packed: Array, group: int, pairs: Array) -> Array:
    """The rows are in panels, with the depth outermost in each, and two rows to a byte.

    Under AVX the two are half a panel apart. Without it, and in a short last panel, they are
    neighbours.
    """
    capability = torch.backends.cpu.get_cpu_capability()
    is_known = platform.system() != "Windows" and capability in _INTERLEAVED_ROWS
    require(is_known, "ATen's packing for this processor is not known")
    width, depth, height = packed.shape[0], x.shape[-1], _INTERLEAVED_ROWS[capability]
    require(same(depth, 2 * packed.shape[1]), "the inner sizes differ")
    flat, half, last = reshape(packed, [-1]), height // 2, width % height

    def level(n: Array, k: Array) -> Array:
        start = n // height * half * depth
        whole = _nibble(flat[start + k * half + n % half], n % height // half)
        if last == 0:
            return whole - _MIDDLE
        short = _nibble(flat[start + k * (last // 2) + n % height // 2], n % 2)
        return where(n < width - last, whole, short) - _MIDDLE

    return int4_mm(b, x, level, *_paired(pairs, width), group)


def row_packed_mm(b: Builder, x: Array, packed: Array, scales: Array, zeros: Array) -> Array:
    """Neighbours along the depth share a byte, the first in its low half. Levels are signed."""
    require(
        packed.dtype is DType.INT8 and packed.ndim == scales.ndim == 2, "it takes bytes in rows"
    )
    require(same(x.shape[-1], 2 * packed.shape[1]), "the inner sizes differ")
    require(same(packed.shape[0], scales.shape[1]), "its scales are not one for each row")

    def level(n: Array, k: Array) -> Array:
        return (_nibble(packed[n, k // 2], k % 2) ^ _MIDDLE) - _MIDDLE

    return int4_mm(b, x, level, scales, zeros, x.shape[-1] // scales.shape[0])


LIBRARY_LOWERINGS: dict[str, Callable[..., Any]] = {
    "mslk::bf16i4bf16_rowwise": row_packed_mm,
    "fbgemm::bf16i4bf16_rowwise": row_packed_mm,
}
"""What torchao's default int4 format calls. Such an operator exists once its library is loaded."""
