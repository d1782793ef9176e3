"""Random permutations and weighted draws, which sort or check their weights on the host."""

from __future__ import annotations

from typing import Any

import torch

from einsmith.ir.dtypes import BOOL, INT64
from einsmith.ir.expr import Combine
from einsmith.ops.array import (
    Array,
    as_array,
    require,
)
from einsmith.ops.builder import Builder
from einsmith.ops.generators import Generator
from einsmith.ops.philox import DIGITS, Draw
from einsmith.ops.weighted_draws import are_weights, weighted_draws
from einsmith.torch.aten.sort_costs import require_no_slower
from einsmith.torch.aten.sorting import sort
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
    order = sort(keys)[1]
    return order if dtype is INT64 else _converted(order, dtype)


@EagerOp
def _are_weights(b: Builder, x: Array) -> Array:
    return b.reduce(Combine.MIN, are_weights(b, x))


@EagerOp
def _drawn(b: Builder, x: Array, count: int, replacement: bool, generator: Generator) -> Array:
    if count > 1 and not replacement:
        require_no_slower(b, x, -1, count)
    return weighted_draws(b, x, count, replacement, lambda shape: Draw.of(b, shape, generator))


@performs("multinomial")
def multinomial(
    x: torch.Tensor, count: int, replacement: bool, *, generator: torch.Generator | None
) -> Any:
    require(x.ndim in (1, 2) and x.shape[-1] and count > 0, "the sizes are out of range")
    require(replacement or count <= x.shape[-1], "it asks for more than there is")
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    require(not is_captured, "a CUDA graph is being captured")
    require(_are_weights(x), "the weights are not a distribution")
    return _drawn(x, count, replacement, TorchGenerator(generator))
