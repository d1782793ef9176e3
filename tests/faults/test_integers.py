"""No index, number or sum wraps round an integer type that it merely stands beside."""

import numpy as np
import pytest

import einsmith as es

BYTES = np.uint8([10, 100, 250])
ONES = np.float32([1, 1, 1])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y[C] = table[C * 256 + x[C]]", [10, 356, 762]),
        ("y[C] = table[x[C] + x[C] + x[C]]", [30, 300, 750]),
        ("y[C] = table[x[C] << 1]", [20, 200, 500]),
        ("y[C] = table[x[C] - 20].pad(-1)", [-1, 80, 230]),
        ("y[C] = table[(x[C] * 3).cast('uint8') + 256]", [286, 300, 494]),
        ("j[C] = C * 256 + x[C]; y[C] = table[j[C]]", [10, 356, 762]),
    ],
)
def test_index_arithmetic_has_64_bits(target, text, expected):
    assert target.call(text, table=np.arange(768), x=BYTES).tolist() == expected


def test_a_scatter_s_index_has_64_bits(target):
    counts = target.call("h[a[I] * 4 + a[I]] +=. 1", h=np.zeros(1251, "int32"), a=BYTES)
    assert np.flatnonzero(counts).tolist() == [50, 500, 1250]


def test_an_index_that_would_wrap_into_range_is_an_error():
    with pytest.raises(IndexError):
        es.op("y[I] = table[ids[I] * 65536]")(np.arange(4), np.int32([65536]))


@pytest.mark.parametrize(
    ("value", "expected", "dtype"),
    [
        ("clamp(x[I], 0, 255)", [10, 100, 250], "uint8"),
        ("x[I] + I", [10, 101, 252], "uint8"),
        ("x[I] & ~3", [8, 100, 248], "uint8"),
        ("x[I] >> I", [10, 50, 62], "uint8"),
        ("clamp(x[I], 0, 256)", [10, 100, 250], "int64"),
        ("max(x[I], -1)", [10, 100, 250], "int64"),
        ("x[I] * -1", [-10, -100, -250], "int64"),
        ("x[I] % 300 + x[I] // 256", [10, 100, 250], "int64"),
        ("x[I] + I * 200", [10, 300, 650], "int64"),
        ("x[I] if I > 0 else 1000", [1000, 100, 250], "int64"),
        ("x[I + 1].pad(-1) where I in 3", [100, 250, -1], "int64"),
        ("x[I].cast('uint32') - 2 ** 40", [n - 2**40 for n in (10, 100, 250)], "int64"),
    ],
)
def test_a_number_that_the_type_cannot_hold_widens_the_result(target, value, expected, dtype):
    found = target.call(f"y[I] = {value}", BYTES)
    assert (found.tolist(), found.dtype) == (expected, dtype)


@pytest.mark.parametrize("dynamic", [None, True])
def test_an_axis_widens_once_it_outgrows_the_type(target, dynamic):
    op = target.op("y[] >=! I * mask[I]", dynamic=dynamic)
    for size in (100, 200, 256, 257, 1000, 50):
        assert target.call(op, np.ones(size, "uint8")) == size - 1


@pytest.mark.parametrize(
    ("value", "good", "bad"),
    [("min(x[I], k)", 255, 256), ("x[I] + k", 0, -1), ("max(x[I], I * k)", 127, 128)],
)
def test_a_scalar_that_the_type_cannot_hold_is_refused(target, value, good, bad):
    op = target.op(f"y[I] = {value}")
    assert target.call(op, BYTES, good).dtype == "uint8"
    with pytest.raises(es.ShapeError, match=rf"k = {bad}\b.* fit in uint8"):
        target.call(op, BYTES, bad)


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("x[I] =. 256 where I in 3", "uint8"),
        ("x[I % 3] >=. I where I in 1000", "int8"),
        ("y[I] = x[I] + 2 ** 63", "int64"),
        ("y[I] = max(x[I], -1)", "uint64"),
        ("y[I] = x[I] * 2 ** 64", "float32"),
        ("y[I] = x[I] * (2 ** 40 * 2 ** 40)", "float32"),
    ],
)
def test_a_number_that_nothing_holds_is_refused(text, dtype):
    with pytest.raises(es.ProgramError, match="fit in"):
        es.op(text)(np.ones(3, dtype))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("x[H] * 2 ** -(H + 1)", [0.5, 0.25, 0.125]),
        ("2 ** (1 - H) + 0 * x[H]", [2, 1, 0.5]),
        ("x[H] * 2 ** -k", [0.125] * 3),
        ("x[H] * (1 - 2 ** -k)", [0.875] * 3),
        ("x[H] * 10 ** k", [1000] * 3),
        ("x[H] * 2 ** -e[H]", [2, 0.25, 1]),
        ("x[H] * 2 ** e[H]", [0.5, 4, 1]),
        ("e[H] ** -1 + 0 * x[H]", [-1, 0.5, np.inf]),
        ("x[H] * 2 ** 63", [2.0**63] * 3),
        ("x[H] * (1 << 63)", [2.0**63] * 3),
    ],
)
def test_a_power_is_neither_truncated_nor_wrapped(target, value, expected):
    given = {"x": ONES} | ({"k": 3} if "k" in value else {})
    given |= {"e": np.int8([-1, 2, 0])} if "e[" in value else {}
    assert target.call(f"y[H] = {value}", **given).tolist() == expected


def test_a_power_beyond_64_bits_is_a_float(target):
    found = target.call("y[H] = x[H] * 2 ** (H * 50)", ONES)
    np.testing.assert_allclose(found, [1, 2.0**50, 2.0**100], rtol=1e-5)


@pytest.mark.parametrize("k", [-1, 63])
def test_an_exponent_that_gives_no_integer_is_refused(k):
    with pytest.raises(es.ShapeError, match="exponent"):
        es.op("y[I] = x[I] + 2 ** k")(np.int64([1]), k)


def test_a_negative_number_is_below_every_uint64(target):
    x = np.uint64([0, 5, 2**64 - 1])
    assert target.call("y[I] = x[I] > -1", x).all()
    assert not target.call("y[I] = x[I] == k or x[I] <= k", x, -1).any()
    assert target.call("y[I] = k >= x[I]", x=x, k=5).tolist() == [True, True, False]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32"])
def test_plain_folds_of_narrow_integers_have_64_bits(target, dtype):
    x = np.full(5, np.iinfo(dtype).max, dtype)
    total = target.call("y[] +=! x[I]", x)
    assert (total, total.dtype) == (5 * int(x[0]), "int64")
    assert target.call("y[] *=! x[I]", np.full(5, 100, dtype)) == 10**10
    running = target.call("y[I] +=! x[K].when(K <= I, 0) where I in 5", x)
    assert running.tolist() == x.cumsum(dtype="int64").tolist()


def test_a_long_sum_of_bytes():
    assert es.op("y[] +=! x[I]")(np.full(20_000_000, 255, "uint8")) == 5_100_000_000


def test_a_sum_of_products_keeps_32_bits(target):
    x = np.full(5, 100, "int8")
    total = target.call("y[] +=! x[I] * x[I]", x)
    assert (total, total.dtype) == (50_000, "int32")
