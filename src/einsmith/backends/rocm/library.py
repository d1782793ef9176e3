"""HIP's runtime, presented as the calls of NVIDIA's driver that `backends/cuda` makes.

HIP mirrors that API, so memory, launches and the clock are written once. Most calls differ only in
name. Contexts and launches are adapted here.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from enum import IntEnum
from typing import Any

from einsmith.backends.cuda.library import SIGNATURES, SharedLibrary
from einsmith.backends.driver import LoadError
from einsmith.backends.rocm.places import runtime_names
from einsmith.codegen.resources import ResourceError
from einsmith.errors import TargetError

_ALIKE = """
    Init DeviceGet DeviceGetName DeviceGetAttribute ThreadExchangeStreamCaptureMode ModuleLoadData
    ModuleGetFunction MemcpyHtoD_v2 MemcpyDtoH_v2 MemsetD8_v2 StreamBeginCapture_v2 StreamEndCapture
    GraphInstantiateWithFlags GraphLaunch GraphDestroy GraphExecDestroy EventRecord EventSynchronize
    EventElapsedTime EventDestroy_v2
"""
NAMES = {f"cu{stem}": f"hip{stem.removesuffix('_v2')}" for stem in _ALIKE.split()} | {
    "cuDeviceGetCount": "hipGetDeviceCount",
    "cuCtxSynchronize": "hipDeviceSynchronize",
    "cuMemAlloc_v2": "hipMalloc",
    "cuMemFree_v2": "hipFree",
    "cuMemHostAlloc": "hipHostMalloc",
    "cuMemHostGetDevicePointer_v2": "hipHostGetDevicePointer",
    "cuStreamCreate": "hipStreamCreateWithFlags",
    "cuEventCreate": "hipEventCreateWithFlags",
}
"""HIP's name for each call that takes the same parameters and flags."""

ARCH_OFFSETS = {"hipGetDevicePropertiesR0600": 1160, "hipGetDeviceProperties": 396}
"""Where `gcnArchName` lies in a device's properties: from HIP 6 on, and before."""

OFFLINE = "with no GPU, a target such as rocm:gfx942 still makes source and exports"
_MOST_THREADS = 2**32 - 1


class HipConstant(IntEnum):
    hipErrorOutOfMemory = 2
    hipErrorInvalidImage = 200
    hipErrorNoBinaryForGpu = 209
    hipErrorLaunchOutOfResources = 701
    hipDeviceAttributeL2CacheSize = 19
    hipDeviceAttributeMaxSharedMemoryPerBlock = 74
    hipDeviceAttributeMultiprocessorCount = 63


_ERRORS: dict[int, type[TargetError]] = {
    HipConstant.hipErrorOutOfMemory: ResourceError,
    HipConstant.hipErrorLaunchOutOfResources: ResourceError,
    HipConstant.hipErrorInvalidImage: LoadError,
    HipConstant.hipErrorNoBinaryForGpu: LoadError,
}


class HipLibrary(SharedLibrary):
    """A device's context is its index plus one, since HIP keeps only a current device."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self._library = _load(names or runtime_names())
        self._earlier = threading.local()
        self._get_device = self._function("hipGetDevice", c_void_p)
        self._set_device = self._function("hipSetDevice", c_int)
        self._start = self._function(
            "hipModuleLaunchKernel", c_void_p, *[c_uint] * 7, *[c_void_p] * 3
        )
        self.typed = {ours: self._function(name, *SIGNATURES[ours]) for ours, name in NAMES.items()}
        self.typed |= {
            "cuDevicePrimaryCtxRetain": _retain,
            "cuCtxGetCurrent": self._current,
            "cuCtxPushCurrent_v2": self._push,
            "cuCtxPopCurrent_v2": self._pop,
            "cuLaunchKernelEx": self._launch,
        }

    def untyped(self, name: str) -> Any:
        return self.typed[name]

    def error(self, status: int, doing: str) -> TargetError:
        texts = []
        for name in ("hipGetErrorString", "hipGetErrorName"):
            function = self._function(name, c_int)
            function.restype = c_char_p
            texts.append((function(status) or b"unknown").decode(errors="replace"))
        self._function("hipGetLastError")()  # or PyTorch would find it, and take it for its own
        kind = _ERRORS.get(status, TargetError)
        return kind(f"{NAMES.get(doing, doing)} failed: {texts[0]} ({texts[1]})")

    def architecture(self, index: int) -> str:
        """As in gfx90a, without the modes that follow it."""
        name = next((each for each in ARCH_OFFSETS if hasattr(self._library, each)), "")
        properties = ctypes.create_string_buffer(4096)
        if status := self._function(name, c_void_p, c_int)(properties, index):
            raise self.error(status, name)
        text = ctypes.string_at(ctypes.addressof(properties) + ARCH_OFFSETS[name])
        return text.decode(errors="replace").partition(":")[0]

    def _function(self, name: str, *parameters: Any) -> Any:
        try:
            function = self._library[name]
        except AttributeError:
            raise TargetError(f"HIP's runtime lacks {name}; install ROCm 5.5 or later") from None
        function.argtypes = parameters
        return function

    def _current(self, context: Any) -> int:
        index = c_int()
        status: int = self._get_device(byref(index))
        context._obj.value = index.value + 1
        return status

    def _push(self, context: int) -> int:
        earlier = c_int()
        status: int = self._get_device(byref(earlier)) or self._set_device(context - 1)
        if not status:
            vars(self._earlier).setdefault("devices", []).append(earlier.value)
        return status

    def _pop(self, _: Any) -> int:
        return int(self._set_device(self._earlier.devices.pop()))

    def _launch(self, reference: Any, function: Any, parameters: Any, extra: None) -> int:
        config = reference._obj
        blocks, threads, shared = config.gridDimX, config.blockDimX, config.sharedMemBytes
        if blocks * threads > _MOST_THREADS:
            raise ResourceError(f"a launch needs {blocks * threads} threads; HIP's limit is 2^32")
        shape = blocks, 1, 1, threads, 1, 1
        return int(self._start(function, *shape, shared, config.hStream, parameters, extra))


def _retain(context: Any, index: int) -> int:
    context._obj.value = index + 1
    return 0


def _load(names: Sequence[str]) -> ctypes.CDLL:
    reasons = []
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            reasons.append(str(error))
    raise TargetError(
        f"the target rocm needs an AMD GPU and HIP's runtime, which could not be loaded"
        f" ({reasons[0]}); install ROCm, or on Windows AMD's display driver; {OFFLINE}"
    )
