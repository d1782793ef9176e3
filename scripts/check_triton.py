"""Builds the suite under each series of Triton, and finds the matrix instruction in each product.

    python -m scripts.check_triton [ROW...] [--targets cuda:sm_80 ...] [--series 3.6 3.9]

It needs no GPU. A series that is not the installed one is fetched by pip into a folder of its own.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import einsmith as es
from benchmarks.suite import select, workloads
from benchmarks.suite.workload import Workload
from einsmith.backends.cuda.build import TritonBuilder
from einsmith.backends.cuda.hazards import MENDS
from einsmith.backends.cuda.triton_package import TESTED_SERIES, installed_triton
from einsmith.backends.registry import device_for
from einsmith.codegen.resources import ResourceError
from einsmith.codegen.source import SourceModule
from einsmith.compiler.pipeline import Compiler
from einsmith.devices.device import Device
from einsmith.devices.instructions import instruction_named
from einsmith.lower.tile import Dot, steps
from einsmith.providers.selection import Providers

_TARGETS = ("cuda:sm_80", "cuda:sm_90", "cuda:sm_100", "cuda:sm_120", "rocm:gfx942")
_SERIES = ["{}.{}".format(*series) for series in TESTED_SERIES]
_ENDS = {"oldest": _SERIES[0], "newest": _SERIES[-1]}
_MATRIX_INSTRUCTION = re.compile(
    r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma\w+|v_wmma\w+)"
)


@dataclass(frozen=True)
class Build:
    row: str
    device: Device
    plans: Iterator[SourceModule]
    """The default, and then what a call would try where that exceeds the device."""


def planned(row: Workload, device: Device) -> Build | None:
    """None where the row's default uses no matrix unit."""
    op = es.op(row.program, inputs=list(row.inputs), target=f"{device.target}:{device.arch}")
    program = op._variant(*(es.Spec(*spec) for spec in row.inputs.values())).program
    compiler = Compiler(program, device, ["triton"])
    kernels = chain.from_iterable(compiler.kernels(compiler.default()))
    dots = (step for kernel in kernels for step in steps(kernel.body) if isinstance(step, Dot))
    if not any(instruction_named(dot.instruction, device).is_matrix_unit for dot in dots):
        return None
    plans = (module for _, module in Providers(compiler, ["triton"]).defaults())
    return Build(row.name, device, chain([next(plans)], plans))


def check(build: Build) -> str:
    """The matrix instructions of the first plan that fits, and what had to be mended."""
    notes: list[str] = []
    for module in build.plans:
        try:
            texts = [TritonBuilder().compile(each, build.device)[1] for each in module.launches]
        except ResourceError as error:
            notes = notes or [f"not the default, since {error}"]
            continue
        found: set[str] = set()
        for source, text in zip(module.launches, texts, strict=True):
            found.update(own := _MATRIX_INSTRUCTION.findall(text))
            if "tl.dot(" in source.text and not own:
                raise es.TargetError(f"{source.name} has no matrix instruction")
        if not found:
            raise es.TargetError("the plan that fits has no product")
        notes += [mend.__name__ for mend in MENDS if any(mend(text) != text for text in texts)]
        return "; ".join([" ".join(sorted(found)), *notes])
    raise es.TargetError(f"no plan fits: {notes[0]}")


def check_series(series: str, folder: Path, builds: Sequence[Build]) -> None:
    """Runs in a child, since a process can import only one Triton."""
    if not installed_triton().version.startswith(f"{series}."):
        place = folder / f"triton-{series}"
        if not place.exists():
            pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", str(place), f"triton=={series}.*"], check=True)
        sys.path.insert(0, str(place))
        installed_triton.cache_clear()
    import triton

    assert triton.__version__.startswith(f"{series}."), triton.__file__
    failures = 0
    for build in builds:
        try:
            verdict = check(build)
        except es.Error as error:
            verdict, failures = f"FAILED: {error}", failures + 1
        print(f"{series} {build.device.arch:7} {build.row:22} {verdict}", flush=True)
    print(f"Triton {triton.__version__}: {len(builds) - failures} of {len(builds)} built")
    sys.exit(failures > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="rows or groups of the suite; all by default")
    parser.add_argument("--targets", nargs="+", default=_TARGETS)
    parser.add_argument("--series", nargs="+", default=_SERIES, help="or oldest, or newest")
    parser.add_argument("--cuda", type=int, default=13, help="the release of NVIDIA's driver")
    parser.add_argument("--folder", type=Path, default=Path(sys.prefix, "tritons"))
    options = parser.parse_args()
    devices = [device_for(target) for target in options.targets]
    devices = [replace(d, cuda_major=options.cuda) if d.target == "cuda" else d for d in devices]
    try:
        rows = select(workloads("gpu"), options.rows)
    except ValueError as error:
        parser.error(str(error))
    builds = [build for row in rows for device in devices if (build := planned(row, device))]
    if not builds:
        parser.error("none of those rows uses a matrix unit on those targets")
    failed = False
    for series in options.series:
        arguments = _ENDS.get(series, series), options.folder, builds
        child = multiprocessing.get_context("fork").Process(target=check_series, args=arguments)
        child.start()
        child.join()
        if child.exitcode:
            print(f"Triton {series} FAILED, with the status {child.exitcode}", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
