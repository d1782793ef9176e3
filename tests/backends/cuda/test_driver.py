"""The CUDA driver against NVIDIA's header and a mock library."""

import ctypes
import gc
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from einsmith.backends.cuda import library
from einsmith.backends.cuda.driver import CudaDriver
from einsmith.backends.cuda.library import Constant, SharedLibrary
from einsmith.codegen.resources import ResourceError
from einsmith.errors import TargetError
from einsmith.ir.dtypes import DType
from tests.backends.cuda.mock_gpu import compile_c
from tests.backends.cuda.rig import ALPHA, SCALE, Rig, on, product

mocked = on("mock")


def current_context(rig):
    return SharedLibrary(rig.mock.path).handle("cuCtxGetCurrent")


def test_constants_and_structures_match_the_header(tmp_path):
    checks = [f"{name} == {value}" for name, value in Constant.__members__.items()]
    for struct in (library.CUlaunchConfig, library.CUlaunchAttribute):
        checks.append(f"sizeof({struct.__name__}) == {ctypes.sizeof(struct)}")
        for name, _ in struct._fields_:
            field = getattr(struct, name)
            checks.append(f"offsetof({struct.__name__}, {name}) == {field.offset}")
            checks.append(f"sizeof((({struct.__name__} *)0)->{name}) == {field.size}")
    lines = [f'_Static_assert({check}, "{check}");' for check in checks]
    (tmp_path / "check.c").write_text(
        "\n".join(["#include <cuda.h>", "#include <stddef.h>", *lines])
    )
    assert compile_c("-fsyntax-only", tmp_path / "check.c") == ""


def test_signatures_match_the_header(tmp_path):
    (tmp_path / "header.c").write_text("#include <cuda.h>\n")
    header = compile_c("-E", "-P", tmp_path / "header.c")
    lines = ["#include <cuda.h>"]
    for name, expected in library.SIGNATURES.items():
        (declared,) = re.findall(rf"CUresult\s+{name}\s*\(([^)]*)\)", header)
        kinds = [re.sub(r"\w+\s*$", "", part) for part in declared.split(",") if part != "void"]
        assert len(kinds) == len(expected), name
        for kind, ours in zip(kinds, expected, strict=True):
            lines.append(f'_Static_assert(sizeof({kind}) == {ctypes.sizeof(ours)}, "{name}");')
    (tmp_path / "check.c").write_text("\n".join(lines))
    compile_c("-fsyntax-only", tmp_path / "check.c")


@mocked
def test_detection_corrects_the_nearest_profile(rig):
    device = rig.driver.device
    assert (device.name, device.arch, device.units) == ("Mock A", "sm_90", 66)
    assert device.peak("float16") == pytest.approx(798e12 / 2)
    assert device.bandwidth == pytest.approx(0.9e12)
    assert device.cache_bytes == 1 << 20
    rig.mock.variable("major").value, rig.mock.variable("minor").value = 12, 1
    newer = CudaDriver(1, SharedLibrary(rig.mock.path)).device
    assert (newer.name, newer.arch) == ("Mock B", "sm_121")
    assert "wgmma" not in newer.features


@mocked
def test_an_unusable_gpu_is_explained(rig):
    cuda = SharedLibrary(rig.mock.path)
    with pytest.raises(TargetError, match="no GPU 2: NVIDIA's driver sees 2"):
        CudaDriver(2, cuda)
    rig.mock.variable("major").value = 3
    with pytest.raises(TargetError, match="no cuda architecture named 'sm_30'"):
        CudaDriver(0, cuda)
    rig.mock.variable("init_status").value = 100
    with pytest.raises(TargetError, match=r"CUDA_ERROR_NO_DEVICE.*CUDA_VISIBLE_DEVICES"):
        CudaDriver(0, cuda)
    with pytest.raises(TargetError, match="install the driver"):
        SharedLibrary(rig.mock.path + ".absent")


@mocked
def test_a_launch_on_another_gpu_leaves_the_thread_as_it_was(rig):
    cuda = SharedLibrary(rig.mock.path)
    first = cuda.handle("cuDevicePrimaryCtxRetain", 0)
    cuda.call("cuCtxPushCurrent_v2", first)
    x = np.ones(5, np.float32)
    for each in (Rig(CudaDriver(1, cuda), rig.mock), rig):
        found = each.run([SCALE], {"x": x, "y": x}, scalars={ALPHA: 4}, sizes={"n": 5})
        assert found["y"].tolist() == [4] * 5
        assert current_context(rig) == first


