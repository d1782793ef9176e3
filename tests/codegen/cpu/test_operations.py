"""Every operation and conversion, against NumPy, in vectors and as scalars."""

import math

import numpy as np
import pytest

from einsmith.ir.build import apply, cast
from einsmith.ir.dtypes import BOOL, FLOAT32, DType
from einsmith.ir.expr import Apply, Axis
from einsmith.ir.operations import BINARY_MATH, UNARY_MATH
from einsmith.lower.tile import Loop, Store, TileDim
from tests.codegen.cpu.harness import HOST, each_device, kernel, load, run, tensor

NARROW = [dtype for dtype in DType if dtype.is_narrow_float]
INTEGERS = [dtype for dtype in DType if dtype.is_integer]
RNG = np.random.default_rng(0)


def evaluate(build, inputs, device=HOST):
    """`build` gives expressions by name. Scalar code must give the vector code's bits."""
    size = len(inputs[0])
    arrays = {f"in{place}": array for place, array in enumerate(inputs)}
    sources = [tensor(name, array) for name, array in arrays.items()]
    dim, index = TileDim("i", size), Axis("i", size)
    stores = {dim: [], index: []}
    for at, made in stores.items():
        values = build(*(load(source, at) for source in sources))
        for name, value in values.items():
            key = f"{name} {at is dim}"
            arrays[key] = np.zeros(size, value.dtype.numpy)
            made.append(Store(tensor(key, arrays[key]), (at,), value, (dim,) * (at is dim)))
    run(kernel(*stores[dim], Loop(index, 0, size, tuple(stores[index]))), arrays, device)
    for name in values:
        assert_same(arrays[f"{name} True"], arrays[f"{name} False"], name)
    return {name: arrays[f"{name} True"] for name in values}


def assert_same(actual, expected, name):
    with np.errstate(all="ignore"):
        both_nan = (actual != actual) & (expected != expected)
    bits = f"u{actual.itemsize}"
    wrong = (actual.view(bits) != expected.astype(actual.dtype).view(bits)) & ~both_nan
    assert not wrong.any(), (
        name,
        np.flatnonzero(wrong)[:5],
        actual[wrong][:5],
        expected[wrong][:5],
    )


def floats(dtype, count=20000):
    info = np.finfo(dtype)
    special = [0, np.inf, np.nan, 1, 0.5, 1.5, 2.5, 88.7, 88.8, 103, 709.7, 745, info.max]
    special += [info.tiny, info.smallest_subnormal, math.pi, math.pi / 2]
    spread = RNG.standard_normal(count) * 10 ** RNG.uniform(-3, 2.2, count)
    bits = RNG.integers(0, 256, count // 4 * info.bits // 8, np.uint8).view(dtype)
    return np.concatenate(
        [np.array(special, dtype), -np.array(special, dtype), spread.astype(dtype), bits]
    )


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(2)
@each_device
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math_functions_are_good_to_a_few_ulp(dtype, device):
    x = floats(dtype)
    y = RNG.permutation(x)
    references = {
        "rsqrt": lambda a: 1 / np.sqrt(a),
        "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
        "erf": np.vectorize(math.erf),
        "erfc": np.vectorize(math.erfc),
        "round": np.rint,
        "div": np.divide,
        "pow": np.power,
    }
    references |= {name: getattr(np, f"arc{name[1:]}") for name in UNARY_MATH if name[0] == "a"}
    references["atan2"] = np.arctan2
    binary = BINARY_MATH | {"pow"}
    results = evaluate(
        lambda a, b: {
            n: apply(n, a, b) if n in binary else apply(n, a) for n in UNARY_MATH | binary
        },
        [x, y],
        device,
    )
    for name, actual in results.items():
        with np.errstate(all="ignore"):
            operands = [each.astype(np.longdouble) for each in (x, y)[: 1 + (name in binary)]]
            exact = (references.get(name) or getattr(np, name))(*operands)
            rounded = exact.astype(dtype)
            finite = np.isfinite(rounded)
            assert_same(actual[~finite], rounded[~finite], name)
            ulps = abs(actual - exact) / np.spacing(abs(rounded))
        assert ulps[finite].max() <= 3, (name, x[finite][ulps[finite].argmax()])


@each_device
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_arithmetic_is_exact(dtype, device):
    values = np.array([np.nan, np.inf, -np.inf, 0, 1, -1, 0.3, -7.5, 2, 1e30, 6], dtype)
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    peers = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum}
    peers |= {"min": np.minimum, "floordiv": np.floor_divide, "mod": np.mod, "lt": np.less}
    peers |= {"le": np.less_equal, "eq": np.equal, "ne": np.not_equal}
    results = evaluate(
        lambda a, b: (
            {name: apply(name, a, b) for name in peers}
            | {"abs": apply("abs", a), "neg": apply("neg", a)}
        ),
        [x, y],
        device,
    )
    with np.errstate(all="ignore"):
        expected = {name: peer(x, y) for name, peer in peers.items()} | {"abs": abs(x), "neg": -x}
    for name, actual in results.items():
        assert_same(actual, expected[name], name)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_never_trap(dtype):
    least, most = dtype.limits
    edges = [least, least + 1, -7, -2, -1, 0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, 100, most]
    pairs = [(a, b) for a in edges for b in edges if min(a, b) >= least]
    x, y = (np.array(column, dtype.numpy) for column in zip(*pairs, strict=True))
    peers = {
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "mul": lambda a, b: a * b,
        "max": max,
        "min": min,
        "floordiv": lambda a, b: a // b if b else 0,
        "mod": lambda a, b: a % b if b else 0,
        "pow": lambda a, b: pow(a, b, 2**64) if b >= 0 else a ** (b % 2) * (abs(a) == 1),
        "shl": lambda a, b: a << b if 0 <= b < dtype.bits else 0,
        "shr": lambda a, b: a >> (b if 0 <= b < dtype.bits else dtype.bits),
        "xor": lambda a, b: a ^ b,
        "lt": lambda a, b: a < b,
        "neg": lambda a, b: -a,
        "abs": lambda a, b: abs(a),
        "not": lambda a, b: ~a,
    }
    unary = ("neg", "abs", "not")
    results = evaluate(
        lambda a, b: {n: apply(n, a) if n in unary else apply(n, a, b) for n in peers}, [x, y]
    )
    for name, actual in results.items():
        expected = [(peers[name](a, b) - least) % 2**dtype.bits + least for a, b in pairs]
        assert actual.tolist() == expected, name


