"""HIP source to a code object, by hipRTC where it is installed and else by clang."""

from __future__ import annotations

import ctypes
import json
import re
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from einsmith import settings
from einsmith.backends.cuda.resources import launch_facts, register_facts
from einsmith.backends.driver import Binary
from einsmith.backends.rocm.places import find_libraries, rocm_clangs, version_of
from einsmith.backends.rtc import compile_text
from einsmith.backends.tools import build_folder, file_stamp, find_command, tool_output, zig_program
from einsmith.codegen.resources import ResourceError, require, threads_of
from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.errors import TargetError

_FLAGS = (
    "-O3",
    "-std=c++17",
    "-ffp-contract=off",  # lowering has placed every FMA that is allowed
    "-fno-gpu-flush-denormals-to-zero",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-w",
)
_ALONE = ("-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib")
_OLDEST_CLANG, _NEWEST_CLANG = 17, 30
_NEEDS = {"gfx95": (7, 20), "gfx12": (6, 19)}
"""The first hipRTC and the first clang that know a later architecture. An older one may crash."""


@dataclass(frozen=True)
class HipRtc:
    path: str

    def compile(self, text: str, arch: str, failure: str) -> bytes:
        options = [*_FLAGS, f"--offload-arch={arch}"]
        code, log = compile_text(_loaded(self.path), "hiprtc", text, options, "Code")
        if code is None:
            raise TargetError(f"{failure}: {log}")
        return code


@dataclass(frozen=True)
class HipClang:
    path: str

    def compile(self, text: str, arch: str, failure: str) -> bytes:
        # The fifth format is the one that every ROCm from 5.5 on loads.
        flags = [
            *_ALONE,
            *_FLAGS,
            f"--offload-arch={arch}",
            "-mcode-object-version=5",
            "kernel.hip",
        ]
        with build_folder({"kernel.hip": text}) as folder:
            if Path(self.path).stem != "zig":
                return tool_output([self.path, *flags, "-c"], folder, "kernel.hsaco", failure)
            # zig's clang cannot find the linker that lies in the same program.
            unlinked = [self.path, "clang", *flags, "-S", "-Xclang", "-emit-obj"]
            tool_output(unlinked, folder, "kernel.o", failure)
            linker = [self.path, "ld.lld", "-shared", "--no-undefined", "kernel.o"]
            return tool_output(linker, folder, "kernel.hsaco", failure)


class HipBuilder:
    """Its facts are those of Triton's builder."""

    def toolchain(self, device: Device) -> str:
        options = json.dumps([_FLAGS, device.local_bytes, device.max_threads])
        return f"{file_stamp(hip_compiler(device.arch).path)} {device.arch} {options}"

    def build(self, source: Source, device: Device) -> Binary:
        compiler, threads = hip_compiler(device.arch), threads_of(source, device)
        failure = f"{compiler.path} could not build {source.name} for {device.arch}"
        try:
            code = compiler.compile(source.text, device.arch, failure)
        except TargetError as error:
            if re.search(r"(local memory|frame size).* exceeds limit", str(error)):
                raise ResourceError(str(error)) from None
            raise
        shared, spills = _noted(code, "group_segment_fixed_size"), _noted(code, "vgpr_spill_count")
        require(source, device, "bytes of shared memory", shared, device.local_bytes)
        launch = launch_facts(source, device, entry=source.name, threads=threads, shared=0)
        used = register_facts(source, device, _noted(code, "vgpr_count"), 4 * spills)
        return Binary(code, launch | used)


def hip_compiler(arch: str) -> HipRtc | HipClang:
    chosen = settings.hip_compiler()
    if chosen is None:
        return _found(arch, settings.rocm_folders())
    command = [zig] if chosen == "zig" and (zig := zig_program()) else find_command(chosen)
    if command is None or len(command) > 1:
        raise TargetError(f"{chosen!r}, from EINSMITH_HIP_CLANG, is not a program")
    return HipClang(command[0])


@cache
def _found(arch: str, _folders: tuple[str, ...]) -> HipRtc | HipClang:
    """`_folders` only keys the cache: the search reads them from the settings."""
    rtc, clang = _NEEDS.get(arch[:5], (6, _OLDEST_CLANG))
    for path in find_libraries("hiprtc"):
        if (version_of(path) or (6,))[0] >= rtc:
            return HipRtc(path)
    candidates = rocm_clangs()
    candidates += [
        shutil.which(f"clang-{version}") or ""
        for version in range(_NEWEST_CLANG, clang - 1, -1)
        if shutil.which(f"ld.lld-{version}")
    ]
    if program := next(filter(None, [*candidates, zig_program()]), None):
        return HipClang(program)
    raise TargetError(
        f"HIP source for {arch} needs a compiler: run `pip install ziglang`, or install ROCm"
        f" {rtc} or later, or clang-{clang} or later with its lld"
    )


@cache
def _loaded(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise TargetError(
            f"hipRTC could not be loaded: {error}; name a clang, or zig, in EINSMITH_HIP_CLANG"
        ) from None


def _noted(code: bytes, key: str) -> int:
    """A count from the code object's metadata, where MessagePack puts it after its key."""
    found = re.search(rb"\." + key.encode() + rb"([\0-\x7f]|\xcc.|\xcd..|\xce....)", code, re.S)
    return int.from_bytes(found[1][1:] or found[1], "big") if found else 0
