"""Data to tune on: random, so that no fault hides behind a zero, and valid where it is an index."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from einsmith.ir.build import cast
from einsmith.ir.dtypes import BOOL, INT64
from einsmith.ir.expr import Apply, Axis, Expr, Read, Sym, Tensor
from einsmith.ir.linear import bounds
from einsmith.ir.program import Program
from einsmith.ir.walk import find, hint, rewrite, substitute
from einsmith.plan.data_bounds import limit_of
from einsmith.tune.buffers import Array, BufferLayout
from einsmith.tune.range_data import range_ends

Draw = Callable[[np.random.Generator, int], Array]

DRAWS: tuple[Draw, ...] = (
    lambda random, count: random.standard_normal(count),
    lambda random, count: random.uniform(0.05, 0.95, count),  # logarithms, roots, arc sines
    lambda random, count: random.standard_normal(count) * 0.05,  # exponentials of long sums
    lambda random, count: 1 + random.standard_normal(count) * 0.02,  # long products
    lambda random, count: random.uniform(1.05, 3.0, count),
)
"""Float distributions. The tuner takes the first under which the results are finite and vary."""

_PERIOD = 262_139
"""Large tensors repeat this many values. It is prime, so no tile or row lines up with it."""


def scalars_for(program: Program, given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's scalars, but for floats that would wipe out whatever they multiply."""
    values: dict[str, Any] = {}
    for param in program.params:
        value = given.get(param.name, 0.75 if param.dtype.is_float else 1)
        if isinstance(value, float) and (value == 0 or np.isnan(value)):
            value = 0.75
        values[param.name] = value
    return values


def store_for(tensor: Tensor, program: Program, given: Array | None, draw: Draw) -> Array:
    """A flat store for `tensor`. The user's integers are kept: they may be indices or lengths."""
    layout = BufferLayout.of(tensor)
    random = np.random.default_rng(zlib.crc32(tensor.name.encode()))
    count = min(layout.length, _PERIOD)
    if tensor.dtype.is_float:
        return _repeated(draw(random, count).astype(tensor.dtype.numpy), layout.length)
    span = _integer_range(tensor, program)
    low, high = span or (0, 1)
    store = _repeated(random.integers(low, high, count).astype(tensor.dtype.numpy), layout.length)
    if (ends := range_ends(tensor, program, random)) is not None:
        layout.view(store)[...], span = ends, None
    elif (end := _end_of_offsets(tensor, program)) is not None:
        sizes = random.dirichlet(np.full(hint(tensor.shape[0]), 4.0)) * end
        layout.view(store)[...] = np.minimum(np.ceil(sizes.cumsum()), end)
    if given is not None and (span is None or given.size < 2 or given.min() != given.max()):
        layout.view(store)[...] = given
    return store


def _repeated(period: Array, length: int) -> Array:
    store = np.empty(length, period.dtype)
    bits, pattern = (each.view(f"u{period.itemsize}") for each in (store, period))
    for start in range(0, length, len(period)):
        bits[start : start + len(period)] = pattern[: length - start]
    return store


def _integer_range(tensor: Tensor, program: Program) -> tuple[int, int] | None:
    """Values that are safe in `tensor`, or None where it holds indices and none can be proved."""
    least, most = tensor.dtype.limits
    most = min(most, 2**62)
    uses = [
        (index, extent, is_checked)
        for index, extent, is_checked in _indices(program)
        if any(read.tensor.name == tensor.name for read in find(Read, index))
    ]
    if checked := [use[:2] for use in uses if use[2]]:
        return _safe_range(checked, most)
    # A lowering may know that its indices are in range. Where they are clamped, any value is.
    if uses and (trusted := _safe_range([use[:2] for use in uses], most)) and trusted[1] <= most:
        return trusted
    operations = find(Apply, *(part for each in program.statements for part in each.expressions))
    is_packed = any(op.name == "shr" for op in operations)
    if is_packed or tensor.dtype is BOOL:
        return max(least, -(2**62)), most + 1
    is_checked = any(each.fault for each in program.statements)  # as a divisor is, for 0
    return 1 if is_checked else max(least, -8), 64


def _end_of_offsets(tensor: Tensor, program: Program) -> int | None:
    """For a vector that a check compares with its own neighbours, the most that it allows."""
    for check in (each for each in program.statements if each.fault and len(tensor.shape) == 1):
        own = [read for read in check.reads if read.tensor == tensor]
        for test in find(Apply, check.value) if len(own) == 2 else ():
            limits = (limit_of(test, cast(read, INT64)) for read in own)
            for limit in (each for each in limits if each is not None and each.is_index):
                return hint(limit) - 1
    return None


def _safe_range(uses: list[tuple[Expr, int]], most: int) -> tuple[int, int] | None:
    def fits(low: int, high: int) -> bool:
        return all(_stays_within(index, extent, low, high) for index, extent in uses)

    for low in (0, 1):
        high, step = low, 2**40
        while step:
            high += step * (high + step <= most + 1 and fits(low, high + step))
            step //= 2
        if high > low:
            return low, high
    return None


def _stays_within(index: Expr, extent: int, low: int, high: int) -> bool:
    """Whether `index` is in bounds when all the integers that it reads are in [low, high)."""

    def stand_in(node: Expr) -> Expr | None:
        if isinstance(node, Read) and node.dtype.is_integer:
            return cast(Axis(f"${node.tensor.name}", high - low) + low, node.dtype)
        if isinstance(node, Axis):
            return Axis(node.name, hint(node.extent))
        return None

    sized = substitute(index, {sym: sym.hint for sym in find(Sym, index)})
    least, most = bounds(rewrite(sized, stand_in))
    return least >= 0 and most < extent


def _indices(program: Program) -> Iterator[tuple[Expr, int, bool]]:
    """Each index from data in terms of the inputs, its dimension's size, and if it is checked."""
    defined: dict[str, Expr] = {}

    def inlined(expr: Expr) -> Expr:
        return rewrite(expr, lambda n: defined.get(n.tensor.name) if isinstance(n, Read) else None)

    for statement in program.statements:
        accesses = [(read.tensor, read.indices, read.checked) for read in statement.reads]
        if statement.indices is not None:
            accesses.append((statement.tensor, statement.indices, statement.checked))
        for tensor, indices, is_checked in accesses:
            for index, extent in zip(indices, tensor.shape, strict=True):
                if not index.is_index:
                    yield inlined(index), hint(extent), is_checked
        is_pointwise = statement.combine is None and not statement.is_scatter
        if is_pointwise and statement.tensor.dtype.is_integer:
            defined[statement.tensor.name] = inlined(statement.value)
