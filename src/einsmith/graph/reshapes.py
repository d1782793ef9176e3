"""Views that split, merge or slice only the fixed dimensions of a buffer with run-time sizes.

x[B, H, G, ~S, D] as [B, H * G, ~S, D]   ->   element (b, i, s, d) is x[b, i // G, i % G, s, d]
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from einsmith.graph.sizes import Dim, volume

Layout = Sequence[tuple[Dim, Dim]]
"""A size and a stride for each dimension."""


@dataclass
class Run:
    """Dimensions of the buffer that follow each other in memory: fixed ones, or one that varies."""

    dims: list[int]
    """From the innermost out."""
    size: Dim
    stride: Dim
    steps: dict[int, int] = field(default_factory=dict)
    """For each of the view's dimensions that moves along it, by how many of its elements."""
    start: int = 0


def runs_behind(view: Layout, offset: Dim, buffer: Layout) -> list[Run] | None:
    """The buffer's runs with the view's way through each, or None if it crosses between them."""
    runs = _runs(buffer)
    fixed = [run for run in runs if isinstance(run.size, int)]
    for dim, (size, stride) in enumerate(view):
        if size == 1 or stride == 0:
            continue
        if isinstance(size, int):
            found = _multiple(stride, fixed)
        else:
            found = next(((r, 1) for r in runs if (r.size, r.stride) == (size, stride)), None)
        if found is None:
            return None
        found[0].steps[dim] = found[1]
    for term in () if offset == 0 else offset.args if _is_sum(offset) else (offset,):
        if (found := _multiple(term, fixed)) is None:
            return None
        found[0].start += found[1]

    def stays_inside(run: Run) -> bool:
        if not isinstance(run.size, int):
            return len(run.steps) == 1
        return bool(run.start + sum(n * (view[d][0] - 1) for d, n in run.steps.items()) < run.size)

    return runs if all(map(stays_inside, runs)) else None


def _runs(buffer: Layout) -> list[Run]:
    runs = [Run([dim], *pair) for dim, pair in enumerate(buffer) if pair[0] != 1]
    while True:
        fixed = [run for run in runs if isinstance(run.size, int)]
        pairs = ((a, b) for a in fixed for b in fixed if b.stride == volume([a.size, a.stride]))
        inner, outer = next(((a, b) for a, b in pairs if a is not b), (None, None))
        if inner is None or outer is None:
            return runs
        inner.dims, inner.size = inner.dims + outer.dims, inner.size * outer.size
        runs.remove(outer)


def _multiple(distance: Dim, runs: Sequence[Run]) -> tuple[Run, int] | None:
    """The run within which it is a whole number of elements, and that number."""
    for run in runs:
        (count, factor), (unit, own) = _split(distance), _split(run.stride)
        if factor == own and unit > 0 and count % unit == 0 and 0 < count // unit < run.size:
            return run, count // unit
    return None


def _split(size: Dim) -> tuple[int, Dim]:
    """A number, and what is left of the size without that factor."""
    if isinstance(size, int):
        return size, 1
    number, rest = size.as_content_primitive()
    return (int(number), rest) if number.is_Integer else (1, size)


def _is_sum(size: Dim) -> bool:
    return bool(getattr(size, "is_Add", False))
