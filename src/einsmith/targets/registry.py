"""From a target's name to its device, builder and driver. Back ends are imported on first use."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from einsmith.devices.device import Device
from einsmith.devices.profiles import architectures, load_profile
from einsmith.errors import TargetError
from einsmith.targets.driver import Builder, Driver

TARGETS = ("cpu", "cuda", "rocm")
_PLANNED = ("opencl", "webgpu")
_INTERPRETER = "interpreter"


def split_target(target: str) -> tuple[str, str]:
    """`cuda:sm_90` as its kind and its architecture, which may be empty."""
    choices = f"choose from {', '.join(TARGETS)}, with an optional architecture as in cuda:sm_90"
    if not isinstance(target, str):
        raise TargetError(f"a target is a string, not {type(target).__name__}; {choices}")
    kind, _, arch = target.partition(":")
    if kind in _PLANNED:
        raise TargetError(f"this version of Einsmith has no {kind} back end; {choices}")
    if kind not in TARGETS:
        raise TargetError(f"there is no target named {target!r}; {choices}")
    if kind == "cuda" and arch.isdigit():
        raise TargetError(
            f"{target!r} names a GPU, but a target names an architecture, as in cuda:sm_90;"
            " use target='cuda', and the op runs on the GPU that holds its arguments"
        )
    return kind, arch


def device_for(target: str, index: int = 0) -> Device:
    """The device that is present, or with an architecture the one that its profile describes."""
    kind, arch = split_target(target)
    if (kind, arch) == ("cuda", _INTERPRETER):
        return replace(load_profile("cuda", "sm_90"), name=_INTERPRETER)
    if arch:
        return load_profile(kind, arch)
    if kind == "cpu":
        from einsmith.targets.cpu.detect import host_device

        return host_device()
    if kind == "rocm":
        choices = ", ".join(f"rocm:{name}" for name in architectures(kind))
        raise TargetError(f"rocm kernels can be built but not run, so name one of {choices}")
    return driver_for(kind, index).device


def builder_for(language: str, device: Device) -> Builder:
    if language == "c" and not device.is_gpu:
        from einsmith.targets.cpu.build import CBuilder

        return CBuilder()
    if language == "triton" and device.is_gpu:
        from einsmith.targets.cuda.build import IrBuilder, TritonBuilder

        return IrBuilder() if device.name == _INTERPRETER else TritonBuilder()
    raise TargetError(f"nothing builds {language} source for {device.target}:{device.arch}")


def driver_for(target: str, index: int = 0) -> Driver:
    """The one driver of a device that is present and can run code made for `target`."""
    kind, arch = split_target(target)
    if (kind, arch) == ("cuda", _INTERPRETER):
        return _driver(_INTERPRETER, 0)
    wanted = load_profile(kind, arch) if arch else None
    if kind == "rocm":
        raise TargetError(
            "rocm kernels can be built but not run: use explain or source, or run on cpu or cuda"
        )
    driver = _driver(kind, index if kind == "cuda" else 0)
    if wanted is not None:
        require_runnable(wanted.arch, wanted.features, driver.device)
    return driver


def require_runnable(arch: str, features: tuple[str, ...], present: Device) -> None:
    """Raises unless `present` can run code that was built for `arch` with `features`."""
    made = f"code for {present.target}:{arch} cannot run on {present.name}"
    if present.is_gpu:
        if arch != present.arch:
            raise TargetError(f"{made}, which is {present.arch}")
    elif missing := [name for name in features if name not in present.features]:
        raise TargetError(f"{made}, which lacks {', '.join(missing)}")


@cache
def _driver(kind: str, index: int) -> Driver:
    if kind == "cpu":
        from einsmith.targets.cpu.driver import CpuDriver

        return CpuDriver()
    if kind == _INTERPRETER:
        from einsmith.targets.cuda.interpreter.driver import InterpreterDriver

        return InterpreterDriver(device_for(f"cuda:{_INTERPRETER}"))
    from einsmith.targets.cuda.driver import CudaDriver

    return CudaDriver(index)
