"""What a CPU does with a model's constant weights: folded scales, and bands."""

import numpy as np
import pytest

import einsmith as es
from tests.onnx.models import check, parsed

RANDOM = np.random.default_rng(5)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def statistics(channels):
    return {"g": normal(channels), "s": normal(channels), "m": normal(channels)} | {
        "v": normal(channels) ** 2
    }


def titles(model, x):
    return [
        line.split("generated")[1] for line in model.explain(x).splitlines() if "untuned" in line
    ]


@pytest.mark.parametrize(
    ("layer", "w", "x"),
    [("Conv(x, w, b)", (6, 4, 3, 3), (2, 4, 7, 7)), ("MatMul(x, w)", (9, 6), (5, 9))],
)
def test_a_batch_norm_goes_into_the_weights_before_it(layer, w, x):
    body = f"t = {layer} y = BatchNormalization(t, g, s, m, v)"
    text = f"g (float{list(x)} x) => (float[] y) {{ {body} }}"
    model = check(parsed(text, w=normal(*w), b=normal(6), **statistics(6)), {"x": normal(*x)})
    assert "batch_norm" not in "".join(titles(model, normal(*x)))


def test_a_scale_of_each_channel_does_too():
    text = "g (float[2, 4, 6, 6] x) => (float[] y) { t = Conv(x, w, b) y = Mul(k, t) }"
    given = {"w": normal(6, 4, 1, 1), "b": normal(6), "k": normal(6, 1, 1)}
    model = check(parsed(text, **given), {"x": normal(2, 4, 6, 6)})
    assert "mul" not in "".join(titles(model, normal(2, 4, 6, 6)))
    check(parsed(text, **given | {"k": normal(6)}), {"x": normal(2, 4, 6, 6)})


def test_a_scale_that_would_overflow_the_weights_stays_apart():
    body = "t = MatMul(x, w) y = BatchNormalization(t, g, s, m, v)"
    given = statistics(6) | {"w": normal(9, 6) * 1e30, "g": normal(6) * 1e20}
    model = parsed(f"g (float[5, 9] x) => (float[] y) {{ {body} }}", **given)
    check(model, {"x": normal(5, 9) * 1e-30})


def test_a_batch_norm_whose_input_is_read_again_keeps_its_digits():
    body = "t = MatMul(x, w) y = BatchNormalization(t, g, s, m, v)"
    given = statistics(4) | {"w": np.eye(4, dtype=np.float32), "m": np.full(4, 1e6, np.float32)}
    x = normal(5, 4) + np.float32(1e6)
    y, t = es.model(parsed(f"g (float[5, 4] x) => (float[] y, float[] t) {{ {body} }}", **given))(x)
    scale = given["g"] / np.sqrt(given["v"].astype(np.float64) + 1e-5)
    np.testing.assert_array_equal(t, x)
    np.testing.assert_allclose(y, (x - 1e6) * scale + given["s"], 1e-5, 1e-5)


WINDOWS = {
    "depthwise": ("Conv<group=40, pads=[1, 1, 1, 1]>(r, d)", (3, 3)),
    "strided": ("Conv<group=40, pads=[1, 1, 1, 1], strides=[2, 2]>(r, d)", (3, 3)),
    "oblong": ("Conv<group=40, pads=[0, 2, 0, 2], strides=[2, 1]>(r, d)", (2, 5)),
    "pool": ("MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2]>(r)", (1, 1)),
}


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("kind", WINDOWS)
def test_a_window_runs_in_the_kernel_of_the_layer_before_it(kind):
    window, taps = WINDOWS[kind]
    body = f"t = Conv<pads=[1, 1, 1, 1]>(x, w) r = Neg(t) u = {window} y = Conv(u, p)"
    given = {"w": normal(40, 3, 3, 3), "d": normal(40, 1, *taps), "p": normal(2, 40, 1, 1)}
    source = parsed(f"g (float[n, 3, 75, 90] x) => (float[] y) {{ {body} }}", **given)
    calls = [{"x": normal(n, 3, 75, 90)} for n in (2, 3)]
    calls[1]["x"][0, 1, 0, 89] = 1e4
    model = check(source, *calls, dynamic={"x": [0]})
    assert "tail: " in model.explain(calls[0]["x"])
