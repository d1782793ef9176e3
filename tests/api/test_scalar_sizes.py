"""A scalar that can set an extent turns into a run-time size, once it is seen at a second value."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einsmith as es

SHIFT = "y[I] = x[I + k]"
X = np.random.default_rng(0).integers(-99, 99, 70).astype(np.float32)
W = np.float32([1, -2, 3])
M = X.reshape(7, 10)


def windows(x, k):
    return np.lib.stride_tricks.sliding_window_view(x, k)


CASES = {
    "offset": (SHIFT, {"x": X}, lambda k: X[k:], [*range(6), 69, 70, 99, 33]),
    "no extent moves": (
        "y[I] = x[I + k] + w[I * 2]",
        {"x": X, "w": W},
        lambda k: X[k : k + 2] + W[::2],
        range(9),
    ),
    "wrapped": (
        "y[I] = x[(I + k) % 7] * w[I + 1]",
        {"x": X, "w": W},
        lambda k: X[(np.arange(2) + k) % 7] * W[1:],
        range(9),
    ),
    "negative": ("y[I] = x[I - k]", {"x": X}, lambda k: X[-k:], range(-1, -9, -1)),
    "step": ("y[I] = x[I * k]", {"x": X}, lambda k: X[::k], range(1, 9)),
    "convolution": (
        "y[P] +=! x[P + R + k] * w[R]",
        {"x": X, "w": W},
        lambda k: windows(X[k:], 3) @ W,
        range(9),
    ),
    "window": (
        "y[P] +=! x[P + R] * k where R in k",
        {"x": X},
        lambda k: windows(X, k).sum(1) * k,
        range(1, 9),
    ),
    "mean": (
        "s[P] +=! x[P + R] where R in k; y[P] = s[P] / k",
        {"x": X},
        lambda k: windows(X, k).sum(1) / k,
        [2, 4, 8, 16, 32],
    ),
    "padded": (
        "y[I] = x[I - k].pad(0) where I in 70 + 2 * k",
        {"x": X},
        lambda k: np.pad(X, k),
        range(9),
    ),
    "padded and scaled": (
        "y[I] = x[I - k].pad(0) * k where I in 70 + k",
        {"x": X},
        lambda k: np.pad(X, (k, 0)) * k,
        range(2, 9),
    ),
    "prefix": (
        "y[I] +=! x[I, J] where J in k",
        {"x": M},
        lambda k: M[:, :k].sum(1),
        [3, 1, 0, 10, 7, 2],
    ),
    "range": (
        "y[] +=! x[I] where I in range(k, 70, 3)",
        {"x": X},
        lambda k: X[k::3].sum(),
        range(9),
    ),
    "scratch": (
        "t[I] >=! x[I + k, J]; u[J] +=! x[I + k, J] - t[I]; y[I] +=! u[J] * x[I + k, J]",
        {"x": M},
        lambda k: M[k:] @ (M[k:] - M[k:].max(1, keepdims=True)).sum(0),
        range(8),
    ),
    "product": (
        "y[I, N] +=! x[I, J + k] * x[N, J + k] where J in 10 - k",
        {"x": M},
        lambda k: M[:, k:] @ M[:, k:].T,
        range(11),
    ),
}


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("case", CASES)
def test_a_few_kernels_serve_every_value(target, builds, case):
    text, arrays, expected, values = CASES[case]
    op = target.op(text)
    for k in values:
        assert_array_equal(target.call(op, **arrays, k=k), expected(k), f"k = {k}")
    assert len(builds) <= 2 + target.is_gpu  # a GPU's second may rely on whole vectors


@pytest.mark.every_target
def test_every_emitter_takes_the_scalar(target, builds):
    op = target.op(SHIFT)
    for k in range(5):
        assert_array_equal(target.call(op, x=X, k=k), X[k:])
    assert len(builds) == 2


@pytest.mark.parametrize("dynamic", [None, True, {"x": [0]}])
@pytest.mark.parametrize("has_out", [False, True])
def test_sizes_and_scalars_vary_together(builds, rng, dynamic, has_out):
    op = es.op(SHIFT, dynamic=dynamic)
    for size, k in rng.integers((20, 0), (70, 20), (30, 2)):
        out = np.zeros(size - k, np.float32) if has_out else None
        assert_array_equal(op(X[:size], k, out=out), X[k:size])
    assert len(builds) == 2
    with pytest.raises(es.ShapeError, match="`out` is"):
        op(X, 3, out=np.zeros(68, np.float32))


def test_out_may_be_as_long_as_the_scalar(builds):
    op = es.op("y[I] = I * 2 where I in n")
    for n in range(2, 9):
        assert_array_equal(op(n, out=np.zeros(n, np.int64)), np.arange(n) * 2)
    assert len(builds) == 2


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        ("y[I * 1] =. x[I + k]", 3, -1),
        ("y[I] =. x[I] where I in k", 70, 71),
        ("y[I + 0] =. x[I * I] where I in k", 9, 10),
        ("y[I + 0] =. x[I * k] where I in k", 8, 9),
        ("y[I + k] =. 1 where I in k", 35, 36),
    ],
)
def test_an_index_that_leaves_its_tensor_is_refused_before_any_launch(target, text, good, bad):
    names = ["y", "x", "k"] if "x" in text else ["y", "k"]
    op, y = target.op(text, inputs=names), target.put(np.zeros(70, np.float32))
    others = [target.put(X)] * ("x" in names)
    for k in (2, 4, good):
        op(y, *others, k)
    assert op._variant(y, *others, 4).signature.scalar_symbols
    y = target.put(np.zeros(70, np.float32))
    with pytest.raises(es.ShapeError, match="out of bounds"):
        op(y, *others, bad)
    assert not target.get(y).any()


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    "text",
    [
        "y[I] = x[I // k]",
        "y[I] +=! x[I + R // 2] where R in k % 9",
        "y[] +=! x[I] where I in range(0, 70, k)",
        "y[I] = min(x[I + k // 9].cast('uint8'), k)",
        "y[I] = (x[I + k // 9].cast('int8') + k).cast('float32')",
        "y[I] = 2 ** (3 - k) * x[I + k // 9]",
        "y[I] = x[I] where I in range(k // 9, 70)",
        "y[] argmax=! x[I + k] where I in 70 - k",
        "y[I] = x[I + k // 9] * 2 ** (I.val() - 69)",
    ],
)
def test_a_result_does_not_depend_on_the_calls_before_it(text):
    op, x = es.op(text), np.abs(X)
    for k in (2, 3, 5, 300, 700, 1, 0):
        try:
            expected = es.op(text, dynamic=False)(x=x, k=k)
        except es.Error as error:
            with pytest.raises(type(error)):
                op(x=x, k=k)
        else:
            assert_array_equal(op(x=x, k=k), expected, strict=True)


def test_a_scalar_that_cannot_vary_holds_no_other_back(builds):
    op = es.op("y[] +=! x[I] where I in range(k, 70, step)")
    for step in (2, 3):
        for k in range(6):
            assert op(x=X, k=k, step=step) == X[k::step].sum()
    assert len(builds) == 3


def test_a_much_larger_extent_gets_its_own_schedule():
    op = es.op("y[I] = I where I in n")
    for n in (2, 3, 2**21):
        assert_array_equal(op(n), np.arange(n))
    assert op._variant(2**21 + 1).signature.hints == {"abs(n)": 2**21}


def test_dynamic_false_compiles_each_value_in(builds):
    op = es.op(SHIFT, dynamic=False)
    for k in range(3):
        assert_array_equal(op(X, k), X[k:])
    assert len(builds) == 3


def test_a_later_process_finds_the_general_kernel_in_the_store(builds):
    for op in (es.op(SHIFT), es.op(SHIFT)):
        for k in range(4):
            assert_array_equal(op(X, k), X[k:])
    assert len(builds) == 2 and "k=~" in op.explain(X, 9)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_tuning_and_an_export_are_for_the_samples_value(tmp_path, dynamic):
    op = es.op(SHIFT, dynamic=dynamic)
    for k in range(3):
        op(X, k)
    loaded = es.load(op.export(tmp_path, X, 5))
    assert_array_equal(loaded(X, 5), X[5:])
    with pytest.raises(es.ShapeError, match="k sets an extent, and was exported as 5"):
        loaded(X, 6)
    report = op.tune(X, 7, trials=2, in_process=True, progress=False)
    assert "schedule: tuned" in op.explain(X, 7) and "k=7" in op.explain(X, 7)
    pinned = es.op(SHIFT, dynamic=dynamic, config=report.config)
    for k in (7, 8, 9):
        assert_array_equal(op(X, k), X[k:])
        assert_array_equal(pinned(X, k), X[k:])


def test_a_vendors_product_takes_the_scalar():
    pytest.importorskip("torch")
    op = es.op("y[I, N] +=! a[I + k, J] * b[N, J]", providers="aten")
    for k in range(5):
        assert_array_equal(op(a=M, b=M, k=k), M[k:] @ M.T)


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    ("text", "peer", "values", "most_builds"),
    [
        (SHIFT, lambda x, k: x[k:], [*range(2, 12), 70], 6),
        ("y[I] = x[I - k] * 2", lambda x, k: x[-k:] * 2, range(-1, -12, -1), 5),
        ("y[I] = x[I + k] * x[I + 2]", lambda x, k: x[k:][:68] * x[2:][: 70 - k], range(12), 7),
        (
            "y[P] +=! x[P + R] / k where R in k",
            lambda x, k: x.unfold(0, k, 1).mean(1),
            range(2, 14),
            6,
        ),
        ("y[I] = x[I * k]", lambda x, k: x[::k], range(2, 6), 6),
    ],
)
def test_a_few_backward_kernels_serve_every_value(builds, text, peer, values, most_builds):
    """Two forward and three backward, since a seed's size turns dynamic a call after the scalar."""
    torch = pytest.importorskip("torch")
    op, x = es.op(text), torch.tensor(X, dtype=torch.float64, requires_grad=True)
    for k in values:
        ours, theirs = op(x, k), peer(x, k)
        seed = torch.randn_like(theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, seed) for y in (ours, theirs)))
    assert len(builds) <= most_builds
