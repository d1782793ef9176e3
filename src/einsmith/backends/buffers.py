"""A driver for any API whose memory is buffer objects, where the runtime expects addresses."""

from __future__ import annotations

import ctypes
import itertools
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from einsmith.backends.driver import Binary, Bytes, Launch, Linked, Memory
from einsmith.backends.host_memory import HostMemory
from einsmith.codegen.arguments import FAULT_BYTES, scalar_type
from einsmith.codegen.sizes import byte_span, require_inside, round_up
from einsmith.codegen.source import Argument, Source
from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.ir.expr import Param, Sym, Tensor
from einsmith.ir.walk import evaluate_size

_OFFSET_BITS, _NUMBERS = 40, 2**23 - 1
"""An address is a buffer's number, followed by this many bits of offset."""
GRAIN = 16
"""A buffer's size is a multiple of this, since a kernel may touch the whole word around a byte."""
_FILL_BYTES = 1 << 24


class Window(NamedTuple):
    """Where a tensor or an error flag lies in a buffer, in bytes."""

    buffer: Any
    origin: int
    """Of the element at index zero. With negative strides it is not the first."""
    start: int
    stop: int


Dispatch: TypeAlias = Callable[[int, Sequence[Window | np.generic]], None]
"""`dispatch(blocks, values)` queues one kernel, with a value for each of its `arguments`."""


class BufferDriver(ABC):
    """A subclass queues all work in one order, and is called by one thread at a time."""

    uses_host_memory = False

    def __init__(self, device: Device) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.is_timing = False
        self.largest_tensor = device.max_buffer_bytes or 1 << _OFFSET_BITS
        """In bytes."""
        self._numbers = (1 + count % _NUMBERS for count in itertools.count())
        self._memories: weakref.WeakValueDictionary[int, _Memory] = weakref.WeakValueDictionary()

    @abstractmethod
    def create(self, size: int) -> Any:
        """A buffer, freed with the last reference to it. `size` is a multiple of 16."""

    @abstractmethod
    def write(self, buffer: Any, offset: int, data: Bytes) -> None: ...

    @abstractmethod
    def read(self, buffer: Any, offset: int, size: int) -> Bytes: ...

    @abstractmethod
    def load(self, source: Source, binary: Binary) -> Dispatch: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def measure(self, calls: Sequence[Callable[[int], None]], budget: float) -> float:
        """As `Driver.time`."""

    def forget(self) -> None:  # noqa: B027
        """Drops whatever keeps buffers alive, since one has been freed. Any thread may call it."""

    def time(self, calls: Sequence[Callable[[int], None]], budget: float) -> float:
        with self.lock:
            self.is_timing = True
            try:
                return self.measure(calls, budget)
            finally:
                self.is_timing = False

    def link(
        self,
        kernels: Sequence[tuple[Source, Binary]],
        tensors: Sequence[str],
        params: Sequence[Param],
    ) -> Linked:
        with self.lock:
            loaded = [(source, self.load(source, binary)) for source, binary in kernels]
        return _LinkedBuffers(self, loaded, tensors, params)

    def allocate(self, size: int) -> Memory:
        with self.lock:
            number = next(each for each in self._numbers if each not in self._memories)
            memory = self._memories[number] = _Memory(self, number << _OFFSET_BITS, size)
        return memory

    def allocate_shared(self, size: int) -> Memory:
        """A launch that may fault waits for its kernels, and then copies their words here."""
        return HostMemory.zeroed(size)

    def locate(self, address: int, low: int, high: int) -> tuple[_Memory, int]:
        """The allocation that holds the bytes from `low` to `high`, counted from `address`, and
        that address's offset in it."""
        memory = self._memories.get(address >> _OFFSET_BITS)
        origin = address & ((1 << _OFFSET_BITS) - 1)
        if memory is None or origin + low < 0 or origin + high > memory.size:
            raise TargetError(f"an argument is not in the memory of {self.device.name}")
        return memory, origin

    def window(self, address: int, low: int, high: int) -> Window:
        memory, origin = self.locate(address, low, high)
        return Window(memory.buffer, origin, origin + low, origin + high)


