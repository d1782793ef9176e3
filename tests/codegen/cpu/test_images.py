"""Images whose rows are no whole number of vectors: pieces, and direct convolution."""

import json
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import einsmith as es
from einsmith.codegen.cpu.direct import reach
from einsmith.ir.expr import Axis
from einsmith.ir.walk import substitute
from einsmith.lower.span import digits
from einsmith.lower.tile import TileDim
from tests.codegen.cpu.harness import HOST, fenced

RNG = np.random.default_rng(21)
TARGETS = ["cpu", *["cpu:avx2"] * ("avx512vl" in HOST.features)]


def whole(*shape, dtype=np.float32):
    return RNG.integers(-2, 3, shape).astype(dtype)


def pinned(text, target, **schedule):
    config = json.dumps({"version": 1, "fusion": "full", "kernels": [schedule]})
    return es.op(text, target=target, config=config)


def correlated(x, w):
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), w.shape[2:], (2, 3))
    return np.einsum("ncpqrs,fcrs->nfpq", windows, w.astype(float))


CONVOLUTION = {"skeleton": "contract", "rows": [1], "depth": [0, 1, 2], "m": 12}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("width", "n", "k"), [(9, 64, 27), (23, 128, 16), (70, 192, 27)])
def test_a_direct_convolution_reads_nothing_outside_its_image(target, width, n, k):
    x, w = whole(2, 3, 11, width), whole(7, 3, 3, 3)
    x[0, 0, 0, 0] = np.nan  # it must reach one pixel of each filter, and no gap's neighbour
    text = "y[N, F, P, Q] +=! x[N, C, P + R, Q + S] * w[F, C, R, S]"
    op = pinned(text, target, **CONVOLUTION, cols=[2, 3], n=n, k=k, direct=True)
    assert "panels" not in op.source(x, w)
    for at_end in (True, False):
        np.testing.assert_array_equal(op(fenced(x, at_end), w), correlated(x, w))


def test_a_direct_convolution_packs_what_it_cannot_read_in_place():
    x, w = whole(2, 3, 11, 9)[..., ::-1], whole(7, 3, 3, 3)
    text = "y[N, F, P, Q] +=! x[N, C, P + R, Q + S] * w[F, C, R, S]"
    op = pinned(text, "cpu", **CONVOLUTION, cols=[2, 3], n=64, k=27, direct=True)
    assert (op(x, w) == correlated(x, w)).all()


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("width", "staged"), [(5, []), (19, ["pad", ""]), (83, [])])
def test_a_padded_image_is_packed_in_pieces(target, dtype, width, staged):
    x, w = whole(3, 2, 5, width, dtype=dtype), whole(7, 2, 3, 3, dtype=dtype)
    text = (
        "y[N, F, P, Q] +=! x[N, C, P + R - 1, Q + S - 1].pad(0) * w[F, C, R, S]"
        f" where P in 5, Q in {width}"
    )
    op = pinned(text, target, **CONVOLUTION, cols=[0, 2, 3], n=128, k=18, staged=staged)
    expected = correlated(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), w)
    for at_end in (True, False):
        assert (op(fenced(x, at_end), w) == expected).all()


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("value", ["{} + 1", "tanh({} * 50) * 2"])
@pytest.mark.parametrize(("step", "dtype"), [(1, "uint8"), (2, "float32"), (3, "float16")])
def test_pieces_leave_the_elements_between_them_alone(target, value, step, dtype):
    x, memory = fenced(np.abs(whole(6, 5, 9)).astype(dtype)), fenced(np.full((6, 5, 30), 7, dtype))
    y = memory[..., 29 - 6 * step :: step]
    text = f"y[C, P, Q] = ({value.format('x[C, P, Q + 2]')}).cast({dtype})"
    op = pinned(text, target, skeleton="map", rows=[0], cols=[1, 2], m=6, n=48)
    op(x, out=y)
    assert (y == (x[..., 2:] + 1 if "+" in value else 2 * (x[..., 2:] > 0))).all()
    y[...] = 7
    assert (memory == 7).all()


