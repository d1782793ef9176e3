"""Buffers at fixed addresses, through which a CUDA graph reaches small tensors that keep moving.

In a loop that generates text, the weights and the cache stay where they are. The token, the mask
and the logits are new at each step, and lie wherever the allocator has room.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

Addresses: TypeAlias = tuple[int, ...]
_Copy: TypeAlias = Callable[[int, int, int], None]

_PATIENCE = 4
"""So many calls may miss a graph for small tensors alone, before those are copied."""
_SMALL_BYTES, _SMALL_SHARE = 1 << 20, 0.01
"""The buffers may take so many bytes in all, or this share of what a call touches."""
_LAUNCHES_PER_COPY = 2
"""With fewer, launching directly is as quick."""


class PlanOperand(NamedTuple):
    """What lies at one of a call's addresses. Scratch is neither an input nor an output."""

    size: int
    is_input: bool = False
    is_output: bool = False
    is_pinned: bool = False
    """Whether no copy may stand for it, as for an input that is written in place."""


class StaticBuffers:
    """Its caller holds a lock from `instead_of` to `copy_out`. Each stream has its own buffers."""

    def __init__(
        self,
        operands: Callable[[], Sequence[PlanOperand]],
        launches: int,
        allocate: Callable[[int], tuple[int, object]],
        stream: Callable[[], int],
    ) -> None:
        """`allocate` gives an address, and what keeps its memory alive."""
        self._describe, self._launches = operands, launches
        self._allocate, self._stream = allocate, stream
        self._last: Addresses = ()
        self._misses = 0
        self._moved: set[int] = set()
        self._places: list[int] = []
        self._buffers: dict[tuple[int, int], tuple[int, object]] = {}

    @cached_property
    def _operands(self) -> Sequence[PlanOperand]:
        return self._describe()

    def instead_of(self, addresses: Addresses) -> Addresses:
        if not self._places:
            return addresses
        own, stream = [*addresses], self._stream()
        for place in self._places:
            if (stream, place) not in self._buffers:
                self._buffers[stream, place] = self._allocate(self._operands[place].size)
            own[place] = self._buffers[stream, place][0]
        return tuple(own)

    def learns_from(self, addresses: Addresses) -> bool:
        """Notes a call that found no graph. Says whether more tensors are copied from now on."""
        last, self._last = self._last or addresses, addresses
        moved = {
            at for at, (old, new) in enumerate(zip(last, addresses, strict=True)) if old != new
        }
        if not moved or not self._are_worth_copying(moved | self._moved):
            return False
        self._moved |= moved
        self._misses += 1
        if self._misses < _PATIENCE or len(self._moved) == len(self._places):
            return False
        self._places = sorted(self._moved)
        return True

    def _are_worth_copying(self, places: set[int]) -> bool:
        chosen = [self._operands[place] for place in places]
        most = max(_SMALL_BYTES, _SMALL_SHARE * sum(each.size for each in self._operands))
        copies = sum(each.is_input or each.is_output for each in chosen)
        is_quick = copies * _LAUNCHES_PER_COPY <= self._launches
        is_small = sum(each.size for each in chosen) <= most
        return is_quick and is_small and not any(each.is_pinned for each in chosen)

    def copy_in(self, copy: _Copy, own: Addresses, given: Addresses) -> None:
        for place in self._places:
            if (operand := self._operands[place]).is_input and operand.size:
                copy(own[place], given[place], operand.size)

    def copy_out(self, copy: _Copy, own: Addresses, given: Addresses) -> None:
        for place in self._places:
            if (operand := self._operands[place]).is_output and operand.size:
                copy(given[place], own[place], operand.size)
