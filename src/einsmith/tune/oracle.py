"""The reference's values and error bounds for a few elements of a result."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from einsmith.ir.program import Program
from einsmith.reference.sampling import Expected, sample, sample_cost
from einsmith.tune.buffers import Array

_TILES = (4, 8, 16, 32, 64, 128, 256, 512, 1024)
_COUNTS = (128, 64, 32, 16, 8)


@dataclass(frozen=True)
class Sample:
    name: str
    points: Array
    expected: Expected

    @staticmethod
    def of(
        program: Program,
        values: Mapping[str, Any],
        name: str,
        points: Array,
        stored: Collection[str] | None = None,
        known: Mapping[str, Array] | None = None,
    ) -> Sample:
        """`stored` intermediates may have been rounded, and `known` ones are taken as they are."""
        return Sample(name, points, sample(program, values, name, points, known, stored))

    def mismatch(self, found: Array) -> str | None:
        wrong = np.flatnonzero(~self.expected.accepts(found))
        if not len(wrong):
            return None
        first = wrong[0]
        return (
            f"{self.name}{self.points[first].tolist()} is {found[first]},"
            f" not {self.expected.value[first]} (give or take {self.expected.error[first]:.3g});"
            f" {len(wrong)} of {len(found)} checked elements are wrong"
        )

    def most_unusual(self, ours: Array, theirs: Array, count: int) -> Array:
        """Where two results differ most, among the differences that this sample cannot explain."""
        with np.errstate(all="ignore"):
            error = np.asarray(self.expected.error, np.float64)
            size = np.abs(np.asarray(self.expected.value, np.float64))
            usable = np.isfinite(error) & np.isfinite(size)
            floor = float(np.median(error[usable])) if usable.any() else 0.0
            scale = float(np.median(size[usable])) if usable.any() else 0.0
            wide = np.float32 if ours.itemsize <= 4 and floor else np.float64
            first, second = ours.astype(wide), theirs.astype(wide)
            usual = np.maximum(np.abs(second) * (floor / scale if scale else 0.0), floor)
            excess = np.abs(np.subtract(first, second)) / usual
        places: Array = np.flatnonzero(~(excess <= 1))
        places = places[~(np.isnan(first[places]) & np.isnan(second[places]))]
        if len(places) > count:
            order = np.nan_to_num(excess[places], nan=np.inf, posinf=np.inf)
            places = places[np.argpartition(-order, count)[:count]]
        return np.asarray(places)


def affordable_count(
    program: Program, name: str, seconds: float, known: Collection[str] = ()
) -> int | None:
    """How many points of `name` the reference can do in `seconds`; None if too few to tell."""
    return next((n for n in _COUNTS if sample_cost(program, name, n, known) <= seconds), None)


def choose_points(shape: tuple[int, ...], count: int) -> Array:
    """The two far corners, then other corners, the edges of likely tiles, and random points."""
    if math.prod(shape) <= count:
        return np.argwhere(np.ones(shape, bool))
    random = np.random.default_rng(0)
    kinds = np.arange(count) % 4
    columns = []
    for size in shape:
        starts = {start for tile in _TILES for start in (tile, (size - 1) // tile * tile)}
        edges = sorted({at for s in starts for at in (s - 1, s) if 0 <= at < size} | {0, size - 1})
        column = np.select(
            [kinds == 0, kinds == 1],
            [random.choice([0, size - 1], count), random.choice(edges, count)],
            random.integers(0, size, count),
        )
        column[:2] = size - 1, 0
        columns.append(column)
    return np.unique(np.stack(columns, axis=1), axis=0)
