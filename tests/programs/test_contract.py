"""The rules of the language, through `es.op`, on each target and against NumPy or PyTorch."""

import ml_dtypes
import numpy as np
import pytest
import torch

import einsmith as es
from einsmith.ir.dtypes import DTYPES
from einsmith.language.functions import FUNCTIONS

pytestmark = pytest.mark.every_target

random = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return np.array(random.standard_normal(shape)).astype(dtype)


def same(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)


def close(got, wanted, tolerance=1e-5):
    assert got.shape == np.shape(wanted)
    np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=tolerance, atol=tolerance)


def each_of(target, values, *args, operator="=", left="I", **named):
    """One op with an output for each expression: a single build serves many checks."""
    names = [f"y{at}" for at in range(len(values))]
    operators = [operator] * len(values) if isinstance(operator, str) else operator
    lines = map("{}[{}] {} {}".format, names, [left] * len(names), operators, values)
    return target.call(target.op("\n".join(lines), outputs=names), *args, **named)


def test_indices_and_slices(target):
    x = normal(9)
    values = [
        "x[-0 + I]",
        "x[I * 2 + 1]",
        "x[x.shape[0] - 1 - I]",
        "x[I // 2]",
        "x[I + 1] - x[I * 1]",
    ]
    for got, wanted in zip(
        each_of(target, values, x), [x, x[1::2], x[::-1], x.repeat(2), np.diff(x)], strict=True
    ):
        same(got, wanted)


def test_a_window_needs_no_where(target):
    x, w = normal(40), normal(5)
    close(target.call("y[P] +=! x[P + R] * w[R]", x, w), np.correlate(x, w))


def test_a_stencil_over_a_range_leaves_row_and_column_0_alone(target):
    op = target.op("y[I, J] = x[I - 1, J] + x[I, J - 1] where I in range(1, n), J in range(1, n)")
    for n in (6, 19):
        x, out = normal(n, n), normal(n, n)
        wanted, fresh = out.copy(), np.zeros_like(out)
        wanted[1:, 1:] = fresh[1:, 1:] = x[:-1, 1:] + x[1:, :-1]
        same(target.call(op, x, n, out=out), wanted)
        same(target.call(op, x, n), fresh)


def test_ranges_in_reductions(target):
    x = -np.abs(normal(7, 8))
    values = ["x[I, K] where I in range(1, 7, 2), K in range(2, 8, 3)"] * 4
    got = each_of(target, values, x, operator=["+=!", "*=!", ">=!", "argmax=!"])
    part = x[1::2, 2::3]
    wanted = [part.sum(1), part.prod(1), part.max(1), part.argmax(1) * 3 + 2]
    for result, members in zip(got, wanted, strict=True):
        close(result[1::2], members)
        assert not result[::2].any()


def test_repeated_and_constant_indices_on_the_left(target):
    x = normal(5)
    same(target.call("y[I, 0, I] = x[I]", x), np.diag(x)[:, None])


def test_reductions(target):
    x = random.integers(-2, 3, (5, 37)).astype(np.int32)
    x[0], x[1] = 1, 0
    operators = ["+=!", "+=", "*=!", ">=!", "<=!", "&=!", "|=!", "argmax=!", "argmin=!"]
    wanted = [x.sum(1, np.int64)] * 2 + [x.prod(1, np.int64), x.max(1), x.min(1), x.all(1)]
    wanted += [x.any(1), x.argmax(1), x.argmin(1)]
    for pair in zip(each_of(target, ["x[I, K]"] * 9, x, operator=operators), wanted, strict=True):
        same(*pair)


def test_empty_reductions_give_their_identity(target):
    operators = ["+=!", "*=!", ">=!", "<=!", "&=!", "|=!"]
    got = each_of(target, ["x[I, K]"] * 6, normal(2, 0), operator=operators)
    assert [each[1].item() for each in got] == [0, 1, -np.inf, np.inf, True, False]
    with pytest.raises(es.ShapeError, match="empty"):
        target.call("y[I] argmax=! x[I, K]", normal(2, 0))


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_tensors(target, shape):
    a, b = normal(*shape[:2]), normal(*shape[1:])
    same(target.call("c[M, N] +=! a[M, K] * b[K, N]", a, b), a @ b)


def test_an_output_is_written_though_its_reader_is_empty(target):
    op = target.op("t[I] +=! x[I, K]; y[I, K] = x[I, K] - t[I]", outputs=["t", "y"])
    total = target.put(np.ones(2, np.float32))
    op(target.put(normal(2, 0)), out=(total, None))
    assert target.get(total).tolist() == [0, 0]


