"""The limits, the detection and the tuning of OpenCL and WebGPU devices."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einsmith as es
from einsmith.backends.opencl.backend import OpenClBackend
from einsmith.backends.registry import device_for, driver_for
from einsmith.backends.webgpu.backend import WebGpuBackend
from einsmith.conformance import check
from einsmith.ir.expr import Tensor
from tests.codegen.simt import test_math
from tests.needs import needing

random = np.random.default_rng(0)

both = pytest.mark.parametrize("name", [needing("opencl"), needing("webgpu")])


@both
@pytest.mark.parametrize("rule", ["profile", "memory"])
def test_the_rules_for_drivers(name, rule):
    check(rule, name)


@pytest.mark.parametrize("rule", ["types", "views", "run-time-sizes", "int64-math", "byte-scatter"])
@pytest.mark.needs("webgpu")
def test_what_wgsl_emulates(rule):
    assert check(rule, "webgpu") == "passed"


@both
def test_a_missing_type_is_refused_by_name(name):
    x, target = np.ones(3, np.float32), f"{name}:generic"
    with pytest.raises(es.TargetError, match="x needs float64"):
        es.op("y[I] = x[I] + 1", target=target)(x.astype(np.float64))
    with pytest.raises(es.TargetError, match="y needs float64"):
        es.op("y[I] = (x[I].cast(float64) / 3).cast(float32)", target=target).source(x)
    assert_allclose(es.op("y[I] = x[I] * s", target=target)(x, 0.1), x * np.float32(0.1))


@pytest.mark.needs("opencl")
def test_a_tensor_may_bear_the_name_of_a_macro_of_opencl():
    x = np.arange(5, dtype=np.float32)
    op = es.op("LLVM_14_0[I] = M_1_PI[I] + M_2_SQRTPI_F[I]", target="opencl")
    assert_array_equal(op(x, x), x + x)


@both
def test_pytorchs_library_steps_aside(name):
    with pytest.raises(es.TargetError, match=f"aten: PyTorch cannot reach the memory of {name}"):
        es.op("y[I, J] +=! a[I, K] * a[J, K]", target=name, providers="aten")(np.ones((9, 9)))


@pytest.mark.needs("webgpu")
def test_fusion_stops_at_the_buffers_that_a_kernel_may_bind():
    arrays = {f"x{k}": random.standard_normal(9).astype(np.float32) for k in range(17)}
    text = "t0[I] = x0[I]\n" + "\n".join(f"t{k}[I] = t{k - 1}[I] + x{k}[I]" for k in range(1, 17))
    op = es.op(text, target="webgpu:generic", outputs=["t3", "t9", "t16"])
    assert_allclose(op(arrays)[-1], sum(arrays.values()), atol=1e-5)
    launches = op._variant(arrays).plan[1].launches
    counts = [sum(isinstance(each, Tensor) for each in source.arguments) for source in launches]
    assert max(counts) <= device_for("webgpu:generic").max_buffers and len(counts) < 6
    one = es.op(f"y[I] = {' + '.join(f'{name}[I]' for name in arrays)}", target="webgpu:generic")
    with pytest.raises(es.TargetError, match="needs 18 buffers, and the limit"):
        one(arrays)


@pytest.mark.needs("webgpu")
def test_a_tensor_too_large_for_the_device_is_refused(monkeypatch):
    monkeypatch.setattr(driver_for("webgpu"), "largest_tensor", 4096)
    with pytest.raises(es.TargetError, match="x spans 4097 bytes"):
        es.op("y[I] = x[I]", target="webgpu")(np.zeros(4097, np.int8)[::4096])


@pytest.mark.needs("webgpu")
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_tensor_larger_than_a_binding_takes_several(monkeypatch, dtype):
    monkeypatch.setattr(driver_for("webgpu"), "_segment_bytes", 1024)
    count = 3500 // np.dtype(dtype).itemsize
    x, ids = random.integers(-9, 9, count).astype(dtype), random.integers(0, count, count)
    op = es.op("y[I] = x[ids[I]] + x[I]", target="webgpu")
    assert_array_equal(op(x, ids.astype(np.int16)), x[ids] + x)
    wanted = x.copy()
    np.add.at(wanted, ids, 1)
    assert_array_equal(es.op("x[ids[I]] +=. 1", target="webgpu")(x, ids.astype(np.int16)), wanted)


@pytest.mark.needs("webgpu")
def test_more_blocks_than_one_side_of_the_grid_holds():
    x = random.integers(-9, 9, 70001).astype(np.int32)
    kernel = {"skeleton": "map", "warps": 1, "emitter": "simt"}
    config = json.dumps({"version": 1, "fusion": "full", "kernels": [kernel]})
    assert_array_equal(es.op("x[I] +=. 1", target="webgpu", config=config)(x.copy()), x + 1)


@pytest.mark.needs("webgpu")
def test_int64_scatters_need_no_wide_atomics():
    ids, terms = random.integers(0, 3, 200), random.integers(-(2**50), 2**50, 200)
    wanted = np.zeros(3, np.int64)
    np.add.at(wanted, ids, terms)
    add = es.op("y[ids[I]] +=. x[I]", target="webgpu:generic")
    assert_array_equal(add(np.zeros(3, np.int64), ids, terms), wanted)
    found = es.op("y[ids[I]] >=. x[I]", target="webgpu:generic")(wanted.copy(), ids, terms)
    np.maximum.at(wanted, ids, terms)
    assert_array_equal(found, wanted)


@pytest.mark.slow
@pytest.mark.needs("webgpu")
def test_the_wgsl_compiler_does_not_spoil_the_math_helpers():
    test_math.test_functions_are_good_to_a_few_last_places(lambda _: "webgpu", "float32")


@pytest.mark.needs("webgpu")
def test_wgsl_widens_integers_by_their_own_sign():
    a, b = np.int32([-5, 7, -(2**31)]), np.uint32([2**32 - 1, 3, 2**31])
    text = "p[I] = a[I].cast(uint64); q[I] = b[I].cast(int64); r[I] = a[I].cast(int64) < 3"
    found = es.op(text, outputs=["p", "q", "r"], target="webgpu")(a, b)
    for pair in zip(found, [a.astype(np.uint64), b.astype(np.int64), a < 3], strict=True):
        assert_array_equal(*pair, strict=True)


@pytest.mark.needs("webgpu")
def test_wgsl_words_may_name_tensors():
    text = "fn[I] = value[I] + select[I] * es_launch + vec2[I]; offset[I] = fn[I] - u32[I]"
    x = np.int8([1, 2, 3])
    assert_array_equal(es.op(text, target="webgpu")(x, x, 2, x, x), 3 * x)


@pytest.mark.needs("webgpu")
def test_a_loop_that_lavapipe_cuts_short_is_an_error():
    if "llvmpipe" not in device_for("webgpu").name:
        pytest.skip("WebGPU runs on hardware here")
    add = es.op("y[ids[I]] +=. x[I]", target="webgpu", deterministic=True, dynamic=True)

    def total(count):
        return add(np.zeros(2, np.float32), np.zeros(count, np.int32), np.ones(count, np.float32))

    with pytest.raises(es.TargetError, match="looped more often than lavapipe allows"):
        total(100_001)
    assert total(1001)[0] == 1001


@pytest.mark.slow
@both
def test_a_winner_is_found_by_a_later_process(name):
    text, x = "y[J] +=! x[I, J]", random.standard_normal((300, 40)).astype(np.float32)
    report = es.op(text, target=name).tune(x, trials=2, progress=False)
    assert [trial.status.value in ("timed", "slow") for trial in report.trials] == [True, True]
    script = f"""
