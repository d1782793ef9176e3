"""The OpenCL devices that are present, and the profile of each."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from einsmith import settings
from einsmith.backends.portable import DETECTED, choose
from einsmith.devices.device import Device
from einsmith.devices.profiles import load_profile
from einsmith.errors import TargetError

_BYTES_PER_OPERATION = 1 / 25
"""OpenCL does not report bandwidth, so it is estimated as this many bytes per FLOP."""
_MOST_LOCAL_BYTES = 64 << 10
"""A CPU offers megabytes of local memory, though only its first cache is fast."""
_MOST_THREADS = 1024
_TENSOR_PARAMETER_BYTES = 16
_SCALAR_PARAMETER_BYTES = 128
"""The bytes of kernel parameters that are reserved for all the scalars."""


def opencl() -> Any:
    try:
        import pyopencl
    except (ImportError, OSError) as error:
        raise TargetError(
            f"opencl needs pyopencl ({error}); install it with: pip install 'einsmith[opencl]'"
        ) from None
    return pyopencl


def handles() -> list[Any]:
    """Every device of every platform: GPUs first, and CPUs last."""
    cl, found = opencl(), []
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                found += [d for d in platform.get_devices() if d.available and d.compiler_available]
    if not found:
        raise TargetError(
            "no OpenCL device was found; install your GPU's OpenCL driver, or for the CPU"
            " PoCL (apt install pocl-opencl-icd)"
        )
    kinds = cl.device_type
    return sorted(found, key=lambda d: (not d.type & kinds.GPU, bool(d.type & kinds.CPU)))


def handle_at(index: int) -> Any:
    def describe(handle: Any) -> str:
        return f"{name_of(handle)} ({handle.platform.name})"

    return choose(handles(), describe, settings.device_filter("opencl"), index, "OpenCL")


def name_of(handle: Any) -> str:
    return str(handle.name).strip()


def is_nvidia(handle: Any) -> bool:
    return "cl_nv_device_attribute_query" in handle.extensions.split()


def profile_of(handle: Any) -> Device:
    generic, extensions = load_profile("opencl", "generic"), handle.extensions.split()
    if not handle.endian_little or handle.profile != "FULL_PROFILE":
        raise TargetError(f"{name_of(handle)} is not a little-endian, full-profile OpenCL device")
    has_double = "cl_khr_fp64" in extensions
    warp, lanes = _widths(handle)
    most_threads = min(handle.max_work_group_size, handle.max_work_item_sizes[0], _MOST_THREADS)
    # The clock is in megahertz, and an FMA is two operations.
    rate = 2e6 * max(handle.max_clock_frequency, 100) * handle.max_compute_units * lanes
    room = handle.max_parameter_size - _SCALAR_PARAMETER_BYTES
    device = replace(
        generic,
        arch=DETECTED,
        name=name_of(handle),
        units=handle.max_compute_units,
        features=("int64_atomics",) if "cl_khr_int64_base_atomics" in extensions else (),
        types=(*generic.types, *(("float64",) if has_double else ())),
        refused=() if has_double else ("float64",),
        bandwidth=rate * _BYTES_PER_OPERATION,
        flops=(("float32", rate), ("float64", rate / 2)),
        local_bytes=min(handle.local_mem_size, _MOST_LOCAL_BYTES),
        cache_bytes=handle.global_mem_cache_size or generic.cache_bytes,
        warp=min(warp, 1 << (most_threads.bit_length() - 1)),
        max_threads=most_threads,
        max_buffers=room // _TENSOR_PARAMETER_BYTES,
        max_buffer_bytes=handle.max_mem_alloc_size,
    )
    return _as_cuda_knows_it(device, handle) if is_nvidia(handle) else device


def _widths(handle: Any) -> tuple[int, int]:
    """The warp size, and the float32 lanes of one compute unit."""
    if is_nvidia(handle):
        return handle.warp_size_nv, 128
    if "cl_amd_device_attribute_query" in handle.extensions.split():
        with suppress(opencl().Error):
            return handle.wavefront_width_amd, 64
    is_cpu = handle.type & opencl().device_type.CPU
    return 32, max(handle.native_vector_width_float, 1) if is_cpu else 16


def _as_cuda_knows_it(device: Device, handle: Any) -> Device:
    """Takes rates and cache size from the CUDA profile: NVIDIA's OpenCL reports only L1 sizes."""
    arch = f"sm_{handle.compute_capability_major_nv}{handle.compute_capability_minor_nv}"
    if handle.compute_capability_major_nv >= 8:
        device = replace(device, features=(*device.features, "ptx80"))
    try:
        known = load_profile("cuda", arch)
    except TargetError:
        return device
    share = device.units / known.units
    return replace(
        device,
        bandwidth=known.bandwidth * share,
        flops=tuple((label, known.peak(label) * share) for label in ("float32", "float64")),
        cache_bytes=known.cache_bytes,
        registers=handle.registers_per_block_nv,
    )


def is_emulated(index: int) -> bool:
    """Whether the device is no GPU."""
    return not handle_at(index).type & opencl().device_type.GPU
