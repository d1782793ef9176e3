"""From a target's name to its back end, ours or a plug-in's. Each is imported on first use."""

from __future__ import annotations

from functools import cache
from pkgutil import resolve_name

from einsmith.backends.backend import Backend
from einsmith.backends.driver import Builder, Driver
from einsmith.devices.device import Device
from einsmith.errors import TargetError

ENTRY_POINTS = "einsmith.backends"

_OURS = {
    "cpu": "einsmith.backends.cpu.backend:CpuBackend",
    "cuda": "einsmith.backends.cuda.backend:CudaBackend",
    "rocm": "einsmith.backends.rocm.backend:RocmBackend",
    "opencl": "einsmith.backends.opencl.backend:OpenClBackend",
    "webgpu": "einsmith.backends.webgpu.backend:WebGpuBackend",
    "hlsl": "einsmith.backends.hlsl:HlslBackend",
    "sycl": "einsmith.backends.sycl:SyclBackend",
}


def target_names() -> list[str]:
    """Our targets, and then those of the plug-ins that are installed."""
    return [*_OURS, *sorted(_plug_ins().keys() - _OURS.keys())]


def _plug_ins() -> dict[str, str]:
    from importlib.metadata import entry_points  # slow, so our own targets never come here

    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINTS)}


def _choices() -> str:
    names = ", ".join(target_names())
    return f"choose from {names}, with an optional architecture as in cuda:sm_90"


@cache
def backend_named(name: str) -> Backend:
    if name in _OURS:
        ours: Backend = resolve_name(_OURS[name])()
        return ours
    place = _plug_ins().get(name)
    if place is None:
        raise TargetError(f"there is no target named {name!r}; {_choices()}")
    try:
        backend = resolve_name(place)()
    except Exception as error:
        raise TargetError(f"the plug-in for {name}, {place}, failed to load: {error!r}") from error
    if not isinstance(backend, Backend) or getattr(backend, "name", None) != name:
        raise TargetError(f"the plug-in {place} must be a Backend class whose name is {name!r}")
    return backend


def split_target(target: str) -> tuple[str, str]:
    """`cuda:sm_90` as its kind and its architecture, which may be empty."""
    if not isinstance(target, str):
        raise TargetError(f"a target is a string, not {type(target).__name__}; {_choices()}")
    kind, _, arch = target.partition(":")
    backend_named(kind)
    if kind in _OURS and kind != "cpu" and arch.isdigit():
        raise TargetError(
            f"{target!r} names a GPU, but a target names an architecture, as in cuda:sm_90;"
            f" use target={kind!r}, and the op runs on the GPU that holds its arguments"
        )
    return kind, arch


def device_for(target: str, index: int = 0) -> Device:
    """The device that is present, or with an architecture the one that its profile describes."""
    kind, arch = split_target(target)
    backend = backend_named(kind)
    return backend.profile(arch) if arch else backend.detect(index)


def builder_for(language: str, device: Device) -> Builder:
    builder = backend_named(device.target).builders(device).get(language)
    if builder is None:
        raise TargetError(f"nothing builds {language} source for {device.target}:{device.arch}")
    return builder


def driver_for(target: str, index: int = 0) -> Driver:
    """The one driver of a device that is present and can run code made for `target`."""
    kind, arch = split_target(target)
    return backend_named(kind).driver(arch, index)
