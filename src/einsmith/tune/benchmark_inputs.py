"""A program's tensors on a device, and candidates loaded to run on them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from einsmith.backends.driver import Driver
from einsmith.codegen.arguments import FAULT_BYTES
from einsmith.codegen.resources import ResourceError
from einsmith.ir.build import TRUE
from einsmith.ir.program import Program
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.executable import Executable
from einsmith.runtime.layout import known, span
from einsmith.tune.buffers import Array, BufferLayout, RotatingBuffer
from einsmith.tune.data import Draw, scalars_for, store_for

POISON = 0xFF
"""NaN in most float types."""

_MOST_COPIES = 256
_CACHE_MULTIPLE = 4
_HUGE_BYTES = 2**29


class BenchmarkInputs:
    """On a GPU it holds enough copies that calls in turn find nothing in the cache."""

    def __init__(
        self, program: Program, driver: Driver, given: Mapping[str, Any], is_timed: bool
    ) -> None:
        self.program = program
        self.driver = driver
        self.scalars = scalars_for(program, given)
        self._given = given
        self._tensors = {tensor.name: tensor for tensor in (*program.inputs, *program.outputs)}
        layouts = {name: BufferLayout.of(tensor) for name, tensor in self._tensors.items()}
        self.bytes = sum(layout.bytes for layout in layouts.values())
        self.copies = 1
        if driver.device.is_gpu and is_timed:
            wanted = -(-_CACHE_MULTIPLE * driver.device.cache_bytes // self.bytes)
            wanted = max(wanted, 2 if self.bytes < _HUGE_BYTES else 1)
            self.copies = min(wanted, 2 if driver.uses_host_memory else _MOST_COPIES)
        self.buffers = {
            name: RotatingBuffer(each, driver, self.copies) for name, each in layouts.items()
        }
        written = {statement.tensor.name for statement in program.statements}
        self.results = [tensor for name, tensor in self._tensors.items() if name in written]
        """The outputs, and the inputs that scatters update."""
        self.stores: dict[str, Array] = {}
        """What the inputs hold before a run, and the outputs that a run writes only in part."""

    @property
    def values(self) -> dict[str, Any]:
        views = {name: self.buffers[name].layout.view(each) for name, each in self.stores.items()}
        return self.scalars | views

    def fill(self, draw: Draw) -> None:
        program = self.program
        kept = [each.tensor.name for each in program.statements if each.guard is not TRUE]
        for name in {tensor.name for tensor in program.inputs} | (set(kept) & set(self._tensors)):
            self.stores[name] = store_for(self._tensors[name], program, self._given.get(name), draw)
        self.restore()

    def restore(self) -> None:
        for name, store in self.stores.items():
            self.buffers[name].write(store, self.copies)


class LoadedCandidate:
    """A candidate, loaded to run on the `BenchmarkInputs`, with scratch of its own."""

    def __init__(
        self, artifact: Artifact, bench_inputs: BenchmarkInputs, scratch_limit: float, reuse: bool
    ) -> None:
        self.artifact = artifact
        self._bench_inputs = bench_inputs
        self._executable = Executable(artifact, bench_inputs.driver)
        self._bound = self._timed = self._executable.bind(reuse=reuse)
        if artifact.calls_vendor:  # a call would not copy the library's result, so no timing does
            self._timed = self._executable.bind(
                reuse=reuse, movable=[t.name for t in artifact.outputs]
            )
        elif artifact.packed:  # nor would it pack its constants
            self._timed = Executable(artifact.without_packing, bench_inputs.driver).bind()
        self._is_packed = not artifact.packed
        self.scratch_bytes = self._bound.scratch_bytes
        if self.scratch_bytes > scratch_limit:
            raise ResourceError(f"it needs {self.scratch_bytes} bytes of scratch")
        self._scratch = bench_inputs.driver.allocate(max(self.scratch_bytes, 1))
        self._words = FAULT_BYTES * len(artifact.kernels) * self._executable.can_fail
        self._faults = bench_inputs.driver.allocate_shared(self._words) if self._words else None

    @property
    def rounded(self) -> frozenset[str]:
        """The scratch, and the outputs that are read again, that hold values in a narrow type."""
        read = {
            read.tensor for each in self._bench_inputs.program.statements for read in each.reads
        }
        stored = (*self.artifact.scratch, *read.intersection(self._bench_inputs.program.outputs))
        return frozenset(t.name for t in stored if t.dtype.is_narrow_float)

    def call(self, copy: int, is_timed: bool = True) -> Callable[[int], None]:
        """A run on one copy of the tensors, given a stream."""
        if is_timed and not self._is_packed:
            self.run()
        bench_inputs, bound = self._bench_inputs, self._timed if is_timed else self._bound
        places = {name: self._scratch.address + at for name, at in self._bound.offsets.items()}
        addresses = [
            places.get(tensor.name) or bench_inputs.buffers[tensor.name].address(copy)
            for tensor in (*bound.artifact.arguments, *bound.artifact.scratch)
        ]
        params = [bench_inputs.scalars[param.name] for param in bound.artifact.params]
        faults = 0 if self._faults is None else self._faults.address
        return _CandidateCall(bound.launch, (faults, *addresses, *params)).run

    def prepare(self, poison: int = POISON) -> None:
        """Poisons the outputs, so that an earlier run's results cannot pass for this one's."""
        bench_inputs = self._bench_inputs
        self._scratch.fill(poison)
        self._is_packed = not self.artifact.packed
        if self._faults is not None:
            self._faults.fill(0)
        for tensor in bench_inputs.results:
            if tensor.name in bench_inputs.stores:
                bench_inputs.buffers[tensor.name].write(bench_inputs.stores[tensor.name])
            else:
                bench_inputs.buffers[tensor.name].memory.fill(poison)
        bench_inputs.driver.synchronize()

    def run(self) -> None:
        self.call(0, is_timed=False)(0)
        self._is_packed = True
        self._bench_inputs.driver.synchronize()

    def fault(self) -> str | None:
        if self._faults is None:
            return None
        return self._executable.error_message(
            self._faults.read(0, self._words).view(np.int32).tolist()
        )

    def scratch(self, name: str) -> Array:
        tensor = self._bound.tensors[name]
        raw = self._scratch.read(self._bound.offsets[name], span(tensor)[1])
        shape, strides = known(tensor.shape), known(tensor.strides)
        return BufferLayout(
            tensor.dtype, shape, strides, 0, len(raw) // tensor.dtype.itemsize
        ).view(raw)


@dataclass
class _CandidateCall:
    launch: Callable[..., Any]
    arguments: tuple[Any, ...]
    results: Any = None
    """What the library allocated is kept, or every copy would write to the same cached memory."""

    def run(self, stream: int) -> None:
        self.results = self.launch(stream, *self.arguments)
