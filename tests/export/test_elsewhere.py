"""Exports for other processors, compilers and GPUs. `python -m scripts.check_systems` has more."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einsmith as es
from einsmith.backends.cpu.detect import host_family
from tests.backends.rocm.mock_gpu import MockHip
from tests.export.caller import Bench, OtherSystem, Refused
from tests.export.samples import SAMPLES, attention_like, narrow_scatter
from tests.needs import require

PRODUCT = "c[M, N] +=! a[M, K] * b[K, N]"
random = np.random.default_rng(0)


@pytest.mark.parametrize("sample", SAMPLES)
def test_an_export_for_arm_is_right_under_qemu(tmp_path, sample):
    if host_family() == "aarch64":
        return sample(Bench("cpu:aarch64", tmp_path))
    require("qemu-aarch64", "aarch64-linux-gnu-gcc")
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"
    return sample(OtherSystem("cpu:aarch64", tmp_path, emulator=emulator))


def test_clang_needs_no_openmp_runtime(tmp_path):
    clang = shutil.which("clang-19") or shutil.which("clang") or pytest.skip("needs clang")
    attention_like(OtherSystem("cpu", tmp_path, settings=(f"CC={clang}",)))
    (library,) = tmp_path.glob("*/libop.so")
    assert b"pthread_create" in library.read_bytes() and b"omp.so" not in library.read_bytes()


def test_a_system_that_nothing_builds_for_is_named(tmp_path):
    folder = es.op("y[I] = x[I]").export(tmp_path, np.ones(4))
    for settings, message in [
        (["SYSTEM=dos"], "SYSTEM must be linux, android, windows or macos"),
        (["SYSTEM=windows", "PYTHON=false"], "pip install ziglang"),
    ]:
        done = subprocess.run(["make", "-C", folder, *settings], capture_output=True, text=True)
        assert done.returncode and message in done.stderr


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize(
    ("provider", "sample"), [("triton", narrow_scatter), ("native", attention_like)]
)
def test_an_export_for_rocm_is_right_on_the_mock(tmp_path, provider, sample):
    mock = MockHip(tmp_path)
    sample(Bench("rocm:mi300x", tmp_path, mock, provider))
    assert not mock.errors
    assert mock.variable("modules").value == 0, "a destroyed handle left a module loaded"


def test_an_export_for_rocm_refuses_another_gpu(tmp_path):
    bench = Bench("rocm:gfx1031", tmp_path, MockHip(tmp_path, "-DBEFORE_HIP_6"), "native")
    folder = bench.export("y[I] = x[I]", x := np.ones(4, np.float32))
    with pytest.raises(Refused, match=r"the kernels are for gfx1031, and GPU 0 is gfx942$"):
        bench.call(folder, x=x, y=x.copy())


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.needs("opencl")
def test_an_export_for_opencl_is_right(tmp_path, sample):
    sample(Bench("opencl:generic", tmp_path))


@pytest.mark.parametrize(
    ("target", "provider", "files"),
    [
        ("cuda:a100", "triton", {".py", ".cubin", ".inc"}),
        ("cuda:t4", "generated", {".cu", ".cubin", ".inc"}),
        ("rocm:rx6700xt", "native", {".hip", ".hsaco", ".inc"}),
        ("rocm:mi50", "generated", {".hip", ".hsaco", ".inc"}),
        ("opencl:arca770", "generated", {".cl", ".inc"}),
        ("webgpu:rtx4090", "generated", {".wgsl"}),
    ],
)
def test_a_profile_alone_gives_source_and_an_export(tmp_path, target, provider, files):
    a, b = (random.integers(-3, 4, shape).astype(np.float32) for shape in [(70, 33), (33, 50)])
    op = es.op(PRODUCT, target=target, providers=provider)
    kernels = list((op.export(tmp_path, a, b) / "kernels").iterdir())
    assert {path.suffix for path in kernels} == files
    (text,) = (path for path in kernels if path.suffix not in (".cubin", ".hsaco", ".inc"))
    assert text.read_text().strip() in op.source(a, b)
    assert (tmp_path / "Makefile").exists() == (".inc" in files)
    if target.startswith(("opencl", "webgpu")):
        require(target.partition(":")[0])
        assert_array_equal(es.load(tmp_path)(a, b), a @ b)


def test_kernels_from_another_operating_system_are_refused(tmp_path, monkeypatch):
    loaded = es.load(es.op("y[I] = x[I]").export(tmp_path, x := np.ones(4)))
    monkeypatch.setattr(sys, "platform", "plan9")
    with pytest.raises(es.TargetError, match="and this is plan9"):
        loaded(x)
