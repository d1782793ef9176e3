"""Loads built kernels into this process and calls them."""

from __future__ import annotations

import ctypes
import hashlib
import statistics
import struct
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Param, Sym, Tensor
from einsmith.ir.walk import evaluate_size
from einsmith.targets.arguments import FAULT_BYTES
from einsmith.targets.cpu.build import ENTRY
from einsmith.targets.cpu.detect import host_device
from einsmith.targets.cpu.fork import guard_forks
from einsmith.targets.driver import Binary, Launch
from einsmith.targets.host_memory import HostMemory
from einsmith.targets.loading import open_library
from einsmith.targets.source import Argument, Source

# In the order of `es_python`, in launch.c.
_PYTHON_API = (
    "PyBytes_AsString",
    "PyLong_AsLongLong",
    "PyFloat_AsDouble",
    "PyObject_IsTrue",
    "PyErr_Occurred",
    "PyErr_NoMemory",
    "PyErr_BadArgument",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "Py_BuildValue",
)
_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_libraries: dict[bytes, ctypes.CDLL] = {}
"""Never unloaded: a launch points into them."""
_FAULTS, _FIRST_TENSOR = 1, 2
"""Places among a launch's arguments, after the stream."""
_CONSTANT = -1


@dataclass(frozen=True)
class _Linked:
    kernels: tuple[tuple[Source, ctypes.CDLL], ...]
    tensors: tuple[str, ...]
    params: tuple[Param, ...]
    threads: int

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        """A C function that holds a plan of the calls to make. `launch.c` gives its layout."""
        live = [
            (number, source, library)
            for number, (source, library) in enumerate(self.kernels)
            if evaluate_size(source.blocks, sizes) > 0
        ]
        if not live:
            return lambda *_: None
        kinds = ["-", "i", *("i" for _ in self.tensors)]
        kinds += map(_kind, self.params)
        plan = [self.threads, len(kinds), *map(ord, kinds), len(live)]
        for number, source, library in live:
            plan += [_address(library, ENTRY), len(source.arguments)]
            for argument in source.arguments:
                plan += self._recipe(argument, number, sizes)
        method = _address(live[0][2], "es_method")
        launch: Launch = _new_function(method, struct.pack(f"{len(plan)}q", *plan), None)
        return launch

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
    ) -> _Linked:
        device = self.device
        for _, binary in kernels:
            if (system := binary.facts.get("system", "linux")) != sys.platform:
                raise TargetError(f"the kernel was built on {system}, and this is {sys.platform}")
            if missing := sorted(set(binary.facts["features"]) - set(device.features)):
                raise TargetError(
                    f"the kernel was built for {', '.join(missing)}, which {device.name} lacks"
                )
        loaded = tuple((source, _load(binary.code)) for source, binary in kernels)
        return _Linked(loaded, tuple(tensors), tuple(params), device.units)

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


def _address(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))


def _load(code: bytes) -> ctypes.CDLL:
    digest = hashlib.sha256(code).digest()
    if digest not in _libraries:
        try:
            library = open_library(code, digest.hex())
        except OSError as error:
            raise TargetError(f"a built kernel could not be loaded: {error}") from None
        table = (ctypes.c_void_p * len(_PYTHON_API)).in_dll(library, "es_python")
        for place, name in enumerate(_PYTHON_API):
            table[place] = _address(ctypes.pythonapi, name)
        _share_pool(library)
        _libraries.setdefault(digest, library)
    return _libraries[digest]


def _share_pool(library: ctypes.CDLL) -> None:
    """Each library that has its own pool of threads uses that of the first. See threads.c."""
    if hasattr(library, "es_share"):
        first = next(
            (each for each in [*_libraries.values()] if hasattr(each, "es_share")), library
        )
        ours, theirs = (ctypes.c_void_p.in_dll(each, "es_share") for each in (library, first))
        ours.value = theirs.value
