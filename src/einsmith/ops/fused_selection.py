"""Top-k of scores that are never stored, as in a search for nearest neighbours.

The best k scores lie in the k blocks with the best maxima: see `selection`. So the kernel that
makes the scores keeps only each block's maximum, and those of the k blocks that win are made again.

    maxima[I, B] = max(s[I, B * width + W] for W);  blocks = the best k of those, in rising order
    candidates[I, S] = s[I, blocks[I, S // width] * width + S % width];  the best k of those

The second making may add in another order. The results and their order come from it alone.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from einsmith.ir.build import FALSE, TRUE, all_of, apply, cast, const, identity, maximum, select
from einsmith.ir.dtypes import FLOAT32, INT32, INT64
from einsmith.ir.expr import Apply, Axis, Combine, Expr, Size, Tensor, ceil_div
from einsmith.ir.program import Statement
from einsmith.ir.scores import ScoreCopies, ScoreMakers, row_axes
from einsmith.ir.walk import hint, substitute
from einsmith.language.source import fresh_name
from einsmith.ops.array import Array, axes_of, coordinates, where
from einsmith.ops.builder import Builder
from einsmith.ops.distance_bounds import Distances, over
from einsmith.ops.ranking import least_in_order, longest_network
from einsmith.ops.selection import first_places
from einsmith.ops.sort_keys import sort_keys
from einsmith.ops.views import narrow, replaced
from einsmith.ops.views import select as select_along


@dataclass(frozen=True)
class _Seconds:
    stored: float
    """Writing a score, and reading it for a selection."""
    block: float
    block_term: float
    """A block's own cost, and what each term of a score adds to that."""
    candidate: float
    candidate_term: float
    """Likewise for making a score again, whose operand no other row shares."""
    launches: float


_GPU = _Seconds(3e-12, 25e-12, 0.4e-12, 10e-12, 0.6e-12, 15e-6)
"""Of an H200."""
_CPU = _Seconds(1e-9, 3e-9, 0.02e-9, 1e-9, 0.1e-9, 30e-6)
_WIDTHS = tuple(1 << shift for shift in range(4, 13))
_MANY_SCORES = 1 << 22, 1 << 26
"""Each of these doubles the time that is worth spending to leave the scores unstored."""
_LEAST_REUSE = 16
"""With fewer terms for each element of an operand, the scores are small beside their operands."""
_MOST_STORED = 1 << 30
_LEAST_SAVING = 4
"""Maxima and candidates must be so many times fewer than the scores."""
_SPARE_BLOCKS, _ONE_SPARE_IN = 2, 8
"""Where bounds choose the blocks, they choose some more, so that a near tie seldom matters."""
_ROWS_OF_A_RUN = 64


def block_width(makers: ScoreMakers, count: int, device: str) -> int | None:
    """The cheapest; or None, where the scores are better stored."""
    rows = math.prod(hint(axis.extent) for axis in row_axes(makers.top))
    length, depth = hint(makers.top.reduced[0].extent), makers.depth
    costs, scores = _CPU if device == "cpu" else _GPU, rows * length

    def seconds(width: int) -> float:
        blocks = length / width * (costs.block + depth * costs.block_term)
        candidates = count * width * (costs.candidate + depth * costs.candidate_term)
        return rows * (blocks + candidates) + costs.launches

    widths = [each for each in _WIDTHS if length / each + count * each <= length / _LEAST_SAVING]
    if not widths or makers.largest_operand * _LEAST_REUSE > scores * max(depth, 1):
        return None
    width = min(widths, key=seconds)
    allowed = scores * costs.stored * 2 ** sum(scores >= each for each in _MANY_SCORES)
    return width if seconds(width) < allowed or scores > _MOST_STORED else None


def places_to_fuse(b: Builder, x: Array, dim: int, count: Size, descending: bool) -> Array | None:
    """As `first_places`, but as one statement, which the planner fuses with what makes `x`.

    None where that cannot pay.
    """
    if b.size_dynamic or not isinstance(count, int) or not b.statements:
        return None
    axes = axes_of(x.shape)
    scores = x.rounded() if descending else sort_keys(x, descending=True)
    tensor = Tensor.dense("", INT64, replaced(x.shape, dim, count))
    ranked, value = replaced(axes, dim, Axis("R", count)), scores.at(axes).expr
    top = Statement(tensor, ranked, value, Combine.ARGTOP, (axes[dim],), rank=dim)
    if not block_width(ScoreMakers.of(top, b.statements), count, b.device):
        return None
    b.statements.append(replace(top, tensor=replace(tensor, name=b.name("places"))))
    return Array.of(b.statements[-1].tensor)