@pytest.mark.parametrize(
    ("sides", "strides"), [((9, 7), (9, 1)), ((3, 4, 32), (200, 34, 1)), ((5, 6, 6), (64, 8, 1))]
)
def test_the_reach_of_a_tile_bounds_its_range_closely(sides, strides):
    dim, tile = TileDim("n", 48), Axis("tile", -(-int(np.prod(sides)) // 48))
    offset = sum(i * s for i, s in zip(digits(tile * 48 + dim, [*sides]), strides, strict=True))
    at = [
        substitute(offset, {tile: t, dim: n}).value for t, n in product(range(tile.extent), (0, 47))
    ]
    longest = max(last - first + 1 for first, last in zip(at[::2], at[1::2], strict=True))
    assert longest <= reach(offset, dim) <= 2 * longest


def test_an_offset_that_steps_back_has_no_reach():
    dim = TileDim("n", 48)
    assert reach(dim // 7 * 5 + dim % 7, dim) is None


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("m", "k", "split", "staged"), [(48, 20, 1, ["guarded"]), (300, 8, 1, []), (96, 20, 4, [])]
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_rows_in_the_padding_are_skipped(m, k, split, staged, order):
    x, w = whole(3, 20, 4, 5), whole(35, 20, 4, 3)
    text = (
        "y[N, F, P, Q] +=! x[N, C, P + R - 3, Q + S - 4].pad(0) * w[F, C, R, S]"
        " where P in 7, Q in 11"  # some pixels meet nothing but padding
    )
    sides = {"rows": [0, 2, 3], "cols": [1], "depth": [2 * (order == "F")], "split": split}
    op = pinned(text, "cpu", skeleton="contract", **sides, m=m, n=48, k=k, staged=staged)
    expected = correlated(np.pad(x, [(0, 0), (0, 0), (3, 3), (4, 4)]), w)
    for at_end in (True, False):
        image = fenced(x, at_end) if order == "C" else fenced(x.T, at_end).T
        assert "targets" in op.source(image, w)
        assert (op(image, w) == expected).all()


def test_padding_that_is_not_zero_is_multiplied():
    x, w = whole(30, 20), whole(16, 20, 3)
    text = "y[P, F] +=! x[P + R - 1, C].pad(2) * w[F, C, R] where P in 30"
    op = pinned(text, "cpu", skeleton="contract", rows=[0], cols=[1], depth=[1], m=30, n=16, k=20)
    padded = np.pad(x, [(1, 1), (0, 0)], constant_values=2)
    assert (op(x, w) == sum(padded[r : r + 30] @ w[..., r].T for r in range(3))).all()


@pytest.mark.parametrize("width", [9, 70])
def test_phases_among_the_columns_are_stored_along_the_rows(width):
    x, w, z = whole(2, 5, 3, width), whole(5, 7, 2, 2), fenced(whole(2, 7, 6, 2 * width - 1))
    text = f"""
        t[N, F, P, Q] +=! x[N, C, (P - R) // 2, (Q - S) // 2].pad(0).when(
            (P - R) % 2 == 0 and (Q - S) % 2 == 0, 0
        ) * w[C, F, R, S] where P in 6, Q in {z.shape[-1]}
        y[N, F, P, Q] = abs(t[N, F, P, Q] + z[N, F, P, Q]) * sigmoid(z[N, F, P, Q] * 0)
    """
    sides = {"rows": [0, 2, 4], "cols": [1, 3, 5], "depth": [0]}
    op = pinned(text, "cpu", skeleton="contract", **sides, m=48, n=32, k=5)
    spread = np.einsum("ncpq,cfrs->nfprqs", x, w).reshape(2, 7, 6, -1)[..., :-1]
    assert (op(x=x, w=w, z=z) == abs(spread + z) / 2).all()
