"""Memory on a GPU, and host memory that a GPU can write to."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from contextlib import suppress

import numpy as np

from einsmith.backends.cuda.context import CudaContext
from einsmith.backends.cuda.library import Constant
from einsmith.backends.driver import ALIGNMENT, Bytes
from einsmith.backends.host_memory import HostMemory
from einsmith.codegen.sizes import require_inside, round_up
from einsmith.errors import TargetError

_SLAB = 1 << 16
"""The bytes that are pinned at a time."""


class DeviceMemory:
    """Each transfer waits for all earlier work on the GPU, and is complete when it returns."""

    def __init__(self, context: CudaContext, size: int) -> None:
        self._context, self._size = context, size
        with context.current() as cuda:
            self.address = cuda.handle("cuMemAlloc_v2", max(size, 1))
        weakref.finalize(self, _free, context, self.address, os.getpid()).atexit = False

    def write(self, data: Bytes, offset: int = 0) -> None:
        data = np.ascontiguousarray(data)
        address = self._at(offset, data.nbytes)
        self._transfer("cuMemcpyHtoD_v2", address, data.ctypes.data, data.nbytes)

    def read(self, offset: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        self._transfer("cuMemcpyDtoH_v2", data.ctypes.data, self._at(offset, size), size)
        return data

    def fill(self, byte: int) -> None:
        self._transfer("cuMemsetD8_v2", self.address, byte, self._size)

    def _at(self, offset: int, size: int) -> int:
        require_inside(offset, size, self._size)
        return self.address + offset

    def _transfer(self, name: str, target: int, source: int, size: int) -> None:
        if size:
            with self._context.current() as cuda:
                cuda.call("cuCtxSynchronize")
                cuda.call(name, target, source, size)
                cuda.call("cuCtxSynchronize")


def _free(context: CudaContext, address: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child cannot use its parent's context
        with suppress(TargetError), context.current() as cuda:
            cuda.call("cuMemFree_v2", address)


class SharedPool:
    """Pinned host memory, mapped into the GPU at the same address.

    No piece is freed or used again, since a captured graph may write to it after its op is gone.
    """

    def __init__(self, context: CudaContext) -> None:
        self._context = context
        self._next = self._stop = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> HostMemory:
        rounded = round_up(max(size, 1), ALIGNMENT)
        with self._lock:
            if self._next + rounded > self._stop:
                self._next = self._pin(length := max(rounded, _SLAB))
                self._stop = self._next + length
            address, self._next = self._next, self._next + rounded
        pinned = (ctypes.c_uint8 * rounded).from_address(address)
        return HostMemory.zeroed(size, np.frombuffer(memoryview(pinned), np.uint8))

    def _pin(self, size: int) -> int:
        flags = Constant.CU_MEMHOSTALLOC_PORTABLE | Constant.CU_MEMHOSTALLOC_DEVICEMAP
        with self._context.current() as cuda:
            address = cuda.handle("cuMemHostAlloc", size, flags)
            if cuda.handle("cuMemHostGetDevicePointer_v2", address, 0) != address:
                raise TargetError("this GPU does not share its address space with the host")
        return address
