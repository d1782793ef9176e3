"""Arrays that stay on a device between calls, with no library but NumPy."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einsmith.api.library import NUMPY, Array, Location
from einsmith.api.spec import element_type
from einsmith.errors import ShapeError, TargetError
from einsmith.ir.expr import Tensor
from einsmith.runtime.error_flags import synchronize_device
from einsmith.runtime.layout import alignment_of, known, span
from einsmith.runtime.pool import MemoryPool, PooledMemory

_LEGACY_STREAM = 1
"""How the CUDA array interface spells stream 0."""


@dataclass(frozen=True, eq=False, repr=False)
class DeviceArray:
    """Made by `es.to_device`, and by ops that are given such arrays. Strides count bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    _place: Location
    _block: PooledMemory
    _offset: int = 0

    @property
    def device(self) -> str:
        """The target, and the device's index, as in `opencl:0`."""
        return str(self._place)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> DeviceArray:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def numpy(self) -> Array:
        """A copy on the host. It waits for the device, and raises as `es.synchronize` does."""
        synchronize_device(self._block.pool.driver)
        return DEVICE_ARRAYS.to_numpy(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot reach the host without a copy")
        return np.asarray(self.numpy(), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._place.kind != "cuda":
            raise AttributeError(f"the array is on {self.device}")
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": self.strides,
            "data": (DEVICE_ARRAYS.address(self) if self.size else 0, False),
            "stream": _LEGACY_STREAM,
        }

    def __getitem__(self, index: Any) -> DeviceArray:
        """A view, chosen as in NumPy by integers, slices, `None` and `...`."""
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            is_basic = part is None or part is ... or isinstance(part, int | np.integer | slice)
            if not is_basic or isinstance(part, bool):
                raise ShapeError(
                    f"a DeviceArray takes integers and slices, not {type(part).__name__};"
                    " gather with an op, as in y[I] = x[ids[I]]"
                )
        # NumPy works out the layout, on an array whose elements are never read.
        outline = as_strided(np.empty(1, self.dtype), self.shape, self.strides)
        view = outline[parts if ... in parts else (*parts, ...)]
        moved = NUMPY.address(view) - NUMPY.address(outline) if view.size else 0
        return replace(self, shape=view.shape, strides=view.strides, _offset=self._offset + moved)

    def __reduce__(self) -> tuple[Any, ...]:
        return to_device, (self.numpy(), self._place.kind, self._place.index)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype.name}{list(self.shape)} on {self.device}>"


def to_device(array: Any, target: str, index: int = 0) -> DeviceArray:
    """Copies an array to device `index` of `target`. Ops then run there, and their results stay."""
    from einsmith.api.inspection import library_of, regular_array
    from einsmith.backends.registry import driver_for, split_target

    array = regular_array("the array", array)
    library = library_of(array)
    if library is None or not library.has_data(array):
        raise ShapeError(f"to_device needs an array that has data, not {array!r}")
    if isinstance(index, bool) or not isinstance(index, int | np.integer):
        raise TargetError(f"a device's index is an integer, not {index!r}")
    if driver_for(target, int(index)).uses_host_memory:
        raise TargetError(f"{target} works in the host's memory, so pass it NumPy arrays")
    place = Location(split_target(target)[0], int(index))
    return upload(np.array(library.to_numpy(array), order="K"), place)


def upload(array: Array, place: Location) -> DeviceArray:
    """The array with its strides, and so with whatever lies between its elements."""
    tensor, _ = NUMPY.describe("the array", array)
    low, high = span(tensor)
    block = _pool(place).take(high - low)
    if array.size:
        corner = array[
            (*(slice(-1, None) if step < 0 else slice(1) for step in array.strides), ...)
        ]
        first = corner.reshape(1).view(np.uint8)
        block.memory.write(as_strided(first, (high - low,), (1,)))
    return DeviceArray(array.shape, array.dtype, array.strides, place, block, -low)


@cache
def _pool(place: Location) -> MemoryPool:
    from einsmith.backends.registry import driver_for

    return MemoryPool(driver_for(place.kind, place.index))


_layout = operator.attrgetter("_place", "dtype", "shape", "strides")


class DeviceArrays:
    """`DeviceArray` as an array library."""

    adopt = None

    @staticmethod
    def address(array: DeviceArray) -> int:
        return array._block.memory.address + array._offset

    def fingerprint(self, array: DeviceArray) -> tuple[object, ...]:
        return DeviceArray, *_layout(array), alignment_of(array._offset)

    def regular(self, name: str, array: DeviceArray) -> DeviceArray:
        return array

    def describe(self, name: str, array: DeviceArray) -> tuple[Tensor, Location]:
        dtype = element_type(array.dtype, name)
        strides = tuple(step // dtype.itemsize for step in array.strides)
        return Tensor(name, dtype, array.shape, strides, alignment_of(array._offset)), array._place

    def has_data(self, array: DeviceArray) -> bool:
        return True

    def guard(self, arrays: Sequence[DeviceArray]) -> Callable[..., bool]:
        layouts = [*map(_layout, arrays)]
        return lambda *values: layouts == [type(v) is DeviceArray and _layout(v) for v in values]

    def allocator(self, tensor: Tensor, place: Location) -> Callable[[], DeviceArray]:
        dtype, pool, size = tensor.dtype.numpy, _pool(place), span(tensor)[1]
        shape = known(tensor.shape)
        strides = tuple(step * dtype.itemsize for step in known(tensor.strides))
        return lambda: DeviceArray(shape, dtype, strides, place, pool.take(size))

    def stream(self, place: Location) -> Callable[[], int]:
        return int

    def will_write(self, name: str, array: DeviceArray) -> None:
        """Every one may be written."""

    def copy(self, array: DeviceArray) -> DeviceArray:
        return upload(self.to_numpy(array), array._place)

    def assign(self, array: DeviceArray, values: DeviceArray) -> None:
        raise AssertionError("a DeviceArray is regular, so no other stands in for it")

    def to_numpy(self, array: DeviceArray) -> Array:
        if not array.size:
            return np.empty(array.shape, array.dtype)
        low, high = span(self.describe("the array", array)[0])
        data = array._block.memory.read(array._offset + low, high - low)
        view: Array = np.ndarray(array.shape, array.dtype, data.data, -low, array.strides)
        return view if view.flags.forc else view.copy()


DEVICE_ARRAYS = DeviceArrays()