class _Memory:
    def __init__(self, driver: BufferDriver, address: int, size: int) -> None:
        self._driver, self.address, self.size = driver, address, size
        self.buffer = driver.create(round_up(max(size, 1), GRAIN))

    def __del__(self) -> None:
        self._driver.forget()

    def write(self, data: Bytes, offset: int = 0) -> None:
        require_inside(offset, data.size, self.size)
        if data.size:
            with self._driver.lock:
                self._driver.write(self.buffer, offset, np.ascontiguousarray(data).reshape(-1))

    def read(self, offset: int, size: int) -> Bytes:
        require_inside(offset, size, self.size)
        if not size:
            return np.empty(0, np.uint8)
        with self._driver.lock:
            return self._driver.read(self.buffer, offset, size)

    def fill(self, byte: int) -> None:
        piece = np.full(min(self.size, _FILL_BYTES), byte, np.uint8)
        for offset in range(0, self.size, _FILL_BYTES):
            self.write(piece[: self.size - offset], offset)


_Getter: TypeAlias = Callable[[Sequence[Any]], Window | np.generic]


class _LinkedBuffers:
    def __init__(
        self,
        driver: BufferDriver,
        kernels: Sequence[tuple[Source, Dispatch]],
        tensors: Sequence[str],
        params: Sequence[Param],
    ) -> None:
        self._driver, self._kernels = driver, kernels
        self._tensors, self._params = list(tensors), params
        self._words = driver.allocate(FAULT_BYTES * len(kernels))
        self._words.fill(0)

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        driver = self._driver
        steps = [
            (dispatch, blocks, [self._getter(each, sizes, position) for each in source.arguments])
            for position, (source, dispatch) in enumerate(self._kernels)
            if (blocks := evaluate_size(source.blocks, sizes)) > 0
        ]

        def launch(stream: int, faults: int, *values: Any) -> None:
            with driver.lock, np.errstate(over="ignore"):
                for dispatch, blocks, getters in steps:
                    dispatch(blocks, [get(values) for get in getters])
                if faults and not driver.is_timing:
                    self._report(faults)

        return launch

    def _getter(self, argument: Argument, sizes: Mapping[str, int], position: int) -> _Getter:
        window = self._driver.window
        match argument:
            case Tensor(name):
                slot, (low, high) = self._tensors.index(name), self._span(argument, sizes)
                if low == high:  # PyTorch gives an empty tensor no address
                    return lambda _: window(self._words.address, 0, 0)
                return lambda values: window(values[slot], low, high)
            case Param():
                slot = len(self._tensors) + self._params.index(argument)
                convert: Callable[[Any], np.generic] = scalar_type(argument).numpy.type
                return lambda values: convert(values[slot])
            case Sym(name):
                size: np.generic = scalar_type(argument).numpy.type(sizes[name])
                return lambda _: size
        word = window(self._words.address + FAULT_BYTES * position, 0, FAULT_BYTES)
        return lambda _: word

    def _span(self, tensor: Tensor, sizes: Mapping[str, int]) -> tuple[int, int]:
        low, high = byte_span(tensor, sizes)
        if (most := self._driver.largest_tensor) < high - low:
            raise TargetError(
                f"{tensor.name} spans {high - low} bytes, and the limit for one tensor on"
                f" {self._driver.device.name} is {most}"
            )
        return low, high

    def _report(self, address: int) -> None:
        """Moves the faults from the device's words to the host's, at `address`."""
        ours = self._words.read(0, FAULT_BYTES * len(self._kernels)).view(np.int32)
        if ours.any():
            theirs = (ctypes.c_int32 * len(ours)).from_address(address)
            for position in np.flatnonzero(ours).tolist():
                theirs[position] = ours[position]
            self._words.fill(0)
