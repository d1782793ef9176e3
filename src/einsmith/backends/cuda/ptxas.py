"""NVIDIA's assembler, which turns Triton's PTX into a cubin."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from einsmith import settings
from einsmith.backends.cuda.releases import CudaCompiler, choose
from einsmith.backends.cuda.resources import capability, machine_name, refusal
from einsmith.backends.cuda.triton_package import installed_triton
from einsmith.backends.tools import build_folder, package_folder
from einsmith.devices.device import Device


def ptxas_for(device: Device) -> CudaCompiler:
    """Triton's own choice, unless that lacks the architecture or the driver cannot load it."""
    found = filter(None, map(_examined, _paths(device)))
    return choose("ptxas", found, device, "name one that fits in TRITON_PTXAS_PATH")


def assemble(ptx: str, ptxas: CudaCompiler, device: Device) -> tuple[bytes, str]:
    """The cubin, and the assembler's log, which Triton would discard."""
    machine = machine_name(device)
    flags = ["-v", "--fmad=false", f"--gpu-name={machine}"]
    if ptxas.release >= (13, 0):
        flags.append("--regAllocOptLevel=2")  # Triton's way round a bug in ptxas 13
    with build_folder({"kernel.ptx": ptx}) as folder:
        text, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        command = [ptxas.path, *flags, str(text), "-o", str(cubin)]
        done = subprocess.run(command, capture_output=True, text=True)
        log = done.stderr.strip()
        if done.returncode:
            raise refusal(f"ptxas could not build a kernel for {machine}", log)
        return cubin.read_bytes(), log


def _paths(device: Device) -> Iterator[str]:
    """Triton's two assemblers, each after the user's stand-in for it; then any others."""
    triton = installed_triton()
    names = ["ptxas", "ptxas-blackwell"]
    if capability(device) >= (90 if triton.series >= (3, 9) else 100):
        names.reverse()
    for name in names:
        yield settings.triton_tool(name)
        yield str(triton.folder / "backends" / "nvidia" / "bin" / name)
    if torch := package_folder("torch"):
        yield str(torch / "bin" / "ptxas")
    yield from ("ptxas", "/usr/local/cuda/bin/ptxas")


@cache
def _examined(program: str) -> CudaCompiler | None:
    """None where there is no such assembler."""
    if (path := shutil.which(program)) is None:
        return None
    try:
        printed = subprocess.run([path, "--version"], capture_output=True).stdout
    except OSError:
        return None
    found = re.search(rb"release (\d+)\.(\d+)", printed)
    return CudaCompiler(path, (int(found[1]), int(found[2]))) if found else None
