"""What convolution, pooling and upsampling share: a few taps of the input for each result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_, mul

from einsmith.ir.expr import Combine, Size
from einsmith.ops.array import (
    Array,
    Operand,
    as_array,
    coordinates,
    define,
    full,
    require,
    where,
)
from einsmith.ops.builder import Builder
from einsmith.ops.types import widened


def each_dimension(values: int | Sequence[int], rank: int) -> list[int]:
    """One number stands for all."""
    listed = [values] if isinstance(values, int) else list(values)
    require(len(listed) in (1, rank), "it needs one number for each dimension")
    require(all(isinstance(each, int) for each in listed), "a step is not known until run time")
    return listed * (rank // len(listed))


def inside(index: Array, size: Size) -> Array:
    return (index >= 0) & (index < size)


def padded(
    x: Array, leading: Sequence[Operand], last: Sequence[Array], value: Operand, *conditions: Array
) -> Array:
    """An element of `x`; or `value`, where a last index is outside it or a condition fails."""
    bounds = map(inside, last, x.shape[len(leading) :])
    return where(reduce(and_, (*conditions, *bounds)), x[*leading, *last], value)


def summed(
    b: Builder, kept: Sequence[Size], folded: Sequence[Size], term: Callable[..., Operand]
) -> Array:
    """`term` takes the indices of the result, and then those that are summed over."""
    return b.sum(define((*kept, *folded), term), range(len(kept), len(kept) + len(folded)))


@dataclass(frozen=True)
class Tap:
    position: Array
    counts: Operand = True
    """Where it holds, the position is in bounds."""
    weight: Array | None = None


@dataclass(frozen=True)
class TapWindow:
    """Along one dimension, each of `size` results has `width` taps."""

    size: Size
    width: Size
    tap: Callable[[Array, Array], Tap]
    """Takes the index of a result, and the number of one of its taps."""


class Taps:
    """Windows over the last dimensions. Its arrays have the result's dimensions, then the taps'."""

    def __init__(self, leading: Sequence[Size], windows: Sequence[TapWindow]) -> None:
        self._first = len(leading)
        self.result = (*leading, *(window.size for window in windows))
        self.shape = (*self.result, *(window.width for window in windows))
        self.dims = range(len(self.result), len(self.shape))
        at = coordinates(self.shape)
        self.points = at[: len(self.result)]
        pairs = zip(windows, self.points[self._first :], at[len(self.result) :], strict=True)
        taps = [window.tap(point, number) for window, point, number in pairs]
        self.positions = [tap.position for tap in taps]
        self.indices = [*self.points[: self._first], *self.positions]
        self.counts = reduce(and_, (as_array(tap.counts) for tap in taps)).expand(self.shape)
        self._weights = [tap.weight for tap in taps if tap.weight is not None]

    def flat(self, x: Array) -> Array:
        """Each tap's place within the last dimensions of `x`, as pooling reports it."""
        place = as_array(0)
        for position, size in zip(self.positions, x.shape[self._first :], strict=True):
            place = place * size + position
        return place

    def total(self, b: Builder, x: Array) -> Array:
        """The weighted sum of each result's taps, in the type that it is computed in."""
        term = reduce(mul, self._weights, widened(x)[self.indices])
        return b.sum(where(self.counts, term, 0), self.dims)

    def spread(self, b: Builder, grad: Array, shape: Sequence[Size]) -> Array:
        """The gradient of `total`."""
        term = reduce(mul, self._weights, widened(grad)[self.points])
        zeros = full(shape, 0, term.dtype)
        return b.scatter(zeros, self.indices, term, Combine.SUM, only=self.counts, checked=False)
