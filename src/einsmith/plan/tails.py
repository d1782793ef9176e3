"""Tails: a product's kernel runs the group that reads its result, on each tile in shared memory.

    y = conv(x);  z[N, C, P] >=! y[N, C, P * 2 + R]   ->   y's tiles hold whole windows, and stay

Pools whose windows do not overlap are such groups, and so are softmaxes, norms and reductions over
a few channels. The two groups are a `Bundle`, so each keeps a schedule for running alone.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from einsmith.devices.device import Device
from einsmith.ir.expr import Axis, Expr, Read, Tensor
from einsmith.ir.factors import has_reuse
from einsmith.ir.linear import Linear, bounds
from einsmith.ir.walk import find, hint, slope_hint
from einsmith.plan.alignment import whole_writes
from einsmith.plan.contraction import contraction
from einsmith.plan.cost import operations
from einsmith.plan.group import Group, elements, points
from einsmith.plan.layouts import with_innermost
from einsmith.plan.windows import is_convolution

LARGEST_TILE = 1 << 15
_LONGEST_SIDE = 512
_FEWEST_RESULTS = 1 << 18
"""A smaller tensor is read from the cache, by more threads than a tail has."""
_MOST_OPERATIONS = 400


@dataclass(frozen=True)
class Stride:
    """Along one dimension, each value of `axis` reads only its own `length` elements."""

    axis: Axis
    length: int


@dataclass(frozen=True)
class Tail:
    product: Group
    reader: Group
    strides: tuple[Stride | None, ...]
    """For each of the result's dimensions; None where a tile must hold all of it."""

    @cached_property
    def across(self) -> int:
        """The dimension along a tile's rows: a convolution's filters, else the contiguous one."""
        found, (write,) = contraction(self.product), self.product.writes
        assert found is not None
        sides = found.rows, found.cols
        is_matrix = len(found.rows) == len(found.cols) == 1
        if is_matrix and not is_convolution(found.products[0].fold):
            axes = {*found.rows, *found.cols}
        else:
            axes = set(min(sides, key=points))
        # Phases may share the filters' side, but the pixels that they belong to do not.
        others = {*found.rows, *found.cols} - axes
        own = [at for at, i in enumerate(write.indices) if i.free & axes and not i.free & others]
        return min(own, key=lambda at: hint(write.tensor.strides[at]), default=-1)

    @cached_property
    def unstored(self) -> Group:
        """The product as its schedules see it: its result lies along a tile's rows, and stays."""
        (write,) = self.product.writes
        tensor = Tensor.dense(write.tensor.name, write.tensor.dtype, write.tensor.shape)
        kept = replace(write, tensor=with_innermost(tensor, self.across), is_spare=True)
        return replace(self.product, writes=(kept,))

    @property
    def tensor(self) -> Tensor:
        return self.product.writes[0].tensor

    @property
    def reads(self) -> list[Read]:
        return [read for read in self.reader.reads if read.tensor == self.tensor]

    @property
    def granules(self) -> dict[Axis, int]:
        """What a tile's side must be a multiple of, along each of the product's axes."""
        found = {}
        for index, stride in zip(self.product.writes[0].indices, self.strides, strict=True):
            for axis, step in Linear.of(index).terms.items():
                assert isinstance(axis, Axis)
                whole = points([axis])
                found[axis] = min(-(-stride.length // abs(step)), whole) if stride else whole
        return found


def find_tails(
    groups: Sequence[Group], results: Collection[str], device: Device
) -> dict[tuple[int, int], Tail]:
    """By the positions of the product and of its reader."""
    found = {}
    for at, product in enumerate(groups):
        reader = sole_reader(groups, at, results) if takes_a_tail(product, device) else None
        if reader and (tail := _tail(product, groups[reader])):
            found[at, reader] = tail
    return found


def sole_reader(groups: Sequence[Group], at: int, results: Collection[str]) -> int | None:
    """The only group that needs what the one at `at` writes, if the two can run together."""
    name = groups[at].writes[0].tensor.name
    users = [i for i, group in enumerate(groups) if i != at and name in _names(group)]
    if name in results or len(users) != 1:
        return None
    return users[0] if _can_pass(groups[users[0]], groups[at : users[0]], name) else None


def takes_a_tail(product: Group, device: Device) -> bool:
    if "wgmma" not in device.features or not contraction(product) or len(product.writes) != 1:
        return False
    (write,) = product.writes
    terms = (term for index in write.indices for term in Linear.of(index).terms)
    is_plain = all(isinstance(term, Axis) for term in terms) and not write.combine
    is_float = write.tensor.dtype.is_float and write.tensor.dtype.bits in (16, 32)
    is_large = _is_fixed(write.tensor.shape) and elements(write.tensor) >= _FEWEST_RESULTS
    return is_plain and is_float and is_large and bool(whole_writes(product))


def _is_fixed(sizes: Sequence[object]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _names(group: Group) -> set[str]:
    written = {write.tensor.name for write in (*group.writes, *group.stores)}
    return written | {read.tensor.name for read in group.reads}


def _can_pass(reader: Group, earlier: Sequence[Group], shared: str) -> bool:
    """Whether the reader may run with the first of the `earlier` groups."""
    own = {write.tensor.name for write in reader.writes}
    written = {write.tensor.name for group in earlier for write in group.stores} - {shared}
    return _names(reader).isdisjoint(written) and not any(own & _names(g) for g in earlier)


def _tail(product: Group, reader: Group) -> Tail | None:
    tensor = product.writes[0].tensor
    reads = [read for read in reader.reads if read.tensor == tensor]
    shrinks = 2 * points(reader.axes) <= elements(tensor)
    if not reads or not shrinks or not _is_simple(reader):
        return None
    strides = strides_of(reads, reader.axes)
    sides = [s.length if s else hint(n) for s, n in zip(strides, tensor.shape, strict=True)]
    is_local = 1 < math.prod(sides) <= LARGEST_TILE and max(sides) <= _LONGEST_SIDE
    tail = Tail(product, reader, strides)
    return tail if is_local and tail.across >= 0 and not _writes_rows(reader) else None


def _writes_rows(reader: Group) -> bool:
    """Whether it writes along contiguous rows. With a thread for each, no stores would coalesce."""
    offsets = (write.tensor.offset(write.indices) for write in reader.writes if write.sweeps)
    return any(slope_hint(offset, axis) == 1 for offset in offsets for axis in reader.reduced)


def _is_simple(reader: Group) -> bool:
    """Whether one thread can make each of its points, with plain loads and stores."""
    if reader.kind not in ("map", "reduce") or reader.partials:
        return False
    if not _is_fixed([axis.extent for axis in (*reader.axes, *reader.reduced)]):
        return False
    if any(write.combine or write.shared or write.fault for write in reader.writes):
        return False
    if any(has_reuse(fold) or fold.combine.gives_index for fold in reader.folds):
        return False
    indices = [at for read in reader.reads for at in read.indices]
    indices += [at for write in reader.writes for at in write.indices]
    written = {write.tensor for write in reader.writes}
    if find(Read, *indices) or any(read.tensor in written for read in reader.reads):
        return False
    work = operations(*reader.expressions, *(fold.body for fold in reader.folds))
    return work <= _MOST_OPERATIONS and bool(reader.folds or not reader.reduced)


def strides_of(reads: Sequence[Read], axes: Collection[Axis]) -> tuple[Stride | None, ...]:
    """How the points of `axes` share out each dimension of the tensor that all `reads` read."""
    dimensions = [*zip(*(read.indices for read in reads), strict=True)]
    found = []
    for at, indices in enumerate(dimensions):
        own = {_stride(index, axes) for index in indices}
        stride = own.pop() if len(own) == 1 else None
        others = (index for place, each in enumerate(dimensions) if place != at for index in each)
        is_own = stride and all(stride.axis not in index.free for index in others)
        # No tile would take a point that reads only padding.
        last = (points([stride.axis]) - 1) * stride.length if stride else 0
        found.append(stride if is_own and last < hint(reads[0].tensor.shape[at]) else None)
    return tuple(found)


def _stride(index: Expr, axes: Collection[Axis]) -> Stride | None:
    terms = Linear.of(index).terms
    axis = max((term for term in terms if term in axes), key=terms.__getitem__, default=None)
    if not isinstance(axis, Axis):
        return None
    rest = index - axis * terms[axis]
    low, high = bounds(rest)
    is_own = isinstance(rest, int) or axis not in rest.free
    return Stride(axis, terms[axis]) if is_own and low >= 0 and high < terms[axis] else None
