"""Calls that copy: NumPy arrays go to a device with memory of its own, and results come back."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from einsmith.api.call import Binding, Run
from einsmith.api.library import NUMPY, Array
from einsmith.api.parameters import Values
from einsmith.backends.driver import Driver
from einsmith.ir.expr import Tensor
from einsmith.runtime.layout import known, span

_KEPT_ALIGNMENT = 256


class _Mirror:
    """An array's bytes on the device, with the same strides and alignment."""

    def __init__(self, driver: Driver, tensor: Tensor, array: Array) -> None:
        self._tensor, self._array = tensor, array
        self._low, high = span(tensor)
        self._size = high - self._low
        self._start = NUMPY.address(array) + self._low
        self._skip = self._start % _KEPT_ALIGNMENT
        self._memory = driver.allocate(max(self._skip + self._size, 1))
        self.address = self._memory.address + self._skip - self._low

    def upload(self) -> None:
        if self._size:
            host = (ctypes.c_uint8 * self._size).from_address(self._start)
            self._memory.write(np.ctypeslib.as_array(host), self._skip)

    def download(self) -> None:
        if self._size:
            array, data = self._array, self._memory.read(self._skip, self._size)
            strides = [step * array.itemsize for step in known(self._tensor.strides)]
            np.copyto(array, np.ndarray(array.shape, array.dtype, data.data, -self._low, strides))


def staged_call(binding: Binding, count: int) -> Run:
    driver, bound, watch = binding.executable.driver, binding.bound, binding.watch
    positions = binding.inspection.positions
    supplied, written, fresh = binding.supplied, binding.written, binding.fresh
    check_overlap = binding.overlap_check()
    params, results, check_limits = binding.params(), binding.results(count), binding.limit_check()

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
        mirrors = [_Mirror(driver, tensor, arrays[tensor.name]) for tensor in supplied]
        changed = [mirror for name, mirror in zip(arrays, mirrors, strict=True) if name in written]
        for mirror in mirrors:
            mirror.upload()
        for slot, tensor in fresh:
            values += (NUMPY.allocator(tensor, binding.inspection.place)(),)
            changed.append(_Mirror(driver, tensor, values[-1]))
            mirrors.insert(slot, changed[-1])
        scratch = driver.allocate(max(bound.scratch_bytes, 1))
        addresses = [mirror.address for mirror in mirrors]
        bound.run(0, watch.address if watch else 0, addresses, scratch.address, scalars)
        driver.synchronize()
        if watch and (message := watch.take()):
            raise IndexError(message)
        for mirror in changed:
            mirror.download()
        return results(values)

    return run
