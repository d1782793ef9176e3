"""Under the Windows Subsystem for Linux: which routes can reach the GPU."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

_WINDOWS = "mnt/c/Windows/System32"
_SHARED = "usr/lib/wsl/lib"


class _Route(NamedTuple):
    files: tuple[str, ...]
    """Patterns, of which one must match."""
    advice: str


_ROUTES = {
    "cuda": _Route(
        (f"{_SHARED}/libcuda.so*",), "install NVIDIA's driver in Windows, and none inside WSL"
    ),
    "rocm": _Route(
        ("opt/rocm/lib/librocdxg.so*", "opt/rocm/lib/libhsa-runtime64.so*"),
        "install AMD's ROCm for WSL, which serves only some Radeon GPUs",
    ),
    "opencl": _Route(
        ("etc/OpenCL/vendors/intel*.icd", "etc/OpenCL/vendors/amdocl*.icd"),
        "install Intel's or AMD's OpenCL for WSL; NVIDIA has none, and PoCL runs on the CPU",
    ),
    "webgpu": _Route(
        ("usr/share/vulkan/icd.d/dzn_icd*.json",),
        "install a Mesa with its Vulkan driver for DirectX 12 (dzn); lavapipe runs on the CPU",
    ),
}
_DLLS = {
    "cuda": "nvcuda.dll",
    "rocm": "amdhip64*.dll",
    "opencl": "OpenCL.dll",
    "webgpu": "d3d12.dll",
}


def wsl_routes(release: str, root: Path) -> dict[str, str]:
    """By the kernel's release and the files under `root`. Outside WSL there are none."""
    if "microsoft" not in release.lower():
        return {}
    routes = {}
    for target, (files, advice) in _ROUTES.items():
        found = next((path for pattern in files for path in root.glob(pattern)), None)
        if "microsoft-standard" not in release:
            routes[target] = "closed: WSL 1 has no GPU; in Windows, run `wsl --set-version NAME 2`"
        elif not (root / "dev/dxg").exists():
            routes[target] = "closed: there is no /dev/dxg; update WSL and the GPU's Windows driver"
        else:
            routes[target] = f"open, through {found}" if found else f"closed: {advice}"
    if served := [target for target, dll in _DLLS.items() if any((root / _WINDOWS).glob(dll))]:
        routes["windows"] = (
            f"open for {', '.join(served)}: run Einsmith in Windows's own Python, or build an"
            " export with `make SYSTEM=windows`"
        )
    else:
        routes["windows"] = f"unknown: no GPU's driver was seen in {root / _WINDOWS}"
    return routes
