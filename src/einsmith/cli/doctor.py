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
from einsmith.backends.registry import backend_named, device_for, target_names
from einsmith.cli.cache import describe_store
from einsmith.cli.job import make_job
from einsmith.cli.options import AsJson, JobOptions
from einsmith.cli.speed import Speed, speed_of
from einsmith.cli.wsl import wsl_routes
from einsmith.devices.device import Device
from einsmith.devices.instructions import instructions_for

_USES = {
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
    packages: dict[str, str | None] = {**versions}
    missing = {}
    for name, use in _USES.items():
        try:
            packages[name] = _version(name)
        except es.TargetError as error:
            packages[name], missing[name] = None, f"for {use}: {error}"
    targets = {name: _examine(name, quick) for name in target_names()}
    targets |= {name: _examine_offline(name) for name in _OFFLINE}
    compilers, routes = _compilers(), wsl_routes(platform.release(), Path("/"))
    if as_json:
        found = {"versions": packages, "compilers": compilers, "store": describe_store()}
        print(json.dumps(found | {"targets": targets} | ({"wsl": routes} if routes else {})))
    else:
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


def _version(package: str) -> str:
    """Of the copy that would be used. A `TargetError` says how to install one that would serve."""
    from einsmith.backends.cuda.nvrtc import nvrtc_for
    from einsmith.backends.cuda.triton_package import installed_triton

    if package == "triton":
        return installed_triton().version
    if package == "nvidia-cuda-nvrtc":
        try:
            device = device_for("cuda")
        except es.TargetError:
            device = device_for("cuda:sm_90")
        return nvrtc_for(device).version
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        raise es.TargetError(f"it is missing; install it with: pip install {package}") from None


def _warnings(device: Device) -> list[str]:
    """What the device's kernels lose for want of a tool."""
    from einsmith.backends.cuda.triton_package import TESTED_SERIES, installed_triton
    from einsmith.compiler.missing_tools import matrix_unit_loss, missing_tools

    emitters = backend_named(device.target).families(device)
    missing, found = missing_tools(emitters, device), []
    has_unit = any(each.is_matrix_unit for each in instructions_for(device))
    if has_unit and (loss := matrix_unit_loss(missing, device)):
        found.append(loss)
    specialists = {why for emitter, why in missing.items() if not emitter.is_general}
    found += [f"the specialised kernels for {device.arch} are left out: {w}" for w in specialists]
    uses_triton = any(each.language == "triton" and each not in missing for each in emitters)
    if uses_triton and installed_triton().series not in TESTED_SERIES:
        found.append(f"Triton {installed_triton().version} is newer than those that were tested")
    return found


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
            "warnings": _warnings(device),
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
    reason = "kernels can be built for it without the device"
    return {"status": "builds", "reason": reason, "warnings": _warnings(device_for(target))}


def _describe(facts: dict[str, Any]) -> str:
    if "reason" in facts:
        lines = [f"{facts['status']}: {facts['reason']}"]
    else:
        lines = [f"runs: {facts['device']} ({facts['arch']}, {facts['units']} units)"]
    if "gbps" in facts:
        rates = f"{facts['gbps']:,.1f} GB/s, {facts['gflops']:,.0f} GFLOP/s in {facts['dtype']}"
        lines.append(f"measured, untuned: {rates}")
    lines += [f"warning: {warning}" for warning in facts.get("warnings", ())]
    return f"\n{'':{_COLUMN}}".join(lines)
