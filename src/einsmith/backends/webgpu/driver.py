"""The driver of a wgpu device. `codegen/simt/wgsl.py` declares the bindings that it fills."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any

import numpy as np

from einsmith.backends.buffers import GRAIN, BufferDriver, Dispatch, Window
from einsmith.backends.driver import Binary, Bytes
from einsmith.backends.webgpu.compile import pipeline_for
from einsmith.backends.webgpu.detect import BINDING_ALIGNMENT, opened, wgpu
from einsmith.backends.webgpu.lavapipe import OVERRUN, cuts_loops
from einsmith.codegen.resources import ResourceError, require
from einsmith.codegen.sizes import round_up
from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.ir.expr import Tensor

_WORD = 4
_GRID_SIDE = 65535
"""The most workgroups along one dimension of a dispatch. A larger grid gets a second."""
_BATCH_SECONDS = 2e-3
"""A timed batch should run this long, to hide the cost of submitting it."""
_MOST_CALLS, _MOST_BATCHES = 64, 9


class WebGpuDriver(BufferDriver):
    """Runs kernels on wgpu's `adapter`, within the limits of the profile `device`."""

    def __init__(self, adapter: Any, device: Device) -> None:
        super().__init__(device)
        self._adapter, self._gpu, self._usage = adapter, opened(adapter), wgpu().BufferUsage
        self._batch: list[Any] = []
        self._flag = self.create(GRAIN)
        """Set by a kernel that hit lavapipe's limit on loop iterations."""

    def create(self, size: int) -> Any:
        usage = self._usage.STORAGE | self._usage.COPY_SRC | self._usage.COPY_DST
        with self._doing(f"allocate {size} bytes on"):
            return self._gpu.create_buffer(size=size, usage=usage)

    def write(self, buffer: Any, offset: int, data: Bytes) -> None:
        """WebGPU copies whole words, so the bytes around unaligned ends are read first."""
        start, stop = offset - offset % _WORD, offset + data.size
        before = self.read(buffer, start, offset - start)
        after = self.read(buffer, stop, -stop % _WORD)
        if before.size or after.size:
            data = np.concatenate([before, data, after])
        with self._doing("copy to"):
            self._gpu.queue.write_buffer(buffer, start, data)

    def read(self, buffer: Any, offset: int, size: int) -> Bytes:
        if not size:
            return np.empty(0, np.uint8)
        skipped = offset % _WORD
        length = round_up(skipped + size, _WORD)
        with self._doing("copy from"):
            words = self._gpu.queue.read_buffer(buffer, offset - skipped, length)
        return np.frombuffer(words, np.uint8)[skipped : skipped + size].copy()

    def load(self, source: Source, binary: Binary) -> Dispatch:
        pipeline, layout = pipeline_for(source, self._adapter)

        def dispatch(blocks: int, values: Sequence[Window | np.generic]) -> None:
            require(source, self.device, "blocks", blocks, 2**31 - _GRID_SIDE)
            rows = -(-blocks // _GRID_SIDE)
            with self._doing(f"launch {source.name} on"):
                entries = self._entries(source, blocks, values)
                encoder = self._gpu.create_command_encoder()
                run = encoder.begin_compute_pass()
                run.set_pipeline(pipeline)
                run.set_bind_group(0, self._gpu.create_bind_group(layout=layout, entries=entries))
                run.dispatch_workgroups(-(-blocks // rows), rows)
                run.end()
                self._batch.append(encoder.finish())
                if not self.is_timing:
                    self._submit()

        return dispatch

    def synchronize(self) -> None:
        with self.lock:
            if self.read(self._flag, 0, _WORD).any():  # a read waits for all earlier work
                self.write(self._flag, 0, np.zeros(_WORD, np.uint8))
                raise ResourceError(OVERRUN)

    def measure(self, calls: Sequence[Callable[[int], None]], budget: float) -> float:
        """Times batches on the host's clock. Their commands are encoded before the clock starts."""
        once = self._batch_seconds(calls[:1])
        if once > budget:
            return once
        size = int(min(max(_BATCH_SECONDS / once, 1) ** 2, _MOST_CALLS))
        batches = min(max(int(budget / (once * size)), 1), _MOST_BATCHES)
        turns = cycle(calls)
        times = [self._batch_seconds(list(islice(turns, size))) for _ in range(batches)]
        return statistics.median(times) / size

    def _batch_seconds(self, calls: Sequence[Callable[[int], None]]) -> float:
        self.synchronize()
        try:
            for call in calls:
                call(0)
            began = time.perf_counter()
        finally:
            self._submit()
        self.synchronize()
        return time.perf_counter() - began

    def _submit(self) -> None:
        batch, self._batch = self._batch, []
        self._gpu.queue.submit(batch)

    def _entries(
        self, source: Source, blocks: int, values: Sequence[Window | np.generic]
    ) -> list[dict[str, Any]]:
        """The bind group: a uniform buffer of scalars and tensor offsets, and then the tensors."""
        fields: list[np.generic] = [np.uint32(blocks), np.uint32(0)]
        bindings = []
        for argument, value in zip(source.arguments, values, strict=True):
            if isinstance(value, Window):
                start = max(min(value.start, value.stop - 1), 0)
                start -= start % BINDING_ALIGNMENT
                size = round_up(max(value.stop - start, 1), GRAIN)
                bindings.append({"buffer": value.buffer, "offset": start, "size": size})
                itemsize = argument.dtype.itemsize if isinstance(argument, Tensor) else _WORD
                fields.append(np.int32((value.origin - start) // itemsize))
            else:
                fields.append(value)
        if cuts_loops(self._adapter):
            bindings.append({"buffer": self._flag, "offset": 0, "size": _WORD})
        packed = b""
        for field in fields:
            packed = packed.ljust(round_up(len(packed), field.itemsize), b"\0") + field.tobytes()
        data = packed.ljust(round_up(len(packed), GRAIN), b"\0")
        scalars = self._gpu.create_buffer_with_data(data=data, usage=self._usage.UNIFORM)
        resources = [{"buffer": scalars, "offset": 0, "size": len(data)}, *bindings]
        return [{"binding": place, "resource": each} for place, each in enumerate(resources)]

    @contextmanager
    def _doing(self, action: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, wgpu().GPUError) as error:
            raise TargetError(f"wgpu could not {action} {self.device.name}: {error}") from None
