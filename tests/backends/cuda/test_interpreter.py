"""The interpreter against NumPy and exact arithmetic. The same kernels run on a GPU, which shows
that the two agree."""

import math
from dataclasses import replace
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from einsmith.errors import TargetError
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Tensor
from tests.backends.cuda.rig import described, kernel, on, tensor_of

both = on("interpreter", "gpu")


@pytest.fixture
def random():
    return np.random.default_rng(0)


def rows(rig, expressions, dtype, **arrays):
    """Each expression, over the arrays loaded as `a`, `b` and `c`."""
    size = len(next(iter(arrays.values())))
    lines = [f"i = tl.arange(0, {size})"]
    lines += [f"{short} = tl.load({name} + i)" for short, name in zip("abc", arrays, strict=False)]
    lines += [f"tl.store(out + {n * size} + i, {text})" for n, text in enumerate(expressions)]
    return rig.compute("\n".join(lines), out=np.zeros((len(expressions), size), dtype), **arrays)[
        "out"
    ]


@both
@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64, np.uint64])
def test_integers_wrap_and_keep_their_sign(rig, random, dtype):
    limits = np.iinfo(dtype)
    x, y = random.integers(limits.min, limits.max, (2, 64), dtype)
    y[::2] = y[::2] % 11
    y[y == 0] = 3
    quotient = lambda a, b: int(Fraction(a, b))  # noqa: E731
    cases = {
        "a + b": lambda a, b: a + b,
        "a * b - a": lambda a, b: a * b - a,
        "a // b": quotient,
        "a % b": lambda a, b: a - b * quotient(a, b),
        "a >> (b & 7)": lambda a, b: a >> (b & 7),
        "a << (b & 7)": lambda a, b: a << (b & 7),
        "~a ^ b": lambda a, b: ~a ^ b,
        "tl.maximum(a, b)": max,
        "tl.where(a < b, a, b)": min,
        "tl.abs(a)": lambda a, b: abs(a),
        "(a.to(tl.float64) > 0) & (b >= a)": lambda a, b: 0 < a <= b,
        "a.to(tl.uint8).to(tl.int64) + 1": lambda a, b: a % 256 + 1,
    }
    for (text, rule), found in zip(cases.items(), rows(rig, cases, dtype, x=x, y=y), strict=True):
        exact = [rule(a, b) % 2**limits.bits for a, b in zip(x.tolist(), y.tolist(), strict=True)]
        assert_array_equal(found, np.array(exact, np.uint64).astype(dtype), text)


@both
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_library_functions(rig, random, dtype):
    x, y = random.uniform(0.05, 0.95, (2, 32)).astype(dtype)
    names = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan sinh cosh tanh"
    cases = {f"libdevice.{name}(a)": getattr(math, name) for name in names.split()}
    cases |= {f"libdevice.{n}(a)": getattr(math, n) for n in ("asinh", "atanh", "erf", "erfc")}
    cases = {text: (lambda a, _, rule=rule: rule(a)) for text, rule in cases.items()}
    cases |= {f"libdevice.{n}(a, b)": getattr(math, n) for n in ("pow", "atan2", "hypot", "fmod")}
    cases |= {
        "libdevice.acosh(a * 64)": lambda a, b: math.acosh(a * 64),
        "libdevice.rsqrt(a)": lambda a, b: a**-0.5,
        "libdevice.sqrt_rn(a)": lambda a, b: a**0.5,
        "libdevice.div_rn(a, b)": lambda a, b: a / b,
        "libdevice.copysign(a, -b)": lambda a, b: -a,
        "libdevice.rint(tl.floor(a * 16) / 2)": lambda a, b: round(math.floor(a * 16) / 2),
        "libdevice.trunc(a * -16)": lambda a, b: math.trunc(a * -16),
        "libdevice.isnan(libdevice.log(a - b))": lambda a, b: a < b,
    }
    for (text, rule), found in zip(cases.items(), rows(rig, cases, dtype, x=x, y=y), strict=True):
        expected = list(map(rule, x.tolist(), y.tolist()))
        assert_allclose(found, expected, rtol=6 * np.finfo(dtype).eps, err_msg=text)


