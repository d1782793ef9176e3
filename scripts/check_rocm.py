"""Builds the small form of every suite program for AMD GPUs, in HIP and in Triton.

    python -m scripts.check_rocm [ARCH...]
    ROCM_PATH=FOLDER python -m scripts.check_rocm --hiprtc [ARCH...]

The second builds the HIP alone, and fails unless hipRTC is what builds it. FOLDER holds ROCm, or
conda-forge's hip-runtime-amd.
"""

from __future__ import annotations

import argparse
import sys
from itertools import product

import einsmith as es
from benchmarks.row import make_op
from benchmarks.suite import workloads
from benchmarks.suite.workload import Workload
from einsmith.backends.rocm.build import HipRtc, hip_compiler

_MACHINES = {"gfx90a": 0x3F, "gfx942": 0x4C, "gfx1031": 0x37, "gfx1100": 0x41, "gfx1201": 0x4E}
"""LLVM's number for each, which is the low byte of a code object's flags."""
_AMDGPU = 224


def code_objects(row: Workload, arch: str, provider: str) -> list[bytes]:
    op = make_op(row, f"rocm:{arch}", providers=provider)
    artifact = op._variant(*(es.Spec(*spec) for spec in row.inputs.values())).artifact
    for source, binary in artifact.kernels:
        found = source.language, binary.code[:4], binary.code[18], binary.code[48]
        language = "hip" if provider == "native" else provider
        if found != (language, b"\x7fELF", _AMDGPU, _MACHINES[arch]):
            raise es.TargetError(f"{source.name} is not a code object for {arch}: {found}")
    return [binary.code for _, binary in artifact.kernels]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", help=", ".join(_MACHINES))
    parser.add_argument("--hiprtc", action="store_true")
    options = parser.parse_args()
    architectures = options.architectures or list(_MACHINES)
    for arch in architectures:
        if arch not in _MACHINES:
            parser.error(f"choose from {', '.join(_MACHINES)}, not {arch}")
        compiler = hip_compiler(arch)
        if options.hiprtc and not isinstance(compiler, HipRtc):
            parser.error(f"no hipRTC was found for {arch}; name its folder in ROCM_PATH")
        print(f"HIP for {arch} is built by {compiler.path}")
    providers = ("native",) if options.hiprtc else ("native", "triton")
    rows, failures = workloads("small", "float16"), 0
    for arch, provider in product(architectures, providers):
        built = 0
        for row in rows:
            try:
                built += bool(code_objects(row, arch, provider))
            except es.Error as error:
                print(f"{row.name}: {error}")
        print(f"{arch}, {provider}: {built} of {len(rows)} programs built", flush=True)
        failures += len(rows) - built
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
