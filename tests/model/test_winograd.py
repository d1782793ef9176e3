"""A model's 3 by 3 convolutions by Winograd's transforms, against sums in float64."""

import json
from functools import cache

import numpy as np
import pytest

import einsmith as es
from tests.model.sources import Written, model_of, normal

TEXT = """
t[N, P, Q, F] +=! x[N, P + R - 1, Q + S - 1, C].pad(0) * w[F, C, R, S] where P in 9, Q in 14
y[N, P, Q, F] = t[N, P, Q, F] + b[F]
"""
CHANNELS, FILTERS = 40, 37


@cache
def convolution(side):
    tile = {"m": 6, "n": 32, "k": CHANNELS, "micro": [6, 1], "panel": [16, 1], "winograd": side}
    kernel = {"skeleton": "contract", "rows": [0, 1, 2], "cols": [3], "depth": [2], **tile}
    return es.op(TEXT, config=json.dumps({"version": 1, "fusion": "full", "kernels": [kernel]}))


def by_terms(x, w, padding=1):
    wide = np.pad(x.astype(np.float64), [(0, 0), *[(padding, padding)] * 2, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(wide, (3, 3), (1, 2))
    with np.errstate(all="ignore"):
        return np.einsum("npqcrs,fcrs->npqf", windows, w.astype(np.float64))


def assert_within_bound(y, x, w, padding=1):
    """That of a plain sum in float32, result by result."""
    exact, magnitude = by_terms(x, w, padding), by_terms(abs(x), abs(w), padding)
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(y[~finite], exact[~finite])
    bound = 2.0**-24 * (8 + 2 * np.sqrt(w[0].size)) * magnitude
    assert (abs(y[finite] - exact[finite]) <= bound[finite]).all()


def images(kind):
    x = normal(2, 9, 14, CHANNELS)
    match kind:
        case "offset":
            x += 1e4
        case "uneven":
            x *= np.exp(normal(2, 9, 14, 1))
        case "outliers":
            x[0, 4, 5], x[1, 0, 13, 7] = 1e12, -1e5
        case "blank":
            x[0], x[1, 2:7, 3:9] = 0, 0
        case "huge":
            x *= 1e36
        case "not finite":
            x[0, 3, 3, 0], x[0, 8, 13, 39], x[1, 4, 8, 5] = np.inf, -np.inf, np.nan
    return x


@pytest.mark.parametrize(
    "kind", ["plain", "offset", "uneven", "outliers", "blank", "huge", "not finite"]
)
@pytest.mark.parametrize("side", [2, 4])
def test_each_result_is_within_a_plain_sums_bound(side, kind):
    x, w = images(kind), normal(FILTERS, CHANNELS, 3, 3) / 4
    assert_within_bound(convolution(side)(x, w, np.zeros(FILTERS, np.float32)), x, w)


def test_an_infinite_weight():
    x, w = abs(images("plain")), normal(FILTERS, CHANNELS, 3, 3)
    w[3, 2, 1, 1] = np.inf
    assert_within_bound(convolution(4)(x, w, np.zeros(FILTERS, np.float32)), x, w)


def two_layers(w):
    """The second changes nothing, but has the first one's result laid out channels-last."""

    def build(b, x):
        image = b.call("convolution", x.permuted([0, 3, 1, 2]), b.constant(w), None, [1], [0])
        return b.call("convolution", image, b.constant(np.eye(64, dtype="f").reshape(64, 64, 1, 1)))

    return model_of(Written(build, [("x", "float32", ("batch", "height", "width", 64))]))


def test_a_model_chooses_it_at_run_time_sizes():
    model = two_layers(w := normal(64, 64, 3, 3))
    assert "Winograd" in model.explain(normal(2, 30, 27, 64))
    for shape in [(2, 30, 27, 64), (3, 4, 11, 64)]:
        x = normal(*shape)
        assert_within_bound(model(x).transpose(0, 2, 3, 1), x, w, padding=0)


def test_a_filter_that_shifts_a_channel_keeps_its_layer_exact():
    w = normal(64, 64, 3, 3)
    w[5] = 0
    w[5, 9, 0, 2] = 1
    model, x = two_layers(w), np.maximum(normal(2, 30, 27, 64), 0)
    assert "Winograd" not in model.explain(x)
    np.testing.assert_array_equal(model(x)[:, 5], x[:, :-2, 2:, 9])
