"""Puts the first few of each row's distinct entries in order, with maps and reductions alone.

| method | for | each entry costs |
| --- | --- | --- |
| a sorting network | rows that fit a tile | a comparison in each of (log n)² / 2 passes |
| extraction | a few | a comparison for each that is wanted |
| counting | short rows | a comparison with every other |
| merging | the rest | a binary search of each neighbouring run, in each of a few rounds |
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from einsmith.ir.dtypes import INT32, INT64
from einsmith.ir.expr import Axis, Combine, Size, Tensor, ceil_div, ceil_pow2
from einsmith.ir.program import Statement
from einsmith.ir.walk import hint
from einsmith.ops.array import Array, Shape, axes_of, coordinates, full, where
from einsmith.ops.builder import Builder
from einsmith.ops.sort_keys import Entries, last_word
from einsmith.ops.views import narrow, select, unsqueeze

_MOST_EXTRACTED = 8
"""The planner fuses no more dependent reductions than this."""
_LONGEST_EXTRACTED = 4096
_RUNS = (32, 64, 256, 512, 1024)
"""A GPU would unroll a run of 128, which takes seconds to build."""
_LONGEST_NETWORK = {"cuda": 8192, "cpu": 4096}
_USUAL_NETWORK = 2048
_SLOT_BITS, _LOW_BITS = 13, 19
"""A place in a network, and the bits of a key that fit a word beside that and a number."""
_WARP_TERMS, _SKIPPED_PASSES = 512, 50
"""A warp that holds only padding skips about so many of a long network's passes."""
_NETWORK_ENDS = 8
"""Loading and storing an entry, in passes."""
_WAYS = (2, 4, 8)
"""The planner unrolls so many searches, and then fuses them with their scatter."""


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
    exchange: float
    """An entry's part in one pass of a network."""
    idle: float
    """How many runs each row needs before networks keep the device busy."""
    longest_network: int

    @staticmethod
    def of(device: str, rows: int, bits: int = 32, size_dynamic: bool = False) -> Costs:
        """An entry of a 64-bit key is two words. A network needs a fixed length."""
        launch, build, *steps, busy = _CPU if device == "cpu" else _GPU
        comparison, probe, element, placement, exchange = (
            each * rows * -(-bits // 32) for each in steps
        )
        longest = 0 if size_dynamic else longest_network(device)
        return Costs(
            launch, build, comparison, probe, element, placement, exchange, busy / rows, longest
        )

    def seconds(self, work: Work) -> float:
        return work.launches * self.launch + work.seconds

    def score(self, work: Work) -> float:
        return self.seconds(work) + work.launches * self.build


_GPU = 1.5e-6, 0.7e-6, 0.3e-12, 0.4e-12, 1.1e-12, 14e-12, 0.28e-12, 132
"""Of an H200."""
_CPU = 3e-6, 17e-6, 0.07e-9, 0.7e-9, 0.1e-9, 1.4e-9, 0.05e-9, 16
"""Of two cores with AVX-512."""


def longest_network(device: str) -> int:
    return _LONGEST_NETWORK.get(device, _USUAL_NETWORK)


def network_passes(length: int) -> int:
    levels = (length - 1).bit_length()
    return levels * (levels + 1) // 2


@dataclass(frozen=True)
class Method:
    """By default, the whole row is counted."""

    extracts: bool = False
    run: int = 0
    """The length of the runs that are put in order, and then merged."""
    ways: tuple[int, ...] = ()
    """How many runs become one, in each round of merging. 0 stands for all."""
    has_network: bool = False
    """Whether a sorting network orders the runs, or else counting."""

    def opened(self) -> Method:
        """For rows that may be far longer than those that it was chosen for."""
        run, ways = max(self.run, _RUNS[0]), (*self.ways[:-1], 0)
        return self if self.extracts else replace(self, run=run, ways=ways)


def best_method(costs: Costs, length: int, count: int, may_extract: bool) -> tuple[Method, Work]:
    """For the first `count` of `length` entries."""

    def counting(run: int) -> Work:
        return Work(2, length * (run * costs.comparison + costs.placement * min(count / run, 1)))

    def network(run: int) -> Work:
        runs = max(-(-length // run), costs.idle)
        skipped = max(run - length, 0) * _SKIPPED_PASSES * (run > 2 * _WARP_TERMS)
        passes = run * (network_passes(run) + _NETWORK_ENDS) - skipped
        return Work(1, runs * passes * costs.exchange)

    def merged(run: int, work: Work, has_network: bool) -> Iterator[tuple[Method, Work]]:
        for most in _WAYS if run < length else ():
            ways, merging = _merging(costs, ceil_pow2(-(-length // run)), run, count, most)
            yield Method(False, run, ways, has_network), work + merging

    def methods() -> Iterator[tuple[Method, Work]]:
        if 1 < length <= costs.longest_network:
            yield Method(run=ceil_pow2(length), has_network=True), network(ceil_pow2(length))
        for run in (costs.longest_network >> shift for shift in range(3) if costs.longest_network):
            yield from merged(run, network(run), True)
        yield Method(), counting(length) + filling
        if may_extract and count <= _MOST_EXTRACTED and length <= _LONGEST_EXTRACTED:
            yield Method(extracts=True), Work(1, 2 * length * count * costs.comparison)
        for run in _RUNS:
            yield from merged(run, counting(run) + filling, False)

    filling = Work(1 if costs.longest_network else 0)  # a kernel that only the network saves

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


def first_numbers(b: Builder, entries: Entries, count: Size, method: Method) -> Array:
    """Of the least `count` entries along the last dimension, which has so many, in order."""
    if method.extracts:
        return _extracted(b, entries, hint(count))
    if not method.run:
        return _counted(b, entries, count).numbers
    length, most = entries.words[0].shape[-1], ceil_pow2(hint(count))
    b.holds("le", count, most)
    b.holds("le", length, ceil_pow2(hint(length)))
    if method.has_network and not method.ways and isinstance(length, int):
        return narrow(_sorted(b, entries, min(most, length)).numbers, -1, 0, count)
    in_order = _sorted if method.has_network else _counted
    runs = in_order(b, entries.map(partial(_grouped, size=method.run)), min(method.run, most))
    for ways in method.ways:
        runs = _merged(b, runs, ways, most)
    return narrow(select(runs.numbers, -2, 0), -1, 0, count)


def least_in_order(b: Builder, x: Array, count: Size) -> Array:
    """Of integers of 32 or 64 bits, along the last dimension, whose fixed length fits a network."""
    *rows, along = axes = axes_of(x.shape)
    tensor = Tensor.dense(b.name("sorted"), x.dtype, (*x.shape[:-1], count))
    ranked = (*rows, Axis("R", count))
    value, dim = (~x).at(axes).expr, len(rows)
    sort = Statement(tensor, ranked, value, Combine.TOP, (along,), is_stored=True, rank=dim)
    b.statements.append(sort)
    return ~Array.of(tensor)


def _sorted(b: Builder, entries: Entries, count: Size) -> Entries:
    if not entries.is_wide:
        return entries.map(lambda word: least_in_order(b, word, count))
    # A radix sort of two digits: the first ends in an entry's place, and the second in its rank.
    entries = entries.map(partial(b.stored, name="entries"))
    keys, low, slots = entries.words[0], 2**_LOW_BITS - 1, 2**_SLOT_BITS - 1
    *row, place = coordinates(keys.shape)
    first = (keys & low) << (63 - _LOW_BITS) | entries.numbers << _SLOT_BITS | place
    by_low = least_in_order(b, first, keys.shape[-1]) & slots
    by_high = least_in_order(b, keys[*row, by_low] & ~low | place, count) & slots
    *row, _ = coordinates(by_high.shape)
    return entries.map(lambda word: b.stored(word[*row, by_low[*row, by_high]], "entries"))


def _extracted(b: Builder, entries: Entries, count: int) -> Array:
    """Each is the least of those after the last.

    The result is stored as a whole row, as a softmax's is, so that it takes only one kernel.
    """
    (word,) = entries.words
    word, place = b.stored(word, "entries"), coordinates(word.shape)[-1]
    found = result = b.reduce(Combine.MIN, word, -1, keepdim=True)
    for rank in range(1, count):
        found = b.reduce(Combine.MIN, where(word > found, word, last_word(word)), -1, keepdim=True)
        result = where(place < rank, result, found)
    numbers = b.materialized(Entries((result,)).numbers.cast(INT32), "extracted")
    return narrow(numbers, -1, 0, count).cast(INT64)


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

    def merged_into(run: Array) -> Array:
        return run // ways if ways else full(run.shape, 0, INT64)

    *row, run, place, way = coordinates((*rows, total, length, ways or total))
    other, ours = merged_into(run) * ways + way, runs.map(lambda word: word[*row, run, place])

    def is_before(at: Array) -> Array:
        return runs.map(lambda word: word[*row, other, at]) < ours

    before = full(way.shape, 0, INT32)
    for step in (1 << shift for shift in reversed(range(hint(length).bit_length() - 1))):
        before = b.stored(where(is_before(before + (step - 1)), before + step, before), "before")
    before = where(other < total, before + is_before(before).to(INT32), 0)
    ranks = b.sum(before, -1)
    shape = (
        (ceil_div(total, ways), min(ceil_pow2(ways) * hint(length), most)) if ways else (1, most)
    )
    *row, run, _ = coordinates(ranks.shape)
    return _placed(b, runs, (*rows, *shape), (*row, merged_into(run), ranks))