class FusedSelection:
    """Adds its statements to `b`. It assumes nothing of a size that is known at run time."""

    def __init__(
        self, b: Builder, makers: ScoreMakers, count: int, width: int, tf32: bool = False
    ) -> None:
        self._b, self._width, self._top = b, width, makers.top
        self._copies = ScoreCopies(makers, b.statements, b.name)
        self._rows, (self._along,) = row_axes(makers.top), makers.top.reduced
        taken = {axis.name for axis in (*self._rows, self._along)}
        self._names = [fresh_name(name, taken) for name in ("block", "member")]
        if distances := Distances.of(makers, tf32):
            blocks = count + _SPARE_BLOCKS + count // _ONE_SPARE_IN
            maxima = self._bounded_maxima(distances, count, blocks)
        else:
            blocks, maxima = count, self._maxima(*self._in_all_blocks(count))
        self._blocks = _best_in_order(b, b.materialized(maxima, "maxima"), blocks)
        scores = self._scores(makers.top.value, *self._in_chosen_blocks())
        self._candidates = b.materialized(scores, "candidates")
        self._slots = _best(b, _flattened(self._candidates), count)

    @property
    def places(self) -> Array:
        """With the rows' dimensions first, as are the others."""
        *row, _ = coordinates(self._slots.shape)
        start = self._blocks[*row, self._slots // self._width].cast(INT64) * self._width
        return start + self._slots % self._width

    @property
    def values(self) -> Array:
        return self._chosen(self._candidates).cast(self._top.value.dtype)

    def at_places(self, read: Expr) -> Array:
        """A read of a maker, over the axes of the top-k, with the value that decided its order."""
        axes, place = self._in_chosen_blocks()
        return self._chosen(over(axes, self._at(read, axes, place)))

    def _chosen(self, candidates: Array) -> Array:
        *row, _ = coordinates(self._slots.shape)
        return candidates[*row, self._slots // self._width, self._slots % self._width]

    def _axes(self, blocks: Size) -> tuple[Axis, ...]:
        return (*self._rows, Axis(self._names[0], blocks), Axis(self._names[1], self._width))

    def _in_all_blocks(self, least: int) -> tuple[tuple[Axis, ...], Size]:
        """Axes over the scores, and the place in the row that they give."""
        axes = self._axes(maximum(ceil_div(self._along.extent, self._width), least))
        return axes, axes[-2] * self._width + axes[-1]

    def _in_chosen_blocks(self) -> tuple[tuple[Axis, ...], Size]:
        *row, member = axes = self._axes(self._blocks.shape[-1])
        return axes, cast(self._blocks.at(row).expr, INT64) * self._width + member

    def _at(self, value: Expr, axes: tuple[Axis, ...], place: Size) -> Expr:
        return self._copies.of(substitute(value, {self._along: place}), axes)

    def _padded(self, score: Expr, axes: tuple[Axis, ...], place: Size, only: Expr = TRUE) -> Array:
        """Past the row's end are the least, which lose every tie."""
        counts = all_of([apply("lt", place, self._along.extent), only])
        return over(axes, select(counts, score, identity(Combine.MAX, score.dtype)))

    def _scores(self, value: Expr, axes: tuple[Axis, ...], place: Size, only: Expr = TRUE) -> Array:
        score = self._at(value, axes, place)
        is_float8 = score.dtype.is_float and score.dtype.bits == 8  # some have no infinity
        return self._padded(cast(score, FLOAT32) if is_float8 else score, axes, place, only)

    def _maxima(self, axes: tuple[Axis, ...], place: Size, only: Expr = TRUE) -> Array:
        value = self._top.value
        match value:
            case Apply("cast", (inner,)) if inner.dtype is value.dtype and value.dtype.bits == 16:
                value = inner  # rounding keeps the order, so only the maxima need it
        return self._b.max(self._scores(value, axes, place, only), -1).rounded()

    def _bounded_maxima(self, distances: Distances, count: int, blocks: int) -> Array:
        """Values whose best `blocks` hold the best `count` scores.

        Upper bounds serve where the first block left out is below `count` lower bounds. A run of
        rows in which one is not, as among equal points, takes the differences themselves.
        """
        b, (axes, place) = self._b, self._in_all_blocks(blocks + 1)
        ends = (self._padded(each, axes, place) for each in distances.bounds(b, axes, place))
        lower, upper = (b.materialized(b.max(each, -1), "bound") for each in ends)
        order = _best(b, upper, blocks + 1)
        *row, _ = coordinates(order.shape)
        floor = b.reduce(Combine.MIN, narrow(lower[*row, order], -1, 0, count), -1)
        is_sure = (select_along(upper[*row, order], -1, blocks) < floor).at(self._rows).expr
        queries, within = distances.queries, Axis("row of a run", _ROWS_OF_A_RUN)
        runs = Axis(queries.name, ceil_div(queries.extent, _ROWS_OF_A_RUN))
        own, at = self._rows.index(queries), runs * _ROWS_OF_A_RUN + within
        is_needed = apply("not", substitute(is_sure, {queries: at}))
        needed = select(apply("lt", at, queries.extent), is_needed, FALSE)
        lengths = select(needed, const(self._width, INT32), const(0, INT32))
        longest = b.max(over((*replaced(self._rows, own, runs), within), lengths), -1)
        run = replaced(self._rows, own, queries // _ROWS_OF_A_RUN)
        length = cast(b.materialized(longest, "lengths").at(run).expr, INT64)
        exact = self._maxima(axes, place, apply("lt", axes[-1], length))
        return where(over(axes[:-1], apply("lt", 0, length)), exact, upper)


def _best(b: Builder, x: Array, count: int) -> Array:
    return narrow(first_places(b, x, x.ndim - 1, count, True, any_length=True), -1, 0, count)


def _best_in_order(b: Builder, maxima: Array, count: int) -> Array:
    """Their places, rising, so that of equal candidates the first is still the first."""
    best = _best(b, maxima, count).cast(INT32)
    if count <= longest_network(b.device):
        return least_in_order(b, best, count) if count > 1 else best
    best = b.materialized(best, "best")
    *row, _ = coordinates(best.shape)
    order = narrow(first_places(b, best, best.ndim - 1, count, False), -1, 0, count)
    return b.materialized(best[*row, order], "blocks")


def _flattened(x: Array) -> Array:
    *rows, blocks, width = x.shape
    return x.view((*rows, blocks * width), lambda *at: (*at[:-1], at[-1] // width, at[-1] % width))
