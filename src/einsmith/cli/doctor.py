"""`einsmith doctor`: which targets work here, how fast, and what the others lack."""

from __future__ import annotations

import json
import platform
from importlib import metadata
from typing import Annotated, Any

import typer

import einsmith as es
from einsmith.cli.cache import describe_store
from einsmith.cli.job import AsJson, make_job
from einsmith.cli.speed import Speed, speed_of
from einsmith.targets.registry import device_for

_PACKAGES = {"numpy": "", "torch": "tensors and the aten provider", "triton": "GPU kernels"}
_INCREMENT = "y[I] = x[I] + 1"
_PRODUCT = "c[M, N] +=! a[M, K] * b[K, N]"
_OFFLINE = ("cuda:sm_90", "rocm:gfx942")


def doctor(
    quick: Annotated[bool, typer.Option("--quick", help="Skip the speed measurements.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say which targets work here, and how to install what is missing."""
    versions = {"einsmith": es.__version__, "python": platform.python_version()}
    packages = versions | {name: _version(name) for name in _PACKAGES}
    targets = {name: _examine(name, quick) for name in ("cpu", "cuda")}
    targets |= {name: _examine_offline(name) for name in _OFFLINE}
    if as_json:
        print(json.dumps({"versions": packages, "store": describe_store(), "targets": targets}))
    else:
        for name, version in packages.items():
            print(f"{name:13}{version or f'missing; for {_PACKAGES[name]}: pip install {name}'}")
        print(f"{'store':13}{describe_store()}\n")
        for name, facts in targets.items():
            print(f"{name:13}{_describe(facts)}")
    if not any(facts["status"] == "runs" for facts in targets.values()):
        raise typer.Exit(1)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _speed(target: str, program: str, *inputs: str) -> Speed:
    return speed_of(make_job(program, list(inputs), None, None, None, target=target))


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
        copy = _speed(target, _INCREMENT, f"x=float32[{2**10 if quick else 2**26}]")
        if quick:
            return facts
        dtype, size = ("float16", 4096) if device.is_gpu else ("float32", 1024)
        product = _speed(target, _PRODUCT, *(f"{name}={dtype}[{size},{size}]" for name in "ab"))
    except es.Error as error:
        return {"status": "unavailable", "reason": str(error)}
    return facts | {"gbps": copy.gbps, "gflops": product.gflops, "dtype": dtype}


def _examine_offline(target: str) -> dict[str, Any]:
    try:
        _ = es.op(_INCREMENT, target=target).variant(es.Spec("float32", (1024,))).artifact
    except es.Error as error:
        return {"status": "source only", "reason": str(error)}
    return {"status": "builds", "reason": "kernels can be built for it without the device"}


def _describe(facts: dict[str, Any]) -> str:
    if "reason" in facts:
        return f"{facts['status']}: {facts['reason']}"
    text = f"runs: {facts['device']} ({facts['arch']}, {facts['units']} units)"
    if "gbps" in facts:
        text += f"\n{'':13}measured, untuned: {facts['gbps']:,.1f} GB/s,"
        text += f" {facts['gflops']:,.0f} GFLOP/s in {facts['dtype']}"
    return text
