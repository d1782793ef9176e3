"""Whole programs that reach the CPU's special paths."""

from dataclasses import replace

import numpy as np
import pytest

import einsmith as es
from einsmith.targets.config import Config
from tests.cpu.harness import HOST, fenced

RNG = np.random.default_rng(4)


def whole(*shape):
    return RNG.integers(-9, 9, shape).astype(np.float32)


def scheduled(text, *arrays, **changes):
    """Runs `text` with its last kernel's schedule changed."""
    default = es.op(text)._variant(*arrays).compiler.default()
    *rest, last = default.schedules
    config = Config(default.fusion, (*rest, replace(last, **changes)))
    return es.op(text, config=config.to_text())(*arrays)


def test_padding_keeps_its_value_under_another_guard():
    x = whole(20)
    y = es.op("y[I] = x[I - 2].pad(1).when(I < 10, 5) where I in 20")(x)
    assert y.tolist() == [1, 1, *x[:8], *[5] * 10]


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


def test_a_user_adds_an_instruction(tmp_path, monkeypatch):
    if HOST.vector_bytes != 32:
        pytest.skip("needs a processor with 32-byte vectors")
    (tmp_path / "mine.h").write_text(
        "#define pairs(c, a, b) (c + __builtin_ia32_pmaddwd256(a, b))\n"
    )
    (tmp_path / "mine.toml").write_text(
        """version = 1
        [pmaddwd]
        targets = ["cpu"]
        feature = "avx2"
        meaning = "c[M, N] +=! a[M, K] * b[K, N]"
        shape = [1, 8, 2]
        operands = ["int16"]
        accumulator = "int32"
        builtin = "pairs"
        """
    )
    monkeypatch.setenv("EINSMITH_INSTRUCTIONS", str(tmp_path / "mine.toml"))
    monkeypatch.setenv("EINSMITH_CC", f"cc -include {tmp_path / 'mine.h'}")
    a, b = RNG.integers(-999, 999, (2, 151, 151), np.int16)
    op = es.op("c[M, N] +=! a[M, K] * b[K, N]")
    assert "pairs(" in op.source(a, b)
    assert (op(a, b) == a.astype(int) @ b.astype(int)).all()
