"""`einsmith doctor`: which targets work here, how fast, and what the others lack."""

from __future__ import annotations

import json
import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

import einsmith as es
from einsmith.backends.registry import device_for, target_names
from einsmith.cli.cache import describe_store
from einsmith.cli.job import make_job
from einsmith.cli.options import AsJson, JobOptions
from einsmith.cli.speed import Speed, speed_of
from einsmith.cli.wsl import wsl_routes

_PACKAGES = {
    "numpy": "",
    "torch": "tensors and the aten provider",
    "triton": "the fastest GPU kernels",
    "nvidia-cuda-nvrtc": "CUDA C",
    "ziglang": "C and HIP with no other compiler, and exports to other systems",
    "pyopencl": "the target opencl",
    "wgpu": "the target webgpu",
}
_INCREMENT = "y[I] = x[I] + 1"
_PRODUCT = "c[M, N] +=! a[M, K] * b[K, N]"
_OFFLINE = ("cpu:aarch64", "cuda:sm_90", "rocm:gfx942")
_PRODUCT_SECONDS = 0.05
"""The product that is timed is the largest that could end so soon."""
_COLUMN = 19


def doctor(
    quick: Annotated[bool, typer.Option("--quick", help="Skip the speed measurements.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say which targets work here, and how to install what is missing."""
    versions = {"einsmith": es.__version__, "python": platform.python_version()}
    packages = versions | {name: _version(name) for name in _PACKAGES}
    targets = {name: _examine(name, quick) for name in target_names()}
    targets |= {name: _examine_offline(name) for name in _OFFLINE}
    compilers, routes = _compilers(), wsl_routes(platform.release(), Path("/"))
    if as_json:
        found = {"versions": packages, "compilers": compilers, "store": describe_store()}
        print(json.dumps(found | {"targets": targets} | ({"wsl": routes} if routes else {})))
    else:
        missing = {
            name: f"missing; for {use}: pip install {name}" for name, use in _PACKAGES.items()
        }
        sections = [
            {name: version or missing[name] for name, version in packages.items()},
            {f"{name} compiler": text for name, text in compilers.items()},
            {"store": describe_store()},
            {name: _describe(facts) for name, facts in targets.items()},
            {f"WSL, {name}": text for name, text in routes.items()},
        ]
        texts = ("\n".join(f"{a:{_COLUMN - 1}} {b}" for a, b in each.items()) for each in sections)
        print("\n\n".join(filter(None, texts)))
    if not any(facts["status"] == "runs" for facts in targets.values()):
        raise typer.Exit(1)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _compilers() -> dict[str, str]:
    from einsmith.backends.cpu.build import compiler_command
    from einsmith.backends.rocm.build import hip_compiler

    def found(find: Callable[[], str]) -> str:
        try:
            return find()
        except es.Error as error:
            return f"missing: {error}"

    return {
        "C": found(lambda: " ".join(compiler_command(device_for("cpu")))),
        "HIP": found(lambda: hip_compiler("gfx942").path),
    }


def _speed(target: str, program: str, *inputs: str) -> Speed:
    return speed_of(make_job(JobOptions(program, list(inputs), target=target)))


def _examine(target: str, quick: bool) -> dict[str, Any]:
    """A target works when a kernel has been built for it, and has given a right result on it."""
    try:
        device = device_for(target)
        facts = {
            "status": "runs",
            "device": device.name,
            "arch": device.arch,
            "units": device.units,
        }
        count = min(2**10 if quick else 2**26, device.max_buffer_bytes // 8 or 2**26)
        copy = _speed(target, _INCREMENT, f"x=float32[{count}]")
        if quick:
            return facts
        dtype = "float16" if device.peak("float16") > 2 * device.peak("float32") else "float32"
        sizes = (4096, 2048, 1024, 512) if device.is_gpu else (1024,)
        quick_enough = (n for n in sizes if 2 * n**3 / device.peak(dtype) < _PRODUCT_SECONDS)
        size = next(quick_enough, sizes[-1])
        product = _speed(target, _PRODUCT, *(f"{name}={dtype}[{size},{size}]" for name in "ab"))
    except es.Error as error:
        return {"status": "unavailable", "reason": str(error)}
    return facts | {"gbps": copy.gbps, "gflops": product.gflops, "dtype": dtype}


def _examine_offline(target: str) -> dict[str, Any]:
    try:
        _ = es.op(_INCREMENT, target=target)._variant(es.Spec("float32", (1024,))).artifact
    except es.Error as error:
        return {"status": "source only", "reason": str(error)}
    return {"status": "builds", "reason": "kernels can be built for it without the device"}


def _describe(facts: dict[str, Any]) -> str:
    if "reason" in facts:
        return f"{facts['status']}: {facts['reason']}"
    text = f"runs: {facts['device']} ({facts['arch']}, {facts['units']} units)"
    if "gbps" in facts:
        text += f"\n{'':{_COLUMN}}measured, untuned: {facts['gbps']:,.1f} GB/s,"
        text += f" {facts['gflops']:,.0f} GFLOP/s in {facts['dtype']}"
    return text
