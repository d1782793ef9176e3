"""The driver of an AMD GPU, on a mock of HIP's runtime."""

import ctypes
import gc
import re
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import einsmith as es
from einsmith.api.library import Location
from einsmith.api.pytorch import device_at, place_of
from einsmith.backends.cuda.library import SIGNATURES
from einsmith.backends.registry import device_for, driver_for
from einsmith.backends.rocm import places
from einsmith.backends.rocm.library import NAMES, HipConstant, HipLibrary
from einsmith.codegen.resources import ResourceError
from einsmith.export.templates import shared_text
from tests.backends.cuda.mock_gpu import compile_c
from tests.backends.cuda.rig import ALPHA, SCALE, built
from tests.backends.rocm.mock_gpu import MockHip, hip_headers

random = np.random.default_rng(0)
HEADER = "#define __HIP_PLATFORM_AMD__\n#include <hip/hip_runtime_api.h>\n"


def test_calls_and_constants_match_the_header(tmp_path):
    (tmp_path / "header.c").write_text(HEADER)
    header = compile_c(hip_headers(), "-E", "-P", tmp_path / "header.c")
    checks = [f"{name} == {value}" for name, value in HipConstant.__members__.items()]
    in_c = re.findall(r"^  es_(hip\w+) = (\d+)", shared_text("rocm.h"), re.MULTILINE)
    checks += [f"{name} == {value}" for name, value in in_c]
    for ours, name in NAMES.items():
        (declared,) = re.findall(rf"hipError_t\s+{name}\s*\(([^)]*)\)", header)
        kinds = [re.sub(r"\w+\s*$", "", part) for part in declared.split(",") if part != "void"]
        sizes = map(ctypes.sizeof, SIGNATURES[ours])
        checks += [f"sizeof({kind}) == {size}" for kind, size in zip(kinds, sizes, strict=True)]
    assert len(in_c) == 4
    lines = [f'_Static_assert({check}, "");' for check in checks]
    (tmp_path / "check.c").write_text("\n".join([HEADER, *lines]))
    compile_c(hip_headers(), "-fsyntax-only", tmp_path / "check.c")


def test_detection_corrects_the_nearest_profile(mock):
    device = device_for("rocm")
    assert (device.name, device.arch, device.units, device.warp) == ("Mock AMD", "gfx942", 152, 64)
    assert device.peak("float16") == pytest.approx(1307e12 / 2)
    mock.pretend("AMD Radeon RX 6800 XT", "gfx1030", 36)
    radeon = mock.driver().device
    assert (radeon.arch, radeon.units, radeon.warp) == ("gfx1030", 72, 32)
    assert radeon.bandwidth == pytest.approx(0.9 * 512e9, rel=0.01)


def test_a_runtime_from_before_hip_6_names_its_architecture(tmp_path):
    assert MockHip(tmp_path, "-DBEFORE_HIP_6").driver().device.arch == "gfx942"


def test_an_unusable_gpu_is_explained(mock):
    with pytest.raises(es.TargetError, match="no GPU 2: AMD's driver sees 2"):
        driver_for("rocm", 2)
    with pytest.raises(es.TargetError, match="rocm:gfx1031 cannot run on Mock AMD"):
        driver_for("rocm:gfx1031")
    mock.pretend("Old", "gfx803", 36)
    with pytest.raises(es.TargetError, match="no rocm architecture named 'gfx803'"):
        mock.driver()
    mock.variable("init_status").value = 100
    with pytest.raises(es.TargetError, match=r"hipInit failed.*hipErrorNoDevice.*HIP_VISIBLE"):
        mock.driver()
    with pytest.raises(es.TargetError, match=r"install ROCm.*rocm:gfx942 still makes source"):
        HipLibrary([mock.path + ".absent"])


@pytest.mark.parametrize(
    ("system", "folder", "files", "last"),
    [
        ("linux", "lib", ["libamdhip64.so.6.4", "libamdhip64.so.5.7"], "libamdhip64.so"),
        ("win32", "bin", ["amdhip64_6.dll", "amdhip64.dll"], "amdhip64.dll"),
    ],
)
def test_the_runtime_is_sought_where_rocm_is(monkeypatch, tmp_path, system, folder, files, last):
    (folder := tmp_path / "ROCm [6] with builtins" / folder).mkdir(parents=True)
    for file in files:
        (folder / file).touch()
    monkeypatch.setenv("HIP_PATH", str(folder.parent))
    monkeypatch.setattr(sys, "platform", system)
    names = places.runtime_names()
    assert [name for name in names if str(folder) in name] == [str(folder / f) for f in files]
    assert names[-1] == last


@pytest.mark.parametrize("provider", ["triton", "native"])
def test_an_op_runs_with_scalars_sizes_and_faults(mock, provider):
    text = "s[M] +=! x[ids[M], K] * alpha; y[M, K] = x[ids[M], K] - s[M]"
    op = es.op(text, target="rocm", providers=provider, dynamic={"ids": [0]})
    x = random.integers(-5, 6, (9, 40)).astype(np.float32)
    for count in (33, 5):
        ids = random.integers(0, 9, count)
        assert_array_equal(op(x, ids, 0.5), x[ids] - 0.5 * x[ids].sum(1, keepdims=True))
    assert {config.blockDimX % 64 for config in mock.launches} == {0}
    ids[2] = 9
    with pytest.raises(IndexError, match="x"):
        op(x, ids, 0.5)


def scaling(driver, count):
    """A launch of `y = 2 * x`, and the memory of both."""
    x, y = (driver.allocate(4 * count) for _ in "xy")
    linked = driver.link([(SCALE, built(SCALE, driver.device))], ["x", "y"], [ALPHA])
    launch = linked.bind({"n": count})
    return (lambda stream: launch(stream, 0, x.address, y.address, 2.0)), x, y


def test_a_launch_on_another_gpu_leaves_the_thread_as_it_was(mock):
    call, x, y = scaling(mock.driver(1), 300)
    x.write((data := random.random(300, np.float32)).view(np.uint8))
    call(0)
    assert_array_equal(y.read(0, 1200).view(np.float32), 2 * data)
    mock.library.hipGetDevice(ctypes.byref(current := ctypes.c_int(-1)))
    assert current.value == 0
    del call, x, y
    gc.collect()
    assert mock.variable("allocations").value == 0


def test_failures_are_named_and_leave_no_error_behind(mock):
    driver = mock.driver()
    with pytest.raises(ResourceError, match="hipMalloc failed"):
        driver.allocate(2**40)
    mock.variable("launch_status").value = 719
    with pytest.raises(es.TargetError, match="launching scale failed"):
        scaling(driver, 8)[0](0)
    assert mock.variable("last_error").value == 0
    linked = driver.link([(SCALE, built(SCALE, driver.device))], ["x", "y"], [ALPHA])
    with pytest.raises(ResourceError, match="HIP's limit"):
        linked.bind({"n": 2**32})(0, 0, 0, 0, 2.0)


def test_the_clock_leaves_out_the_gaps_between_launches(mock):
    driver = mock.driver()
    call, x, _ = scaling(driver, 8)
    x.fill(0)
    assert driver.time([call], 0.01) == pytest.approx(3e-6, rel=0.02)
    assert mock.variable("objects").value == 0


def test_pytorch_for_rocm_puts_its_tensors_on_rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert place_of(torch.device("cuda", 1)) == Location("rocm", 1)
    assert device_at(Location("rocm", 1)) == torch.device("cuda", 1)
