"""Device memory that is used again, since allocating can cost more than a kernel."""

from __future__ import annotations

from contextlib import suppress

from einsmith.backends.driver import Driver, Memory
from einsmith.errors import TargetError

_KEPT_BYTES = 512 << 20


class MemoryPool:
    """All work on its memory is on one stream, so a block may be reused while that is queued.

    It takes no lock, since the collector may give a block back at any time.
    """

    def __init__(self, driver: Driver, most_kept: int = _KEPT_BYTES) -> None:
        self.driver, self._most_kept = driver, most_kept
        self._spare: dict[int, list[Memory]] = {}
        """By size, the size that was given back longest ago first."""
        self._kept = 0
        self.lent: dict[int, tuple[int, Memory]] = {}
        """Memory in use, by id. The cycle collector would otherwise finalise, and so free, the
        memory of an array in a reference cycle, just as that returns to the pool."""

    @property
    def lent_bytes(self) -> int:
        return sum(size for size, _ in [*self.lent.values()])

    def take(self, size: int) -> PooledMemory:
        with suppress(KeyError, IndexError):
            memory = self._spare[size].pop()
            self._kept -= size
            return PooledMemory(self, size, memory)
        try:
            return PooledMemory(self, size, self.driver.allocate(size))
        except TargetError:
            self.clear()
            return PooledMemory(self, size, self.driver.allocate(size))

    def clear(self) -> None:
        self._spare, self._kept = {}, 0

    def give_back(self, size: int, memory: Memory) -> None:
        del self.lent[id(memory)]
        if size > self._most_kept:
            return
        spare = self._spare
        spare[size] = blocks = spare.pop(size, [])
        blocks.append(memory)
        self._kept += size
        for oldest in [*spare] if self._kept > self._most_kept else ():
            self._kept -= oldest * len(spare.pop(oldest, ()))
            if self._kept <= self._most_kept:
                break


class PooledMemory:
    """Memory that returns to its pool with this object."""

    def __init__(self, pool: MemoryPool, size: int, memory: Memory) -> None:
        self.pool, self.size, self.memory = pool, size, memory
        pool.lent[id(memory)] = size, memory

    def __del__(self) -> None:
        self.pool.give_back(self.size, self.memory)
