"""Ops in TensorFlow, against its own operations. `scripts/check_tensorflow.py` runs these."""

import sys

import numpy as np
import pytest
import tensorflow as tf

import einsmith as es
from einsmith.compat.antares import make_op

random = np.random.default_rng(0)
LAYER = es.op("p[..., N] +=! x[..., K] * w[N, K]; y[..., N] = tanh(p[..., N]) * a")


def ours(x, w):
    return LAYER(x, w, 1.5)


def theirs(x, w):
    return tf.tanh(tf.matmul(x, w, transpose_b=True)) * 1.5


def normal(*shape, dtype=tf.float32):
    return tf.cast(random.standard_normal(shape), dtype)


def assert_close(got, wanted, tolerance=1e-4):
    for a, b in zip(tf.nest.flatten(got), tf.nest.flatten(wanted), strict=True):
        assert isinstance(a, tf.Tensor) and (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance)


def with_gradients(f):
    def both(x, w):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            y = f(x, w)
            loss = tf.reduce_sum(y * y)
        return y, *tape.gradient(loss, [x, w])

    return both


def opened(*shapes):
    return lambda f: tf.function(f, input_signature=[*map(tf.TensorSpec, shapes)])


MODES = {
    "eager": lambda f: f,
    "function": tf.function,
    "open batch": opened([None, 4], [3, 4]),
    "open depth": opened([5, None], [3, 4]),
    "all open": opened([None, None], [None, None]),
}


@pytest.mark.parametrize("mode", MODES)
def test_results_and_gradients(mode):
    x, w = normal(5, 4), normal(3, 4)
    wanted = with_gradients(theirs)(x, w)
    assert_close(MODES[mode](with_gradients(ours))(x, w), wanted)
    assert_close(with_gradients(MODES[mode](ours))(x, w), wanted)
    product = MODES[mode](lambda x, w: es.einsum("mk,nk->mn", x, w))
    assert_close(product(x, w), tf.matmul(x, w, transpose_b=True))


def test_a_graph_knows_the_sizes_that_can_be_known():
    assert opened([None, 4], [3, 4])(ours).get_concrete_function().output_shapes == [None, 3]


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_second_gradients(mode):
    x, w = normal(5, 4), normal(3, 4)
    got, wanted = (
        MODES[mode](with_gradients(lambda x, w, f=f: with_gradients(f)(x, w)[1]))(x, w)
        for f in (ours, theirs)
    )
    assert_close(got, wanted, 1e-3)


def test_a_keras_model_learns():
    class Dense(tf.keras.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight(shape=(3, shape[-1]))

        def call(self, x):
            return ours(x, self.w)

    x, model = normal(64, 4), tf.keras.Sequential([tf.keras.Input((4,)), Dense()])
    model.compile(tf.keras.optimizers.Adam(0.05), "mse")
    losses = model.fit(x, theirs(x, normal(3, 4)), batch_size=24, epochs=20, verbose=0).history
    assert losses["loss"][-1] < losses["loss"][0] / 10


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_types_scalars_and_scatters(mode):
    x, h, i = normal(5, 4, dtype=tf.bfloat16), tf.Variable(tf.zeros(3)), tf.constant([2, 0, 2])
    op = es.op("y[I, J] = x[I, J] * k; i[I] argmax=! x[I, J]", outputs=["y", "i"])
    assert_close(MODES[mode](lambda x, k: op(x, k))(x, tf.constant(2.0)), (x * 2, tf.argmax(x, 1)))
    count = es.op("h[i[K]] +=. 1")
    counted = MODES[mode](lambda h: count(h, i))
    assert_close(counted(zeros := tf.zeros(3)), tf.constant([1.0, 0, 2]))
    counted(h)
    assert_close([zeros, h.value()], [tf.zeros(3), tf.constant([1.0, 0, 2])])


def test_errors():
    x = normal(4)
    with pytest.raises(IndexError):
        es.op("y[I] = x[i[I]]")(x, tf.constant([4]))
    with pytest.raises(tf.errors.OpError, match="extent 4"):
        opened([None, None], [2, 3])(ours)(normal(1, 4), normal(2, 3))
    for call, message in [
        (lambda: ours(x, normal(2, 3)), "extent 4"),
        (lambda: tf.function(ours)(x, normal(2, 3)), "extent 4"),
        (lambda: opened(None, [4, 4])(ours)(x, normal(4, 4)), "rank of x is unknown"),
        (lambda: LAYER(x, normal(2, 4), 1, out=x[:2]), "out="),
        (lambda: ours(x, tf.ragged.constant([[1.0], []])), "w must be a dense tensor"),
        (lambda: es.op("h[I] +=. 1; y[] +=! h[I]")(x), "update of h would be lost"),
    ]:
        with pytest.raises(es.ShapeError, match=message):
            call()


def test_methods_and_exports_take_tensors(tmp_path):
    x, w = normal(5, 4), normal(3, 4)
    assert "x=float32[5,4]" in LAYER.explain(x, w, 1.5)
    assert_close(es.load(LAYER.export(tmp_path, x, w, 1.5))(x, w, 1.5), theirs(x, w))


def test_make_op_in_graph_mode():
    ir = "output0[N, M] +=! input0[N, K] * input1[K, M]; output1[N] >=! output0[N, M]"
    a, b = random.standard_normal((2, 8, 8), np.float32)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, (8, 8))
        fed = {"input0": x, "input1": tf.constant(b)}
        both = make_op(ir, fed, ["output0", "output1"]).tune(step=2, use_cache=True).emit()
        got = session.run([*both, *tf.gradients(make_op(ir.split(";")[0], fed).emit(), x)], {x: a})
    for ours, wanted in zip(got, [a @ b, (a @ b).max(1), np.ones((8, 8)) @ b.T], strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-4)
    assert "torch" not in sys.modules
