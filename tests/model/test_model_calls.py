from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einsmith as es
from einsmith.graph.sizes import Formula
from tests.model.sources import (
    Written,
    accumulator,
    model_of,
    normal,
    perceptron,
    perceptron_in_numpy,
)


def check(model, x):
    assert_allclose(model(x), perceptron_in_numpy(x), rtol=1e-4, atol=1e-4)


def test_sizes_turn_dynamic_once_they_change(target):
    source = perceptron()
    model = model_of(source, target=target.name)
    check(model, normal(2, 7, 16))
    assert "dynamic:" not in model.explain(normal(2, 7, 16))
    for shape in [(2, 9), (3, 4), (5, 11), (2, 7)]:
        check(model, normal(*shape, 16))
    assert source.builds == 2
    assert "batch (scheduled for 2), length (scheduled for 9)" in model.explain(normal(3, 4, 16))


def test_any_layout_and_any_way_to_name_an_argument():
    model, x = model_of(perceptron()), normal(2, 7, 16)
    assert (model.inputs, model.outputs) == (("x",), ("y",))
    wanted = model(x)
    shifted = np.empty(x.size + 1, np.float32)[1:].reshape(x.shape)
    shifted[...] = x
    for same in (np.asfortranarray(x), shifted, x.astype(">f4"), x.tolist()):
        assert_array_equal(model(same), wanted)
    assert_array_equal(model(x=x), wanted)
    assert_array_equal(model({"x": x}), wanted)
    for out in (np.zeros((2, 7, 5), np.float32), np.zeros((2, 7, 10), np.float32)[..., ::2]):
        assert model(x, out=out) is out
        assert_array_equal(out, wanted)
    assert model(normal(0, 7, 16)).shape == (0, 7, 5)


def test_bad_arguments_are_refused_before_a_build():
    source = perceptron()
    model = model_of(source)
    for x in (normal(2, 7, 15), normal(7, 16), normal(2, 7, 16).astype(np.float64)):
        with pytest.raises(es.ShapeError, match=r"takes x: float32\[batch, length, 16\], but was"):
            model(x)
    with pytest.raises(es.ShapeError, match=r"no argument 'z'.*the model takes \(x\)"):
        model(z=normal(2, 7, 16))
    with pytest.raises(es.ShapeError, match="which the model fixes"):
        model_of(source, dynamic={"x": [2]})(normal(2, 7, 16))
    with pytest.raises(es.ProgramError, match="tune has no option 'second'; did you mean"):
        model.tune(normal(2, 7, 16), second=3)
    assert source.builds == 0


def test_sizes_that_were_equal_by_chance_are_checked():
    ports = [("a", "float32", (None, 3)), ("b", "float32", (None, 3))]
    model = model_of(Written(lambda b, x, y: b.call("add.Tensor", x, y), ports), dynamic=True)
    for rows in [(4, 4), (6, 6), (6, 1)]:
        a, b = (normal(n, 3) for n in rows)
        assert_array_equal(model(a, b), a + b)
    with pytest.raises(es.Error, match="do not broadcast"):
        model(normal(6, 3), normal(4, 3))
    source = Written(lambda b, x, y: b.call("add.Tensor", x, y), ports)
    model = model_of(source, dynamic={"a": [0]})
    for a in (normal(4, 3), normal(6, 3)):
        assert_array_equal(model(a, a), 2 * a)
    assert "b=float32[a_0,3]" in model.explain(a, a)
    named = [("a", "float32", ("n", 3)), ("b", "float32", ("n", 3))]
    with pytest.raises(es.ShapeError, match="the size 'n' is 6 in a, but 4 in b"):
        model_of(Written(None, named))(normal(6, 3), normal(4, 3))


