"""Places temporaries in one arena, so that those which are never alive together share bytes.

It is greedy by size: the largest goes first, each at the lowest offset that is free for its life.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from einsmith.backends.driver import ALIGNMENT


class LiveRange(NamedTuple):
    first: int
    last: int
    """The first and last kernel that touch the temporary."""
    size: int


def arrange(ranges: Sequence[LiveRange]) -> tuple[list[int], int]:
    """Each temporary's offset, and the arena's size."""
    sizes = [-(-each.size // ALIGNMENT) * ALIGNMENT for each in ranges]
    offsets, rivals, total = [-1] * len(ranges), _interference(ranges), 0
    for number in sorted(range(len(ranges)), key=lambda each: -sizes[each]):
        start, size = 0, sizes[number]
        for taken, length in sorted((offsets[i], sizes[i]) for i in rivals[number]):
            if taken >= start + size:
                break
            if taken >= 0:
                start = max(start, taken + length)
        offsets[number], total = start, max(total, start + size)
    return offsets, total


def stacking(ranges: Sequence[LiveRange]) -> list[tuple[int, list[int]]]:
    """The arrangement for sizes that are known only at run time, for which `ranges` has hints.

    It lists the temporaries from the lowest up, each with those at whose furthest end it starts.
    """
    ranges = [each._replace(size=max(each.size, 1)) for each in ranges]
    (offsets, _), rivals = arrange(ranges), _interference(ranges)
    return [
        (number, [other for other in rivals[number] if offsets[other] < offsets[number]])
        for number in sorted(range(len(ranges)), key=offsets.__getitem__)
    ]


def _interference(ranges: Sequence[LiveRange]) -> list[list[int]]:
    """For each temporary, the others that are alive at some time when it is."""
    rivals: list[list[int]] = [[] for _ in ranges]
    alive: list[int] = []
    for number in sorted(range(len(ranges)), key=lambda each: ranges[each].first):
        alive = [other for other in alive if ranges[other].last >= ranges[number].first]
        for other in alive:
            rivals[other].append(number)
        rivals[number] += alive
        alive.append(number)
    return rivals
