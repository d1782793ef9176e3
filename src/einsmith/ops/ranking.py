"""Puts the first few of each row's distinct entries in order, with maps and reductions alone.

| method | for | each entry costs |
| --- | --- | --- |
| extraction | a few | a comparison for each that is wanted |
| counting | short rows | a comparison with every other |
| merging | the rest | a binary search of each neighbouring run, in each of a few rounds |
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from einsmith.ir.dtypes import INT32
from einsmith.ir.expr import Combine, Size, ceil_div, ceil_pow2
from einsmith.ir.walk import hint
from einsmith.ops.array import Array, Shape, coordinates, full, where
from einsmith.ops.builder import Builder
from einsmith.ops.sort_keys import Entries, last_word
from einsmith.ops.views import concatenate, select, unsqueeze

_MOST_EXTRACTED = 8
"""The planner fuses no more dependent reductions than this."""
_LONGEST_EXTRACTED = 4096
_RUNS = (32, 64, 128, 256, 512, 1024)
_WAYS = (2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Work:
    launches: int = 0
    seconds: float = 0
    """Apart from the launches."""

    def __add__(self, other: Work) -> Work:
        return Work(self.launches + other.launches, self.seconds + other.seconds)


@dataclass(frozen=True)
class Costs:
    """Seconds. Each from `comparison` on is for one step in every row."""

    launch: float
    build: float
    """What another kernel must save in each call, to be worth building."""
    comparison: float
    probe: float
    """A step of a binary search."""
    element: float
    """Reading one in order."""
    placement: float
    """Storing an entry out of order."""

    @staticmethod
    def of(device: str, rows: int, bits: int = 32) -> Costs:
        """An entry of a 64-bit key is two words."""
        launch, build, *steps = _CPU if device == "cpu" else _GPU
        return Costs(launch, build, *(each * rows * -(-bits // 32) for each in steps))

    def seconds(self, work: Work) -> float:
        return work.launches * self.launch + work.seconds

    def score(self, work: Work) -> float:
        return self.seconds(work) + work.launches * self.build


_GPU = 1.5e-6, 0.7e-6, 0.25e-12, 0.5e-12, 1.1e-12, 8e-12
"""Of an H200."""
_CPU = 3e-6, 17e-6, 0.07e-9, 0.7e-9, 0.1e-9, 1.4e-9
"""Of two cores with AVX-512."""


@dataclass(frozen=True)
class Method:
    """By default, the whole row is counted."""

    extracts: bool = False
    run: int = 0
    """The length of the runs that are counted, and then merged."""
    ways: tuple[int, ...] = ()
    """How many runs become one, in each round of merging."""


def best_method(costs: Costs, length: int, count: int, may_extract: bool) -> tuple[Method, Work]:
    """For the first `count` of `length` entries."""

    def counting(run: int) -> Work:
        return Work(2, length * (run * costs.comparison + costs.placement * min(count / run, 1)))

    def methods() -> Iterator[tuple[Method, Work]]:
        yield Method(), counting(length)
        if may_extract and count <= _MOST_EXTRACTED and length <= _LONGEST_EXTRACTED:
            yield Method(extracts=True), Work(1, 2 * length * count * costs.comparison)
        for run, most in itertools.product(_RUNS, _WAYS):
            if run < length:
                ways, work = _merging(costs, ceil_pow2(-(-length // run)), run, count, most)
                yield Method(run=run, ways=ways), counting(run) + work

    return min(methods(), key=lambda option: costs.score(option[1]))


def _merging(
    costs: Costs, runs: int, run: int, count: int, most: int
) -> tuple[tuple[int, ...], Work]:
    rounds, work = [], Work()
    while runs > 1:
        run, ways = min(run, count), min(most, runs)
        work += Work(2, runs * run * (ways * run.bit_length() * costs.probe + costs.placement))
        runs, run = runs // ways, run * ways
        rounds.append(ways)
    return tuple(rounds), work


def first_entries(b: Builder, entries: Entries, count: Size, method: Method) -> Entries:
    """The least `count` along the last dimension, which has at least so many, in order."""
    if method.extracts:
        keep = b.materialized if b.size_dynamic else b.stored  # a stage's sizes stay fixed
        return _extracted(b, keep(entries.words[0], "entries"), hint(count))
    if not method.run:
        return _counted(b, entries, count)
    most = ceil_pow2(hint(count))
    b.holds("le", count, most)
    b.holds("le", entries.words[0].shape[-1], ceil_pow2(hint(entries.words[0].shape[-1])))
    runs = _counted(b, entries.map(partial(_grouped, size=method.run)), min(method.run, most))
    for ways in method.ways:
        runs = _merged(b, runs, ways, most)
    shape = (*runs.words[0].shape[:-2], count)
    return runs.map(lambda word: select(word, -2, 0).view(shape, lambda *at: at))


def _extracted(b: Builder, entries: Array, count: int) -> Entries:
    """Each is the least of those after the last. The row is read once, into one kernel."""
    found = [b.reduce(Combine.MIN, entries, -1, keepdim=True)]
    for _ in range(count - 1):
        rest = where(entries > found[-1], entries, last_word(entries))
        found.append(b.reduce(Combine.MIN, rest, -1, keepdim=True))
    return Entries((concatenate(found, entries.ndim - 1),))


def _counted(b: Builder, entries: Entries, count: Size) -> Entries:
    entries = entries.map(partial(b.materialized, name="entries"))
    ours, theirs = entries.map(lambda w: unsqueeze(w, -1)), entries.map(lambda w: unsqueeze(w, -2))
    ranks = b.materialized(b.sum((theirs < ours).to(INT32), -1), "ranks")
    *row, _ = coordinates(ranks.shape)
    return _placed(b, entries, (*ranks.shape[:-1], count), (*row, ranks))


def _placed(b: Builder, entries: Entries, shape: Shape, places: tuple[Array, ...]) -> Entries:
    """Drops those whose rank, the last index, is too high. Padding fills what is left over."""
    is_kept = (places[-1] < shape[-1]) & (entries < entries.map(last_word))
    scatter = partial(b.scatter, only=is_kept, checked=False, unique=True)
    return entries.map(lambda word: scatter(last_word(word).expand(shape), places, word))


def _grouped(word: Array, size: int) -> Array:
    *rows, length = word.shape
    *row, run, place = coordinates((*rows, ceil_div(length, size), size))
    at = run * size + place
    return where(at < length, word[*row, at], last_word(word))


def _merged(b: Builder, runs: Entries, ways: int, most: int) -> Entries:
    """Each `ways` sorted runs become one, of at most `most` entries.

    An entry's place is the count of those before it in all of these runs, its own among them.
    """
    *rows, total, length = runs.words[0].shape
    ways = min(ways, total) if isinstance(total, int) else ways
    *row, run, place, way = coordinates((*rows, total, length, ways))
    other, ours = run // ways * ways + way, runs.map(lambda word: word[*row, run, place])

    def is_before(at: Array) -> Array:
        return runs.map(lambda word: word[*row, other, at]) < ours

    before = full(way.shape, 0, INT32)
    for step in (1 << shift for shift in reversed(range(hint(length).bit_length() - 1))):
        before = b.stored(where(is_before(before + (step - 1)), before + step, before), "before")
    before = where(other < total, before + is_before(before).to(INT32), 0)
    ranks, kept = b.sum(before, -1), min(ceil_pow2(ways) * hint(length), most)
    *row, run, _ = coordinates(ranks.shape)
    return _placed(b, runs, (*rows, ceil_div(total, ways), kept), (*row, run // ways, ranks))
