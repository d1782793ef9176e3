"""Device memory that is used again, since allocating can cost more than a kernel."""

from __future__ import annotations

from contextlib import suppress

from einsmith.backends.driver import Driver, Memory
from einsmith.errors import TargetError

_KEPT_BYTES, _KEPT_BLOCKS = 512 << 20, 64


class MemoryPool:
    """All work on its memory is on one stream, so a block may be reused while that is queued."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._spare: list[tuple[int, Memory]] = []  # no lock: the collector may call at any time
        self.lent: dict[int, Memory] = {}
        """Memory in use, by id. The cycle collector would otherwise finalise, and so free, the
        memory of an array in a reference cycle, just as that returns to the pool."""

    def take(self, size: int) -> PooledMemory:
        for entry in self._spare[::-1]:
            if entry[0] == size:
                with suppress(ValueError):  # another thread has taken it
                    self._spare.remove(entry)
                    return PooledMemory(self, *entry)
        try:
            return PooledMemory(self, size, self.driver.allocate(size))
        except TargetError:
            self._spare.clear()
            return PooledMemory(self, size, self.driver.allocate(size))

    def give_back(self, size: int, memory: Memory) -> None:
        spare = self._spare
        del self.lent[id(memory)]
        if size <= _KEPT_BYTES:
            spare.append((size, memory))
        while len(spare) > _KEPT_BLOCKS or sum(kept for kept, _ in spare[:]) > _KEPT_BYTES:
            del spare[:1]


class PooledMemory:
    """Memory that returns to its pool with this object."""

    def __init__(self, pool: MemoryPool, size: int, memory: Memory) -> None:
        self.pool, self.size, self.memory = pool, size, memory
        pool.lent[id(memory)] = memory

    def __del__(self) -> None:
        self.pool.give_back(self.size, self.memory)