def test_softmax_of_a_product_whose_depth_equals_its_width(target):
    q, k, dp = (normal(*shape) / 4 for shape in ((16, 48), (48, 48), (16, 48)))
    text = """s[J, K] +=! q[J, L] * k[K, L]; top[J] >=! s[J, K]; z[J] +=! exp(s[J, K] - top[J])
        y[J, K] = exp(s[J, K] - top[J]) / z[J] * dp[J, K]"""
    close(target.call(text, q, k, dp), torch.from_numpy(q @ k.T).softmax(1).numpy() * dp)


def test_a_second_product_over_a_range_of_columns(target):
    a, b, c = normal(70, 16), normal(96, 16), normal(96, 24)
    text = """h[I, J] +=! a[I, K] * b[J, K]
        y[I, N] +=! h[I, J] * c[J, N] where N in range(2, 24)"""
    close(target.call(text, a, b, c), a @ b.T @ c * (np.arange(24) >= 2), 1e-4)


def test_tensors_of_rank_0(target):
    x, s = normal(11), normal()
    close(target.call("t[] +=! x[I] * s[]; y[] = t[] + s[]", x, s), x.sum() * s + s)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_nan_at_each_place_in_a_maximum(target, dtype):
    x = normal(70, 70, dtype=dtype)
    np.fill_diagonal(x, np.nan)
    values = ["x[I, K]", "x[K, I]"] * 3
    operators = [">=!", ">=!", "<=!", "<=!", "argmax=!", "argmin=!"]
    *extremes, first, second = each_of(target, values, x, operator=operators)
    assert np.isnan(extremes).all()
    same(first, np.arange(70))
    same(second, np.arange(70))
    a, b = np.array([[np.nan, 1, np.inf], [1, np.nan, -np.inf]], dtype)
    larger, smaller = each_of(target, ["max(a[I], b[I])", "min(a[I], b[I])"], a, b)
    same(larger, np.maximum(a, b))
    same(smaller, np.minimum(a, b))


def test_narrow_floats_compute_in_float32(target):
    x = normal(100, dtype=np.float16)
    got = target.call("y[I] = tanh(x[I])", x)
    assert got.dtype == np.float16
    close(got, np.tanh(x.astype(np.float64)), 1e-3)
    same(target.call("y[] +=! x[I]", np.ones(4096, np.float16)), np.array(4096, np.float16))
    big = np.float16([300, 60000])
    same(target.call("y[I] = x[I] * x[I] / x[I]", big), big)


