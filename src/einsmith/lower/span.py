"""Laying axes on a lane, tile by tile, and the loops of a reduction."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from einsmith.ir.build import TRUE, all_of, apply, maximum, minimum
from einsmith.ir.expr import Axis, Expr, Size, ceil_div, product
from einsmith.ir.walk import hint, slope_hint, substitute
from einsmith.lower.tile import Lane


@dataclass(frozen=True)
class Place:
    """Values for some axes and folds, which count where `valid` holds."""

    values: dict[Expr, Size]
    valid: Expr = TRUE
    filled: Size = 1
    """How far along its lane a span's valid points reach."""

    def __and__(self, other: Place) -> Place:
        return Place(self.values | other.values, all_of([self.valid, other.valid]))


def digits(position: Size, extents: list[Size]) -> list[Size]:
    """A flat position as one index for each extent. The first is not wrapped."""
    found: list[Size] = []
    for extent in reversed(extents[1:]):
        divisor = maximum(extent, 1)
        found.append(position % divisor)
        position = position // divisor
    return [position, *reversed(found)] if extents else []


@dataclass(frozen=True)
class Span:
    """Axes that share a lane: flattened, or cut into boxes. A tile of one needs no lane."""

    axes: tuple[Axis, ...]
    lane: Lane | None
    box: tuple[int, ...] = ()
    copies: int = 1

    @property
    def lanes(self) -> tuple[Lane, ...]:
        return () if self.lane is None else (self.lane,)

    @property
    def size(self) -> int:
        return 1 if self.lane is None else self.lane.extent

    @property
    def total(self) -> Size:
        return product([axis.extent for axis in self.axes])

    @property
    def count(self) -> Size:
        return product(self._boxes) if self.box else ceil_div(self.total, self.size * self.copies)

    @property
    def _boxes(self) -> list[Size]:
        return [ceil_div(axis.extent, side) for axis, side in zip(self.axes, self.box, strict=True)]

    def place(self, tile: Size, copy: int = 0) -> Place:
        lane: Size = self.lane or 0
        if self.box:
            parts = zip(
                digits(tile, self._boxes), self.box, digits(lane, list(self.box)), strict=True
            )
            indices = [corner * side + within for corner, side, within in parts]
            values: dict[Expr, Size] = dict(zip(self.axes, indices, strict=True))
            valid = all_of(apply("lt", values[axis], axis.extent) for axis in self.axes)
            return Place(values, valid, self.size)
        position = (tile * self.size + lane) * self.copies + copy
        indices = digits(position, [axis.extent for axis in self.axes])
        filled = minimum(self.total - tile * self.size, self.size)
        valid = apply("lt", position, self.total)
        return Place(dict(zip(self.axes, indices, strict=True)), valid, filled)


@dataclass(frozen=True)
class Nest:
    """A reduction's axes as one flat loop: over the outer axes, then the lane's tiles."""

    span: Span
    looped: tuple[Axis, ...]
    written_out: tuple[Axis, ...]
    unroll: int

    @staticmethod
    def of(reduced: tuple[Axis, ...], span: Span, unroll: int) -> Nest:
        looped, written_out = [axis for axis in reduced if axis not in span.axes], []
        while looped and isinstance(size := looped[-1].extent, int) and 0 < size <= unroll:
            written_out.append(looped.pop())
            unroll //= size
        return Nest(span, tuple(looped), tuple(reversed(written_out)), unroll)

    @property
    def steps(self) -> Size:
        return product([*(axis.extent for axis in self.looped), self.span.count])

    @property
    def terms(self) -> int:
        return math.prod(self._written_extents)

    @property
    def _written_extents(self) -> list[int]:
        return [axis.extent for axis in self.written_out if isinstance(axis.extent, int)]

    def places(self, step: Size) -> list[Place]:
        *outer, tile = digits(step, [*(axis.extent for axis in self.looped), self.span.count])
        inner = self.span.place(tile)
        values = inner.values | dict(zip(self.looped, outer, strict=True))
        return [
            Place(values | dict(zip(self.written_out, at, strict=True)), inner.valid, inner.filled)
            for at in itertools.product(*map(range, self._written_extents))
        ]


def by_contiguity(lanes: tuple[Lane, ...], offset: Expr) -> tuple[Lane, ...]:
    """The lanes from the widest step through memory to the narrowest."""
    return tuple(sorted(lanes, key=lambda lane: lane_step(lane, offset), reverse=True))


def lane_step(lane: Lane, offset: Expr) -> int:
    """The elements between a lane's first two points. A gather's, or none, counts as far."""
    exact = slope_hint(offset, lane)
    if exact is not None:
        return abs(exact) or 2**62
    if not offset.is_index:
        return 2**61
    first, second = ({a: at if a is lane else 0 for a in offset.free} for at in (0, 1))
    return abs(hint(substitute(offset, second)) - hint(substitute(offset, first)))
