"""Whole programs that reach the CPU's special paths."""

import numpy as np
import pytest

import einsmith as es
from tests.codegen.cpu.harness import HOST, fenced, rescheduled

RNG = np.random.default_rng(4)


def whole(*shape):
    return RNG.integers(-9, 9, shape).astype(np.float32)


def scheduled(text, *arrays, **changes):
    return rescheduled(text, *arrays, **changes)(*arrays)


def test_padding_keeps_its_value_under_another_guard():
    x = whole(20)
    y = es.op("y[I] = x[I - 2].pad(1).when(I < 10, 5) where I in 20")(x)
    assert y.tolist() == [1, 1, *x[:8], *[5] * 10]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("changes", [{"k": 300}, {"k": 72}, {"k": 72, "split": 4}])
@pytest.mark.parametrize("axes", ["M, N", "N, M"])
def test_a_tall_product_is_finished_in_strips(axes, changes):
    a, b, bias = whole(1010, 300), whole(300, 270), whole(270)
    text = f"p[M, N] +=! a[M, K] * b[K, N]; y[{axes}] = max(p[M, N] + bias[N], 0)"
    sides = {"rows": (0,), "cols": (1,)} if axes == "M, N" else {"rows": (1,), "cols": (0,)}
    y = scheduled(text, a, b, bias, m=480, n=64, **sides, **changes)
    assert ((y if axes == "M, N" else y.T) == np.maximum(a @ b + bias, 0)).all()


@pytest.mark.parametrize("stages", [4, 32])
def test_prefetching_looked_up_rows_reads_no_further_index(stages):
    table, ids = whole(500, 40), fenced(RNG.integers(0, 500, (31, 11)))
    text = "y[B, D] +=! table[ids[B, L], D]"
    y = scheduled(text, table, ids, rows=(0,), cols=(1,), m=1, n=40, unroll=1, stages=stages)
    assert (y == table[ids].sum(1)).all()


def test_a_convolution_of_any_size_reads_its_input_in_place():
    op = es.op("y[P, Q, K] +=! x[P + R, Q + S, C] * w[R, S, C, K]", dynamic=True)
    for image, side, channels in [((40, 33), 3, (16, 32)), ((7, 9), 2, (5, 3))]:
        x, w = whole(*image, channels[0]), whole(side, side, *channels)
        windows = np.lib.stride_tricks.sliding_window_view(x, (side, side), (0, 1))
        assert (op(x, w) == np.einsum("pqcrs,rsck->pqk", windows, w)).all()
        assert ", x, panels," in op.source(x, w)


@pytest.mark.parametrize("lanes", [4, 8])
def test_a_user_adds_an_instruction_of_any_width(lanes, tmp_path, monkeypatch):
    if "avx2" not in HOST.features:
        pytest.skip("needs a processor with AVX2")
    (tmp_path / "mine.h").write_text(
        f"#define pairs(c, a, b) (c + __builtin_ia32_pmaddwd{32 * lanes}(a, b))\n"
    )
    (tmp_path / "mine.toml").write_text(
        f"""version = 1
        [pmaddwd]
        targets = ["cpu"]
        feature = "avx2"
        meaning = "c[M, N] +=! a[M, K] * b[K, N]"
        shape = [1, {lanes}, 2]
        operands = ["int16"]
        accumulator = "int32"
        builtin = "pairs"
        """
    )
    monkeypatch.setenv("EINSMITH_INSTRUCTIONS", str(tmp_path / "mine.toml"))
    monkeypatch.setenv("EINSMITH_CC", f"cc -include {tmp_path / 'mine.h'}")
    a, b = RNG.integers(-999, 999, (2, 151, 151), np.int16)
    text = "c[M, N] +=! a[M, K] * b[K, N]"
    is_worth_it = 8 * lanes >= HOST.vector_bytes  # two terms a lane make up for half the lanes
    assert ("pairs(" in es.op(text).source(a, b)) == is_worth_it
    for right, micro in [(b, (6, 2)), (b, (4, 3)), (b.T, (10, 1))]:
        op = rescheduled(text, a, right, instruction="pmaddwd", micro=micro)
        assert "pairs(" in op.source(a, right)
        assert (op(a, right) == a.astype(int) @ right.astype(int)).all()


@pytest.mark.parametrize("dtype", ["int16", "float32", "int64"])
@pytest.mark.parametrize("size", [32, 40, 64])
def test_a_constant_result_keeps_its_last_zeros(size, dtype):
    """With AVX-512, gcc 12.2's memcpy fills them with the constant's first words."""
    count, first = (each // np.dtype(dtype).itemsize for each in (size, 16))
    y = es.op(f"y[I] = const(3, '{dtype}').when(I < {first}, 0) where I in {count}")()
    assert y.tolist() == [3] * first + [0] * (count - first)


@pytest.mark.parametrize(
    ("rows", "depth", "dtype", "dynamic"),
    [(576, 192, np.int8, False), (203, 1501, np.float32, False), (333, 407, np.int8, True)],
)
def test_matrices_times_a_vector_stream_through_interleaved_rows(rows, depth, dtype, dynamic):
    text = "a[N] +=! x[K] * u[N, K]; b[N] +=! x[K] * v[N, K]; y[N] = max(a[N], 0) + b[N] * s[N]"
    op = es.op(text, dynamic=dynamic)
    for count in (rows, 3) if dynamic else (rows,):
        u, v = (fenced(whole(count, depth).astype(dtype)) for _ in range(2))
        x, s = fenced(whole(depth)), fenced(whole(count))
        assert (op(x, u, v, s) == np.maximum(u @ x, 0) + v @ x * s).all()
        assert count < rows or "__builtin_prefetch(&v[" in op.source(x, u, v, s)


@pytest.mark.parametrize("shape", [(9, 70), (300, 37), (3, 1000)])
def test_a_chain_of_functions_is_computed_in_stages(shape):
    x = fenced(RNG.standard_normal(shape, np.float32))
    x[0, :3] = np.nan, np.inf, -np.inf
    op = es.op("y[I, J] = tanh(log1p(exp(x[I, J])) - sigmoid(x[I, J] * I))")
    assert "stage" in op.source(x)
    wide, rows = x.astype(float), np.arange(len(x))[:, None]
    with np.errstate(all="ignore"):
        expected = np.tanh(np.log1p(np.exp(wide)) - 1 / (1 + np.exp(-wide * rows)))
    np.testing.assert_allclose(op(x), expected, atol=1e-6)


@pytest.mark.parametrize("k", [16, 300])
def test_what_a_row_shares_is_computed_once(k):
    x = RNG.standard_normal((37, 300), np.float32)
    text = "s[I] +=! x[I, J] ** 2; y[I, J] = x[I, J] * rsqrt(s[I] + 1)"
    op = rescheduled(text, x, rows=(0,), cols=(), depth=(0,), m=8, n=1, k=k)
    assert "rsqrt_f32(" not in op.source(x)  # but in vectors, for all the tile's rows
    expected = x / np.sqrt(np.square(x, dtype=float).sum(1, keepdims=True) + 1)
    np.testing.assert_allclose(op(x), expected, rtol=1e-6)