@both
def test_approximate_instructions(rig, random):
    x = random.uniform(0.1, 4, 32).astype(np.float32)
    x[0] = 1e-40
    flushed = np.where(x < 1e-38, 0, x).astype(np.float64)
    with np.errstate(divide="ignore"):
        cases = {
            "tanh.approx": np.tanh(x),
            "ex2.approx.ftz": 2**flushed,
            "rcp.approx.ftz": 1 / flushed,
            "rsqrt.approx.ftz": flushed**-0.5,
        }
    call = 'tl.inline_asm_elementwise("{}.f32 $0, $1;", "=f,f", [a], tl.float32, True, 1)'
    found = rows(rig, [call.format(name) for name in cases], np.float32, x=x)
    assert_allclose(found, list(cases.values()), rtol=2**-10, atol=1e-38)


@both
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_fma_is_fused(rig, random, dtype):
    x, y = random.standard_normal((2, 256)).astype(dtype)
    z = np.where(np.arange(256) % 2, -(x * y), random.standard_normal(256)).astype(dtype)
    fused, apart = rows(rig, ["tl.fma(a, b, c)", "a * b + c"], dtype, x=x, y=y, z=z)
    assert_array_equal(apart, x * y + z)
    for found, *operands in zip(fused, x, y, z, strict=True):
        a, b, c = (Fraction(float(value)) for value in operands)
        rivals = [found, *np.nextafter(found, np.array([-np.inf, np.inf], dtype))]
        assert found == min(rivals, key=lambda value: abs(Fraction(float(value)) - (a * b + c)))


@both
def test_narrow_floats_round_to_even_and_float8_saturates(rig, random):
    x = (random.standard_normal(256) * 10.0 ** random.integers(-6, 6, 256)).astype(np.float32)
    x[:8] = [np.inf, -np.inf, np.nan, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-4, 1e-40, 465]
    kinds = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
    if "float8_e4m3fn" in rig.driver.device.types:
        kinds |= {"float8e4nv": ml_dtypes.float8_e4m3fn, "float8e5": ml_dtypes.float8_e5m2}
    found = rows(rig, [f"a.to(tl.{name}).to(tl.float32)" for name in kinds], np.float32, x=x)
    for row, kind in zip(found, kinds.values(), strict=True):
        limit = float(ml_dtypes.finfo(kind).max) if np.dtype(kind).itemsize == 1 else np.inf
        with np.errstate(over="ignore"):
            assert_array_equal(
                row, x.clip(-limit, limit).astype(kind).astype(np.float32), str(kind)
            )


def test_constants_keep_their_bits(rig):
    x = np.ones(4, ml_dtypes.bfloat16)
    cases = {
        "a * tl.full((4,), 0.1, tl.bfloat16)": float(ml_dtypes.bfloat16(0.1)),
        'a.to(tl.float32) * float("-inf")': -np.inf,
        "a.to(tl.float64) * 0.1": 0.1,
        "a.to(tl.float32) * 1e-40": float(np.float32(1e-40)),
    }
    assert rows(rig, cases, np.float64, x=x)[:, 0].tolist() == list(cases.values())


@both
def test_reductions_and_scans_along_each_axis(rig, random):
    x = random.integers(-1, 3, (8, 16)).astype(np.float32)
    y = x.copy()
    y[2, 5] = np.nan
    body = """
    i, j = tl.arange(0, 8), tl.arange(0, 16)
    at = i[:, None] * 16 + j[None, :]
    a, b = tl.load(x + at), tl.load(y + at)
    tl.store(out + i, tl.reduce(b, 1, _max))
    tl.store(out + 16 + j, tl.sum(a + j[None, :], 0))
    tl.store(out + 32 + i, tl.argmax(a, 1))
    tl.store(out + 48, tl.sum(tl.full((8, 16), 2.0, tl.float32)))
    tl.store(scans + at, tl.associative_scan(b, 0, _max, reverse=True))
    tl.store(scans + 128 + at, tl.associative_scan((a, a + 1), 1, _affine)[1])
    """
    zeros = {"out": np.zeros((4, 16), np.float32), "scans": np.zeros((2, 8, 16), np.float32)}
    found = rig.compute(body, x=x, y=y, **zeros)
    assert_array_equal(found["out"][0, :8], y.max(1))
    assert_array_equal(found["out"][1], x.sum(0) + 8 * np.arange(16))
    assert_array_equal(found["out"][2, :8], x.argmax(1))
    assert found["out"][3, 0] == 256
    assert_array_equal(found["scans"][0], np.maximum.accumulate(y[::-1])[::-1])
    state = np.zeros(8)
    for column in range(16):
        state = state * x[:, column] + x[:, column] + 1
        assert_array_equal(found["scans"][1, :, column], state)