def test_a_maximum_is_one_of_its_operands(target):
    a, b = normal(20, 33, dtype=ml_dtypes.bfloat16), normal(33, 50, dtype=ml_dtypes.bfloat16)
    text = "p[I, J] +=! a[I, K] * b[K, J]; top[I] >=! p[I, J]; y[I] |=! p[I, J] == top[I]"
    assert target.call(text, a, b).all()


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.float32])
def test_division_floors(target, dtype):
    pairs = [(a, b) for a in (-7, -6, 0, 7, -128) for b in (-3, -1, 0, 2)]
    a, b = np.array(pairs, dtype).T.copy()
    values = ["a[I] // b[I]", "a[I] % b[I]", "a[I] // -3", "a[I] % 4", "a[I] / b[I]"]
    with np.errstate(all="ignore"):
        wanted = [a // b, a % b, a // -3, a % 4, a.astype(np.float32) / b.astype(np.float32)]
    *floored, quotient = each_of(target, values, a, b)
    for pair in zip(floored, wanted, strict=False):
        same(*pair)
    close(quotient, wanted[-1], 1e-6)


def test_division_of_axes_floors(target):
    at = np.arange(12)
    values = [f"{each} where I in 12" for each in ("(I - 7) // 3", "(I - 7) % 3", "5 % (I - 7)")]
    with np.errstate(all="ignore"):
        wanted = [(at - 7) // 3, (at - 7) % 3, 5 % (at - 7)]
    for pair in zip(each_of(target, values), wanted, strict=True):
        same(*pair)


def test_the_least_integer_over_minus_one_never_traps(target):
    a, b = np.int32([-(2**31)]), np.int32([-1])
    assert [y.item() for y in each_of(target, ["a[I] // b[I]", "a[I] % b[I]"], a, b)] == [a[0], 0]


def test_bits_and_logic(target):
    a, b = random.integers(-50, 50, (2, 30)).astype(np.int16)
    cases = {
        "a[I] & b[I] | ~a[I] ^ 5": a & b | ~a ^ 5,
        "a[I] << 9 >> (b[I] & 7)": a << 9 >> (b & 7),
        "-9 < a[I] <= b[I]": (a > -9) & (a <= b),
        "not a[I] > 0 and b[I] or a[I] == 3": (a <= 0) & (b != 0) | (a == 3),
        "a[I] if a[I] > b[I] else 7": np.where(a > b, a, 7),
        "a[I].when([a[I] > 0, b[I] > 0], b[I])": np.where((a > 0) & (b > 0), a, b),
        "a[I] ** 3 + a[I].call(`max`, [b[I], 4])": a**3 + np.maximum(np.maximum(a, b), 4),
        "fmod(a[I], b[I] | 1)": np.fmod(a, b | 1),
    }
    for pair in zip(each_of(target, list(cases), a, b), cases.values(), strict=True):
        same(*pair)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_function_against_pytorch(target, dtype):
    specials = [0.0, -0.0, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan, 1e-20, 30, -30]
    a, b, c = (np.array([*random.permutation(specials), *normal(52) * 2], dtype) for _ in "abc")
    names = sorted(set(FUNCTIONS) - {"normcdf", "gelu", "gelu_tanh", "silu", "softplus"})
    counts = [FUNCTIONS[name].arity or 2 for name in names]
    values = [
        f"{n}({', '.join(f'{x}[I]' for x in 'abc'[:k])})"
        for n, k in zip(names, counts, strict=True)
    ]
    *got, normcdf = each_of(target, [*values, "normcdf(a[I])"], a=a, b=b, c=c)
    wide = [torch.from_numpy(x).double() for x in (a, b, c)]
    limits = {"rtol": 8 * np.finfo(dtype).eps, "atol": np.finfo(dtype).tiny}
    for name, count, result in zip(names, counts, got, strict=True):
        wanted = getattr(torch, name)(*wide[:count]).to(torch.from_numpy(result).dtype).numpy()
        np.testing.assert_allclose(result, wanted, err_msg=name, **limits)
    close(normcdf, torch.special.ndtr(wide[0]).numpy(), 4 * np.finfo(dtype).eps)


def test_casts_round_and_truncate(target):
    x = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 2049, 2051, -2.75, 2.75, 0, 0.3])
    cases = {
        "x[I].cast('bfloat16').cast('float32')": x.astype(ml_dtypes.bfloat16).astype(np.float32),
        'x[I].cast("float16").cast(x.dtype)': x.astype(np.float16).astype(np.float32),
        "x[I].cast(`int32`)": x.astype(np.int32),
        "x[I].cast(bool)": x != 0,
        "x[I] * 0 + const(0.1, float16)": np.full(8, np.float16(0.1), np.float32),
    }
    for pair in zip(each_of(target, list(cases), x), cases.values(), strict=True):
        same(*pair)


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("label", list(DTYPES))
def test_every_type_is_read_written_and_summed(target, label):
    x = random.integers(0, 2 if label == "bool" else 8, (3, 300)).astype(DTYPES[label].numpy)
    op = target.op("y[K, I] = x[I, K]; total[I] +=! x[I, K]", outputs=["y", "total"])
    y, total = target.call(op, x)
    assert y.dtype == x.dtype and y.tobytes() == x.T.tobytes()
    same(total, x.astype(np.float64).sum(1).astype(total.dtype))


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    ("dtype", "wide"), [(np.int8, np.int32), (np.uint8, np.uint32), (np.bool_, np.int64)]
)
def test_narrow_products_do_not_wrap(target, dtype, wide):
    a, b = (random.integers(-128, 128, shape).astype(dtype) for shape in ((20, 70), (70, 33)))
    same(target.call("c[M, N] +=! a[M, K] * b[K, N]", a, b), a.astype(wide) @ b.astype(wide))


def test_float32_stays_float32(target):
    a = np.full((64, 64), 1 + 2**-20, np.float32)
    same(target.call("c[M, N] +=! a[M, K] * b[K, N]", a, np.eye(64, dtype=np.float32)), a)


def test_scalars_are_passed_at_run_time(target):
    op, x = target.op("y[I] = x[I] * s + (I if flag else n)"), normal(5, dtype=np.float64)
    for s, flag, n in ((0.1, True, 2), (-3.3, False, 2**40)):
        close(target.call(op, x, s, flag, n), x * s + (np.arange(5) if flag else n), 1e-15)


