"""Profiles, the registry, and builds for GPUs that are absent."""

import json
from dataclasses import replace

import pytest

from einsmith.backends.cuda.build import TritonBuilder
from einsmith.backends.registry import device_for, driver_for
from einsmith.codegen.resources import ResourceError
from einsmith.devices.profiles import architectures
from einsmith.errors import TargetError
from einsmith.ir.dtypes import DTYPES, DType
from einsmith.ir.expr import Sym, Tensor
from tests.backends.cuda.rig import SCALE, built, kernel, product

pytest.importorskip("triton")

GPUS = [f"{kind}:{arch}" for kind in ("cuda", "rocm") for arch in architectures(kind)]
GPUS.remove("rocm:gfx906")  # which only HIP serves
HOPPER = device_for("cuda:sm_90")


@pytest.mark.parametrize("target", GPUS)
def test_every_profile_builds_each_of_its_float_types(target):
    device = device_for(target)
    assert set(device.types) <= set(DTYPES)
    assert device.peak("float16") >= device.peak("float32") >= device.peak("float64") > 0
    floats = [DTYPES[label] for label in device.types if DTYPES[label].is_float]
    tensors = {f"t{n}": Tensor.dense(f"t{n}", dtype, (256,)) for n, dtype in enumerate(floats)}
    lines = [f"tl.store({t} + i, tl.load({t} + i).to(tl.float32) * 3)" for t in tensors]
    binary = built(kernel("\n".join(["i = tl.arange(0, 256)", *lines]), **tensors), device)
    assert binary.code.startswith(b"\x7fELF")
    assert binary.facts["threads"] == 4 * device.warp
    assert 0 < binary.facts["registers"] < 256
    assert json.loads(json.dumps(binary.facts)) == binary.facts


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("cuda:sm_90", "wgmma."), ("cuda:sm_80", "mma.sync"), ("rocm:gfx942", "v_mfma")],
)
def test_a_dot_reaches_the_matrix_unit(target, instruction):
    body = """
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(x + at, tl.dot(tl.load(x + at), tl.load(x + 4096 + at)))
    """
    source = kernel(body, x=Tensor.dense("x", DType.FLOAT16, (2, 64, 64)))
    assert instruction in TritonBuilder().assembly(source, device_for(target))


@pytest.mark.parametrize(
    ("alignment", "multiple", "vectors"), [(16, 12, True), (4, 16, False), (16, 1, False)]
)
def test_only_promised_alignment_gives_vector_loads(alignment, multiple, vectors):
    n = Sym("n", 1200, multiple)
    body = "i = tl.arange(0, 1024)\ntl.store(x + i, tl.load(x + i, mask=i < n) * 2, mask=i < n)"
    source = kernel(body, x=Tensor("x", DType.FLOAT32, (n,), (1,), alignment), n=n)
    assert ("ld.global.v4" in TritonBuilder().assembly(source, HOPPER)) is vectors


def test_nothing_is_fused_or_flushed():
    body = "a = tl.load(x)\ntl.store(x, libdevice.sqrt_rn(a * a + a))"
    ptx = TritonBuilder().assembly(kernel(body, x=Tensor.dense("x", DType.FLOAT32, ())), HOPPER)
    assert "mul.rn.f32" in ptx
    assert "fma" not in ptx
    assert ".ftz" not in ptx


def test_emulated_types_are_bytes():
    body = "tl.static_assert(x.dtype.element_ty == tl.uint8 and y.dtype.element_ty == tl.int8)"
    x, y = Tensor.dense("x", DType.FLOAT8_E4M3FN, (4,)), Tensor.dense("y", DType.BOOL, (4,))
    assert built(kernel(body, x=x, y=y), device_for("cuda:sm_80")).code
    with pytest.raises(TargetError, match="Triton could not build probe for sm_90"):
        built(kernel(body, x=x, y=y), HOPPER)


def test_a_build_is_repeatable_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert TritonBuilder().build(SCALE, HOPPER) == built(SCALE, HOPPER)
    assert not list(tmp_path.iterdir())


def test_too_large_a_kernel_is_a_resource_error(monkeypatch):
    with pytest.raises(ResourceError, match="2048 threads"):
        built(replace(SCALE, warps=64), HOPPER)
    with pytest.raises(ResourceError, match="bytes of shared memory"):
        built(product(k=128, stages=5), HOPPER)
    with pytest.raises(TargetError, match="descriptors, which sm_80 lacks"):
        built(product(), device_for("cuda:sm_80"))
    monkeypatch.setattr("einsmith.backends.cuda.resources.SPILL_LIMIT", 16)
    body = """
    i = tl.arange(0, 65536)
    a = tl.load(x + i)
    tl.store(x + i, a - tl.sum(a))
    """
    source = kernel(body, options={"warps": 32}, x=Tensor.dense("x", DType.FLOAT32, (65536,)))
    with pytest.raises(ResourceError, match="spilled registers"):
        built(source, HOPPER)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("tpu", "no target named 'tpu'; choose from cpu, cuda, rocm"),
        ("cuda:sm_12", "choose from cuda:sm_61"),
        ("cuda:../cuda-sm_90", "no cuda architecture"),
        ("cuda:1", "names a GPU"),
        (3, "a target is a string"),
    ],
)
def test_a_wrong_target_is_explained(target, message):
    for find in (device_for, driver_for):
        with pytest.raises(TargetError, match=message):
            find(target)


@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx942"])
def test_a_triton_with_other_hidden_parameters_is_refused(target, monkeypatch):
    assert built(SCALE, device_for(target)).code
    monkeypatch.setattr("einsmith.backends.cuda.signature.SCRATCH_POINTERS", 3)
    with pytest.raises(TargetError, match=r"it takes \[8, 4, 4, 8, 8, 8, 8\]"):
        TritonBuilder().build(SCALE, device_for(target))
