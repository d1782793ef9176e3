"""`multinomial` as a function of a seed, so that it fuses, and a CUDA graph can replay it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from einsmith.ir.expr import Size
from einsmith.ops.array import Array, Shape, coordinates
from einsmith.ops.builder import Builder
from einsmith.ops.philox import Draw
from einsmith.ops.views import select
from einsmith.ops.weighted_draws import are_weights, is_possible, weighted_draws
from einsmith.torch.aten.sort_costs import require_no_slower
from einsmith.torch.compile.operators import define, draw_seed

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BAD_WEIGHTS = "a row of multinomial's probabilities has inf, NaN or a negative, or is all zeros"


def _in_aten(x: Tensor, seed: Tensor, count: int, replacement: bool) -> Tensor:
    """With fresh numbers, since ATen cannot take a seed from the device."""
    return torch.multinomial(x, count, replacement)


def _fake(x: Tensor, seed: Tensor, count: int, replacement: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], count), dtype=torch.int64)


def _lower(b: Builder, x: Array, seed: Array, count: Size, replacement: bool) -> Array:
    def draw(shape: Shape) -> Draw:
        return Draw.at(seed[0] << 32 | seed[1], b.number(0), shape)

    if count != 1 and not replacement:
        require_no_slower(b, x, -1, count)
    drawn = weighted_draws(b, x, count, replacement, draw)
    if count != 1 and replacement:
        b.check(are_weights(b, x), _BAD_WEIGHTS)
    else:
        b.check(is_possible(x[*coordinates(x.shape[:-1]), select(drawn, -1, 0)]), _BAD_WEIGHTS)
    return drawn


multinomial = define(
    "multinomial",
    "(Tensor x, Tensor seed, SymInt count, bool replacement) -> Tensor",
    _in_aten,
    _fake,
    _lower,
)


def seeded_multinomial(
    x: Tensor, count: int, replacement: bool = False, *, generator: Any = None
) -> Any:
    """ATen keeps the calls with a generator of their own, and those that it refuses."""
    is_valid = x.ndim in (1, 2) and x.dtype in _FLOATS and x.size(-1) > 0 and count > 0
    if generator is not None or not is_valid or not (replacement or count <= x.size(-1)):
        return NotImplemented
    return multinomial(x, draw_seed(x), count, replacement)