@mocked
def test_loading_and_allocating_work_inside_a_capture(rig):
    cuda = SharedLibrary(rig.mock.path)
    cuda.call("cuCtxPushCurrent_v2", cuda.handle("cuDevicePrimaryCtxRetain", 0))
    stream = cuda.handle("cuStreamCreate", 0)
    cuda.call("cuStreamBeginCapture_v2", stream, 0)
    launch = rig.link([SCALE], ["x", "y"], [ALPHA]).bind({"n": 5})
    launch(stream, rig.driver.allocate_shared(4).address, 256, 512, 1.0)
    assert rig.mock.variable("captured").value == 1
    assert not rig.mock.launches
    with pytest.raises(TargetError):  # the thread's own mode is back
        cuda.handle("cuMemAlloc_v2", 16)


@mocked
def test_modules_load_once_and_memory_is_freed(rig):
    for _ in range(3):
        rig.link([SCALE], ["x", "y"], [ALPHA])
    assert rig.mock.variable("modules").value == 1
    memory = rig.driver.allocate(10)
    assert rig.mock.variable("allocations").value == 1
    with pytest.raises(ValueError, match="do not fit"):
        memory.read(8, 3)
    del memory
    gc.collect()
    assert rig.mock.variable("allocations").value == 0
    with pytest.raises(ResourceError):
        rig.driver.allocate(1 << 40)
    assert current_context(rig) == 0


@mocked
def test_descriptors_are_encoded_once_for_each_recent_address(rig):
    launch = rig.link([product(DType.BFLOAT16, k=64)], ["a", "b", "c"]).bind({"m": 8, "k": 16})
    rig.mock.variable("on_launch", ctypes.c_void_p).value = None
    encodings = rig.mock.variable("encodings")
    for address in (1024, 2048) * 5:
        launch(0, 0, address, 4096, 8192)
    assert encodings.value == 4
    for address in range(1 << 20, (1 << 20) + 16 * 1000, 16):
        launch(0, 0, address, 4096, 8192)
    launch(0, 0, 1024, 4096, 8192)
    assert encodings.value == 4 + 1000 + 1
    with pytest.raises(TargetError, match=r"describing a \(address 0x402, shape \[8, 16\]"):
        launch(0, 0, 1026, 4096, 8192)


@mocked
def test_a_failed_launch_names_its_kernel(rig):
    linked = rig.link([SCALE], ["x", "y"], [ALPHA])
    rig.mock.variable("launch_status").value = 1
    with pytest.raises(TargetError, match=r"launching scale failed.*CUDA_ERROR_INVALID_VALUE"):
        linked.bind({"n": 5})(0, 0, 256, 512, 1.0)
    with pytest.raises(ResourceError, match="blocks"):
        rig.link([replace(SCALE, blocks=2**31)], ["x", "y"], [ALPHA]).bind({"n": 5})


@mocked
@pytest.mark.parametrize("seconds", [3e-6, 4e-4, 0.5])
def test_the_clock_leaves_out_the_gaps_between_launches(rig, seconds):
    """The mock's clock is simulated: each launch outside a graph, and each replay, adds 5 us."""
    launch = rig.link([SCALE], ["x", "y"], [ALPHA]).bind({"n": 5})
    rig.mock.variable("on_launch", ctypes.c_void_p).value = None
    rig.mock.variable("kernel_seconds", ctypes.c_double).value = seconds
    calls = [lambda stream: launch(stream, 0, 256, 512, 1.0)] * 7
    assert rig.driver.time(calls, 0.02) == pytest.approx(seconds, rel=0.02)
    assert rig.mock.variable("objects").value == 0


@mocked
def test_a_call_that_fails_in_a_capture_leaves_the_clock_usable(rig):
    turns = [None, None]
    with pytest.raises(IndexError):
        rig.driver.time([lambda stream: turns.pop()], 0.01)
    assert rig.driver.time([lambda stream: None], 0.01) >= 0
    assert rig.mock.variable("objects").value == 0


def test_running_a_stored_binary_imports_neither_triton_nor_pytorch():
    pytest.importorskip("triton")
    script = """
import sys
import einsmith.backends.cuda.driver
from einsmith.backends.registry import builder_for, device_for
device = device_for("cuda:sm_90")
assert "triton 3." in builder_for("triton", device).toolchain(device)
assert not {"triton", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