def test_a_shape_from_an_inputs_values_and_an_optional_input():
    def build(b, x, shape, scale):
        doubled = b.values(b.call("mul.Tensor", shape, 2))
        return b.call("mul.Tensor", b.reshape(x, doubled.tolist()), scale)

    ports = [("x", "float32", (24,)), ("shape", "int64", (2,))]
    source = Written(build, ports, defaults={"scale": np.array(3, np.float32)})
    model, x = model_of(source), normal(24)
    for shape in ([1, 6], [2, 3], [1, 6]):
        assert_array_equal(model(x, np.array(shape)), x.reshape(2 * np.array(shape)) * 3)
    assert source.builds == 2
    assert_array_equal(model(x, [2, 3], scale=-1.0), -x.reshape(4, 6))
    with pytest.raises(es.ShapeError, match="depend on the values of shape"):
        model.explain(x, es.Spec("int64", 2))


def test_state_lasts_from_build_to_build_until_it_is_reset(target):
    model, total = model_of(accumulator(), target=target.name), np.arange(4.0)
    for rows in (3, 3, 1, 5):
        x = normal(rows, 4)
        total += x.sum(0)
        assert_allclose(model(x), 2 * total, atol=1e-5)
    model.reset()
    assert_allclose(model(x), 2 * (np.arange(4) + x.sum(0)), atol=1e-5)


def test_what_depends_only_on_weights_is_folded():
    text = model_of(perceptron(), target="cuda:sm_90").explain(es.Spec("float32", (2, 7, 16)))
    assert "addmm" in text and "mul" not in text.partition("program 0")[0]


def test_a_broadcast_of_a_weight_is_not_stored():
    row = normal(512)

    def build(b, x):
        wide = b.call("neg", b.call("exp", b.constant(row)).broadcast((512, 512)))
        return b.call("add.Tensor", x, wide)

    model, x = model_of(Written(build, [("x", "float32", (512, 512))])), normal(512, 512)
    assert_allclose(model(x), x - np.exp(row), atol=1e-5)
    assert "weights: 2,048 bytes" in model.explain(x)


def test_a_float_that_follows_from_a_size():
    def build(b, x):
        return b.call("mul.Tensor", x, Formula(x.shape[0] ** -0.5))

    model = model_of(Written(build, [("x", "float32", ("n",))]), dynamic=True)
    for x in (normal(4), normal(9)):
        assert_allclose(model(x), x / len(x) ** 0.5, rtol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["torch", "device", "numpy"])
def test_replayed_calls_keep_their_results_and_update_the_state_once(kind):
    import torch

    put = {
        "torch": lambda x: torch.from_numpy(x).cuda(),
        "device": lambda x: es.to_device(x, "cuda"),
        "numpy": lambda x: x,
    }[kind]
    layers, totals = model_of(perceptron(), target="cuda"), model_of(accumulator(), target="cuda")
    xs = normal(24, 2, 7, 16)
    kept = [layers(put(x)) for x in xs]
    for at, x in enumerate(xs):
        found = [layers(put(x)), kept[at], totals(put(x[0, :, :4].copy()))]
        found = [np.asarray(each.cpu() if kind == "torch" else each) for each in found]
        assert_allclose(found[:2], [perceptron_in_numpy(x)] * 2, rtol=1e-4, atol=1e-4)
        total = np.arange(4) + xs[: at + 1, 0, :, :4].sum((0, 1))
        assert_allclose(found[2], 2 * total, atol=1e-3)


@pytest.mark.slow
def test_tuning_serves_later_calls_and_other_models():
    model, x = model_of(perceptron()), normal(4, 32, 16)
    check(model, x)
    report = model.tune(x, seconds=1)
    assert report.seconds > 0 and "distinct programs" in str(report)
    check(model, x)
    assert "schedule: tuned" in model_of(perceptron()).explain(x)


def test_a_vendors_library_may_take_the_products(tmp_path):
    pytest.importorskip("torch")
    model = model_of(perceptron(), providers="aten", dynamic=True)
    for x in (normal(8, 16, 16), normal(3, 5, 16)):
        check(model, x)
    assert " aten " in model.explain(x)
    with pytest.raises(es.TargetError, match="export a model made without providers="):
        model.export(tmp_path, x)


def test_threads_share_builds_and_get_their_own_results():
    source = perceptron()
    model = model_of(source, dynamic=True)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(partial(check, model), [normal(2, 2 + n % 7, 16) for n in range(40)]))
    assert source.builds == 1
