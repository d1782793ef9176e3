"""Code objects for AMD GPUs. `python -m scripts.check_rocm` builds many more."""

import re
import sys
from dataclasses import replace

import pytest

import einsmith as es
from benchmarks.suite import select, workloads
from einsmith.backends.cuda.build import TritonBuilder
from einsmith.backends.registry import device_for
from einsmith.backends.rocm.build import HipBuilder
from einsmith.codegen.resources import ResourceError
from einsmith.codegen.source import Source
from scripts.check_rocm import code_objects

ROWS = workloads("small", "float16")


@pytest.mark.sampled(5)
@pytest.mark.mostly_slow(10)
@pytest.mark.parametrize("arch", ["gfx942", "gfx1031"])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_every_suite_program_builds_in_hip(row, arch):
    assert code_objects(row, arch, "native")


@pytest.mark.parametrize(
    ("arch", "name"),
    [("gfx942", "mm_ragged"), ("gfx1031", "attention_causal")],
)
def test_triton_builds(arch, name):
    assert code_objects(*select(ROWS, [name]), arch, "triton")


def sharing(words):
    text = f"""extern "C" __attribute__((global)) void probe(int* x) {{
      __attribute__((shared)) int kept[{words}];
      kept[x[0]] = 1, x[1] = kept[x[2]];
    }}"""
    return Source("probe", "hip", text, (), (), 1, warps=1)


@pytest.mark.parametrize("compiler", ["", "zig"])
def test_a_kernel_keeps_within_the_device(monkeypatch, compiler):
    monkeypatch.setenv("EINSMITH_HIP_CLANG", compiler)
    device, build = device_for("rocm:gfx1100"), HipBuilder().build
    facts = build(sharing(300), device).facts
    assert facts["threads"] == 32 and 0 < facts["registers"] < 16
    with pytest.raises(ResourceError, match="needs 1200 bytes of shared memory"):
        build(sharing(300), replace(device, local_bytes=1024))
    with pytest.raises(ResourceError, match="exceeds limit"):
        build(sharing(20000), device)
    with pytest.raises(es.TargetError, match="could not build probe for gfx1100"):
        build(sharing("many"), device)


def test_a_compiler_that_is_absent_is_named(monkeypatch):
    monkeypatch.setenv("EINSMITH_HIP_CLANG", f"{sys.executable}.absent")
    with pytest.raises(es.TargetError, match="from EINSMITH_HIP_CLANG, is not a program"):
        HipBuilder().toolchain(device_for("rocm:gfx942"))


@pytest.mark.parametrize(
    ("arch", "dtype", "instruction"),
    [
        ("gfx942", "float8_e4m3fnuz", r"v_mfma_f32_\w+_fp8_fp8"),
        ("gfx942", "float8_e5m2fnuz", r"v_mfma_f32_\w+_bf8_bf8"),
        ("gfx942", "float8_e4m3fn", r"v_mfma_f32_\w+_f16"),  # which it has no instruction for
        ("gfx950", "float8_e4m3fn", r"v_mfma_\w+_(fp8_fp8|f8f6f4)"),
        ("gfx1100", "int8", "v_wmma_i32_16x16x16_iu8"),
        ("gfx1201", "int8", "v_wmma_i32_16x16x16_iu8"),
    ],
)
def test_a_product_of_bytes_reaches_the_matrix_unit(arch, dtype, instruction):
    wide = "int32" if dtype == "int8" else "float32"
    text = f"c[M, N] +=! a[M, K].cast(`{wide}`) * b[N, K].cast(`{wide}`)"
    variant = es.op(text, target=f"rocm:{arch}")._variant(*[es.Spec(dtype, (128, 128))] * 2)
    (source,) = variant.plan[1].launches
    assert re.search(instruction, TritonBuilder().assembly(source, device_for(f"rocm:{arch}")))
