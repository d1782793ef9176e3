"""What a call needs of an array library, and NumPy's answers."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np

from einsmith.api.spec import element_type
from einsmith.errors import ShapeError
from einsmith.ir.expr import Tensor
from einsmith.runtime.bind_plan import ArrayHooks
from einsmith.runtime.layout import alignment_of, end_of, is_dense, known

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


@dataclass(frozen=True)
class Location:
    """Where an array lives."""

    kind: str = "cpu"
    index: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.index}"


HOST = Location()


class Library(Protocol):
    """The functions that it hands out run on every call, and must be as cheap as they can be."""

    @property
    def address(self) -> Callable[[Any], int]: ...

    @property
    def adopt(self) -> Callable[[Any], Any] | None:
        """Makes one of its arrays from a PyTorch tensor with no copy, if it can."""

    def fingerprint(self, array: Any) -> tuple[object, ...]:
        """Equal for two arrays only where one prepared call serves both."""

    def regular(self, name: str, array: Any) -> Any:
        """`array` where a kernel can use its memory as it is, else a copy that one can."""

    def describe(self, name: str, array: Any) -> tuple[Tensor, Location]: ...

    def has_data(self, array: Any) -> bool: ...

    def guard(self, arrays: Sequence[Any]) -> Callable[..., bool]:
        """Tests that as many other values are like `arrays`, in all but their addresses."""

    def allocator(self, tensor: Tensor, place: Location) -> Callable[[], Any]: ...

    def stream(self, place: Location) -> Callable[[], int]:
        """Gives the current stream's handle. Without streams it is `int`, the cheapest way to 0."""

    def will_write(self, name: str, array: Any) -> None: ...

    def copy(self, array: Any) -> Any: ...

    def assign(self, array: Any, values: Any) -> None: ...

    def to_numpy(self, array: Any) -> Array:
        """A view where it can be, else a copy."""


def array_hooks(library: Library, place: Location) -> ArrayHooks:
    allocator = partial(library.allocator, place=place)
    return ArrayHooks(allocator, library.address, library.stream(place), library.adopt)


def _address_reader() -> Callable[[Array], int]:
    """`array.ctypes.data` takes ten times as long as reading the field that NumPy's C API does."""
    pointer_at, offset = ctypes.c_size_t.from_address, object.__basicsize__

    def from_field(array: Array) -> int:
        return pointer_at(id(array) + offset).value

    probe = np.empty(8)[3:]
    return from_field if from_field(probe) == probe.ctypes.data else lambda a: a.ctypes.data


class NumPy:
    address = staticmethod(_address_reader())

    def adopt(self, tensor: Any) -> Array:
        from einsmith.api.pytorch import PYTORCH

        return PYTORCH.to_numpy(tensor)

    def fingerprint(self, array: Array) -> tuple[object, ...]:
        address = self.address(array)
        return type(array), array.dtype, array.shape, array.strides, alignment_of(address)

    def regular(self, name: str, array: Array) -> Array:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise ShapeError(f"{name} is a masked array: pass {name}.filled(value) in its place")
        size = element_type(array.dtype, name).itemsize
        steps = [step for step, count in zip(array.strides, array.shape, strict=True) if count > 1]
        aligned = not any(offset % size for offset in (self.address(array), *steps))
        if array.dtype.isnative and aligned:
            return array
        return np.array(array, array.dtype.newbyteorder("="))

    def describe(self, name: str, array: Array) -> tuple[Tensor, Location]:
        dtype, alignment = element_type(array.dtype, name), alignment_of(self.address(array))
        strides = tuple(step // dtype.itemsize for step in array.strides)
        return Tensor(name, dtype, array.shape, strides, alignment), HOST

    def has_data(self, array: Array) -> bool:
        return True

    def guard(self, arrays: Sequence[Array]) -> Callable[..., bool]:
        layouts = [(type(array), array.dtype, array.shape, array.strides) for array in arrays]

        def fits(*values: Any) -> bool:
            try:
                return [(type(v), v.dtype, v.shape, v.strides) for v in values] == layouts
            except AttributeError:
                return False

        return fits

    def allocator(self, tensor: Tensor, place: Location) -> Callable[[], Array]:
        shape, dtype = known(tensor.shape), tensor.dtype.numpy
        if 0 in shape or is_dense(tensor):
            return partial(np.empty, shape, dtype)
        size, strides = end_of(tensor, {}), [n * dtype.itemsize for n in known(tensor.strides)]
        return lambda: np.ndarray(shape, dtype, np.empty(size, np.uint8).data, 0, strides)

    def stream(self, place: Location) -> Callable[[], int]:
        return int

    def will_write(self, name: str, array: Array) -> None:
        if not array.flags.writeable:
            raise ShapeError(f"the op writes to {name}, which is read-only")

    def copy(self, array: Array) -> Array:
        return np.array(array)

    def assign(self, array: Array, values: Array) -> None:
        np.copyto(array, values)

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)


NUMPY = NumPy()
