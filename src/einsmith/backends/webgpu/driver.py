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
from einsmith.backends.webgpu.compile import Pipeline, SplitBinding, pipeline_for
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
_BATCH = 24
"""The dispatches that are submitted together, unless a copy or a wait comes first."""
_MOST_BOUND = 8192
_MOST_SEGMENTS, _MOST_BYTES = 8, 2**31 - 2 * BINDING_ALIGNMENT
"""Of one tensor, whose elements a kernel counts in 32 bits."""


class WebGpuDriver(BufferDriver):
    """Runs kernels on wgpu's `adapter`, within the limits of the profile `device`."""

    def __init__(self, adapter: Any, device: Device) -> None:
        super().__init__(device)
        self._adapter, self._gpu, self._usage = adapter, opened(adapter), wgpu().BufferUsage
        self._encoder: Any = None
        self._pass: Any = None
        self._queued = 0
        self._bound: dict[tuple[Any, ...], tuple[Any, Any, tuple[int, int]]] = {}
        """What `_bind` gave for each launch: a bind group is slow to make, and quick to use."""
        most = device.max_buffer_bytes or _MOST_BYTES
        self._segment_bytes = round_up(most + 1, BINDING_ALIGNMENT)
        whole = adapter.limits["max-buffer-size"] // GRAIN * GRAIN
        self.largest_tensor = min(_MOST_SEGMENTS * most, whole, _MOST_BYTES)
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
        self._submit()
        with self._doing("copy to"):
            self._gpu.queue.write_buffer(buffer, start, data)

    def read(self, buffer: Any, offset: int, size: int) -> Bytes:
        if not size:
            return np.empty(0, np.uint8)
        skipped = offset % _WORD
        length = round_up(skipped + size, _WORD)
        self._submit()
        with self._doing("copy from"):
            words = self._gpu.queue.read_buffer(buffer, offset - skipped, length)
        return np.frombuffer(words, np.uint8)[skipped : skipped + size].copy()

    def load(self, source: Source, binary: Binary) -> Dispatch:
        usual = pipeline_for(source, self._adapter)

        def dispatch(blocks: int, values: Sequence[Window | np.generic]) -> None:
            key = (
                dispatch_id,
                blocks,
                *[v if isinstance(v, Window) else v.tobytes() for v in values],
            )
            try:
                if (bound := self._bound.get(key)) is None:
                    if len(self._bound) >= _MOST_BOUND:
                        self._bound.clear()
                    bound = self._bound[key] = self._bind(source, usual, blocks, values)
                if self._pass is None:
                    self._encoder = self._gpu.create_command_encoder()
                    self._pass = self._encoder.begin_compute_pass()
                pipeline, group, grid = bound
                self._pass.set_pipeline(pipeline)
                self._pass.set_bind_group(0, group)
                self._pass.dispatch_workgroups(*grid)
            except (RuntimeError, wgpu().GPUError) as error:
                raise self._failure(f"launch {source.name} on", error) from None
            self._queued += 1
            if self._queued >= _BATCH and not self.is_timing:
                self._submit()

        dispatch_id = object()
        return dispatch

    def forget(self) -> None:
        self._bound.clear()  # a bind group keeps its buffers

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
        if (run := self._pass) is not None:
            self._pass, self._queued = None, 0
            with self._doing("launch kernels on"):
                run.end()
                self._gpu.queue.submit([self._encoder.finish()])

    def _bind(
        self, source: Source, usual: Pipeline, blocks: int, values: Sequence[Window | np.generic]
    ) -> tuple[Any, Any, tuple[int, int]]:
        """The pipeline and its grid, and its bind group: a uniform buffer of scalars and tensor
        offsets, the tensors, and then the further segments of those that are too large."""
        require(source, self.device, "blocks", blocks, 2**31 - _GRID_SIDE)
        fields: list[np.generic] = [np.uint32(blocks), np.uint32(0)]
        bindings: list[dict[str, Any]] = []
        further: list[dict[str, Any]] = []
        segments: list[SplitBinding] = []
        for argument, value in zip(source.arguments, values, strict=True):
            if not isinstance(value, Window):
                fields.append(value)
                continue
            start = max(min(value.start, value.stop - 1), 0)
            start -= start % BINDING_ALIGNMENT
            stop, most = start + round_up(max(value.stop - start, 1), GRAIN), self._segment_bytes
            first, *others = (
                {"buffer": value.buffer, "offset": at, "size": min(stop - at, most)}
                for at in range(start, stop, most)
            )
            bindings.append(first)
            further += others
            itemsize = argument.dtype.itemsize if isinstance(argument, Tensor) else _WORD
            fields.append(np.int32((value.origin - start) // itemsize))
            segments += [SplitBinding(len(bindings), most // itemsize, len(others))] * bool(others)
        require(
            source, self.device, "buffers", len(bindings + further), self.device.max_buffers + 1
        )
        pipeline, layout = pipeline_for(source, self._adapter, segments) if segments else usual
        if cuts_loops(self._adapter):
            further.append({"buffer": self._flag, "offset": 0, "size": _WORD})
        packed = b""
        for field in fields:
            packed = packed.ljust(round_up(len(packed), field.itemsize), b"\0") + field.tobytes()
        data = packed.ljust(round_up(len(packed), GRAIN), b"\0")
        scalars = self._gpu.create_buffer_with_data(data=data, usage=self._usage.UNIFORM)
        resources = [{"buffer": scalars, "offset": 0, "size": len(data)}, *bindings, *further]
        entries = [{"binding": place, "resource": each} for place, each in enumerate(resources)]
        rows = -(-blocks // _GRID_SIDE)
        group = self._gpu.create_bind_group(layout=layout, entries=entries)
        return pipeline, group, (-(-blocks // rows), rows)

    @contextmanager
    def _doing(self, action: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, wgpu().GPUError) as error:
            raise self._failure(action, error) from None

    def _failure(self, action: str, error: Exception) -> TargetError:
        return TargetError(f"wgpu could not {action} {self.device.name}: {error}")
