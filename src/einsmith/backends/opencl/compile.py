"""Builds OpenCL C kernels. The store keeps the source, since OpenCL drivers cache binaries."""

from __future__ import annotations

import re
import threading
import warnings
from functools import cache, lru_cache
from typing import Any

from einsmith.backends.driver import Binary
from einsmith.backends.opencl.detect import handles, is_nvidia, name_of, opencl
from einsmith.backends.portable import handle_of
from einsmith.codegen.resources import ResourceError, require, threads_of
from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.errors import TargetError

_TOO_LARGE = re.compile(r"too much|exceeds|insufficient|out of resources", re.IGNORECASE)

_building = threading.Lock()
"""Some OpenCL compilers crash when two threads call them."""


class OpenClBuilder:
    """Compiles the source if the device is present. Its compiler may refuse a kernel as too
    large."""

    def toolchain(self, device: Device) -> str:
        limits = f"{device.warp} {device.max_threads} {device.local_bytes}"
        if (handle := handle_of(device, handles, name_of)) is None:
            return f"opencl source {limits}"
        return f"{handle.platform.version} {handle.driver_version} {device.name} {limits}"

    def build(self, source: Source, device: Device) -> Binary:
        threads = threads_of(source, device)
        if (handle := handle_of(device, handles, name_of)) is not None:
            kernel_for(source, device, handle, threads)
        return Binary(source.text.encode(), {"threads": threads})


def kernel_for(source: Source, device: Device, handle: Any, threads: int) -> Any:
    """Builds the kernel. Raises `ResourceError` if it exceeds the limits of `device` or
    `handle`."""
    cl = opencl()
    try:
        with _building:
            kernel = cl.Kernel(_program(handle, source.text), source.name)
    except cl.Error as error:
        kind = ResourceError if _TOO_LARGE.search(str(error)) else TargetError
        raise kind(f"OpenCL could not build {source.name} for {device.name}: {error}") from None
    facts = cl.kernel_work_group_info
    shared = kernel.get_work_group_info(facts.LOCAL_MEM_SIZE, handle)
    require(source, device, "bytes of shared memory", shared, device.local_bytes)
    if not is_nvidia(handle):  # which answers 256 for kernels that can run with more
        most = kernel.get_work_group_info(facts.WORK_GROUP_SIZE, handle)
        require(source, device, "threads", threads, most)
    return kernel


@cache
def context_of(handle: Any) -> Any:
    return opencl().Context([handle])


@lru_cache(maxsize=64)
def _program(handle: Any, text: str) -> Any:
    cl, options = opencl(), ["-w"]
    if handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)  # NVIDIA's log is never empty
        return cl.Program(context_of(handle), text).build(options, cache_dir=False)
