"""Cycles among statements, and the axis along which one advances.

Statements are known by their positions, so parsed and typed programs share this.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product

_MOST_TRIALS = 256
"""Of ways to match dimensions. Only a read that has one axis in several indices gives a choice."""


@dataclass(frozen=True)
class Dependence:
    """One read, by the statement `reader`, of what the statement `source` defines."""

    reader: int
    source: int
    shifts: tuple[tuple[int, int] | None, ...]
    """For each index that is a constant plus an axis of the reader's result: that axis's
    dimension, and the constant."""


@dataclass(frozen=True)
class Stepping:
    order: tuple[int, ...]
    """The statements within one step."""
    dims: Mapping[int, int]
    """For each statement, the dimension that the steps run along."""
    is_reversed: bool


def components(sources: Sequence[Collection[int]]) -> list[list[int]]:
    """The strongly connected components (Tarjan's), each after those that it reads.

    Statements that already stand after their sources keep their order.
    """
    found: list[list[int]] = []
    lowest: dict[int, int] = {}
    open_: list[int] = []
    closed = len(sources)
    for root in range(len(sources)):
        if root in lowest:
            continue
        lowest[root] = len(open_)
        path = [(root, len(open_), iter(sorted(sources[root])))]
        open_.append(root)
        while path:
            at, place, rest = path[-1]
            source = next(rest, None)
            if source is None:
                path.pop()
                if lowest[at] == place:
                    found.append(sorted(open_[place:]))
                    lowest |= dict.fromkeys(open_[place:], closed)
                    del open_[place:]
                elif path:
                    lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[at])
            elif source in lowest:
                lowest[at] = min(lowest[at], lowest[source])
            else:
                lowest[source] = len(open_)
                path.append((source, len(open_), iter(sorted(sources[source]))))
                open_.append(source)
    return found


def aligned_dims(first: int, rank: int, reads: Sequence[Dependence]) -> Iterator[dict[int, int]]:
    """Each choice of a dimension for every statement, such that all reads only shift along it."""
    by_reader: dict[int, list[Dependence]] = {}
    for read in reads:
        by_reader.setdefault(read.reader, []).append(read)

    def choices(read: Dependence, dim: int) -> list[int]:
        return [at for at, shift in enumerate(read.shifts) if shift and shift[0] == dim]

    def extended(start: int) -> Iterator[dict[int, int]]:
        pending = [({first: start}, [first])]
        for _ in range(_MOST_TRIALS * len(by_reader)):
            if not pending:
                return
            dims, unread = pending.pop()
            if not unread:
                yield dims
                continue
            allowed: dict[int, list[int]] = {}
            for read in by_reader[unread[0]]:
                own = choices(read, dims[unread[0]])
                earlier = [dims[read.source]] if read.source in dims else own
                allowed[read.source] = [d for d in allowed.get(read.source, earlier) if d in own]
            rest = [*unread[1:], *(source for source in allowed if source not in dims)]
            for picked in islice(product(*allowed.values()), _MOST_TRIALS):
                pending.append((dims | dict(zip(allowed, picked, strict=True)), rest))

    for start in range(rank):
        yield from extended(start)


def shift_along(read: Dependence, dims: Mapping[int, int]) -> int:
    shift = read.shifts[dims[read.source]]
    assert shift is not None
    return shift[1]


def stepping(members: Sequence[int], rank: int, reads: Sequence[Dependence]) -> Stepping | None:
    """How a cycle runs, if it can. `rank` is its first member's, and `reads` lie within it."""
    places = {member: place for place, member in enumerate(members)}
    for dims in aligned_dims(members[0], rank, reads):
        shifts = [shift_along(read, dims) for read in reads]
        if min(shifts) < 0 < max(shifts):
            continue
        at_once: list[set[int]] = [set() for _ in members]
        for read, shift in zip(reads, shifts, strict=True):
            if not shift:
                at_once[places[read.reader]].add(places[read.source])
        order = components(at_once)
        if all(len(each) == 1 and each[0] not in at_once[each[0]] for each in order):
            return Stepping(tuple(members[each[0]] for each in order), dims, max(shifts) > 0)
    return None
