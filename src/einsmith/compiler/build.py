"""From a source module to an artifact, through the store's cache of binaries."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from einsmith import settings
from einsmith.backends.driver import Binary, CompilerCrash, LoadError
from einsmith.backends.registry import backend_named, builder_for
from einsmith.codegen.resources import ResourceError
from einsmith.codegen.source import Descriptor, Source, SourceModule
from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.ir.expr import Sym, Tensor
from einsmith.runtime.artifact import VENDOR_LANGUAGE, Artifact
from einsmith.runtime.codec import key_of
from einsmith.store.store import DiskStore

_COMPILER_STAGES = (
    "ir",
    "reference",
    "language",
    "autodiff",
    "ops",
    "devices",
    "plan",
    "lower",
    "codegen",
    "backends",
    "compiler",
    "providers",
    "kernel_cache",
)


def build_kernel(source: Source, device: Device, store: DiskStore) -> Binary:
    if source.language == VENDOR_LANGUAGE:
        return Binary(source.text.encode(), {})
    key = _binary_key(source, device)
    binary = store.binary(key)
    if binary is None:
        binary = builder_for(source.language, device).build(source, device)
        store.put_binary(key, binary)
    return binary


def keep_binaries(artifact: Artifact, device: Device, store: DiskStore) -> None:
    """Caches kernels that were built elsewhere."""
    for source, binary in artifact.kernels:
        if source.language != VENDOR_LANGUAGE:
            store.put_binary(_binary_key(source, device), binary)


def _binary_key(source: Source, device: Device) -> str:
    toolchain = builder_for(source.language, device).toolchain(device)
    return key_of(_build_inputs(source), device.target, device.arch, toolchain)


def build_artifact(
    source_module: SourceModule, device: Device, store: DiskStore, config: str = ""
) -> Artifact:
    sources = source_module.launches
    workers = min(len(sources), settings.usable_cores())
    if workers > 1:
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(workers)
        try:
            binaries = list(pool.map(lambda source: build_kernel(source, device, store), sources))
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        binaries = [build_kernel(source, device, store) for source in sources]
    program = source_module.program
    return Artifact(
        target=f"{device.target}:{device.arch}",
        config=config,
        inputs=program.inputs,
        outputs=program.outputs,
        params=program.params,
        assumptions=program.assumptions,
        limits=program.limits,
        kernels=tuple(zip(sources, binaries, strict=True)),
    )


def build_first(
    plans: Iterable[tuple[str, SourceModule]],
    device: Device,
    store: DiskStore,
    load: Callable[[Artifact], object] | None = None,
) -> Artifact:
    """Of configs with their kernels, the first that builds, fits the device and passes `load`."""
    refusals: list[TargetError] = []
    for config, source_module in plans:
        try:
            artifact = build_artifact(source_module, device, store, config)
            if load:
                load(artifact)
        except (ResourceError, CompilerCrash, LoadError) as error:
            refusals.append(error)
            continue
        if crash := next((each for each in refusals if not isinstance(each, ResourceError)), None):
            warnings.warn(f"{crash}; another schedule is used", RuntimeWarning, stacklevel=2)
        return artifact
    raise refusals[0]


def compiler_stamp(device: Device, front_ends: tuple[str, ...] = ()) -> str:
    """Changes whenever the same program and config might give another binary for `device`.

    `front_ends` are further packages, where the program is made by one of those.
    """
    toolchains = []
    for builder in backend_named(device.target).builders(device).values():
        with suppress(TargetError):  # a missing toolchain builds nothing
            toolchains.append(builder.toolchain(device))
    return key_of(_source_of(_COMPILER_STAGES), _source_of(front_ends), toolchains)


@cache
def _source_of(packages: tuple[str, ...]) -> str:
    root = Path(__file__).parent.parent
    paths = [  # pathlib's own walk would take a tenth of a first call from the store
        os.path.join(folder, name)
        for package in packages
        for folder, _, names in os.walk(root / package)
        for name in names
        if name.endswith((".py", ".toml", ".c", ".h"))
    ]
    total = hashlib.sha256()
    for path in sorted(paths):
        with open(path, "rb", buffering=0) as file:
            total.update(file.read())
    return total.hexdigest()


def _build_inputs(source: Source) -> list[object]:
    """All of a source that a builder may heed: a kernel's signature is not all in its text."""

    def kind(argument: object) -> object:
        match argument:
            case Tensor(dtype=dtype, alignment=alignment):
                return dtype.label, alignment
            case Descriptor(tensor, block=block, steps=steps):
                return tensor.dtype.label, (*block, *steps)
            case Sym(multiple=multiple):
                return multiple, argument.limit
        return str(getattr(argument, "dtype", "error flag"))

    options = [source.warps, source.stages, source.overlaps, source.shared]
    return [source.name, source.language, source.text, options, [*map(kind, source.arguments)]]
