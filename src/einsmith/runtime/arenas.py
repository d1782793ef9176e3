"""Host memory that costs few page faults: a fresh 16 MB buffer can cost more than its kernel."""

from __future__ import annotations

import ctypes
import mmap
from collections import deque
from collections.abc import Callable
from functools import cache

from einsmith.backends.host_memory import HostMemory

HUGE_BYTES = 4 << 20
"""From this size on, a buffer is sure to hold a whole huge page."""

_KEPT_BYTES = 256 << 20


class Arena(HostMemory):
    """NumPy asks for huge pages by itself."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size


_spare: deque[Arena] = deque(maxlen=4)


def borrow(size: int) -> Arena:
    """Scratch for one call. Hand it to `give_back` afterwards, so that its pages stay warm."""
    try:
        arena = _spare.pop()
    except IndexError:
        return Arena(size)
    return arena if arena.size >= size else Arena(size)


def give_back(arena: Arena) -> None:
    if arena.size <= _KEPT_BYTES:
        _spare.append(arena)


@cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function


def advise_huge_pages(address: int, size: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        _madvise()(address + skipped, size - skipped, mmap.MADV_HUGEPAGE)
