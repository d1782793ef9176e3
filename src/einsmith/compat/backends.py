"""Antares's names for back ends, as our targets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from einsmith.backends.registry import device_for, driver_for
from einsmith.codegen.standalone import STANDALONE
from einsmith.errors import TargetError
from einsmith.language.source import nearest


@dataclass(frozen=True)
class AntaresBackend:
    name: str
    target: str
    providers: tuple[str, ...] = ("generated",)
    threads: int | None = None
    stand_in: str | None = None
    """The architecture that source is made for where no device is present, and none is named."""
    index: int = 0

    @property
    def kind(self) -> str:
        return self.target.partition(":")[0]

    def on(self, architecture: str) -> AntaresBackend:
        """For a profile: an architecture, a model or a file."""
        return replace(self, target=f"{self.kind}:{architecture}")

    def or_stand_in(self) -> AntaresBackend:
        """One for which source can be made here."""
        is_vague = self.target == self.kind
        return self.on(self.stand_in) if is_vague and self.stand_in and absence(self) else self


# Saved source takes plain pointers, and NNFusion expects one kernel of a statement.
_CUDA = AntaresBackend("c-cuda", "cuda", (STANDALONE,), stand_in="sm_80")
_ROCM = AntaresBackend("c-rocm", "rocm", (STANDALONE,), stand_in="gfx90a")
_OPENCL = AntaresBackend("c-ocl", "opencl", stand_in="generic")
_HLSL, _SYCL = AntaresBackend("c-hlsl", "hlsl"), AntaresBackend("c-sycl", "sycl")

BACKENDS: Mapping[str, AntaresBackend] = {
    backend.name: backend
    for backend in (
        AntaresBackend("c-scpu", "cpu", threads=1),
        AntaresBackend("c-mcpu", "cpu"),
        AntaresBackend("c-mcpu_avx512", "cpu:avx512"),
        AntaresBackend("c-mcpu_android", "cpu:aarch64"),
        _CUDA,
        _ROCM,
        *(replace(_OPENCL, name=f"c-ocl_{v}") for v in ("amdgpu", "android", "intel", "nvidia")),
        AntaresBackend("c-vulkan", "webgpu", stand_in="generic"),
        *(replace(_HLSL, name=f"c-hlsl_{system}") for system in ("win64", "xbox")),
        *(replace(_SYCL, name=f"c-sycl_{vendor}") for vendor in ("cuda", "intel")),
    )
}
_FAMILIES = {backend.name: backend for backend in (_OPENCL, _HLSL, _SYCL)}
"""Whatever follows their names, as in `c-ocl_intel`, changes nothing."""
_INSTEAD = {"c-ipu": "c-mcpu, c-cuda or c-rocm: nothing here runs on an IPU"}


def backend_for(name: str | None) -> AntaresBackend:
    """Without a name: the GPU that is present, or else the CPU."""
    if not name:
        present = (backend for backend in (_CUDA, _ROCM) if absence(backend) is None)
        return next(present, BACKENDS["c-mcpu"])
    plain = name.removesuffix("_win64")
    backend = _FAMILIES.get(plain.partition("_")[0]) or BACKENDS.get(plain)
    if backend is None or not name.replace("-", "_").isidentifier():
        instead = next((f"Use {to}." for old, to in _INSTEAD.items() if name.startswith(old)), "")
        advice = instead or nearest(name, BACKENDS, f"Choose from {', '.join(BACKENDS)}.")
        raise TargetError(f"there is no back end {name[:40]!r}. {advice}")
    if plain == "c-mcpu_avx512" and "avx512f" in device_for("cpu").features:
        backend = replace(backend, target="cpu")  # the host's own cores and caches
    return replace(backend, name=name)


def absence(backend: AntaresBackend) -> str | None:
    """Why the back end's kernels cannot run here."""
    try:
        driver_for(backend.target, backend.index)
    except TargetError as error:
        return str(error)
    return None
