"""Memory that the host reads and writes in place."""

from __future__ import annotations

import numpy as np

from einsmith.backends.driver import ALIGNMENT, Bytes


def aligned_empty(size: int) -> Bytes:
    array = np.empty(size + ALIGNMENT, np.uint8)
    return array[-array.ctypes.data % ALIGNMENT :][:size]


class HostMemory:
    """`size` bytes of its own, or the bytes of `array`."""

    def __init__(self, size: int, array: Bytes | None = None) -> None:
        if array is None:
            array = aligned_empty(max(size, 1))
        self.address: int = array.ctypes.data
        self._bytes = array[:size]

    @staticmethod
    def zeroed(size: int, array: Bytes | None = None) -> HostMemory:
        memory = HostMemory(size, array)
        memory.fill(0)
        return memory

    def write(self, data: Bytes, offset: int = 0) -> None:
        self._bytes[offset : offset + data.size] = data.reshape(-1)

    def read(self, offset: int, size: int) -> Bytes:
        return self._bytes[offset : offset + size].copy()

    def fill(self, byte: int) -> None:
        self._bytes.fill(byte)
