"""Products whose operands have a scale for each block of the depth."""

import ml_dtypes
import numpy as np
import pytest

import einsmith as es
from einsmith.plan.contraction import contraction
from tests.plan.plans import compiler_for, launches, run

E4M3 = ml_dtypes.float8_e4m3fn
A, B = "a[M, K].cast(float32)", "b[N, K].cast(float32)"
SA, SB = "sa[M, K // 128]", "sb[N // 128, K // 128]"
BY_BLOCKS = (
    "p[M, N, J] +=! a[M, J * 128 + K].cast({0}) * b[N, J * 128 + K].cast({0})"
    " where J in {1}, K in 128; y[M, N] +=! p[M, N, J].cast(float32) * sa[M, J] * sb[N // 128, J]"
)
SPELLINGS = {
    "in order": f"y[M, N] +=! {A} * {SA} * {B} * {SB}",
    "scales last": f"y[M, N] +=! ({A} * {B}) * ({SA} * {SB})",
    "operands first": f"u[M, K] = {A} * {SA}; v[N, K] = {SB} * {B}; y[M, N] +=! u[M, K] * v[N, K]",
    "divided": f"r[M, J] = 1 / sa[M, J]; y[M, N] +=! {A} / r[M, K // 128] * {B} * {SB}",
}


def shapes(m, n, k, dtype="float8_e4m3fn"):
    rows, blocks = -(-n // 128), -(-k // 128)
    return {"a": (dtype, (m, k)), "b": (dtype, (n, k)), "sa": (m, blocks), "sb": (rows, blocks)}


def operands(m, n, k, dtype=E4M3):
    """Scales differ by many powers of two, so that a wrong one cannot hide."""
    rng, sizes = np.random.default_rng(k), shapes(m, n, k)
    values = {name: rng.integers(-128, 128, sizes[name][1]).astype(dtype) for name in "ab"}
    scales = {name: 2 ** rng.uniform(-8, 8, sizes[name]) for name in ("sa", "sb")}
    return values | {name: each.astype(np.float32) for name, each in scales.items()}


def assert_right(got, a, b, sa, sb):
    n, k = b.shape
    left = a.astype(float) * sa.repeat(128, 1)[:, :k]
    right = b.astype(float) * sb.repeat(128, 0).repeat(128, 1)[:n, :k]
    exact, size = left @ right.T, abs(left) @ abs(right).T
    assert (np.isnan(got) == np.isnan(exact)).all()
    # A float8 unit keeps about 14 bits of a short sum.
    assert np.nanmax(abs(got - exact) / size) < (2**-11 if a.dtype == E4M3 else 2**-21)


@pytest.mark.parametrize("depth", [2048, 2000])
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_reaches_the_float8_unit(name, depth):
    compiler = compiler_for(SPELLINGS[name], **shapes(1024, 1024, depth))
    (launch,) = launches(compiler)
    assert "k32.f32.e4m3.e4m3" in launch.text


@pytest.mark.parametrize(
    ("dtype", "total", "instruction"),
    [("float8_e4m3fn", "float32", "f32.e4m3.e4m3"), ("int8", "int32", "s32.s8.s8")],
)
def test_blocks_that_are_summed_by_a_statement_of_their_own_are_not_stored(
    dtype, total, instruction
):
    (launch,) = launches(compiler_for(BY_BLOCKS.format(total, 16), **shapes(999, 576, 2048, dtype)))
    assert instruction in launch.text


@pytest.mark.parametrize(
    ("text", "sizes", "dtype"),
    [
        (SPELLINGS["in order"], (40, 256, 384), E4M3),
        (SPELLINGS["divided"], (33, 150, 300), E4M3),
        (SPELLINGS["operands first"], (33, 150, 256), np.int8),
        (BY_BLOCKS.format("int32", 3), (20, 256, 384), np.int8),
    ],
)
def test_results(target, text, sizes, dtype):
    arrays = operands(*sizes, dtype)
    arrays["sa"][3, 1] = np.nan
    assert_right(target.call(target.op(text), **arrays), **arrays)


def test_a_split_with_copied_operands(target):
    arrays = operands(20, 40, 640)
    text = SPELLINGS["in order"].replace(A, "(-a[M, K].cast(float32)).cast(float8_e4m3fn)")
    text = text.replace("e4m3fn)", "e4m3fn).cast(float32)")
    assert_right(-run(target, text, arrays, split=2, staged=("depth", "depth")), **arrays)


@pytest.mark.parametrize(
    "term",
    [
        f"({A} * {SA}).cast(bfloat16) * ({B} * {SB}).cast(bfloat16)",
        f"({A} * {SA} * {B} * {SB}).when(K < 128, 0)",
    ],
    ids=["rounded with its scale", "a guard hides a block's scale"],
)
def test_scales_stay_with_their_operands(term):
    (group,) = compiler_for(f"y[M, N] +=! {term}", **shapes(64, 256, 512)).plan("full").groups
    assert not contraction(group).scales


def test_a_depth_across_blocks_is_refused(target):
    with pytest.raises(es.ProgramError, match="blocks that have different scales"):
        run(target, SPELLINGS["in order"], operands(20, 40, 256), depth=(0, 1))


def test_run_time_sizes(target):
    op = target.op(SPELLINGS["in order"], dynamic=True)
    for sizes in [(24, 144, 400), (40, 272, 256)]:
        arrays = operands(*sizes)
        assert_right(target.call(op, **arrays), **arrays)
    large = es.op(SPELLINGS["in order"], target="cuda:sm_90", dynamic=True)
    assert "wgmma_fp8" in large.explain(operands(1024, 1280, 2048))
