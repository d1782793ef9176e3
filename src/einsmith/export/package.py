"""What an export holds, and its manifest."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from einsmith.backends.driver import Binary
from einsmith.codegen.source import Source
from einsmith.errors import ShapeError
from einsmith.export.weights import MappedWeights, WeightsFile
from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Tensor
from einsmith.runtime.codec import (
    FormatError,
    decoding,
    dump_artifact,
    dump_signature,
    load_artifact,
    load_signature,
    require_version,
)
from einsmith.runtime.launch_plan import BufferKind, LaunchPlan
from einsmith.runtime.plan_codec import dump_plan, load_plan
from einsmith.runtime.signature import Signature

MANIFEST = "manifest.json"
FORMAT, VERSION = "einsmith-export", 3
"""That of a model's export, which holds launch plans and a file of weights."""
_ONE_ARTIFACT, _ONE_PLAN = 1, 2
"""The versions of an op's export, and of one that has a plan's constants in its library."""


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
    plan: LaunchPlan
    target: str
    """With its architecture, as in `cuda:sm_90`."""
    preferred: tuple[LaunchPlan, ...] = ()
    """Plans for fewer sizes, with the same arguments, which a call tries first."""
    is_model: bool = False

    @staticmethod
    def of(plan: LaunchPlan, target: str, name: str = "op", text: str = "") -> Package:
        """It takes the plan's inputs and then its parameters, and gives a tuple of its outputs."""
        plan.validate()
        for other in {artifact.target for artifact in plan.artifacts} - {target}:
            raise ShapeError(f"the plan is for {target}, but has kernels for {other}")
        scalars = {
            param.name: "bool"
            if param.dtype is BOOL
            else "float"
            if param.dtype.is_float
            else "int"
            for param in plan.params
        }
        arguments = (*(tensor.name for tensor in plan.inputs), *scalars)
        outputs = tuple(tensor.name for tensor in plan.outputs)
        for twice in (name for name, count in Counter(arguments + outputs).items() if count > 1):
            raise ShapeError(f"two of the plan's arguments are named {twice!r}")
        updated = sorted(plan.written.intersection(plan.numbers(BufferKind.INPUT)))
        return Package(
            name=name,
            text=text,
            arguments=arguments,
            outputs=outputs,
            gives_tuple=True,
            updated=tuple(plan.buffers[number].tensor.name for number in updated),
            zeroed=(),
            signature=Signature(plan.inputs, (), tuple(scalars.items())),
            plan=plan,
            target=target,
        )

    @property
    def plans(self) -> tuple[LaunchPlan, ...]:
        return (*self.preferred, self.plan)

    @cached_property
    def kernels(self) -> tuple[tuple[Source, Binary], ...]:
        """Those of each artifact in turn. Artifacts that were built alike share theirs."""
        return self._kernels[0]

    @property
    def positions(self) -> Mapping[int, int]:
        """Where each artifact's first kernel is among them, by its `id`."""
        return self._kernels[1]

    @cached_property
    def _kernels(self) -> tuple[tuple[tuple[Source, Binary], ...], dict[int, int]]:
        kernels: list[tuple[Source, Binary]] = []
        firsts: dict[object, int] = {}
        positions = {}
        for artifact in (artifact for plan in self.plans for artifact in plan.artifacts):
            key = tuple((source, binary.code) for source, binary in artifact.kernels)
            if key not in firsts:
                firsts[key] = len(kernels)
                kernels += artifact.kernels
            positions[id(artifact)] = firsts[key]
        return tuple(kernels), positions

    @cached_property
    def weights(self) -> WeightsFile | None:
        return WeightsFile(self.plans) if self.is_model else None

    @property
    def weights_name(self) -> str:
        return f"{self.name}.weights"

    @property
    def is_gpu(self) -> bool:
        return not self.target.startswith("cpu")

    @property
    def can_fail(self) -> bool:
        return any(source.faults for source, _ in self.kernels)

    def writes(self, tensor: Tensor) -> bool:
        return tensor.name in self.updated or tensor.name in self.outputs


def dump_manifest(package: Package, hashes: Mapping[str, str]) -> str:
    """`hashes` has the SHA-256 of each of the folder's other files, by its path."""
    plan, kernels = package.plan, dict[str, Any](target=package.target)
    if weights := package.weights:
        version, plans = VERSION, [dump_plan(each, weights.place) for each in package.plans]
        kernels |= {"weights": package.weights_name, "plans": plans}
    elif plan.is_of_one_artifact:
        version, kernels = _ONE_ARTIFACT, {"artifact": dump_artifact(plan.artifacts[0])[0]}
    else:
        version, kernels["plan"] = _ONE_PLAN, dump_plan(plan)
    manifest = {
        "format": FORMAT,
        "version": version,
        "name": package.name,
        "program": package.text,
        "arguments": package.arguments,
        "outputs": package.outputs,
        "gives_tuple": package.gives_tuple,
        "updated": package.updated,
        "zeroed": package.zeroed,
        "signature": dump_signature(package.signature),
        **kernels,
        "files": dict(hashes),
    }
    return json.dumps(manifest, indent=None if package.is_model else 1) + "\n"


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    with decoding(str(path)):
        manifest = json.loads(_read(path))
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise FormatError(f"{path} is not the manifest of an Einsmith export")
        if manifest["version"] not in (_ONE_ARTIFACT, _ONE_PLAN):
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
        weights = None
        if manifest["version"] == VERSION:
            sha256 = manifest["files"][manifest["weights"]]
            weights = MappedWeights(folder / manifest["weights"], sha256)
        try:
            plans, target = _load_plans(manifest, lambda digest: _read(paths[digest]), weights)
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
            plan=plans[-1],
            target=target,
            preferred=tuple(plans[:-1]),
            is_model=weights is not None,
            **names,
        )
        for plan in plans:
            taken = {tensor.name for tensor in plan.inputs} | dict(package.signature.scalars).keys()
            made = {tensor.name for tensor in plan.outputs}
            if taken != set(package.arguments) or made != set(package.outputs) - taken:
                raise ValueError("its arguments are not those of its kernels")
    return package


def _load_plans(
    manifest: Any, read: Callable[[str], bytes], weights: MappedWeights | None
) -> tuple[list[LaunchPlan], str]:
    if manifest["version"] == _ONE_ARTIFACT:
        artifact = load_artifact(manifest["artifact"], read)
        return [LaunchPlan.of(artifact)], artifact.target
    listed = manifest["plans"] if weights else [manifest["plan"]]
    held = weights.buffer if weights else None
    return [load_plan(each, read, held) for each in listed], str(manifest["target"])


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
