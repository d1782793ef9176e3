"""What is fused, what is stored, and that either way the values are right."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import einsmith as es
from einsmith.plan import planner
from tests.plan.plans import compiler_for, kinds, launches, normal, run, softmax


def transformer_layer(x, y, tag=""):
    def norm(source, name):
        return f"""
        mean{name}[T] +=! {source}[T, C] / C.val()
        off{name}[T, C] = {source}[T, C] - mean{name}[T]
        var{name}[T] +=! off{name}[T, C] * off{name}[T, C] / C.val()
        {name}[T, C] = off{name}[T, C] * rsqrt(var{name}[T] + 1e-5) * gain[C]"""

    n = tag
    heads = "\n".join(f"{p}{n}[H, T, D] +=! first{n}[T, C] * w{p}[H, D, C]" for p in "qkv")
    return f"""{norm(x, f"first{n}")}
        {heads}
        d{n}[H, I, J] +=! q{n}[H, I, D] * k{n}[H, J, D]
        s{n}[H, I, J] = (d{n}[H, I, J] * 0.25).when(J <= I, -inf)
        top{n}[H, I] >=! s{n}[H, I, J]
        e{n}[H, I, J] = exp(s{n}[H, I, J] - top{n}[H, I])
        z{n}[H, I] +=! e{n}[H, I, J]
        o{n}[H, I, D] +=! e{n}[H, I, J] / z{n}[H, I] * v{n}[H, J, D]
        mixed{n}[T, C] +=! o{n}[H, T, D] * wo[C, H, D]
        r{n}[T, C] = {x}[T, C] + mixed{n}[T, C]
        {norm(f"r{n}", f"second{n}")}
        up{n}[T, U] +=! second{n}[T, C] * wu[U, C]
        act{n}[T, U] = up{n}[T, U] * normcdf(up{n}[T, U])
        down{n}[T, C] +=! act{n}[T, U] * wd[C, U]
        {y}[T, C] = r{n}[T, C] + down{n}[T, C]
    """


def layer_shapes(tokens, heads, depth, hidden):
    width, head = heads * depth, (heads, depth, heads * depth)
    weights = {"wq": head, "wk": head, "wv": head, "wo": (width, heads, depth)}
    return {
        "x": (tokens, width),
        "gain": (width,),
        **weights,
        "wu": (hidden, width),
        "wd": (width, hidden),
    }


@pytest.mark.mostly_slow(2)
def test_a_whole_transformer_layer_is_right(target):
    arrays = {name: a / 6 for name, a in normal(0, **layer_shapes(37, 3, 16, 100)).items()}
    x, gain, wq, wk, wv, wo, wu, wd = (torch.tensor(a).double() for a in arrays.values())
    first = F.layer_norm(x, (48,), gain)
    q, k, v = (torch.einsum("tc,hdc->htd", first, w) for w in (wq, wk, wv))
    r = x + torch.einsum("htd,chd->tc", F.scaled_dot_product_attention(q, k, v, is_causal=True), wo)
    exact = r + F.gelu(F.layer_norm(r, (48,), gain) @ wu.T) @ wd.T
    np.testing.assert_allclose(target.call(transformer_layer("x", "y"), **arrays), exact, atol=1e-5)


def test_a_large_layer_stores_only_what_a_hand_written_one_would():
    compiler = compiler_for(
        transformer_layer("x", "y"), dtype="bfloat16", **layer_shapes(2048, 12, 64, 3072)
    )
    groups = compiler.plan("full").groups
    stored = [sorted(write.tensor.name for write in group.writes) for group in groups]
    assert stored == [["first"], ["k", "q", "v"], ["o"], ["r"], ["second"], ["act"], ["y"]]
    assert "act is stored: the second product is too wide" in compiler.explain(compiler.default())


@pytest.mark.slow
def test_planning_work_grows_linearly(monkeypatch):
    calls, recognise = [], planner.recognise
    monkeypatch.setattr(planner, "recognise", lambda *a, **k: calls.append(1) or recognise(*a, **k))

    def work(layers):
        text = "".join(
            transformer_layer(f"x{n or ''}", f"x{n + 1}", f"_{n}") for n in range(layers)
        )
        calls.clear()
        assert len(kinds(compiler_for(text, **layer_shapes(512, 8, 64, 2048)))) == 7 * layers
        return len(calls)

    assert work(22) <= 11 * work(2) * 1.2


def test_a_long_pointwise_chain_is_cut_into_few_kernels(target):
    text = "\n".join(f"x{n + 1}[I] = x{n}[I] * 0.99 + {n % 3}" for n in range(150))
    exact = x = normal(1, x=50)["x"]
    for n in range(150):
        exact = exact.astype(float) * 0.99 + n % 3
    assert len(kinds(compiler_for(text, x0=x))) <= 5
    np.testing.assert_allclose(target.call(text, x), exact, rtol=1e-5)


def test_outputs_of_different_shapes_share_a_kernel(target):
    text = """h[M, N] = x[M, N] + r[M, N]; ms[M] +=! h[M, N] * h[M, N] / N.val()
              scale[M] = rsqrt(ms[M]); y[M, N] = h[M, N] * scale[M]"""
    arrays, outputs = normal(2, x=(19, 300), r=(19, 300)), ["y", "h", "scale"]
    assert len(launches(compiler_for(text, target.name, outputs=outputs, **arrays))) == 1
    h = arrays["x"].astype(float) + arrays["r"]
    scale = (h * h).mean(1) ** -0.5
    for got, exact in zip(
        run(target, text, arrays, outputs=outputs), (h * scale[:, None], h, scale), strict=True
    ):
        np.testing.assert_allclose(got, exact, atol=1e-5)


def test_sibling_products_share_a_kernel(target):
    text = (
        "g[M, N] +=! x[M, K] * a[N, K]; u[M, N] +=! b[N, K] * x[M, K]; y[M, N] = g[M, N] * u[M, N]"
    )
    arrays, outputs = normal(3, x=(40, 50), a=(30, 50), b=(30, 50)), ["y", "g"]
    assert kinds(compiler_for(text, target.name, outputs=outputs, **arrays)) == ["reduce"]
    g, u = (arrays["x"].astype(float) @ arrays[name].T for name in "ab")
    for got, exact in zip(run(target, text, arrays, outputs=outputs), (g * u, g), strict=True):
        np.testing.assert_allclose(got, exact, atol=1e-3, rtol=1e-5)


SOFTMAX = "t[M] >=! x[M, N]; z[M] +=! exp(x[M, N] - t[M]); y[M, N] = exp(x[M, N] - t[M]) / z[M]"


@pytest.mark.parametrize("k", [32, 512])
def test_softmax_in_one_tile_or_in_several(target, k):
    arrays = normal(4, x=(9, 300))
    np.testing.assert_allclose(
        run(target, SOFTMAX, arrays, m=2, k=k, repeat=1),
        softmax(arrays["x"].astype(float)),
        atol=1e-6,
    )


def test_few_long_rows_are_not_left_to_one_block():
    assert kinds(compiler_for(SOFTMAX, x=(4096, 4096))) == ["reduce"]
    compiler = compiler_for(SOFTMAX, x=(2, 1 << 24))
    assert kinds(compiler) == ["reduce", "map"]
    assert compiler.default().schedules[0].split > 1


def test_a_stencil_recomputes_a_cheap_producer_and_stores_a_dear_one():
    text = "t[I] = {}; y[I] = t[I + 1] + t[I + 2] + t[I + 3] + t[I + 4] + t[I + 5]"
    assert kinds(compiler_for(text.format("x[I + 1] + x[I + 2]"), x=(1 << 24,))) == ["map"]
    dear = "erf(tanh(exp(sin(log(cos(x[I]))))))"
    assert kinds(compiler_for(text.format(dear), x=(1 << 24,))) == ["map", "map"]


@pytest.mark.parametrize("fusion", planner.FUSION_LEVELS)
def test_every_read_of_an_element_sees_one_value(target, fusion):
    text = """s[M, N] = x[M, N] * 1.2345; t[M] >=! s[M, N]; low[M] = -t[M]
              hits[M] +=! s[M, N] + low[M] == 0"""
    for dtype in (np.float16, np.float32):
        x = np.random.default_rng(5).permutation(160).reshape(4, 40).astype(dtype)
        np.testing.assert_array_equal(run(target, text, {"x": x}, fusion), 1)


SCANS = {
    "+=! x[M, K].when(K <= I, 0)": lambda x: x.cumsum(1),
    "+=! x[M, K] * (I > K)": lambda x: x.cumsum(1) - x,
    "+=! (0 if K < I else x[M, K])": lambda x: x[:, ::-1].cumsum(1)[:, ::-1],
    "+=! x[M, K].when(K > I, 0)": lambda x: x[:, ::-1].cumsum(1)[:, ::-1] - x,
    "+=! x[M, K].when(K <= I + 3, 0)": lambda x: np.pad(x, ((0, 0), (0, 3))).cumsum(1)[:, 3:],
    "*=! (1 + x[M, K] / 9).when(K <= I, 1)": lambda x: (1 + x / 9).cumprod(1),
    ">=! x[M, K].when(K <= I, -inf)": lambda x: np.maximum.accumulate(x, 1),
}


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("scan", SCANS)
def test_scans_take_linear_time(target, scan):
    text, arrays = f"y[M, I] {scan} where I in 150", normal(6, x=(5, 150))
    assert kinds(compiler_for(text, target.name, **arrays)) == ["scan"]
    exact = SCANS[scan](arrays["x"].astype(float))
    for fields in ({}, {"depth": (0,), "k": 16, "split": 3}):
        np.testing.assert_allclose(run(target, text, arrays, **fields), exact, atol=2e-5, rtol=1e-5)


def test_a_scan_down_columns_and_a_consumer_of_it(target):
    text = "c[I, N] +=! x[K, N].when(K <= I, 0) where I in 90; y[N] >=! c[I, N]"
    arrays = normal(7, x=(90, 33))
    assert kinds(compiler_for(text, target.name, **arrays)) == ["scan", "reduce"]
    np.testing.assert_allclose(
        target.call(text, **arrays), arrays["x"].cumsum(0, float).max(0), atol=2e-5
    )


def test_argmax_of_one_long_row_is_split_and_takes_the_first(target):
    x = np.random.default_rng(8).integers(0, 1000, 70_000).astype(np.float32)
    assert len(kinds(compiler_for("y[] argmax=! x[I]", x=x))) == 1
    assert target.call("y[] argmax=! x[I]", x) == x.argmax()
    x[[40_000, 60_000]] = np.nan
    assert target.call("y[] argmax=! x[I]", x) == 40_000


def test_a_narrow_scatter_accumulates_in_float32(target):
    sums, ones = np.zeros(2, np.float16), np.ones(4096, np.float16)
    got = target.call("sums[ids[I]] +=. ones[I]", sums=sums, ids=np.ones(4096, np.int64), ones=ones)
    np.testing.assert_array_equal(got, [0, 4096])


def test_an_integer_overwrite_keeps_the_same_duplicate_on_every_run(target):
    ids = np.random.default_rng(9).integers(0, 7, 3000)
    got = target.call("last[ids[I]] =. I", last=np.zeros(7, np.int64), ids=ids)
    np.testing.assert_array_equal(got, [np.flatnonzero(ids == n)[-1] for n in range(7)])


def test_a_row_of_run_time_length_may_fit_its_tile_or_not(target):
    op = target.op(SOFTMAX, dynamic=True)
    for length in (64, 4, 64 * 50):
        x = normal(length, x=(5, length))["x"]
        np.testing.assert_allclose(target.call(op, x), softmax(x.astype(float)), atol=1e-6)


@pytest.mark.parametrize("ending", ["q[I].cast(`int32`)", "floor(q[I])", "(q[I] >= n[I]) * n[I]"])
def test_an_exact_quotient_of_16_bit_floats_stays_exact(target, ending):
    b, n = (each.ravel().astype(np.float16) for each in np.mgrid[1:46, 1:46])
    text = f"q[I] = a[I] / b[I]; y[I] = {ending} + 0 * n[I]"
    assert "div_rn" in launches(compiler_for(text, a=b * n, b=b, n=n))[0].text
    np.testing.assert_array_equal(target.call(text, a=b * n, b=b, n=n), n)


@pytest.mark.parametrize(("order", "strides"), [((0, 2, 3, 1), (320, 1, 64, 8)), (range(4), None)])
def test_an_intermediate_is_contiguous_along_the_same_axis_as_its_source(order, strides):
    memory = np.ascontiguousarray(normal(0, x=(2, 8, 5, 8))["x"].transpose(order))
    x = memory.transpose(np.argsort(order))
    text = "t[N, C, H, W] = x[N, C, H, W] * 2; y[C] +=! t[N, C, H, W]"
    first, _ = es.op(text, target="cpu")._variant(x).compiler.plan("none").groups
    assert first.writes[0].tensor.strides == (strides or (320, 40, 8, 1))
    config = es.op(text, target="cpu")._variant(x).compiler.default("none").to_text()
    exact = 2 * x.astype(float).sum((0, 2, 3))
    np.testing.assert_allclose(es.op(text, target="cpu", config=config)(x), exact, atol=1e-5)
