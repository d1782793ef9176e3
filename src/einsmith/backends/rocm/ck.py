"""Composable Kernel's C++ to a shared library. It needs ROCm's compiler and headers, and no GPU."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from einsmith.backends.driver import Binary
from einsmith.backends.rocm.places import rocm_clangs
from einsmith.backends.tools import build_folder, file_stamp, package_folder, tool_output
from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.errors import TargetError

_FLAGS = (
    *("-x", "hip", "-std=c++20", "-O3", "-w", "-fPIC", "-shared", "-fvisibility=hidden"),
    "-fno-gpu-flush-denormals-to-zero",
    "-DNDEBUG",
    *("-mllvm", "-amdgpu-early-inline-all=true", "-mllvm", "-amdgpu-function-calls=false"),
    *("-mllvm", "-enable-post-misched=0"),  # CK places its own instructions
    "-DCK_TILE_FLOAT_TO_BFLOAT16_DEFAULT=0",  # to nearest even, where CK-Tile would truncate
)
_CONFIG = "#define CK_ENABLE_FP8 1\n#define CK_ENABLE_BF8 1\n"
"""Stands in for the header that CK's own build would write."""


class CkBuilder:
    def toolchain(self, device: Device) -> str:
        clang, headers = _installed()
        stamps = (file_stamp(path) for path in (clang, headers / "ck" / "ck.hpp"))
        return " ".join([*stamps, device.arch, *_FLAGS])

    def build(self, source: Source, device: Device) -> Binary:
        clang, headers = _installed()
        rocm = Path(clang).parents[2]
        included = [headers, headers.parent / "library" / "include", os.curdir, rocm / "include"]
        command = [clang, "--driver-mode=g++", f"--rocm-path={rocm}", *_FLAGS]
        command += [f"--offload-arch={device.arch}", *(f"-I{folder}" for folder in included)]
        command += ["kernel.cpp", f"-L{rocm / 'lib'}", "-lamdhip64"]
        with build_folder({"ck/config.h": _CONFIG, "kernel.cpp": source.text}) as folder:
            failure = f"{clang} could not build {source.name} for {device.arch}"
            return Binary(tool_output(command, folder, "kernel.so", failure), {})


def _installed() -> tuple[str, Path]:
    """ROCm's clang, and CK's headers."""
    package = package_folder("ck4inductor")
    if package is None or not (package / "include" / "ck" / "ck.hpp").exists():
        raise TargetError(
            "it needs ck4inductor with CK's headers: run `pip install .` in a checkout of AMD's"
            " Composable Kernel"
        )
    if sys.platform != "linux" or not (clangs := rocm_clangs()):
        raise TargetError("it needs ROCm's compiler, on Linux: install ROCm, or set ROCM_PATH")
    return clangs[0], package / "include"
