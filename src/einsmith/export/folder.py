"""Writing an export's files, without harm to any that are the user's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from einsmith.devices.device import Device
from einsmith.errors import Error, TargetError
from einsmith.export.example import example
from einsmith.export.header import header
from einsmith.export.launcher import launcher
from einsmith.export.launches import byte_list
from einsmith.export.makefile import makefile
from einsmith.export.package import MANIFEST, Package, dump_manifest, read_manifest
from einsmith.export.spelling import Spelling
from einsmith.export.templates import shared_text
from einsmith.runtime.codec import FormatError, digest
from einsmith.targets.cpu.build import LIBRARY_SUFFIX, glue_text

_SUFFIXES = {"c": ("c", LIBRARY_SUFFIX), "triton": ("py", "cubin")}


def require_exportable(target: str) -> None:
    if target == "cuda:interpreter" or target.startswith("rocm"):
        raise TargetError(
            f"there is no launcher in C for {target}; export for cpu or cuda, or with no GPU"
            " for an architecture such as cuda:sm_90"
        )


def write_package(folder: Path, package: Package, device: Device) -> None:
    files = _files(Spelling(package), device)
    hashes = {name: digest(data) for name, data in files.items()}
    try:
        earlier = _earlier(folder)
        for name, wanted in hashes.items():
            if _hash(folder / name) not in (None, wanted, earlier.get(name)):
                whose = "has been edited" if name in earlier else "is not from an earlier export"
                raise Error(
                    f"export would replace {folder / name}, which {whose};"
                    " move it away, or export to another folder"
                )
        for name, data in files.items():
            _replace(folder / name, data)
        _replace(folder / MANIFEST, dump_manifest(package, hashes).encode())
        for name in earlier.keys() - files.keys():
            if _hash(folder / name) == earlier[name]:
                (folder / name).unlink()
    except OSError as error:
        raise Error(f"cannot write {error.filename or folder}: {error.strerror}") from None


def _files(spelling: Spelling, device: Device) -> dict[str, bytes]:
    name, runtime = spelling.name, "cuda.h" if device.is_gpu else "cpu.h"
    texts = {
        f"{name}.h": header(spelling),
        f"{name}.c": launcher(spelling),
        "example.c": example(spelling),
        **{f"runtime/{file}": shared_text(file) for file in ("guards.h", "sizes.h", runtime)},
        "runtime/toolchain.mk": shared_text("toolchain.mk"),
    }
    if not device.is_gpu:
        texts |= {f"runtime/{file}": glue_text(file) for file in ("team.h", "threads.c")}
    binaries = {}
    for position, (source, binary) in enumerate(spelling.package.artifact.kernels):
        stem, (text, code) = spelling.kernel_stem(position), _SUFFIXES[source.language]
        texts[f"{stem}.{text}"], binaries[f"{stem}.{code}"] = source.text, binary.code
        if device.is_gpu:
            texts[f"{stem}.inc"] = byte_list(binary.code)
    included = [p for p in texts if "/" in p and p.endswith((".h", ".inc"))]
    texts["Makefile"] = makefile(spelling, device, included)
    return {path: text.encode() for path, text in texts.items()} | binaries


def _earlier(folder: Path) -> Mapping[str, str]:
    """The hash of each file that the last export to this folder wrote."""
    if not (folder / MANIFEST).exists():
        return {}
    try:
        return dict(read_manifest(folder)["files"])
    except FormatError as error:
        raise Error(f"export would replace {MANIFEST}, but {error}") from None


def _hash(path: Path) -> str | None:
    return digest(path.read_bytes()) if path.exists() else None


def _replace(path: Path, data: bytes) -> None:
    """Renames the file into place, since a process may have the old one mapped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
