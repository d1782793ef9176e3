"""What an export holds, and its manifest."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from einsmith.ir.expr import Tensor
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.codec import (
    FormatError,
    decoding,
    dump_artifact,
    dump_signature,
    load_artifact,
    load_signature,
    require_version,
)
from einsmith.runtime.signature import Signature

MANIFEST = "manifest.json"
FORMAT, VERSION = "einsmith-export", 1


@dataclass(frozen=True)
class Package:
    name: str
    """The stem of the C library's files and functions."""
    text: str
    arguments: tuple[str, ...]
    """The tensors and scalars, in positional order."""
    outputs: tuple[str, ...]
    gives_tuple: bool
    updated: tuple[str, ...]
    """The inputs that scatters write."""
    zeroed: tuple[str, ...]
    """Outputs with elements that these kernels set to zero, and that `out=` would have kept."""
    signature: Signature
    artifact: Artifact

    @property
    def is_gpu(self) -> bool:
        return not self.artifact.target.startswith("cpu")

    @property
    def fresh(self) -> list[Tensor]:
        """The outputs whose layout follows from the other arguments."""
        supplied = {tensor.name for tensor in self.signature.tensors}
        return [tensor for tensor in self.artifact.arguments if tensor.name not in supplied]

    @property
    def can_fault(self) -> bool:
        return any(source.faults for source, _ in self.artifact.kernels)

    def writes(self, tensor: Tensor) -> bool:
        return tensor.name in self.updated or tensor.name in self.outputs


def dump_manifest(package: Package, hashes: Mapping[str, str]) -> str:
    """`hashes` has the SHA-256 of each of the folder's other files, by its path."""
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "name": package.name,
        "program": package.text,
        "arguments": package.arguments,
        "outputs": package.outputs,
        "gives_tuple": package.gives_tuple,
        "updated": package.updated,
        "zeroed": package.zeroed,
        "signature": dump_signature(package.signature),
        "artifact": dump_artifact(package.artifact)[0],
        "files": dict(hashes),
    }
    return json.dumps(manifest, indent=1) + "\n"


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    with decoding(str(path)):
        manifest = json.loads(_read(path))
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise FormatError(f"{path} is not the manifest of an Einsmith export")
        require_version(manifest["version"], VERSION, str(path))
        for name, _ in manifest["files"].items():
            # Windows has every way out of a folder that other systems have, and more.
            if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                raise FormatError(f"{path} names {name!r}, which is outside its folder")
    return manifest


def read_package(folder: Path) -> Package:
    manifest = read_manifest(folder)
    with decoding(str(folder / MANIFEST)):
        paths = {digest: folder / name for name, digest in manifest["files"].items()}
        try:
            artifact = load_artifact(manifest["artifact"], lambda digest: _read(paths[digest]))
        except FormatError as error:
            named = [str(path) for digest, path in paths.items() if digest in str(error)]
            raise FormatError(
                f"{named[0]} has changed since it was exported" if named else f"{folder}: {error}"
            ) from None
        names = {
            key: tuple(map(str, manifest[key]))
            for key in ("arguments", "outputs", "updated", "zeroed")
        }
        package = Package(
            name=str(manifest["name"]),
            text=str(manifest["program"]),
            gives_tuple=bool(manifest["gives_tuple"]),
            signature=load_signature(manifest["signature"]),
            artifact=artifact,
            **names,
        )
        taken = {tensor.name for tensor in artifact.inputs} | dict(package.signature.scalars).keys()
        made = {tensor.name for tensor in artifact.outputs}
        if taken != set(package.arguments) or made != set(package.outputs):
            raise ValueError("its arguments are not those of its kernels")
    return package


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
