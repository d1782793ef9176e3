"""Bounds on scores that follow from squared distances, at the cost of a matrix product.

    d = sum((a - b) ** 2)   ->   |a|² + |b|² - 2 a·b,  give or take  error * (|a|² + |b|²)

The product runs on a matrix unit, but cancels. So it only bounds each block's best score, and never
gives a result. Both sides are first moved by the row's first point, which takes any offset away.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

from einsmith.ir.build import apply, cast, const, select
from einsmith.ir.distances import Difference
from einsmith.ir.dtypes import FLOAT32
from einsmith.ir.expr import Apply, Axis, Combine, Expr, Read, Size
from einsmith.ir.scores import ScoreMakers, row_axes
from einsmith.ir.walk import find, hint, rewrite_each, substitute
from einsmith.language.values import Value
from einsmith.ops.array import Array
from einsmith.ops.builder import Builder

_LEAST_DEPTH, _LEAST_ROWS, _LEAST_TERMS = 16, 32, 1 << 28
"""Below these, differences take less time than the kernels that this adds."""
_ROUNDOFF, _TF32_ERROR = 2.0**-24, 2.0**-9
_HUGE, _TINY = 2.0**100, 2.0**-100
"""Past these, the product may overflow or underflow where the differences do not."""
_MONOTONE = frozenset(
    {"neg", "add", "sub", "mul", "max", "min", "sqrt", "exp", "exp2", "log", "log1p", "pin"}
)
"""In any one operand."""


def over(axes: tuple[Axis, ...], value: Expr) -> Array:
    """An expression as an array, with a dimension for each axis."""
    shape = [axis.extent for axis in axes]
    return Array(shape, lambda at: Value(substitute(value, dict(zip(axes, at, strict=True)))))


@dataclass(frozen=True)
class Distances:
    """`score` is monotone in `distance`, the sum along `depth` of `(query - point) ** 2`."""

    score: Expr
    distance: Read
    query: Expr
    point: Expr
    depth: Axis
    along: Axis
    queries: Axis
    """The longest of the rows' axes that the points lack."""
    error: float

    @staticmethod
    def of(makers: ScoreMakers, tf32: bool) -> Distances | None:
        """None for any other scores, and for a few."""
        top, score = makers.top, _inlined(makers.top.value, makers)
        reads = [read for read in find(Read, score) if read.tensor in makers.defined]
        if len(reads) != 1 or not _is_monotone(score, reads[0]):
            return None
        total, (along,) = makers.defined[reads[0].tensor], top.reduced
        if total.combine is not Combine.SUM or len(total.reduced) != 1:
            return None
        depth = Axis("depth of a distance", total.reduced[0].extent)
        places = dict(zip((*total.axes, *total.reduced), (*reads[0].indices, depth), strict=True))
        term = Difference.of(_inlined(substitute(total.value, places), makers), frozenset([along]))
        if term is None or term.power != 2 or total.tensor.dtype is not FLOAT32:
            return None
        query, point = term.a, term.b
        if any(read.tensor in makers.defined for read in find(Read, query, point)):
            return None
        lacking = (axis for axis in row_axes(top) if axis in query.free - point.free)
        queries = max(lacking, key=lambda axis: hint(axis.extent), default=None)
        if queries is None or depth not in query.free & point.free:
            return None
        terms = math.prod(hint(axis.extent) for axis in query.free | point.free)
        length, rows = hint(depth.extent), hint(queries.extent)
        if length < _LEAST_DEPTH or rows < _LEAST_ROWS or terms < _LEAST_TERMS:
            return None
        return Distances(score, reads[0], query, point, depth, along, queries, _TF32_ERROR * tf32)

    def bounds(self, b: Builder, axes: tuple[Axis, ...], place: Size) -> tuple[Expr, Expr]:
        """The least and the greatest that the score at `place` can be. NaN, if that is unknown."""
        depth, centre = self.depth, substitute(self.point, {self.along: 0})

        def centred(side: Expr, name: str) -> tuple[Expr, Expr, Expr]:
            moved = apply("sub", substitute(side, {self.along: place}), centre)
            own = tuple(axis for axis in axes if axis in moved.free)
            stored = b.materialized(over((*own, depth), moved), name)
            square = b.sum(stored * stored, -1).at(own).expr
            ends = (b.materialized(over(own, x), f"{name} norm") for x in self._ends(square))
            low, high = (each.at(own).expr for each in ends)
            return stored.at((*own, depth)).expr, low, high

        query, *of_query = centred(self.query, "queries")
        point, *of_point = centred(self.point, "points")
        own = tuple(axis for axis in axes if axis in query.free | point.free)
        product = b.sum(over((*own, depth), apply("mul", query, point)), -1).at(own).expr
        score, read = substitute(self.score, {self.along: place}), self.distance
        twice, ends = apply("mul", product, const(2, FLOAT32)), list[Expr]()
        for norms in zip(of_query, of_point, strict=True):
            distance = apply("sub", apply("add", *norms), twice)
            distance = distance if ends else apply("max", distance, const(0, FLOAT32))
            ends.append(substitute(score, {substitute(read, {self.along: place}): distance}))
        return apply("min", *ends), apply("max", *ends)

    def _ends(self, square: Expr) -> list[Expr]:
        """A squared norm, less and plus its share of a distance's error.

        Of n terms, the product and the norms each err by (8 + 2√n + n/4) roundings of the norms.
        """
        length = apply("mul", cast(self.depth.extent, FLOAT32), const(_ROUNDOFF, FLOAT32))
        share = apply("add", length, const(48 * _ROUNDOFF + self.error, FLOAT32))
        slack = apply("add", apply("mul", square, share), const(_TINY, FLOAT32))
        is_usual = apply("lt", square, const(_HUGE, FLOAT32))
        unknown = const(math.nan, FLOAT32)
        return [select(is_usual, apply(name, square, slack), unknown) for name in ("sub", "add")]


def _inlined(value: Expr, makers: ScoreMakers) -> Expr:
    """Without reads of pointwise makers."""

    @cache
    def defined(read: Read) -> Expr | None:
        maker = makers.defined.get(read.tensor)
        if maker is None or maker.reduced:
            return None
        places = dict(zip(maker.axes, read.indices, strict=True))
        return rewrite_each(Read, substitute(maker.value, places), defined)

    return rewrite_each(Read, value, defined)


def _is_monotone(value: Expr, read: Read) -> bool:
    while isinstance(value, Apply) and value.dtype is FLOAT32:
        moving = [at for at, arg in enumerate(value.args) if read in find(Read, arg)]
        is_scaled = value.name == "div" and moving == [0]
        is_chosen = value.name == "select" and moving != [0]
        if len(moving) != 1 or not (value.name in _MONOTONE or is_scaled or is_chosen):
            return False
        value = value.args[moving[0]]
    return value is read
