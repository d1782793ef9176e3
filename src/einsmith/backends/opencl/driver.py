"""The driver of an OpenCL device: one context, and one in-order queue."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any

import numpy as np

from einsmith.backends.buffers import BufferDriver, Dispatch, Window
from einsmith.backends.driver import Binary, Bytes
from einsmith.backends.opencl.compile import context_of, kernel_for
from einsmith.backends.opencl.detect import opencl
from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.errors import TargetError

_MOST_SAMPLES = 200


class OpenClDriver(BufferDriver):
    """Runs kernels on pyopencl's device `handle`, within the limits of the profile `device`."""

    def __init__(self, handle: Any, device: Device) -> None:
        super().__init__(device)
        self._cl, self._handle = opencl(), handle
        self._events: list[Any] = []
        with self._doing("open"):
            self._context = context_of(handle)
            timed = self._cl.command_queue_properties.PROFILING_ENABLE
            self._queue = self._cl.CommandQueue(self._context, properties=timed)

    def create(self, size: int) -> Any:
        with self._doing(f"allocate {size} bytes on"):
            return self._cl.Buffer(self._context, self._cl.mem_flags.READ_WRITE, size)

    def write(self, buffer: Any, offset: int, data: Bytes) -> None:
        with self._doing("copy to"):
            self._cl.enqueue_copy(self._queue, buffer, data, dst_offset=offset)

    def read(self, buffer: Any, offset: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        with self._doing("copy from"):
            self._cl.enqueue_copy(self._queue, data, buffer, src_offset=offset)
        return data

    def load(self, source: Source, binary: Binary) -> Dispatch:
        threads, enqueue = binary.facts["threads"], self._cl.enqueue_nd_range_kernel
        kernel = kernel_for(source, self.device, self._handle, threads)

        def dispatch(blocks: int, values: Sequence[Window | np.generic]) -> None:
            with self._doing(f"launch {source.name} on"):
                for position, parameter in enumerate(_parameters(values)):
                    kernel.set_arg(position, parameter)
                event = enqueue(self._queue, kernel, (blocks * threads,), (threads,))
            if self.is_timing:
                self._events.append(event)

        return dispatch

    def synchronize(self) -> None:
        with self._doing("finish the work on"):
            self._queue.finish()

    def measure(self, calls: Sequence[Callable[[int], None]], budget: float) -> float:
        (once,) = self._durations(calls[:1])
        count = min(int(budget / max(once, 1e-6)), _MOST_SAMPLES)
        return statistics.median(
            self._durations(list(islice(cycle(calls), 1, count + 1))) or [once]
        )

    def _durations(self, calls: Sequence[Callable[[int], None]]) -> list[float]:
        """Each call's kernel time on the device's clock, without the gaps between kernels."""
        runs = []
        for call in calls:
            self._events = []
            call(0)
            runs.append(self._events)
        self.synchronize()
        return [1e-9 * sum(each.profile.end - each.profile.start for each in run) for run in runs]

    @contextmanager
    def _doing(self, action: str) -> Iterator[None]:
        try:
            yield
        except self._cl.Error as error:
            raise TargetError(f"OpenCL could not {action} {self.device.name}: {error}") from None


def _parameters(values: Sequence[Window | np.generic]) -> Iterator[Any]:
    """A tensor is a buffer and an offset in bytes, since a sub-buffer cannot start anywhere."""
    for value in values:
        yield from (value.buffer, np.int64(value.origin)) if isinstance(value, Window) else (value,)
