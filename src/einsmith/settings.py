"""The environment, as far as Einsmith heeds it. No other module reads it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from einsmith.errors import TargetError


def cache_dir() -> Path:
    """The store's folder, which need not exist."""
    if chosen := os.environ.get("EINSMITH_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(os.path.abspath(base or os.path.expanduser("~/.cache"))) / "einsmith"


def cache_bytes() -> int:
    """How much the store may hold of what can be built again."""
    return (_count("EINSMITH_CACHE_MB") or 2000) * 10**6


def debug_dir() -> Path | None:
    """Where the stages of each compilation are to be written, if anywhere."""
    chosen = os.environ.get("EINSMITH_DEBUG", "").strip()
    return Path(os.path.abspath(os.path.expanduser(chosen))) if chosen else None


def usable_cores() -> int:
    """The processors that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def num_threads() -> int | None:
    """The threads that the user wants CPU kernels to use; None leaves it to detection."""
    if chosen := _count("EINSMITH_NUM_THREADS"):
        return chosen
    inherited = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(inherited) or None if inherited.isdecimal() else None


def device_filter(target: str) -> str:
    """Text that a device of opencl or webgpu must have in its name to be used."""
    return os.environ.get(f"EINSMITH_{target.upper()}_DEVICE", "").strip()


def standard_webgpu() -> bool:
    """Whether a WebGPU device is opened without wgpu's extensions, as a browser would open it."""
    return os.environ.get("EINSMITH_WEBGPU_STANDARD", "").strip() not in ("", "0")


def instruction_files() -> tuple[str, ...]:
    """The user's own tables of matrix instructions."""
    return tuple(filter(None, os.environ.get("EINSMITH_INSTRUCTIONS", "").split(os.pathsep)))


def c_compiler() -> str | None:
    """The C compiler's command line, where the user chose one."""
    return os.environ.get("EINSMITH_CC") or os.environ.get("CC") or None


def token() -> str | None:
    """The tuning service's token, for the service and for its clients."""
    return os.environ.get("EINSMITH_TOKEN", "").strip() or None


def visible_devices(target: str) -> list[str]:
    """Where the environment renumbers a target's devices, the machine's name for each of ours."""
    variable = {"cuda": "CUDA_VISIBLE_DEVICES", "rocm": "HIP_VISIBLE_DEVICES"}.get(target)
    return os.environ.get(variable, "").replace(",", " ").split() if variable else []


def child_environment() -> dict[str, str]:
    """The environment for a worker process: ours, and able to import this copy of Einsmith."""
    root = str(Path(__file__).resolve().parent.parent)
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if Path(root).name not in ("site-packages", "dist-packages") and root not in paths:
        paths.insert(0, root)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def rocm_folders() -> tuple[str, ...]:
    """Where the user, or AMD's installer on Windows, says that ROCm is."""
    return tuple(filter(None, map(os.environ.get, ("ROCM_PATH", "ROCM_HOME", "HIP_PATH"))))


def triton_tool(name: str) -> str:
    """The program that the user gave Triton in place of its own, such as ptxas; or nothing."""
    return os.environ.get(f"TRITON_{name.upper().replace('-', '_')}_PATH", "")


def hip_compiler() -> str | None:
    """The clang that builds HIP source, where the user chose one."""
    return os.environ.get("EINSMITH_HIP_CLANG") or None


def antares_variable(name: str) -> str:
    """One of those that the `antares` command heeds; empty where it is not set."""
    return os.environ.get(name, "").strip()


@contextmanager
def overridden(cache: str = "", threads: int | None = None) -> Iterator[None]:
    """For a command with its own names for these settings. Its workers inherit them."""
    wanted = {"EINSMITH_CACHE_DIR": cache, "EINSMITH_NUM_THREADS": str(threads or "")}
    before = {name: os.environ.get(name) for name, value in wanted.items() if value}
    os.environ.update((name, wanted[name]) for name in before)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def ck_instances() -> int:
    """How many of Composable Kernel's instances a tuning may build for one product."""
    return _count("EINSMITH_CK_INSTANCES") or 6


def _count(variable: str) -> int | None:
    chosen = os.environ.get(variable, "").strip()
    if chosen and (not chosen.isdecimal() or int(chosen) < 1):
        raise TargetError(f"{variable} must be a positive integer, not {chosen!r}")
    return int(chosen) if chosen else None