import einsmith as es, numpy as np
op, x = es.op({text!r}, target={name!r}), np.ones((300, 40), np.float32)
assert (op(x) == 300).all()
print(op._variant(x).record.config)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == report.config, done.stderr


@pytest.mark.parametrize(
    "backend", [needing("opencl", OpenClBackend), needing("webgpu", WebGpuBackend)]
)
def test_the_environment_chooses_a_device(backend, monkeypatch):
    device, variable = device_for(backend.name), f"EINSMITH_{backend.name.upper()}_DEVICE"
    monkeypatch.setenv(variable, device.name[2:8].upper())
    assert backend().detect(0) == device
    monkeypatch.setenv(variable, "abacus")
    with pytest.raises(
        es.TargetError, match=f"'abacus' in its name; found .*{re.escape(device.name)}"
    ):
        backend().detect(0)


def test_source_needs_no_package_and_a_call_says_which_to_install():
    script = """
import sys
sys.modules["pyopencl"] = sys.modules["wgpu"] = None
import einsmith as es, numpy as np
for name, word in (("opencl", "__kernel"), ("webgpu", "@compute")):
    op, x = es.op("y[I] = exp(x[I])", target=f"{name}:generic"), np.ones(9, np.float32)
    assert word in op.source(x)
    try:
        op(x)
    except es.TargetError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert re.findall(r"pip install 'einsmith\[(\w+)", done.stdout) == ["opencl", "webgpu"], done


@pytest.mark.needs("webgpu")
def test_code_for_wider_limits_does_not_run(tmp_path):
    profile = tmp_path / "roomy.toml"
    profile.write_text("version = 1\nlocal_bytes = 10000000\n")
    with pytest.raises(es.TargetError, match=r"cannot run on .* bytes of shared memory"):
        es.op("y[I] = x[I]", target=f"webgpu:{profile}")(np.ones(3, np.float32))
