"""The driver of an NVIDIA GPU. It needs libcuda alone: neither PyTorch nor Triton."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Sequence

from einsmith.backends.cuda.clock import median_seconds
from einsmith.backends.cuda.context import CudaContext
from einsmith.backends.cuda.graphs import DriverGraphCapture
from einsmith.backends.cuda.launch import LinkedKernels, LoadedKernel
from einsmith.backends.cuda.library import Constant, SharedLibrary
from einsmith.backends.cuda.memory import DeviceMemory, SharedPool
from einsmith.backends.driver import Binary, Linked, LoadError, Memory
from einsmith.codegen.resources import ResourceError
from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.ir.expr import Param

_DEFAULT_SHARED = 48 * 1024
"""A kernel that needs more shared memory must ask for it."""


class CudaDriver:
    uses_host_memory = False

    def __init__(self, index: int = 0, library: SharedLibrary | None = None) -> None:
        self._open(index, CudaContext(library or SharedLibrary(), index))

    def _open(self, index: int, context: CudaContext) -> None:
        self.index = index
        self._context = context
        self._shared = SharedPool(self._context)
        self._functions: dict[bytes, int] = {}
        self._timing = threading.Lock()
        self._timing_stream = 0

    @property
    def device(self) -> Device:
        return self._context.device

    def link(
        self,
        kernels: Sequence[tuple[Source, Binary]],
        tensors: Sequence[str],
        params: Sequence[Param],
    ) -> Linked:
        loaded = [
            LoadedKernel(source, binary.facts, self._function(binary)) for source, binary in kernels
        ]
        return LinkedKernels(self._context, loaded, tensors, params)

    def allocate(self, size: int) -> Memory:
        return DeviceMemory(self._context, size)

    def allocate_shared(self, size: int) -> Memory:
        return self._shared.take(size)

    def synchronize(self) -> None:
        with self._context.current() as cuda:
            cuda.call("cuCtxSynchronize")

    def time(self, calls: Sequence[Callable[[int], None]], budget: float) -> float:
        with self._timing, self._context.current() as cuda:
            if not self._timing_stream:
                flags = Constant.CU_STREAM_NON_BLOCKING
                self._timing_stream = cuda.handle("cuStreamCreate", flags)
            return median_seconds(cuda, self._timing_stream, calls, budget)

    def graph_capture(self, stream: Callable[[], int]) -> DriverGraphCapture:
        return DriverGraphCapture(self._context, stream)

    def _function(self, binary: Binary) -> int:
        """Loads a binary once and for good, since a captured graph may outlive its op."""
        key = hashlib.sha256(binary.code).digest()
        if key not in self._functions:
            self._functions[key] = self._load(binary)
        return self._functions[key]

    def _load(self, binary: Binary) -> int:
        entry, shared = binary.facts["entry"], binary.facts["shared"]
        with self._context.current() as cuda:
            function = self._load_module(cuda, binary)
            attribute = Constant.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            static = cuda.number("cuFuncGetAttribute", attribute, function)
            available = self.device.local_bytes - static
            if shared > available:
                raise ResourceError(
                    f"{entry} needs {shared} bytes of shared memory,"
                    f" and {self.device.name} leaves it {available}"
                )
            if shared + static > _DEFAULT_SHARED:
                attribute = Constant.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                # To prefer shared memory would shrink the cache for overlapped successors too.
                cuda.call("cuFuncSetAttribute", function, attribute, available)
        return function

    def _load_module(self, library: SharedLibrary, binary: Binary) -> int:
        entry, ours = binary.facts["entry"], self.device.cuda_major
        try:
            module = library.handle("cuModuleLoadData", binary.code)
            return library.handle("cuModuleGetFunction", module, entry.encode())
        except LoadError as error:
            message = f"{self.device.name} could not load {entry}: {error}"
            if (theirs := binary.facts.get("cuda_major", 0)) > ours:
                message += f"; it was built by CUDA {theirs}, and the driver is for CUDA {ours}"
            raise LoadError(message) from None
