"""Long sums, means, variances and scans keep their digits, and a constant row has no spread."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import einsmith as es
from einsmith.reference.sampling import expect
from tests.faults.support import BF16, F16, F32, assert_accurate, each_way, randn, through
from tests.programs.case import Case

random = np.random.default_rng(0)

_NORMS = {
    "scaled terms": "m[R] +=! x[R, I] / I.val(); d[R, I] = x[R, I] - m[R];"
    "v[R] +=! d[R, I] * d[R, I] / I.val(); y[R, I] = d[R, I] * rsqrt(v[R] + 1e-12)",
    "scaled sums": "s[R] +=! x[R, I]; m[R] = s[R] / x.shape[1]; q[R] +=! (x[R, J] - m[R]) ** 2;"
    "y[R, I] = (x[R, I] - m[R]) / sqrt(q[R] / x.shape[1] + 1e-12)",
    "inline mean": "s[R] +=! x[R, I]; q[R] +=! (x[R, I] - s[R] * (1 / I.val())) ** 2;"
    "y[R, I] = (x[R, I] - s[R] * (1 / I.val())) * rsqrt(q[R] / I.val() + 1e-12)",
}


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    ("text", "shape", "axis"),
    [
        ("y[] +=! x[I]", (1_000_003,), 0),
        ("y[C] +=! x[I, C]", (100_003, 5), 0),
        ("y[R] +=! x[R, I]", (3, 300_007), 1),
        ("y[C] +=! x[I, C, J]", (1001, 3, 257), (0, 2)),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_long_sum_does_not_drift(target, text, shape, axis, dynamic):
    op = target.op(text, dynamic=dynamic)
    for x in (np.full(shape, 0.1), random.standard_normal(shape) + 1000):
        x = x.astype("float32")
        np.testing.assert_allclose(target.call(op, x), x.sum(axis, "float64"), rtol=1e-6)


@pytest.mark.every_target
@pytest.mark.parametrize("sizes", [{"k": 1}, {"k": 32, "unroll": 3}, {"k": 4, "split": 3}])
def test_no_schedule_makes_a_sum_drift(target, sizes):
    x = np.full((2, 9001), 0.1, "float32")
    x[1, 5] = np.inf
    emitter = {"emitter": "simt"} if target.providers or target.name in ("opencl", "webgpu") else {}
    op = target.op("y[R] +=! x[R, I]", config=_config("reduce", depth=[0], **sizes, **emitter))
    np.testing.assert_allclose(target.call(op, x), x.sum(1, "float64"), rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "schedule"),
    [
        ("y[R] +=! x[R, I]", {"depth": [0]}),
        ("y[R] +=! x[R, I]", {"depth": [0], "cols": [0], "n": 8}),
        ("y[R, J] +=! x[R, I].when(I <= J, 0) where J in x.shape[1]", {}),
    ],
)
def test_a_long_tile_does_not_drift_on_the_cpu(text, schedule):
    x, is_scan = np.full((8, 70_001), 0.1, "float32"), not schedule
    x = np.asfortranarray(x) if "cols" in schedule else x
    config = _config("scan" if is_scan else "reduce", k=70_001, **schedule)
    expected = x.cumsum(1, "float64") if is_scan else x.sum(1, "float64")
    np.testing.assert_allclose(es.op(text, config=config)(x), expected, rtol=2e-6)


def _config(skeleton, **fields):
    return json.dumps(
        {"version": 1, "fusion": "full", "kernels": [{"skeleton": skeleton, **fields}]}
    )


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(("shape", "axis"), [((200_003,), 0), ((6001, 3), 0), ((3, 50_021), 1)])
def test_a_long_scan_does_not_drift(target, shape, axis):
    x = np.full(shape, 0.0576, "float32")
    before, after = "B, " * axis, ", B" * (len(shape) - 1 - axis)
    text = f"y[{before}I{after}] +=! x[{before}K{after}].when(K <= I, 0) where I in {shape[axis]}"
    np.testing.assert_allclose(target.call(text, x), x.cumsum(axis, "float64"), rtol=1e-6)


def test_a_scan_passes_an_infinity_on(target):
    x = np.ones(300_000, "float32")
    x[7000] = np.inf
    found = target.call("y[I] +=! x[K].when(K <= I, 0) where I in x.shape[0]", x)
    np.testing.assert_array_equal(found, x.cumsum())


@pytest.mark.slow
def test_a_row_of_scores_sums_without_drift(target):
    q, k = np.full((64, 16), 0.1, "float32"), np.full((40_000, 16), 0.3, "float32")
    text = "s[I, J] +=! q[I, D] * k[J, D]; y[I] +=! max(s[I, J], 0)"
    expected = (q.astype("float64") @ k.T).sum(1)
    np.testing.assert_allclose(target.call(text, q, k), expected, rtol=3e-6)


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("form", _NORMS)
@pytest.mark.parametrize(
    ("dtype", "length", "dynamic"),
    [("float32", 768, False), ("float32", 1001, True), ("float16", 777, False)],
)
def test_a_constant_row_normalises_to_zero(target, form, dtype, length, dynamic):
    x = np.repeat(random.uniform(-300, 300, (16, 1)), length, 1).astype(dtype)
    op = target.op(_NORMS[form], dynamic=dynamic)
    if dtype == "float16":  # its sums would overflow if they were stored, and its epsilon vanish
        x /= 64
    assert not target.call(op, x).any()


@pytest.mark.parametrize("form", _NORMS)
def test_a_row_with_a_large_mean_normalises_in_one_kernel(target, form):
    x = (random.standard_normal((300, 1000)) + 1e4).astype("float32")
    wide = x.astype("float64")
    expected = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    op = target.op(_NORMS[form])
    np.testing.assert_allclose(target.call(op, x), expected, atol=6e-4)  # half a unit of the mean
    assert len(op._variant(target.put(x)).artifact.kernels) == 1


def test_a_scaled_sum_that_is_no_mean_is_left_alone(target):
    x = random.standard_normal((4, 100)).astype("float32")
    op = target.op("m[R] +=! x[R, I] / n; v[R] +=! (x[R, I] - m[R]) ** 2", outputs=["m", "v"])
    for n in (100.0, 50.0):
        mean, squares = target.call(op, x, n)
        np.testing.assert_allclose(mean, x.sum(1) / n, atol=1e-6)
        np.testing.assert_allclose(squares, ((x - mean[:, None]) ** 2).sum(1), rtol=1e-5)


def test_a_mean_that_is_not_finite_stays_so(target):
    x = np.ones((3, 100), "float32")
    x[0, 3], x[1, 4] = np.inf, np.nan
    op = target.op("m[R] +=! x[R, I] / 100; v[R] +=! (x[R, I] - m[R]) ** 2", outputs=["m", "v"])
    np.testing.assert_array_equal(target.call(op, x), [[np.inf, np.nan, 1], [np.nan, np.nan, 0]])


def test_the_reference_notices_drift():
    x = np.full(20_000, 0.1, "float32")
    program = Case("y[] +=! x[I]", ["y"], {"x": x}, {}, {}).program()
    expected = expect(program, {"x": x})["y"]
    assert expected.accepts(x.sum())
    assert not expected.accepts(x.cumsum()[-1])


@pytest.mark.slow
def test_statistics_of_long_offset_tensors(device):
    columns = randn(10**6, 8, device=device) + 1000
    assert_accurate(lambda x: x.mean(0), columns, rtol=1e-6)
    assert_accurate(lambda x: x.var(0), columns, rtol=1e-4)
    assert_accurate(lambda x: x.var(), torch.rand(10**6, device=device) + 1e4, rtol=1e-3)
    assert_accurate(lambda x: x.sum(), torch.full((10**7,), 0.1, device=device), rtol=2e-6)


def test_the_phase_of_a_long_tone(device):
    step = torch.full((480_000,), 2 * np.pi * 440 / 48000, device=device)
    exact = step.double().cumsum(0).sin()
    for way in ("compile", "enable"):
        assert (through(way, lambda x: x.cumsum(0).sin())(step) - exact).abs().max() < 1e-2


def test_long_running_products_are_as_exact_as_on_the_cpu():
    assert_accurate(lambda x: x.cumprod(0), torch.full((10**6,), 1.00001), rtol=1e-6)


@pytest.mark.parametrize("scale", [1e20, 1e-25])
def test_the_deviation_of_extreme_values(scale):
    assert_accurate(lambda x: x.std(), randn(100) * scale, rtol=1e-5)


def _written_out(x):
    gaps = x - x.mean(-1, keepdim=True)
    return gaps * gaps.pow(2).mean(-1, keepdim=True).add(1e-12).rsqrt()


_TORCH_NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[-2:], eps=1e-12),
    "group": lambda x: F.group_norm(x, 1, eps=1e-12),
    "batch": lambda x: F.batch_norm(x, None, None, training=True, eps=1e-12),
    "instance": lambda x: F.instance_norm(x, eps=1e-12),
}


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@each_way
@pytest.mark.parametrize("norm", _TORCH_NORMS)
@pytest.mark.parametrize(("dtype", "side"), [(F32, 30), (F32, 211), (F16, 101), (BF16, 30)])
def test_a_flat_image_normalises_to_zero(device, way, norm, dtype, side):
    x = torch.full((2, 3, side, side), 254.3, device=device, dtype=dtype)
    assert not through(way, _TORCH_NORMS[norm])(x).any()


@each_way
def test_a_constant_row_whose_sum_overflows_normalises_to_zero(device, way):
    x = torch.full((2, 700), 3.3e36, device=device)
    assert not through(way, _TORCH_NORMS["layer"])(x).any()


@pytest.mark.parametrize(
    "norm",
    [_written_out, lambda x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-12).sqrt()],
)
def test_a_written_out_norm_of_constant_rows_is_zero(device, norm):
    x = randn(16, 1, device=device).repeat(1, 768)
    assert not through("compile", norm)(x).any()


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_mean_of_no_elements_is_nan_beside_their_variance(dynamic):
    text = "s[R] +=! x[R, I]; m[R] = s[R] / x.shape[1]; q[R] +=! (x[R, J] - m[R]) ** 2"
    moments, x = es.op(text, outputs=("m", "q"), dynamic=dynamic), np.ones((2, 3), np.float32)
    np.testing.assert_array_equal(moments(x), [[1, 1], [0, 0]])
    np.testing.assert_array_equal(moments(x[:, :0]), [[np.nan] * 2, [0, 0]])
