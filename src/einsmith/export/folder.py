"""Writing an export's files, without harm to any that are the user's."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from einsmith.backends.cpu.build import LIBRARY_SUFFIX, glue_text
from einsmith.codegen.source import HOSTED_LANGUAGE
from einsmith.devices.device import Device
from einsmith.errors import Error, TargetError
from einsmith.export.constants import string_literal
from einsmith.export.example import example
from einsmith.export.header import header
from einsmith.export.launcher import launcher
from einsmith.export.launches import LAUNCHES, byte_list, launches_for
from einsmith.export.makefile import makefile
from einsmith.export.package import MANIFEST, Package, dump_manifest, read_manifest
from einsmith.export.spelling import Spelling, check_name
from einsmith.export.templates import shared_text
from einsmith.runtime.artifact import VENDOR_LANGUAGE
from einsmith.runtime.codec import FormatError, digest
from einsmith.runtime.launch_plan import BufferKind, LaunchPlan
from einsmith.store.store import write_by_rename

_SOURCES = {"c": "c", "triton": "py", "cuda": "cu", "hip": "hip", "opencl": "cl", "wgsl": "wgsl"}
_SOURCES |= {"hlsl": "hlsl", "sycl": "cpp"}
_BINARIES = {"cpu": LIBRARY_SUFFIX, "cuda": "cubin", "rocm": "hsaco"}


def require_exportable(target: str) -> None:
    if target == "cuda:interpreter":
        raise TargetError(
            f"there is no launcher in C for {target}; with no GPU, export for an architecture such"
            " as cuda:sm_90"
        )


def export_plan(
    folder: Path, plan: LaunchPlan, device: Device, name: str = "op", text: str = ""
) -> None:
    """Writes a C library that holds the plan's kernels and constants. `text` describes it."""
    target = f"{device.target}:{device.arch}"
    write_package(folder, Package.of(plan, target, check_name(name), text), device)


def write_package(folder: Path, package: Package, device: Device) -> None:
    require_exportable(package.target)
    if {source.language for source, _ in package.kernels} & {VENDOR_LANGUAGE, HOSTED_LANGUAGE}:
        what = "model" if package.is_model else "op"
        raise TargetError(
            f"for these arguments the {what} calls a vendor's library, which an export cannot hold;"
            f" export {'a model' if package.is_model else 'an op'} made without providers="
        )
    files: dict[str, Sequence[bytes | memoryview]]
    files = {name: [data] for name, data in _files(Spelling(package), device).items()}
    if package.weights:
        files[package.weights_name] = [*package.weights.pieces()]
    hashes = {name: digest(*pieces) for name, pieces in files.items()}
    try:
        earlier = _earlier(folder)
        for name, wanted in hashes.items():
            if _hash(folder / name) not in (None, wanted, earlier.get(name)):
                whose = "has been edited" if name in earlier else "is not from an earlier export"
                raise Error(
                    f"export would replace {folder / name}, which {whose};"
                    " move it away, or export to another folder"
                )
        folder.mkdir(parents=True, exist_ok=True)
        for name, pieces in files.items():
            write_by_rename(folder / name, *pieces)
        write_by_rename(folder / MANIFEST, dump_manifest(package, hashes).encode())
        for name in earlier.keys() - files.keys():
            if _hash(folder / name) == earlier[name]:
                (folder / name).unlink()
    except OSError as error:
        raise Error(f"cannot write {error.filename or folder}: {error.strerror}") from None


def _files(spelling: Spelling, device: Device) -> dict[str, bytes]:
    files = {}
    for position, (source, binary) in enumerate(spelling.package.kernels):
        stem, text = spelling.kernel_stem(position), source.text.encode()
        files[f"{stem}.{_SOURCES.get(source.language, 'txt')}"] = text
        if binary.code != text:  # a portable API's own driver compiles the source
            files[f"{stem}.{_BINARIES.get(device.target, 'bin')}"] = binary.code
    files |= {f"{stem}.bin": data for stem, data in _constants(spelling).items()}
    library = library_files(spelling, device) if device.target in LAUNCHES else {}
    return files | {path: text.encode() for path, text in library.items()}


def library_files(spelling: Spelling, device: Device) -> dict[str, str]:
    """What builds the kernels into a C library."""
    name, launches = spelling.name, launches_for(spelling, device.target)
    headers = ["guards.h", "sizes.h", f"{launches.device}.h", *launches.shared]
    headers += ["weights.h"] * spelling.package.is_model + ["cuda_graphs.h"] * launches.replays
    parts = {f"runtime/{file}": shared_text(file) for file in headers}
    if device.is_gpu:
        for position, (_, binary) in enumerate(spelling.package.kernels):
            parts[f"{spelling.kernel_stem(position)}.inc"] = byte_list(binary.code)
    parts |= {f"{stem}.inc": string_literal(data) for stem, data in _constants(spelling).items()}
    texts = {
        f"{name}.h": header(spelling),
        f"{name}.c": launcher(spelling, launches),
        "example.c": example(spelling),
        "Makefile": makefile(spelling, device, list(parts)),
        "runtime/toolchain.mk": shared_text("toolchain.mk"),
    }
    if not device.is_gpu:
        texts |= {f"runtime/{file}": glue_text(file) for file in ("team.h", "threads.c")}
    return texts | parts | launches.files()


def _constants(spelling: Spelling) -> dict[str, bytes]:
    plan = spelling.plan
    numbers = [] if spelling.package.is_model else plan.numbers(BufferKind.CONSTANT)
    return {spelling.constant_stem(number): bytes(plan.buffers[number].data) for number in numbers}


def _earlier(folder: Path) -> Mapping[str, str]:
    """The hash of each file that the last export to this folder wrote."""
    if not (folder / MANIFEST).exists():
        return {}
    try:
        return dict(read_manifest(folder)["files"])
    except FormatError as error:
        raise Error(f"export would replace {MANIFEST}, but {error}") from None


def _hash(path: Path) -> str | None:
    if not path.exists():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
