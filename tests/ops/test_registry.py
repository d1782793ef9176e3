"""The operator library with no PyTorch: by name, with its defaults, against NumPy and SciPy."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import signal, special

import einsmith as es
from einsmith.ir.dtypes import DTYPES, FLOAT64, INT32
from einsmith.ir.expr import Tensor
from einsmith.ops.array import Declined
from einsmith.ops.builder import Builder
from einsmith.ops.generators import SeededGenerator
from einsmith.ops.registry import lookup
from einsmith.reference.evaluator import evaluate

X = np.random.default_rng(0).normal(size=(4, 6))
IMAGE, FILTER = X[None, None], X[None, None, :2, :3]


def run(name, *args, b=None, **kwargs):
    """The first result, by the reference evaluator."""
    b, values = b or Builder("cpu"), {}

    def symbolic(value):
        if not isinstance(value, np.ndarray):
            return value
        array = b.input(Tensor.dense("x", DTYPES[value.dtype.name], value.shape))
        values[array.tensor.name] = value
        return array

    result = lookup(name).lower(b, [*map(symbolic, args)], kwargs)
    result = result[0] if isinstance(result, tuple) else result
    tensor = Tensor.dense(b.name("y"), result.dtype, result.shape)
    values |= {name: supply() for name, supply in b.suppliers.items()}
    return evaluate(b.finish({tensor: result}), values)[tensor.name].astype(result.dtype.numpy)


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("addmm", (X[:, 0], X, X.T), X @ X.T + X[:, 0]),
        ("add.Tensor", (X, 2), X + 2),
        ("leaky_relu", (X,), np.maximum(X, X / 100)),
        ("softplus", (X,), np.logaddexp(X, 0)),
        ("argmax", (X,), X.argmax()),
        ("topk", (X, 2), -np.sort(-X)[:, :2]),
        ("_softmax", (X, 1), special.softmax(X, 1)),
        ("native_layer_norm", (X, [6]), ((X.T - X.mean(1)) / np.sqrt(X.var(1) + 1e-5)).T),
        ("convolution", (IMAGE, FILTER), signal.correlate(IMAGE, FILTER, "valid")),
        ("max_pool2d_with_indices", (X[None], [2]), X.reshape(1, 2, 2, 3, 2).max((2, 4))),
        ("avg_pool2d", (X[None], [2]), X.reshape(1, 2, 2, 3, 2).mean((2, 4))),
        ("upsample_nearest2d", (IMAGE, [8, 12]), IMAGE.repeat(2, 2).repeat(2, 3)),
        ("huber_loss", (X, X[::-1]), special.huber(1, X - X[::-1]).mean()),
    ],
)
def test_an_operator_has_its_defaults(name, args, expected):
    np.testing.assert_allclose(run(name, *args), expected, rtol=1e-12, strict=True)


def test_a_depthwise_convolution_filters_each_channel_alone():
    images, filters = np.stack([X, X**2])[None], np.stack([FILTER[0], -FILTER[0]])
    expected = [signal.correlate(x, f[0], "valid") for x, f in zip(images[0], filters, strict=True)]
    ours = run("_conv_depthwise2d", images, filters, [2, 3], None, [1, 1], [0, 0], [1, 1])
    np.testing.assert_allclose(ours[0], expected, rtol=1e-12)


@pytest.mark.parametrize("limits", [(0, 7), (0, 0)])
def test_a_gpu_counts_integers_in_a_histogram(limits):
    x = np.random.default_rng(0).integers(-3, 12, 200, np.int32)
    expected, _ = np.histogram(x, 8, limits if any(limits) else None)
    np.testing.assert_array_equal(run("histc", x, 8, *limits, b=Builder("cuda")), expected)


def test_the_builder_gives_the_default_float_type():
    b, whole = Builder("cpu"), np.arange(4)
    b.default_float = FLOAT64
    assert run("div.Tensor", whole, 3).dtype == np.float32
    np.testing.assert_array_equal(run("div.Tensor", whole, 3, b=b), whole / 3, strict=True)
    assert run("ones", [2], dtype=INT32).dtype == np.int32


def test_a_generator_repeats_its_draws_and_advances():
    def draws(seed):
        generator = SeededGenerator(seed)
        return [run("rand", [2000], generator=generator) for _ in range(2)]

    first, second = draws(1)
    np.testing.assert_array_equal([first, second], draws(1))
    assert abs(first.mean() - 0.5) < 0.03 and abs(np.corrcoef(first, second)[0, 1]) < 0.1
    assert not np.array_equal(run("rand", [8]), run("rand", [8]))


def test_names_and_refusals():
    assert (lookup("add.Tensor").name, lookup("add.Tensor").is_elementwise) == ("add", True)
    assert not lookup("addmm").is_elementwise
    with pytest.raises(es.ProgramError, match=r"did you mean 'add\.Tensor'"):
        lookup("add")
    with pytest.raises(Declined):
        run("bitwise_and.Tensor", X, X)


def test_loading_every_operator_imports_no_pytorch():
    load = "import sys, einsmith.ops.registry as r; r.operators(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", load], check=True)
