"""Random permutations and weighted draws, which sort or check their weights on the host."""

from __future__ import annotations

import math
from typing import Any

import torch

from einsmith.ir.dtypes import BOOL, FLOAT64, INT64
from einsmith.ir.expr import Combine
from einsmith.ops.array import (
    Array,
    as_array,
    coordinates,
    require,
)
from einsmith.ops.builder import Builder
from einsmith.ops.generators import Generator
from einsmith.ops.ordering import count_before
from einsmith.ops.philox import DIGITS, Draw
from einsmith.ops.types import widened
from einsmith.torch.aten.sorting import ranked
from einsmith.torch.aten.table import performs
from einsmith.torch.dtypes import dtype_of
from einsmith.torch.eager_ops.eager_op import EagerOp
from einsmith.torch.generators import TorchGenerator


@EagerOp
def _keys(b: Builder, count: int, generator: Generator, *, device: object) -> Array:
    return Draw.of(b, [count], generator).integer(as_array(0), None)


_converted = EagerOp(lambda b, x, dtype: x.cast(dtype))


@performs("randperm", "randperm.generator")
def randperm(count: int, **options: Any) -> Any:
    """The order of random 64-bit keys."""
    given = options["dtype"]  # the schema gives its default as a number
    dtype = dtype_of(given) if isinstance(given, torch.dtype) else INT64
    is_plain = options.get("layout") in (None, torch.strided) and not options.get("pin_memory")
    require(is_plain and "device" in options, "it needs a device and an ordinary tensor")
    most = 2 ** DIGITS.get(dtype, 0) if dtype.is_float else dtype.limits[1]
    require(0 <= count <= most + 1 and dtype is not BOOL, "the type cannot hold the indices")
    keys = _keys(count, TorchGenerator(options.get("generator")), device=options["device"])
    order = ranked(keys, 0, 0, count)[1]
    return order if dtype is INT64 else _converted(order, dtype)


@EagerOp
def _are_weights(b: Builder, x: Array) -> Array:
    require(x.dtype in DIGITS, "the weights are not floats")
    is_sound = b.reduce(Combine.MIN, (x >= 0) & (x < math.inf), -1) & (b.max(x, -1) > 0)
    return b.reduce(Combine.MIN, is_sound)


def _races(b: Builder, x: Array, generator: Generator) -> Array:
    """In descending order, these are a weighted draw without replacement."""
    return widened(x) / Draw.of(b, x.shape, generator).exponential(x.dtype)


_race = EagerOp(_races)
_winner = EagerOp(
    lambda b, x, generator: b.reduce(Combine.ARGMAX, _races(b, x, generator), -1, keepdim=True)
)


@EagerOp
def _with_replacement(b: Builder, x: Array, count: int, generator: Generator) -> Array:
    """Totals are whole numbers: rounding in a parallel scan could give a weight of 0 a share."""
    length = x.shape[-1]
    shares = x.to(FLOAT64) / b.sum(x.to(FLOAT64), -1, keepdim=True)
    totals = b.scan(Combine.SUM, (shares * 2.0**52).cast(INT64), x.ndim - 1)
    *row, _ = coordinates((*x.shape[:-1], count))
    draw = Draw.of(b, (*x.shape[:-1], count), generator)
    points = b.stored(draw.integer(as_array(0), totals[*row, length - 1]))
    return count_before(b, points, length, lambda place: totals[*row, place], ties=True)


@performs("multinomial")
def multinomial(
    x: torch.Tensor, count: int, replacement: bool, *, generator: torch.Generator | None
) -> Any:
    require(x.ndim in (1, 2) and x.shape[-1] and count > 0, "the sizes are out of range")
    require(replacement or count <= x.shape[-1], "it asks for more than there is")
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    require(not is_captured, "a CUDA graph is being captured")
    require(_are_weights(x), "the weights are not a distribution")
    source = TorchGenerator(generator)
    if count == 1:
        return _winner(x, source)
    if replacement:
        return _with_replacement(x, count, source)
    return ranked(_race(x, source), -1, 0, count, descending=True)[1]