def test_conditions_guard_reads(target):
    x, ids = normal(6), np.array([0, 2**40, -1, 5, 3, 6])
    inside = (ids >= 0) & (ids < 6)
    taken = np.where(inside, x[ids * inside], np.float32(-1))
    cases = {
        "x[ids[I]].pad(-1)": taken,
        "x[ids[I]] if 0 <= ids[I] < 6 else -1": taken,
        "ids[I] >= 0 and ids[I] < 6 and x[ids[I]] != -1": inside,
        "x[ids[I + 3]].pad(-1).when(I < 3, -1) where I in 6": np.float32([*taken[3:], -1, -1, -1]),
        "x[I] if I < 6 else x[I - 6] where I in 12": np.tile(x, 2),
    }
    for pair in zip(each_of(target, list(cases), x, ids), cases.values(), strict=True):
        same(*pair)


@pytest.mark.parametrize("bad", [4, -1, 2**40])
def test_an_index_from_data_is_checked(target, bad):
    ids = np.array([1, bad, 2])
    with pytest.raises(IndexError, match="x"):
        target.call("y[I] = x[ids[I]]", normal(4), ids)
    memory = target.put(np.zeros(12, np.float32))
    with pytest.raises(IndexError, match="dst"):
        target.call("dst[ids[I]] +=. 1", memory[4:8], ids)
    assert not np.delete(target.get(memory), [5, 6]).any()


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.int8])
def test_scatters_with_duplicates(target, dtype):
    ids = random.permutation(40) % 5
    src, dst = (random.integers(-3, 4, shape).astype(dtype) for shape in ((40, 9), (6, 9)))
    for operator, ufunc in (("+=.", np.add), (">=.", np.maximum), ("<=.", np.minimum)):
        wanted, target_array = dst.copy(), target.put(dst.copy())
        ufunc.at(wanted, ids, src)
        same(target.call(f"dst[ids[I], J] {operator} src[I, J]", target_array, ids, src), wanted)
        same(target.get(target_array), wanted)
    got = target.call("dst[ids[I], J] =. src[I, J]", dst.copy(), ids, src)
    assert all((got[row] == src[ids == row]).any(0).all() for row in range(5))
    same(got[5], dst[5])


def test_a_scatter_reads_the_values_from_before_it(target):
    x = normal(300)
    same(target.call("x[299 - I] =. x[I]", x.copy()), x[::-1])


def test_a_scatter_runs_even_when_it_is_not_the_result(target):
    counts, ids = target.put(np.zeros(3, np.int64)), np.array([2, 0, 2])
    assert target.call("counts[ids[I]] +=. 1; y[] +=! ids[I]", counts, ids) == 4
    assert target.get(counts).tolist() == [1, 0, 2]


def test_every_run_gives_the_same_bits(target):
    op = target.op("s[J] +=! x[I, J]; dst[ids[I], J] +=. x[I, J] * s[J]", deterministic=True)
    x, ids = normal(700, 3), random.integers(0, 4, 700)
    runs = [target.call(op, x, np.zeros((4, 3), np.float32), ids) for _ in range(3)]
    assert len({run.tobytes() for run in runs}) == 1


def test_views(target):
    base = normal(23, 40)
    a, b = base[1:20:2, 3:16], np.broadcast_to(base[::-1, 5][:13], (7, 13)).T
    close(target.call("c[M, N] +=! a[M, K] * b[K, N]", a, b), a @ b)


def test_names_are_only_names(target):
    text = "int[for_, tl] = float[tl, for_] * é + max[tl]; out[A, a] = int[A, a] + A - a"
    x, bias = normal(3, 2), normal(3)
    close(target.call(text, x, 2.0, bias), x.T * 2 + bias + np.arange(2)[:, None] - np.arange(3))


@pytest.mark.slow
def test_long_programs(target):
    x = random.integers(-9, 9, 520).astype(np.float32)
    terms = " + ".join(f"x[I + {k}]" for k in range(500))
    same(target.call(f"y[I] = {terms}", x), np.convolve(x, np.ones(500, np.float32), "valid"))
    same(target.call("y[I] = x[I]" + " / -1" * 240, x), x)
    chain = "\n".join(f"t{k + 1}[I] = max(t{k}[I], {k % 7}) + 1" for k in range(500))
    same(target.call(chain, x), np.maximum(x, 0) + 500)
