"""Compiles a kernel's C into a shared library."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
import zlib
from functools import cache
from pathlib import Path

from einsmith import settings
from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.ir.expr import Param, Sym
from einsmith.targets.cpu.detect import host_family
from einsmith.targets.driver import Binary
from einsmith.targets.source import Argument, Source

ENTRY = "es_run"
"""The function that takes a kernel's arguments as an array of words."""

_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-flax-vector-conversions",
    "-fno-tree-vectorize",  # the code is in vectors already, and gcc 12's pass crashes on masks
)
_LIBRARY = ("-fPIC", "-shared", "-pipe", "-w", "-s")


class CBuilder:
    def toolchain(self, device: Device) -> str:
        # The compiler's file stands for its version, which would take a process to ask for.
        command = compiler_command(device)
        program = os.path.realpath(command[0])
        file = os.stat(program)
        glue = zlib.crc32(_launcher().encode())
        stamp = f"{program} {file.st_size} {int(file.st_mtime)} {glue}"
        return " ".join([stamp, *command[1:], *compiler_flags(device)])

    def build(self, source: Source, device: Device) -> Binary:
        command = compiler_command(device)
        openmp = ["-fopenmp"] if "#pragma omp" in source.text else []
        with tempfile.TemporaryDirectory(prefix="einsmith-") as folder:
            Path(folder, "kernel.c").write_text(source.text + _launcher() + _entry(source))
            flags = [*compiler_flags(device), *_LIBRARY, *openmp]
            result = subprocess.run(
                [*command, *flags, "kernel.c", "-o", "kernel.so", "-lm"],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
            library = Path(folder, "kernel.so")
            if result.returncode or not library.exists():
                raise TargetError(
                    f"{command[0]} could not build {source.name}; it needs gcc 12 or later, or "
                    f"clang with OpenMP:\n{result.stderr.strip()[:2000]}"
                )
            return Binary(library.read_bytes(), {"features": list(device.features)})


def compiler_flags(device: Device) -> list[str]:
    """What a kernel's C must be compiled with, besides -fopenmp and -lm."""
    if "neon" in device.features:
        extensions = "".join(f"+{name}" for name in device.features if name != "neon")
        return [*_FLAGS, f"-march=armv8.2-a{extensions}" if extensions else "-march=armv8-a"]
    tuning = ["-mtune=haswell"] if "avx2" in device.features else []
    return [*_FLAGS, *(f"-m{name}" for name in device.features), *tuning]


def compiler_command(device: Device) -> list[str]:
    family = "aarch64" if "neon" in device.features else "x86_64"
    if family != host_family():
        choices = [f"{family}-linux-gnu-gcc"]
        advice = f"install gcc-{family.replace('_', '-')}-linux-gnu to build for {family}"
    elif chosen := settings.c_compiler():
        choices = [chosen]
        advice = f"{chosen!r}, from EINSMITH_CC or CC, is not a program"
    else:
        choices = ["gcc", "cc", "clang"]
        advice = "install one, as with `apt install gcc`, or name it in EINSMITH_CC"
    for choice in choices:
        try:
            program, *options = shlex.split(choice)
        except ValueError:
            continue
        if found := shutil.which(program):
            return [os.path.abspath(found), *options]
    raise TargetError(f"the cpu target needs a C compiler: {advice}")


@cache
def _launcher() -> str:
    return "\n" + Path(__file__).with_name("launch.c").read_text()


def _entry(source: Source) -> str:
    words = [f"w[{place}].{_field(each)}" for place, each in enumerate(source.arguments)]
    call = f"{source.name}({', '.join([*words, 'threads'])})"
    return f"int {ENTRY}(const es_word *w, int threads) {{ return {call}; }}\n"


def _field(argument: Argument) -> str:
    if isinstance(argument, Sym | Param):
        return "real" if argument.dtype.is_float else "integer"
    return "address"
