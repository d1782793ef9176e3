"""On a CPU, a layer's kernel also runs the window that slides over its result, channel by channel.

    t = conv(x);  y[C, P] +=! t[C, 2 * P + R - 1] * w[C, R]   ->   a band of t's rows stays in cache

Depthwise convolutions and pools are such windows. Neighbouring bands both compute the rows that
they share. The two groups are a `Bundle`, as with any other tail.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from einsmith.ir.build import TRUE
from einsmith.ir.constants import is_constant
from einsmith.ir.expr import Axis, Combine, Expr, Read
from einsmith.ir.linear import Linear
from einsmith.ir.walk import find, hint, substitute, walk
from einsmith.plan.contraction import Contraction, contraction
from einsmith.plan.group import Group, points
from einsmith.plan.tails import Tail, sole_reader

_MOST_TAPS, _LEAST_CHANNELS = 49, 16
_LONGEST_ROW = 4096
"""In pixels. A band of a few rows must fit the cache."""


class Slide(NamedTuple):
    """The reader takes the product's `source` at `pixel * step + tap + start`."""

    source: Axis
    pixel: Axis
    tap: Axis
    step: int
    start: int


@dataclass(frozen=True)
class StencilTail(Tail):
    sides: Contraction
    """With the constant weights on the right."""
    down: Slide
    along: Slide
    shared: tuple[tuple[Axis, Axis], ...]
    """The product's other axes, each with the reader's. The last is the channel."""

    @cached_property
    def across(self) -> int:
        return self.product.writes[0].indices.index(self.sides.cols[0])

    @property
    def channel(self) -> Axis:
        return self.shared[-1][1]

    def rows_for(self, band: int) -> int:
        """The product's rows that so many of the reader's need."""
        return min(
            (band - 1) * self.down.step + points([self.down.tap]), hint(self.down.source.extent)
        )

    @cached_property
    def pixel(self) -> Expr:
        """The most of a term that the next window along the row has too."""
        _, pixel, tap, step, _ = self.along
        holders = (n for n in walk(self.reader.folds[0].body) if self.reads[0] in find(Read, n))
        return [n for n in holders if substitute(n, {pixel: pixel + 1, tap: tap - step}) is n][-1]

    @cached_property
    def weights(self) -> list[Expr]:
        """The largest parts of a term that are constants of a channel and a tap."""
        own = {self.channel, self.down.tap, self.along.tap}

        def is_weight(node: Expr) -> bool:
            return node.free <= own and is_constant(node)

        body = self.reader.folds[0].body
        return [
            n for n in walk(body, stop=lambda n: n is self.pixel or is_weight(n)) if is_weight(n)
        ]


def find_stencil_tails(
    groups: Sequence[Group], results: Collection[str]
) -> dict[tuple[int, int], Tail]:
    """By the positions of the product and of its reader."""
    found: dict[tuple[int, int], Tail] = {}
    for at, product in enumerate(groups):
        sides = _layer(product)
        reader = sole_reader(groups, at, results) if sides else None
        is_free = all({at, reader}.isdisjoint(span) for span in found)
        if sides and reader and is_free and (tail := _tail(product, sides, groups[reader])):
            found[at, reader] = tail
    return found


def _layer(group: Group) -> Contraction | None:
    found = contraction(group) if _is_plain(group) and len(group.writes) == 1 else None
    if found is None or len(found.products) > 1 or found.scales:
        return None
    for sides in (found, found.swapped()):
        is_whole = len(sides.cols) == 1 and len(sides.rows) + 1 == len(group.axes)
        if is_whole and is_constant(sides.products[0].b) and points(sides.cols) >= _LEAST_CHANNELS:
            return sides
    return None


def _is_plain(group: Group) -> bool:
    """Whether it reduces once, and stores each point by itself where no group reads it back."""
    if group.kind != "reduce" or group.partials or group.repeat or not group.is_single_pass:
        return False
    written = {write.tensor for write in group.writes}
    are_own = (not (w.combine or w.shared or w.fault) and w.guard is TRUE for w in group.writes)
    return all(are_own) and all(read.tensor not in written for read in group.reads)


def _tail(product: Group, sides: Contraction, reader: Group) -> StencilTail | None:
    (write,) = product.writes
    reads = [read for read in reader.reads if read.tensor == write.tensor]
    if len(reads) != 1 or not _is_plain(reader) or len(reader.folds) != 1 or reads[0].checked:
        return None
    is_window = len(reader.reduced) == 2 and 1 < points(reader.reduced) <= _MOST_TAPS
    if not is_window or reader.folds[0].combine not in (Combine.SUM, Combine.MAX, Combine.MIN):
        return None
    slides, shared = [], {}
    for source, index in zip(write.indices, reads[0].indices, strict=True):
        if not isinstance(source, Axis):
            if source.free or index is not source:
                return None
        elif isinstance(index, Axis) and index in reader.axes and index.extent == source.extent:
            shared[source] = index
        elif slide := _slide(source, index, reader):
            slides.append(slide)
        else:
            return None
    used = [*shared.values(), *(axis for each in slides for axis in (each.pixel, each.tap))]
    is_matched = len(used) == len(set(used)) == len(reader.axes) + 2
    if len(slides) != 2 or not is_matched or sides.cols[0] not in shared:
        return None
    if len(shared) + 2 != len(product.axes) or points([slides[1].source]) > _LONGEST_ROW:
        return None
    pairs = tuple(sorted(shared.items(), key=lambda pair: pair[0] is sides.cols[0]))
    return StencilTail(product, reader, (), sides, slides[0], slides[1], pairs)


def _slide(source: Axis, index: Expr, reader: Group) -> Slide | None:
    form = Linear.of(index)
    pixels, taps = ([x for x in each if x in form.terms] for each in (reader.axes, reader.reduced))
    if (len(pixels), len(taps), len(form.terms)) != (1, 1, 2) or form.terms[taps[0]] != 1:
        return None
    is_fixed = all(isinstance(axis.extent, int) for axis in (source, *pixels, *taps))
    slide = Slide(source, pixels[0], taps[0], form.terms[pixels[0]], form.constant)
    return slide if is_fixed and 0 < slide.step <= points(taps) else None