def test_nested_operations_keep_their_grouping():
    x, y = RNG.integers(-9, 9, (2, 37))

    def build(a, b):
        low, high = apply("xor", a, b), apply("or", a, b)
        both = apply("and", apply("lt", low, 3), apply("le", 0, high))
        real = cast(low, FLOAT32), cast(high, FLOAT32)
        gap = apply("sub", apply("neg", real[0]), apply("sub", *real))
        return {
            "not": apply("not", both),
            "flip": apply("not", apply("and", low, high)),
            "neg": apply("neg", gap),
        }

    low, high, results = x ^ y, x | y, evaluate(build, [x, y])
    assert (results["not"] == ~((low < 3) & (high >= 0))).all()
    assert (results["flip"] == ~(low & high)).all()
    assert (results["neg"] == 2 * low - high).all()


def test_logic():
    x, y = RNG.random((2, 37)) < 0.5
    peers = {"and": x & y, "or": x | y, "xor": x ^ y, "lt": x < y, "le": x <= y, "eq": x == y}
    results = evaluate(
        lambda a, b: {n: apply(n, a, b) for n in peers} | {"not": apply("not", a)}, [x, y]
    )
    for name, expected in (peers | {"not": ~x}).items():
        assert (results[name] == expected).all(), name


@pytest.mark.sampled(2)
@each_device
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrow_floats_convert_exactly(dtype, device):
    codes = np.arange(2**dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)
    with np.errstate(all="ignore"):
        every = codes.astype(np.float32)
        ordered = np.unique(every[np.isfinite(every)]).astype(np.float64)
        ties = ((ordered[1:] + ordered[:-1]) / 2).astype(np.float32)
        x = np.concatenate([every, ties, np.nextafter(ties, np.inf), floats(np.float32)])
        expected = x.astype(dtype.numpy)
    decoded = evaluate(lambda a: {"y": cast(a, FLOAT32)}, [codes], device)["y"]
    assert_same(decoded, every, "decode")
    assert_same(evaluate(lambda a: {"y": cast(a, dtype)}, [x], device)["y"], expected, "encode")


def test_float64_is_rounded_once():
    x = np.array([1 + 2**-11 + 2**-40, 1 + 2**-11, 1 + 3 * 2**-11 - 2**-40, 1e300, -1e-300])
    result = evaluate(lambda a: {"y": cast(a, DType.FLOAT16)}, [x])["y"]
    assert result.tolist() == [1 + 2**-10, 1, 1 + 2**-10, np.inf, -0.0]


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize(
    "source",
    [
        BOOL,
        DType.INT8,
        DType.UINT16,
        DType.UINT32,
        DType.INT64,
        DType.BFLOAT16,
        FLOAT32,
        DType.FLOAT64,
    ],
    ids=str,
)
def test_casts(source):
    x = RNG.uniform(0, 120, 43)
    x = np.where(x < 20, 0, x).astype(source.numpy)
    results = evaluate(lambda a: {dtype.label: cast(a, dtype) for dtype in DType}, [x])
    for name, actual in results.items():
        assert_same(actual, x.astype(np.float64).astype(actual.dtype), name)


def test_bitcast():
    x = floats(np.float32, 40)
    result = evaluate(lambda a: {"y": Apply("bitcast", (a,), DType.INT32)}, [x])["y"]
    assert (result == x.view(np.int32)).all()
