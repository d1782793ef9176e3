"""Calls that copy: NumPy arrays go to a device with memory of its own, and results come back."""

from __future__ import annotations

import ctypes
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from einsmith.api.call import CallBinding, Run
from einsmith.api.library import HOST, NUMPY, Array
from einsmith.api.parameters import Values
from einsmith.backends.driver import ALIGNMENT, Driver
from einsmith.ir.expr import Tensor
from einsmith.runtime.bind_plan import ArrayHooks
from einsmith.runtime.layout import known, span
from einsmith.runtime.pool import MemoryPool

_pool: Any = cache(MemoryPool)
_address = attrgetter("address")


class _DeviceCopy:
    """Room on the device for a tensor, with its strides and the alignment of the address `like`."""

    def __init__(self, pool: Driver | MemoryPool, tensor: Tensor, like: int = 0) -> None:
        self._tensor = tensor
        self._low, high = span(tensor)
        self._size = high - self._low
        self._skip = (like + self._low) % ALIGNMENT
        size = max(self._skip + self._size, 1)
        if isinstance(pool, MemoryPool):
            self._block = pool.take(size)
            self._memory = self._block.memory
        else:
            self._memory = pool.allocate(size)
        self.address = self._memory.address + self._skip - self._low

    def upload(self, array: Array) -> None:
        if self._size:
            host = (ctypes.c_uint8 * self._size).from_address(NUMPY.address(array) + self._low)
            self._memory.write(np.ctypeslib.as_array(host), self._skip)

    def download(self, array: Array | None = None) -> Array:
        array = NUMPY.allocator(self._tensor, HOST)() if array is None else array
        if self._size:
            data = self._memory.read(self._skip, self._size)
            strides = [step * array.itemsize for step in known(self._tensor.strides)]
            np.copyto(array, np.ndarray(array.shape, array.dtype, data.data, -self._low, strides))
        return array


def staged_call(binding: CallBinding, count: int) -> Run:
    driver, positions = binding.driver, binding.inspection.positions
    supplied, written = binding.supplied, binding.written
    check_overlap = binding.overlap_check()
    params, results, check_limits = binding.params(), binding.results(count), binding.limit_check()
    # A model's arena is large, and its CUDA graph needs the same addresses again.
    pool = _pool(driver) if binding.parameters.is_model else driver
    allocator = partial(partial, _DeviceCopy, pool)
    launch = binding.bind(ArrayHooks(allocator, _address, waits=True))

    def run(values: Values, known: bool) -> Any:
        if not known:
            return None
        if check_limits:
            check_limits(values)
        arrays = {tensor.name: values[positions[tensor.name]] for tensor in supplied}
        check_overlap([NUMPY.address(array) for array in arrays.values()])
        for name in written:
            NUMPY.will_write(name, arrays[name])
        scalars = [convert(values[position]) for position, convert in params]
        copies = {t.name: _DeviceCopy(pool, t, NUMPY.address(arrays[t.name])) for t in supplied}
        for name, copy in copies.items():
            copy.upload(arrays[name])
        outputs = launch(*(copy.address for copy in copies.values()), *scalars)
        for name in written:
            copies[name].download(arrays[name])
        return results(values + tuple(output.download() for output in outputs))

    return run
