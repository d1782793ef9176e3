"""The adapters that wgpu finds, and the profile of each."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from einsmith import settings
from einsmith.backends.portable import DETECTED, choose
from einsmith.backends.webgpu.lavapipe import cuts_loops
from einsmith.devices.device import Device
from einsmith.devices.profiles import load_profile
from einsmith.errors import TargetError

BINDING_ALIGNMENT = 256
"""The largest `minStorageBufferOffsetAlignment` that WebGPU allows a device."""

_INTEGERS, _DOUBLES, _ATOMICS = "shader-int64", "shader-f64", "shader-int64-atomic-all-ops"
_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_SOFTWARE_FLOPS = 2e10
"""One core's FLOP/s, when a Vulkan driver runs shaders on the CPU."""
_MOST_BUFFERS = 256
_MOST_INDEX = 2**31 - 1


def wgpu() -> Any:
    try:
        import wgpu
    except (ImportError, OSError) as error:
        raise TargetError(
            f"webgpu needs wgpu ({error}); install it with: pip install 'einsmith[webgpu]'"
        ) from None
    return wgpu


@cache
def adapters() -> list[Any]:
    """The adapters, discrete GPUs first. OpenGL is left out, since it lacks atomics that we use."""
    try:
        found = wgpu().gpu.enumerate_adapters_sync()
    except (RuntimeError, OSError) as error:
        raise TargetError(f"wgpu could not start: {error}") from None
    found = [each for each in found if not each.info["backend_type"].startswith("OpenGL")]
    if not found:
        raise TargetError(
            "wgpu found no Vulkan, DirectX 12 or Metal device; install your GPU's driver, or for"
            " the CPU lavapipe (apt install mesa-vulkan-drivers)"
        )
    rank = {kind: place for place, kind in enumerate(_KINDS)}
    return sorted(found, key=lambda each: rank.get(each.info["adapter_type"], rank["Unknown"]))


def adapter_at(index: int) -> Any:
    return choose(adapters(), name_of, settings.device_filter("webgpu"), index, "WebGPU")


def name_of(adapter: Any) -> str:
    """A device held to the standard has a name of its own, and so its own tuning records."""
    name = f"{adapter.info['device']} on {adapter.info['backend_type']}"
    return f"{name}, standard WGSL" if settings.standard_webgpu() else name


def _features(adapter: Any) -> list[str]:
    """The extensions of wgpu that kernels use on this adapter."""
    if settings.standard_webgpu() or _INTEGERS not in adapter.features:
        return []  # float64 needs int64 too, since its helpers work on its bits
    return [name for name in (_INTEGERS, _DOUBLES, _ATOMICS) if name in adapter.features]


@cache
def opened(adapter: Any) -> Any:
    """The adapter's one logical device, with its widest limits."""
    try:
        return adapter.request_device_sync(required_features=_features(adapter))
    except (RuntimeError, wgpu().GPUError) as error:
        raise TargetError(f"wgpu could not open {name_of(adapter)}: {error}") from None


def profile_of(adapter: Any) -> Device:
    """WebGPU reports a device's limits. Its size and speed are its model's, or generic ones."""
    features, limits = _features(adapter), adapter.limits
    generic = load_profile("webgpu", "generic" if _INTEGERS in features else "standard")
    has_double = _DOUBLES in features
    threads = ("max-compute-invocations-per-workgroup", "max-compute-workgroup-size-x")
    largest = min(limits["max-storage-buffer-binding-size"], _MOST_INDEX)
    bindings = min(limits["max-storage-buffers-per-shader-stage"], _MOST_BUFFERS)
    device = replace(
        generic,
        arch=DETECTED,
        name=name_of(adapter),
        features=("int64_atomics",) if _ATOMICS in features else (),
        types=(*generic.types, *(("float64",) if has_double else ())),
        refused=() if has_double else ("float64",),
        local_bytes=limits["max-compute-workgroup-storage-size"],
        max_threads=min(limits[name] for name in threads),
        max_buffers=bindings - 1 - cuts_loops(adapter),  # less the error flag, and the loops' flag
        max_buffer_bytes=largest - BINDING_ALIGNMENT,
    )
    if adapter.info["adapter_type"] != "CPU":
        return _with_speeds_of(device, adapter.info["device"])
    cores = settings.usable_cores()
    rate = cores * _SOFTWARE_FLOPS
    return replace(device, units=cores, bandwidth=rate / 4, flops=(("float32", rate),))


def _with_speeds_of(device: Device, name: str) -> Device:
    """Drivers add words to a model's name, as in `NVIDIA H100 80GB HBM3` or `... (RADV NAVI31)`."""
    words = re.sub(r"\(.*?\)|\W", " ", name).split()
    for count in range(len(words), 0, -1):
        with suppress(TargetError):
            known = load_profile("webgpu", " ".join(words[:count]))
            speeds = ("units", "bandwidth", "flops", "cache_bytes")
            return replace(device, **{each: getattr(known, each) for each in speeds})
    return device


def is_emulated(index: int) -> bool:
    """Whether the device is the CPU."""
    return bool(adapter_at(index).info["adapter_type"] == "CPU")
