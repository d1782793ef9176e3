"""The part of NVIDIA's driver API that we use, through ctypes. Names are those of `cuda.h`."""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from einsmith.backends.driver import LoadError
from einsmith.codegen.resources import ResourceError
from einsmith.errors import TargetError

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (c_void_p,),
    "cuGetErrorName": (c_int, c_void_p),
    "cuGetErrorString": (c_int, c_void_p),
    "cuDeviceGetCount": (c_void_p,),
    "cuDeviceGet": (c_void_p, c_int),
    "cuDeviceGetName": (c_void_p, c_int, c_int),
    "cuDeviceGetAttribute": (c_void_p, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuCtxGetCurrent": (c_void_p,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (c_void_p,),
    "cuCtxSynchronize": (),
    "cuThreadExchangeStreamCaptureMode": (c_void_p,),
    "cuModuleLoadData": (c_void_p, c_void_p),
    "cuModuleGetFunction": (c_void_p, c_void_p, c_char_p),
    "cuFuncGetAttribute": (c_void_p, c_int, c_void_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuLaunchKernelEx": (c_void_p, c_void_p, c_void_p, c_void_p),
    "cuTensorMapEncodeTiled": (c_void_p, c_int, c_uint, *[c_void_p] * 5, *[c_int] * 4),
    "cuMemAlloc_v2": (c_void_p, c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemHostAlloc": (c_void_p, c_size_t, c_uint),
    "cuMemHostGetDevicePointer_v2": (c_void_p, c_void_p, c_uint),
    "cuMemcpyHtoD_v2": (c_uint64, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuMemsetD8_v2": (c_uint64, c_ubyte, c_size_t),
    "cuStreamCreate": (c_void_p, c_uint),
    "cuStreamBeginCapture_v2": (c_void_p, c_int),
    "cuStreamEndCapture": (c_void_p, c_void_p),
    "cuGraphInstantiateWithFlags": (c_void_p, c_void_p, c_uint64),
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuGraphDestroy": (c_void_p,),
    "cuGraphExecDestroy": (c_void_p,),
    "cuEventCreate": (c_void_p, c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventSynchronize": (c_void_p,),
    "cuEventElapsedTime": (c_void_p, c_void_p, c_void_p),
    "cuEventDestroy_v2": (c_void_p,),
}


class Constant(IntEnum):
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_INVALID_IMAGE = 200
    CUDA_ERROR_NO_BINARY_FOR_GPU = 209
    CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222
    CUDA_ERROR_INVALID_SOURCE = 300
    CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
    CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE = 36
    CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH = 37
    CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
    CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
    CU_MEMHOSTALLOC_PORTABLE = 1
    CU_MEMHOSTALLOC_DEVICEMAP = 2
    CU_STREAM_NON_BLOCKING = 1
    CU_STREAM_CAPTURE_MODE_RELAXED = 2
    CU_EVENT_DEFAULT = 0
    CU_TENSOR_MAP_INTERLEAVE_NONE = 0
    CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2
    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0


_ERRORS: dict[int, type[TargetError]] = {
    Constant.CUDA_ERROR_OUT_OF_MEMORY: ResourceError,
    Constant.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES: ResourceError,
    Constant.CUDA_ERROR_INVALID_IMAGE: LoadError,
    Constant.CUDA_ERROR_NO_BINARY_FOR_GPU: LoadError,
    Constant.CUDA_ERROR_UNSUPPORTED_PTX_VERSION: LoadError,
    Constant.CUDA_ERROR_INVALID_SOURCE: LoadError,
}


class CUlaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class CUlaunchConfig(ctypes.Structure):
    _fields_ = (
        *((f"{kind}Dim{axis}", c_uint) for kind in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", c_uint),
        ("hStream", c_void_p),
        ("attrs", c_void_p),
        ("numAttrs", c_uint),
    )


OFFLINE = (
    "with no GPU, the target cuda:sm_90 still makes source and exports, and cuda:interpreter"
    " runs kernels on the host"
)
_FILE = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class SharedLibrary:
    def __init__(self, path: str = _FILE) -> None:
        try:
            self._library = ctypes.CDLL(path)
        except OSError:
            raise TargetError(
                f"the target cuda needs an NVIDIA GPU and its driver, and {path} was not found;"
                f" install the driver from NVIDIA or your distribution; {OFFLINE}"
            ) from None
        self.typed = {name: self.untyped(name) for name in SIGNATURES}
        for name, function in self.typed.items():
            function.argtypes = SIGNATURES[name]

    def untyped(self, name: str) -> Any:
        """The function without checks or conversions, which are most of what a call costs."""
        try:
            return self._library[name]
        except AttributeError:
            raise TargetError(
                f"the NVIDIA driver lacks {name}; install one for CUDA 12 or later"
            ) from None

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.typed[name](*arguments):
            raise self.error(status, name)

    def attempt(self, name: str, *arguments: Any) -> None:
        """For cleaning up, where a failure would only hide an earlier one."""
        self.typed[name](*arguments)

    def handle(self, name: str, *arguments: Any) -> int:
        """Calls a function whose first parameter receives a handle or an address."""
        result = c_uint64()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def number(self, name: str, *arguments: Any) -> int:
        """Calls a function whose first parameter receives an int."""
        result = c_int()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def error(self, status: int, doing: str) -> TargetError:
        name, meaning = c_char_p(), c_char_p()
        self.attempt("cuGetErrorName", status, ctypes.byref(name))
        self.attempt("cuGetErrorString", status, ctypes.byref(meaning))
        label = name.value.decode() if name.value else f"error {status}"
        kind = _ERRORS.get(status, TargetError)
        return kind(f"{doing} failed: {(meaning.value or b'unknown').decode()} ({label})")
