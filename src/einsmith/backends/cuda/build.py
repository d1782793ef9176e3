"""Triton source to a binary for an NVIDIA or AMD GPU. No GPU or C compiler is needed."""

from __future__ import annotations

import importlib.util
import json
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from einsmith.backends.cuda.hazards import mended
from einsmith.backends.cuda.resources import (
    largest,
    launch_facts,
    machine_name,
    refusal,
    register_facts,
    used_registers,
)
from einsmith.backends.cuda.signature import parameter_sizes
from einsmith.backends.driver import Binary, CompilerCrash
from einsmith.backends.tools import build_folder
from einsmith.codegen.resources import require, threads_of
from einsmith.codegen.source import Descriptor, Source
from einsmith.devices.device import Device
from einsmith.errors import Error, TargetError

if TYPE_CHECKING:
    from einsmith.backends.cuda.stages import TritonCompilation

_SERIES = "3.6"
_INSTALL = f"install it with: pip install 'triton=={_SERIES}.*'"
_REVISION = 3
"""Raised whenever the same source would give another binary or other facts."""

_OPTIONS = {
    "enable_fp_fusion": False,  # lowering has placed every FMA that is allowed
    "enable_reflect_ftz": False,  # libdevice keeps denormals
    "sanitize_overflow": False,
}
_TENSOR_MEMORY_COLUMNS = 512
_HOST_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}
"""Triton numbers a descriptor's element types as PTX does; the driver differs in three."""


class TritonBuilder:
    """Its facts are those of `launch_facts` and `register_facts`."""

    def toolchain(self, device: Device) -> str:
        return _toolchain(device, "binary")

    def build(self, source: Source, device: Device) -> Binary:
        with _compiling(source, device) as pipeline:
            pipeline.advance("llir")
            needs = _needs(pipeline.metadata, source, device)
            if device.target == "cuda":
                ptx = mended(pipeline.advance("ptx"))
                _check_parameters(ptx, source)
                code, log = _assemble(ptx, device)
                used = used_registers(log, source, device)
            else:
                assembly = pipeline.advance("amdgcn")
                registers = largest(r"\.vgpr_count:\s+(\d+)", assembly)
                spills = 4 * largest(r"\.vgpr_spill_count:\s+(\d+)", assembly)
                used = register_facts(source, device, registers, spills)
                code = pipeline.advance("hsaco")
        entry = pipeline.metadata["name"]  # which Triton reads from the assembly
        return Binary(code, launch_facts(source, device, entry=entry, **needs) | used)

    def assembly(self, source: Source, device: Device) -> str:
        """The kernel as PTX or AMDGCN text."""
        with _compiling(source, device) as pipeline:
            if device.target == "cuda":
                return mended(pipeline.advance("ptx"))
            return str(pipeline.advance("amdgcn"))


class IrBuilder:
    """Stops after Triton's front end, at the intermediate form that the interpreter runs."""

    def toolchain(self, device: Device) -> str:
        return _toolchain(device, "ttir")

    def build(self, source: Source, device: Device) -> Binary:
        with _compiling(source, device) as pipeline:
            return Binary(pipeline.advance("ttir").str_nodebug().encode(), {})


@cache
def triton_version() -> str:
    """Read from the package's text, since a stored binary must load without importing Triton."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise TargetError(f"GPU kernels are built by Triton, which is missing; {_INSTALL}")
    text = Path(spec.origin).read_text(encoding="utf-8")
    found = re.search(r"""^__version__ = ["']([^"']+)""", text, re.MULTILINE)
    version = found[1] if found else "an unknown version"
    if not version.startswith(f"{_SERIES}."):
        raise TargetError(f"GPU kernels need Triton {_SERIES}, not {version}; {_INSTALL}")
    return version


def _toolchain(device: Device, product: str) -> str:
    limits = device.local_bytes, device.max_threads, device.features, device.types
    settings = json.dumps([_REVISION, _OPTIONS, limits])
    return f"triton {triton_version()} {device.arch} {product} {settings}"


@contextmanager
def _compiling(source: Source, device: Device) -> Iterator[TritonCompilation]:
    triton_version()
    threads_of(source, device)
    if "tma" not in device.features and any(isinstance(a, Descriptor) for a in source.arguments):
        raise TargetError(f"{source.name} uses tensor descriptors, which {device.arch} lacks")
    try:
        from einsmith.backends.cuda.stages import TritonCompilation

        yield TritonCompilation(source, device, _OPTIONS)
    except Error:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        detail = str(error) if str(cause) in str(error) else f"{error}\n{cause}"
        raise CompilerCrash(
            f"Triton could not build {source.name} for {device.arch}: {detail}"
        ) from error


def _needs(metadata: dict[str, Any], source: Source, device: Device) -> dict[str, Any]:
    """What the kernel takes of a launch, checked before the slow stages run."""
    threads = metadata["num_warps"] * device.warp
    columns = metadata.get("tmem_size") or 0
    require(source, device, "threads", threads, device.max_threads)
    require(source, device, "bytes of shared memory", metadata["shared"], device.local_bytes)
    require(source, device, "columns of tensor memory", columns, _TENSOR_MEMORY_COLUMNS)
    if metadata.get("global_scratch_size") or metadata.get("profile_scratch_size"):
        raise TargetError(f"{source.name} needs scratch memory from Triton's own launcher")
    maps = [
        {
            "element_type": _HOST_ELEMENT_TYPES.get(found["elem_type"], found["elem_type"]),
            "swizzle": found["swizzle"],
            "box": list(found["block_size"]),
        }
        for found in metadata.get("tensordesc_meta") or ()
    ]
    ranks = [len(a.block) for a in source.arguments if isinstance(a, Descriptor)]
    if [len(found["box"]) for found in maps] != ranks:
        raise TargetError(f"Triton changed the descriptors of {source.name}: {maps}")
    return {"threads": threads, "shared": metadata["shared"], "maps": maps}


def _check_parameters(ptx: str, source: Source) -> None:
    """A launch passes bytes unchecked, so the kernel must take just what we will pass."""
    start = ptx.index(".entry")
    declared = re.findall(
        r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?",
        ptx[start : ptx.index(")", start)],
    )
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    if sizes != (expected := parameter_sizes(source.arguments)):
        raise TargetError(f"{source.name} takes parameters of {sizes} bytes, not {expected}")


def _assemble(ptx: str, device: Device) -> tuple[bytes, str]:
    """The cubin, and the assembler's log, which Triton would discard."""
    from einsmith.backends.cuda.stages import ptxas_path

    ptxas, machine = ptxas_path(device), machine_name(device)
    with build_folder({"kernel.ptx": ptx}) as folder:
        text, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        flags = ["-v", "--fmad=false", f"--gpu-name={machine}", str(text), "-o", str(cubin)]
        done = subprocess.run([ptxas, *flags], capture_output=True, text=True)
        log = done.stderr.strip()
        if done.returncode:
            raise refusal(f"ptxas failed for {machine}", log)
        return cubin.read_bytes(), log
