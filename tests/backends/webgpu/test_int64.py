"""64-bit integers in standard WGSL, where each is a pair of 32-bit words."""

import os
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einsmith as es
from einsmith.backends.webgpu.compile import WgslBuilder
from einsmith.backends.webgpu.detect import adapter_at, wgpu
from einsmith.conformance import check

pytestmark = pytest.mark.needs("webgpu")
both_signs = pytest.mark.parametrize("dtype", ["int64", "uint64"])

random = np.random.default_rng(0)

STANDARD = "webgpu:standard"


@cache
def plain_device():
    return adapter_at(0).request_device_sync(required_features=[])


@pytest.fixture(autouse=True)
def _validated(monkeypatch):
    """Each kernel must also pass the validator of a device that has no optional feature."""
    build = WgslBuilder.build

    def validated(self, source, device):
        plain_device().create_shader_module(code=source.text)
        return build(self, source, device)

    monkeypatch.setattr(WgslBuilder, "build", validated)


def run(text, *args, **options):
    return es.op(text, target=STANDARD, **options)(*args)


def agree(wanted, **arrays):
    """`wanted` maps each expression to its value."""
    names = [f"out{at}" for at in range(len(wanted))]
    text = "; ".join(f"{name}[I] = {term}" for name, term in zip(names, wanted, strict=True))
    found = es.op(text, outputs=names, target=STANDARD)(**arrays)
    for (term, exact), got in zip(wanted.items(), found, strict=True):
        assert_array_equal(got, exact, term, strict=True)


def edges(dtype):
    """The neighbours of the places where a 16-bit digit, a word or a sign changes."""
    near = [2**bits + step for bits in (0, 5, 6, 15, 16, 31, 32, 48, 63) for step in (-1, 0, 1)]
    return np.array([value % 2**64 for value in near + [-n for n in near]], np.uint64).astype(dtype)


def hard(dtype, count):
    """Of every length and sign, and often with 16-bit digits that make long division guess high."""
    usual = random.integers(0, 2**16, (count, 4), np.uint16)
    special = random.choice(np.uint16([0, 1, 0x7FFF, 0x8000, 0xFFFE, 0xFFFF]), (count, 4))
    bits = np.where(random.random((count, 4)) < 0.5, usual, special).view(np.uint64).ravel()
    bits >>= random.integers(0, 64, count, np.uint64) * (random.random(count) < 0.7)
    return np.where(random.random(count) < 0.25, -bits, bits).astype(dtype)


def pairs(dtype, count=50_000):
    """Every two edges, hard values, and multiples of hard values with their neighbours."""
    ends, (x, y, factor) = edges(dtype), hard(dtype, 3 * count).reshape(3, count)
    multiple = x // np.maximum(factor, 1) * factor + random.integers(-1, 2, count).astype(dtype)
    left = np.concatenate([np.repeat(ends, len(ends)), x, multiple])
    return left, np.concatenate([np.tile(ends, len(ends)), y, factor])


def test_the_validator_refuses_native_64_bit_integers():
    with pytest.raises(wgpu().GPUError, match="SHADER_INT64"):
        es.op("y[I] = x[I] + 1", target="webgpu:generic")(np.arange(3))


