"""The processor that this process runs on."""

from __future__ import annotations

import ctypes
import platform
import sys
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path

from einsmith import settings
from einsmith.devices.device import Device
from einsmith.devices.profiles import load_profile
from einsmith.errors import TargetError

# The kernel's spelling of each optional feature, and the compiler's.
_EXTRAS = {
    "avx512_vnni": "avx512vnni",
    "avx512_bf16": "avx512bf16",
    "amx_tile": "amx-tile",
    "amx_int8": "amx-int8",
    "amx_bf16": "amx-bf16",
    "asimddp": "dotprod",
}
_CPU0 = Path("/sys/devices/system/cpu/cpu0")


def host_device() -> Device:
    one = _one_core()
    threads = settings.num_threads() or _physical_cores()
    return replace(
        one,
        units=threads,
        flops=tuple((label, rate * threads) for label, rate in one.flops),
        bandwidth=one.bandwidth * min(threads, 8 + threads / 4) * 1.5,
    )


def host_family() -> str:
    machine = platform.machine().lower()
    family = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    if family not in ("x86_64", "aarch64"):
        raise TargetError(f"the cpu target needs an x86-64 or AArch64 processor, not {machine}")
    return family


@cache
def _one_core() -> Device:
    info = _cpuinfo()
    flags = info.get("flags", info.get("Features", "")).split() or _numpy_flags()
    present = {"sse2", "neon", *(_EXTRAS.get(flag, flag) for flag in flags)}
    if "amx-tile" in present and not _amx_permitted():
        present -= {"amx-tile", "amx-int8", "amx-bf16"}
    choices = ["aarch64"] if host_family() == "aarch64" else ["amx", "avx512", "avx2", "x86_64"]
    profiles = (load_profile("cpu", arch) for arch in choices)
    profile = next(each for each in profiles if present.issuperset(each.features))
    extras = [f for f in _EXTRAS.values() if f in present and f not in profile.features]
    caches = _cache_sizes()
    model = info.get("CPU part", "") if info else platform.processor()
    return replace(
        profile,
        name=info.get("model name") or f"{profile.name} {model}".strip(),
        features=(*profile.features, *extras),
        flops=tuple((label, rate / profile.units) for label, rate in profile.flops),
        bandwidth=profile.bandwidth / profile.units,
        local_bytes=caches.get("1", profile.local_bytes),
        cache_bytes=caches.get("2", profile.cache_bytes),
    )


def _cpuinfo() -> dict[str, str]:
    """The first processor's entry."""
    found = {}
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            for line in lines:
                if not line.strip():
                    break
                key, _, value = line.partition(":")
                found[key.strip()] = value.strip()
    except OSError:
        pass
    return found


def _numpy_flags() -> list[str]:
    """Where there is no /proc, the features that NumPy has found, in Linux's spelling."""
    core = sys.modules.get("numpy._core._multiarray_umath") or import_module(
        "numpy.core._multiarray_umath"
    )
    found = [name.lower() for name, has in getattr(core, "__cpu_features__", {}).items() if has]
    implied = {"fma3": "fma", "avx2": "bmi2"}
    return found + [flag for name, flag in implied.items() if name in found]


def _cache_sizes() -> dict[str, int]:
    """Bytes of data cache, by level."""
    try:
        return {
            (entry / "level").read_text().strip(): int(size.removesuffix("K")) * 1024
            for entry in (_CPU0 / "cache").glob("index*")
            if (entry / "type").read_text().strip() != "Instruction"
            and (size := (entry / "size").read_text().strip()) != "0K"
        }
    except (OSError, ValueError):
        return {}


def _physical_cores() -> int:
    """Two threads on one core share its vector units, so a second gains nothing."""
    usable = settings.usable_cores()
    try:
        siblings = (_CPU0 / "topology" / "thread_siblings").read_text()
        share = int(siblings.replace(",", ""), 16).bit_count()
    except (OSError, ValueError):
        return usable
    return usable if usable <= 2 else max(usable // max(share, 1), 2)


def _amx_permitted() -> bool:
    """Linux makes a process ask before it uses the tile registers."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    request = arch_prctl, request_permission, tile_data
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)
