"""Places a region's intermediates in one arena, reusing the bytes of those that are dead."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from einsmith.runtime.artifact import SCRATCH_ALIGNMENT


@dataclass(frozen=True)
class Lease:
    first: int
    last: int
    """The launches that write it first and read it last."""
    size: int


def arrange(leases: Sequence[Lease]) -> tuple[list[int], int]:
    """Each lease's offset, and the arena's size. They come in the order of their first launches."""
    offsets: list[int] = []
    live: list[tuple[int, int, int]] = []  # each block's start, end and last launch
    size = 0
    for lease in leases:
        wanted = -(-lease.size // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        live = sorted(block for block in live if block[2] >= lease.first)
        start = 0
        for begin, end, _ in live:
            if begin - start >= wanted:
                break
            start = end
        live.append((start, start + wanted, lease.last))
        offsets.append(start)
        size = max(size, start + wanted)
    return offsets, size
