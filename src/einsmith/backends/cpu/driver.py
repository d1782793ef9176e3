"""Loads built kernels into this process and calls them."""

from __future__ import annotations

import statistics
import struct
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from einsmith.backends.cpu.detect import host_device
from einsmith.backends.cpu.fork import guard_forks
from einsmith.backends.cpu.loaded import Entry, launcher, load, pool_address
from einsmith.backends.driver import Binary, Launch
from einsmith.backends.host_memory import HostMemory
from einsmith.codegen.arguments import FAULT_BYTES
from einsmith.codegen.source import Argument, Source
from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Param, Sym, Tensor
from einsmith.ir.walk import value_of

_FAULTS, _FIRST_TENSOR = 1, 2
"""Places among a launch's arguments, after the stream."""
_CONSTANT = -1
_END, _POOL_AT = bytes(8), 16


@dataclass(frozen=True)
class _LinkedCpu:
    kernels: tuple[tuple[Source, Entry], ...]
    tensors: tuple[str, ...]
    params: tuple[Param, ...]
    threads: int

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        """A C function that holds a plan of the calls to make. `calls.h` gives its layout."""
        live = [
            (number, source, entry)
            for number, (source, entry) in enumerate(self.kernels)
            if value_of(source.blocks, sizes) > 0
        ]
        if not self.kernels:  # no library is loaded that could hold the function
            return lambda *_: None
        kinds = ["\0", "i", *("i" for _ in self.tensors)]
        kinds += map(_kind, self.params)
        plan = [self.threads, len(kinds), *map(ord, kinds), len(live)]
        for number, source, entry in live:
            run, sharing = entry.tolist()
            plan += [run, len(source.arguments) + 1]
            for argument in source.arguments:
                plan += self._recipe(argument, number, sizes)
            plan += [_CONSTANT, sharing]
        words = struct.pack(f"{len(plan)}q", *plan)
        return launcher(words + _END, [entry for _, _, entry in live])

    def _recipe(self, argument: Argument, kernel: int, sizes: Mapping[str, int]) -> tuple[int, int]:
        """Which of a launch's arguments gives this one, and what to add to it."""
        match argument:
            case Tensor(name):
                return _FIRST_TENSOR + self.tensors.index(name), 0
            case Param():
                return _FIRST_TENSOR + len(self.tensors) + self.params.index(argument), 0
            case Sym(name):
                return _CONSTANT, sizes[name]
        return _FAULTS, FAULT_BYTES * kernel


class CpuDriver:
    uses_host_memory = True

    def __init__(self) -> None:
        guard_forks()

    @property
    def device(self) -> Device:
        return host_device()

    def link(
        self,
        kernels: Sequence[tuple[Source, Binary]],
        tensors: Sequence[str],
        params: Sequence[Param],
    ) -> _LinkedCpu:
        device = self.device
        for _, binary in kernels:
            if (system := binary.facts.get("system", "linux")) != sys.platform:
                raise TargetError(f"the kernel was built on {system}, and this is {sys.platform}")
            if missing := sorted(set(binary.facts["features"]) - set(device.features)):
                raise TargetError(
                    f"the kernel was built for {', '.join(missing)}, which {device.name} lacks"
                )
        loaded = tuple((source, _load(binary.code)) for source, binary in kernels)
        return _LinkedCpu(loaded, tuple(tensors), tuple(params), device.units)

    def join(self, launches: Sequence[Launch], is_whole: bool = False) -> Launch | None:
        """A whole model has threads of our own. Other kernels share OpenMP's with PyTorch's."""
        own = [plan for x in launches if isinstance(plan := getattr(x, "__self__", None), bytes)]
        if len(own) < len(launches):
            return None
        plans = bytearray().join(plan[: -len(_END)] for plan in own)
        struct.pack_into("q", plans, _POOL_AT, pool_address() if is_whole else 0)
        return launcher(bytes(plans + _END), launches)

    def allocate(self, size: int) -> HostMemory:
        return HostMemory(size)

    def allocate_shared(self, size: int) -> HostMemory:
        return HostMemory.zeroed(size)

    def synchronize(self) -> None:
        """A launch returns only when its kernels have run."""

    def time(self, calls: Sequence[Callable[[int], None]], budget: float) -> float:
        turn = 0

        def sample(count: int) -> float:
            nonlocal turn
            batch = [calls[(turn + i) % len(calls)] for i in range(count)]
            turn += count
            start = time.perf_counter()
            for call in batch:
                call(0)
            return (time.perf_counter() - start) / count

        deadline = time.perf_counter() + budget
        first = sample(1)  # it pays for page faults and for waking the threads
        if first > max(budget, 0.25):
            return first
        samples = [sample(1)]
        # A short call is timed in batches, which hide the cost of reading the clock.
        count = max(1, min(int(1e-4 / max(samples[0], 1e-7)), 200))
        while time.perf_counter() < deadline:
            samples.append(sample(count))
        return statistics.median_low(samples)


def _kind(param: Param) -> str:
    """How `launch.c` is to read a Python object: as a bool, a float or an integer."""
    return "b" if param.dtype is BOOL else "f" if param.dtype.is_float else "i"


def _load(code: bytes) -> Entry:
    try:
        return load(code)
    except OSError as error:
        raise TargetError(f"a built kernel could not be loaded: {error}") from None
