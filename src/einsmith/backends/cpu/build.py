"""Compiles a kernel's C into a shared library."""

from __future__ import annotations

import os
import shutil
import sys
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path

from einsmith import settings
from einsmith.backends.cpu.detect import host_family
from einsmith.backends.driver import Binary
from einsmith.backends.tools import (
    build_folder,
    file_stamp,
    find_command,
    run_tool,
    tool_output,
    zig_program,
)
from einsmith.codegen.source import SHARED_BLOCKS, Argument, Source
from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.ir.constants import ConstantTensor
from einsmith.ir.expr import Param, Sym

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
_GLUE = "calls.h", "launch.c", "board.h", "together.c", "team.h", "threads.c", "pool.c"
_NEEDED = "gcc 12 or later, or clang"
_LIBRARY = ("-fPIC", "-shared", "-pipe", "-w", "-s")
_ZIG_SYSTEMS = {"win32": "windows-gnu", "darwin": "macos"}
_MOST_SHARED = 240
"""A kernel's arguments that team.h can hand to its threads, with room for the kernel's own."""

LIBRARY_SUFFIX = "dll" if sys.platform == "win32" else "so"


class CBuilder:
    """Its facts are the processor's `features` and the operating `system` that the code needs."""

    def toolchain(self, device: Device) -> str:
        command = compiler_command(device)
        # Behind a launcher, as in `ccache cc`, the compiler is a later word.
        stamps = [file_stamp(path) for path in map(shutil.which, command) if path]
        glue = zlib.crc32("".join(map(glue_text, _GLUE)).encode())
        return " ".join([*stamps, str(glue), *command[1:], *compiler_flags(device)])

    def build(self, source: Source, device: Device) -> Binary:
        command = compiler_command(device)
        is_zig = _is_zig(command)
        text = source.text + glue_text("calls.h") + glue_text("launch.c") + entry_text(source)
        flags = [*compiler_flags(device, is_zig), *_LIBRARY]
        if "#pragma omp" in source.text:
            for_teams = teams_text(source)
            pool = glue_text("threads.c") + glue_text("pool.c") * bool(for_teams)
            if not is_zig and not _is_clang(*command):
                # Only a model needs the pool, and one copy of it. It takes 50 ms to build.
                is_models = any(isinstance(each, ConstantTensor) for each in source.arguments)
                text += for_teams + pool * bool(for_teams and is_models)
                flags.append("-fopenmp")
            elif suits_own_threads(source):
                text = glue_text("team.h") + text + for_teams + pool
                flags += ["-Xclang", "-fopenmp"]
        # zig would first spend minutes building libraries that the process has loaded already.
        libraries = "-nostdlib" if is_zig and sys.platform == "linux" else "-lm"
        with build_folder({"kernel.c": text}) as folder:
            failure = f"{command[0]} could not build {source.name}; it needs {_NEEDED}"
            arguments, file = [*command, *flags, "kernel.c", libraries], f"kernel.{LIBRARY_SUFFIX}"
            try:
                code = tool_output(arguments, folder, file, failure)
            except TargetError as error:
                # gcc 12 can crash while it turns a choice between vectors into arithmetic.
                if "internal compiler error" not in str(error):
                    raise
                arguments += ["-O1", "-fno-if-conversion"]
                code = tool_output(arguments, folder, file, failure)
        return Binary(code, {"features": list(device.features), "system": sys.platform})


def build_library(files: Mapping[str, str], main: str, device: Device, headers: str) -> bytes:
    """A shared library of C that computes little. `headers` is a further folder of those."""
    command = compiler_command(device)
    libraries = ["-nostdlib"] if _is_zig(command) and sys.platform == "linux" else []
    arguments = [*command, "-std=gnu11", "-O1", *_LIBRARY, "-I", headers, main, *libraries]
    with build_folder(files) as folder:
        failure = f"{command[0]} could not build {main}; it needs {_NEEDED}"
        return tool_output(arguments, folder, f"library.{LIBRARY_SUFFIX}", failure)


def suits_own_threads(source: Source) -> bool:
    """Whether team.h can stand in for an OpenMP runtime. Otherwise clang's build is serial."""
    return len(source.arguments) <= _MOST_SHARED


def family_of(device: Device) -> str:
    return "aarch64" if "neon" in device.features else "x86_64"


def compiler_flags(device: Device, for_zig: bool = False) -> list[str]:
    """What a kernel's C must be compiled with, besides -fopenmp and -lm."""
    extensions = "".join(f"+{name}" for name in device.features if name != "neon")
    if for_zig:
        return [*_FLAGS, f"-mcpu=baseline{extensions.replace('-', '_')}"]
    if family_of(device) == "aarch64":
        return [*_FLAGS, f"-march=armv8.2-a{extensions}" if extensions else "-march=armv8-a"]
    tuning = ["-mtune=haswell"] if "avx2" in device.features else []
    return [*_FLAGS, *(f"-m{name}" for name in device.features), *tuning]


def compiler_command(device: Device) -> list[str]:
    family = family_of(device)
    if family != host_family():
        choices = [f"{family}-linux-gnu-gcc"]
    elif chosen := settings.c_compiler():
        if chosen != "zig" or not zig_program():
            if command := find_command(chosen):
                return command
            raise TargetError(
                f"the cpu target needs a C compiler: {chosen!r}, from EINSMITH_CC or CC, is not a"
                " program"
            )
        choices = []
    else:
        # On Windows gcc misaligns vectors on the stack, and clang needs Visual Studio's libraries.
        choices = [] if sys.platform == "win32" else ["gcc", "cc", "clang"]
    if command := next(filter(None, map(find_command, choices)), None):
        return command
    if zig := zig_program():
        return [zig, "cc", "-target", f"{family}-{_ZIG_SYSTEMS.get(sys.platform, 'linux-gnu')}"]
    raise TargetError(
        f"the cpu target needs a C compiler for {family}: run `pip install ziglang`, install gcc,"
        " or name one in EINSMITH_CC"
    )


def _is_zig(command: list[str]) -> bool:
    """As in `zig cc` and `python -m ziglang cc`, but not `ccache cc`."""
    return any("zig" in Path(word).name and after == "cc" for word, after in pairwise(command))


@cache
def _is_clang(*command: str) -> bool:
    failure = f"{command[0]} could not build anything, nor say what it is"
    return "clang" in run_tool([*command, "--version"], os.curdir, failure)


@cache
def glue_text(file: str) -> str:
    """C that is built with a kernel, and is not generated."""
    return Path(__file__).with_name(file).read_text(encoding="utf-8")


def entry_text(source: Source, name: str = ENTRY) -> str:
    call = f"{source.name}({', '.join([*_words(source), 'threads'])})"
    return f"int {name}(const es_word *w, int threads) {{ return {call}; }}\n"


def teams_text(source: Source, include: Callable[[str], str] = glue_text) -> str:
    """What lets a team of threads share the kernel's blocks, if they can be shared."""
    if SHARED_BLOCKS not in source.text or "#pragma omp" not in source.text:
        return ""
    glue = "".join(map(include, ("board.h", "together.c")))
    return f"#define ES_ARGUMENTS(w) {', '.join(_words(source))}\n{glue}"


def _words(source: Source) -> list[str]:
    return [f"w[{place}].{word_field(each)}" for place, each in enumerate(source.arguments)]


def word_field(argument: Argument) -> str:
    if isinstance(argument, Sym | Param):
        return "real" if argument.dtype.is_float else "integer"
    return "address"