@both
def test_a_float32_dot_loses_bits_only_as_tf32(rig, random):
    x, y = random.uniform(1, 2, (2, 32, 32)).astype(np.float32)
    body = """
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    a, b = tl.load(x + at), tl.load(y + at)
    tl.store(out + at, tl.dot(a, b.T, input_precision="ieee"))
    tl.store(out + 1024 + at, tl.dot(a, b.T, input_precision="tf32"))
    """
    true, rough = rig.compute(body, x=x, y=y, out=np.zeros((2, 32, 32), np.float32))["out"]
    exact = x.astype(np.float64) @ y.T
    assert_allclose(true, exact, rtol=1e-6)
    assert 1e-5 < np.abs(rough / exact - 1).max() < 2e-3


@both
def test_atomics_meet_at_one_element(rig, random):
    ids = random.integers(0, 5, 128).astype(np.int32)
    x = random.integers(-9, 9, 128).astype(np.float32)
    body = """
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    at, value = tl.load(ids + i), tl.load(x + i)
    tl.atomic_add(out + at, value, mask=i < 100)
    tl.atomic_max(out + 5 + at, value)
    for turn in range(3):
        old = tl.atomic_add(counter, 0)  # a load could give each warp another value
        seen = tl.atomic_cas(counter, old, old * 3)
        while seen != old:
            old = seen
            seen = tl.atomic_cas(counter, old, old * 3)
    """
    out = np.full((2, 5), -20, np.float32)
    found = rig.compute(body, blocks=2, ids=ids, x=x, out=out, counter=np.ones(1, np.int32))
    np.add.at(out[0], ids[:100], x[:100])
    np.maximum.at(out[1], ids, x)
    assert_array_equal(found["out"], out)
    assert found["counter"].tolist() == [3**6]


def test_what_a_gpu_leaves_undefined_is_visibly_wrong(rig):
    x = np.arange(1, 5, dtype=np.int32)
    cases = ["a // (a - a * (a > 0))", "a << (a + 31)", "tl.load(x + i, mask=a < 0)"]
    assert (rows(rig, cases, np.int32, x=x) > 10**9).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tl.store(y + i, tl.load(x + i + 1))", "a read of bytes 4 to 68 of x, which has 64"),
        ("tl.store(y + i - 1, 1.0, mask=i < 9)", "a write to bytes -4 to 32 of y"),
        ("tl.store(x + i, 1.0)", "is not to be written"),
        ("tl.atomic_add(y + 16, 1.0)", "a write to bytes 64 to 68"),
        ("tl.store(y + tl.multiple_of(i // 2 * 2 + 1, 4), 1.0)", "divisibility is false"),
        ("tl.store(y + tl.max_contiguous(i ^ 1, 4), 1.0)", "contiguity is false"),
        ("tl.assume(tl.program_id(0) > 0)", "assumption is false"),
        ("tl.store(y + i, libdevice.j0(tl.load(x + i)))", "cannot run.*j0"),
    ],
)
def test_faults_are_caught(rig, line, message):
    arrays = dict.fromkeys("xy", np.zeros(16, np.float32))
    tensors = {name: tensor_of(name, array) for name, array in arrays.items()}
    with pytest.raises(TargetError, match=message):
        rig.run([kernel(f"i = tl.arange(0, 16)\n{line}", written=["y"], **tensors)], arrays)


GRID = Tensor.dense("x", DType.FLOAT32, (8, 8))


@pytest.mark.parametrize(
    ("descriptor", "corner", "message"),
    [
        (described(GRID, 4, 4), "0, 2", "start at a multiple of 16 bytes"),
        (described(GRID, 4, 4), "-1, 0", "stored cannot start"),
        (described(GRID, 512, 4), "0, 0", "at most 256"),
        (described(GRID, 4, 2), "0, 0", "rows of 16 bytes"),
        (replace(described(GRID, 4, 4), strides=(6, 1)), "0, 0", "strides that are multiples"),
        (replace(described(GRID, 4, 4), shape=(12, 8)), "6, 0", "a read of"),
    ],
)
def test_descriptors_keep_the_hardware_rules(rig, descriptor, corner, message):
    source = kernel(f"x.store([{corner}], x.load([{corner}]) + 1)", x=descriptor)
    with pytest.raises(TargetError, match=message):
        rig.run([source], {"x": np.zeros((8, 8), np.float32)})