@pytest.mark.mostly_slow(2)
@both_signs
@np.errstate(all="ignore")
def test_arithmetic_wraps_and_floors(dtype):
    x, y = pairs(dtype)
    signs = {"+": x + y, "-": x - y, "*": x * y, "//": x // y, "%": x % y}
    agree({f"x[I] {sign} y[I]": value for sign, value in signs.items()}, x=x, y=y)
    others = {"-x[I]": -x, "abs(x[I])": abs(x), "x[I] ** (y[I] & 63)": x ** (y & 63)}
    agree(others | {"~x[I] ^ y[I] | 5": ~x ^ y | 5, "min(x[I], y[I])": np.minimum(x, y)}, x=x, y=y)
    by_constants = {"x[I] // 7": x // 7, "x[I] // 2 ** 40": x // 2**40, "x[I] % 256": x % 256}
    agree(by_constants | {"x[I] % 10 ** 12": x % 10**12}, x=x)


@pytest.mark.mostly_slow(2)
@both_signs
def test_shifts_and_comparisons(dtype):
    x, y = pairs(dtype)
    signs = {"<": x < y, "<=": x <= y, "==": x == y, "!=": x != y, "<<": x << y, ">>": x >> y}
    agree({f"x[I] {sign} y[I]": value for sign, value in signs.items()}, x=x, y=y)
    shifts = {"x[I] << (y[I] & 63)": x << (y & 63), "x[I] >> (y[I] & 63)": x >> (y & 63)}
    agree(shifts | {"x[I] << 32": x << 32, "x[I] >> 33": x >> 33}, x=x, y=y)


@both_signs
@np.errstate(all="ignore")
def test_conversions(dtype):
    # The ties of rounding to float32, and their neighbours.
    ties = (2 * random.integers(2**23, 2**24, 4000, np.uint64) + 1) << np.arange(
        4000, dtype="u8"
    ) % 40
    x = np.concatenate(
        [edges(dtype), hard(dtype, 9000), ties, ties + 1, ties - 1, -ties],
        dtype=dtype,
        casting="unsafe",
    )
    kinds = [
        "float32",
        "int32",
        "uint32",
        "int8",
        "bool",
        "int64" if dtype == "uint64" else "uint64",
    ]
    agree({f"x[I].cast({kind})": x.astype(kind) for kind in kinds}, x=x)
    real = np.concatenate([x, x / 2**20, [-0.0, -0.99, 1e-45]], dtype=np.float32)
    real = real[real < 2.0 ** (64 - (dtype == "int64"))]
    agree(
        {
            f"x[I].cast({dtype})": real.astype(dtype),
            f"(x[I] > 9).cast({dtype})": (real > 9).astype(dtype),
        },
        x=real,
    )
    narrow = {kind: x.astype(kind) for kind in ("int32", "uint32", "int8")}
    widened = {f"x_{kind}[I].cast({dtype})": each.astype(dtype) for kind, each in narrow.items()}
    agree(widened, **{f"x_{kind}": each for kind, each in narrow.items()})


@pytest.mark.mostly_slow(2)
@both_signs
def test_reductions_and_scans(dtype):
    x = hard(dtype, 3 * 700).reshape(3, 700)
    text = "s[I] +=! x[I, K]; p[I] *=! x[I, K] | 1; m[I] >=! x[I, K]; a[I] argmin=! x[I, K]"
    wanted = [x.sum(1), (x | 1).prod(1), x.max(1), x.argmin(1)]
    for pair in zip(run(text, x, outputs=["s", "p", "m", "a"]), wanted, strict=True):
        assert_array_equal(*pair, strict=True)
    assert_array_equal(run("y[I, J] +=! x[I, K].when([K <= J], 0) where J in 700", x), x.cumsum(1))


@both_signs
@pytest.mark.parametrize(("sign", "merge"), [("+", np.add), (">", np.maximum), ("<", np.minimum)])
def test_scatters_merge_both_words(dtype, sign, merge):
    ids, (x, y) = random.integers(0, 290, 2000), np.split(hard(dtype, 2300), [2000])
    y[:99] = x[:99] ^ 0x80000001  # equal high words, so that the low ones decide
    ids[:99] = np.arange(99)
    found = run(f"y[ids[I]] {sign}=. x[I]", y.copy(), ids, x)
    merge.at(y, ids, x)
    assert_array_equal(found, y)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_last_writer_wins(dynamic):
    ids, x, y = random.integers(0, 50, (20, 9)), hard("int64", 180).reshape(20, 9), np.arange(60)
    found = run("y[ids[I, J]] =. x[I, J]", y.copy(), ids, x, dynamic=dynamic)
    for place, value in zip(ids.flat, x.flat, strict=True):
        y[place] = value
    assert_array_equal(found, y)


@pytest.mark.parametrize("text", ["y[I] = x[ids[I]]", "x[ids[I]] +=. 1"])
def test_an_index_is_checked_in_all_its_bits(text):
    op, x = es.op(text, target=STANDARD), np.float32([1, 2, 3])
    for bad in (2**32, 2**32 + 1, -(2**32) + 1, -(2**63), 2**31, -1, 3):
        with pytest.raises(IndexError):
            op(x.copy(), np.array([0, bad]))
            es.synchronize()
    assert op(x, np.array([2, 0])).tolist() in ([3, 1], [2, 2, 4])


def test_python_ints_and_run_time_sizes():
    op = es.op("y[I] +=! x[I, J, K] * n + K", target=STANDARD, dynamic=True)
    for shape, n in (((3, 5, 70), -(2**40) - 3), ((9, 33, 2), 2**62 + 1)):
        x = random.integers(-99, 99, shape)
        assert_array_equal(op(x, n), (x * n + np.arange(shape[2])).sum((1, 2)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_offsets_stay_in_32_bits(dynamic):
    op = es.op("y[I, J] = x[ids[I], J]", target=STANDARD, dynamic=dynamic)
    x, ids = random.standard_normal((50, 33), np.float32), random.integers(0, 50, 7, np.int32)
    assert_array_equal(op(x, ids), x[ids])
    assert "es_pair_mul" not in op.source(x, ids).partition("\n}\n\nfn")[0]
    assert dynamic or "es_pair" not in op.source(x, ids)


def test_int32_values_are_compared_and_divided_as_int64_at_their_limits():
    x, y = (each.astype(np.int32) for each in pairs("int64", 999))
    a, b, wide_x, wide_y = "x[I].cast(int64)", "y[I].cast(int64)", *np.int64([x, y])
    with np.errstate(all="ignore"):
        wanted = {f"{a} // {b}": wide_x // wide_y, f"{a} % 7": wide_x % 7, f"{a} < {b}": x < y}
    agree(
        wanted
        | {f"{a} + 1 <= I": wide_x + 1 <= np.arange(len(x)), f"max({a}, 3)": np.maximum(wide_x, 3)},
        x=x,
        y=y,
    )


def test_sines_of_large_arguments():
    x = np.ldexp(random.standard_normal(4000), random.integers(0, 125, 4000)).astype(np.float32)
    assert_allclose(run("y[I] = sin(x[I])", x), np.sin(x.astype(np.float64)), rtol=6e-7)


def test_philox_gives_its_published_answer():
    """The digits of pi as counter and key, from Random123's kat_vectors."""
    words, keys = ["c[I, 0]", "c[I, 1]", "c[I, 2]", "c[I, 3]"], [0xA4093822, 0x299F31D0]
    lines = []
    for n in range(10):
        lines.append(f"p{n}[I] = ({words[0]}).cast(uint64) * {0xD2511F53}")
        lines.append(f"q{n}[I] = ({words[2]}).cast(uint64) * {0xCD9E8D57}")
        first = f"(q{n}[I] >> 32).cast(uint32) ^ {words[1]} ^ {keys[0]}"
        third = f"(p{n}[I] >> 32).cast(uint32) ^ {words[3]} ^ {keys[1]}"
        words = [first, f"q{n}[I].cast(uint32)", third, f"p{n}[I].cast(uint32)"]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    lines += (f"w{at}[I] = {word}" for at, word in enumerate(words))
    counter = np.uint32([[0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]] * 2)
    found = run("\n".join(lines), counter, outputs=["w0", "w1", "w2", "w3"])
    assert [word[1] for word in found] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_a_tensor_may_bear_the_name_of_a_function_that_the_pairs_call():
    x = np.array([2**50, -7])
    assert_array_equal(run("countLeadingZeros[I] = es_pair_add[I] // 3 + a[I]", x, x), x // 3 + x)


@pytest.mark.parametrize("name", ["int64-math", "scatters", "extremes", "scalars"])
def test_the_conformance_programs_agree_with_the_reference(name):
    assert check(name, STANDARD) == "passed"


@pytest.mark.slow
def test_a_device_opened_without_extensions_conforms():
    checks = ["profile", "gather", "faults"]
    done = subprocess.run(
        [sys.executable, "-m", "einsmith.conformance", "webgpu", *checks],
        env=os.environ | {"EINSMITH_WEBGPU_STANDARD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "standard WGSL" in done.stdout, done
