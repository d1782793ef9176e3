"""Models that are written on the graph builder, and so need no front end."""

import numpy as np

import einsmith as es
from einsmith.api.options import check_options
from einsmith.graph.source import Port

RANDOM = np.random.default_rng(0)
W1, W2, BIAS = (RANDOM.standard_normal(s).astype(np.float32) for s in [(24, 16), (24, 5), (24,)])


class Written:
    def __init__(self, build, inputs, outputs=("y",), defaults=None):
        self.inputs = tuple(Port(*each) for each in inputs)
        self.outputs = tuple(Port(name, "float32", None) for name in outputs)
        self.defaults, self._build, self.builds = defaults or {}, build, 0

    def build(self, b, inputs):
        self.builds += 1
        made = self._build(b, *inputs.values())
        return made if isinstance(made, tuple) else (made,)


def model_of(source, **given):
    options = dict.fromkeys(["target", "dynamic", "providers", "precision", "config"]) | given
    names = [port.name for port in source.inputs]
    return es.Model(source, check_options(names, deterministic=False, **options))


def perceptron():
    def build(b, x):
        scaled = b.call("mul.Tensor", b.constant(W1), 0.5)
        flat = b.reshape(x, (x.shape[0] * x.shape[1], 16))
        hidden = b.call("relu", b.call("addmm", b.constant(BIAS), flat, scaled.permuted([1, 0])))
        return b.reshape(b.call("mm", hidden, b.constant(W2)), (*x.shape[:2], 5))

    return Written(build, [("x", "float32", ("batch", "length", 16))])


def perceptron_in_numpy(x):
    return np.maximum(x.astype(np.float64) @ (W1.T * 0.5) + BIAS, 0) @ W2


def accumulator():
    """It keeps a running total of its inputs, which starts from 0, 1, 2, 3."""

    def build(b, x):
        total = b.state("total", np.arange(4, dtype=np.float32))
        b.update("add.Tensor", total, b.call("sum.dim_IntList", x, [0], False))
        return b.call("mul.Tensor", total, 2.0)

    return Written(build, [("x", "float32", ("rows", 4))])


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)
