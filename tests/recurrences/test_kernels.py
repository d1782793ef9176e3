"""Recurrences on every target, in their default form and as a launch for each step."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import einsmith as es
from tests.export.caller import Bench
from tests.recurrences.cases import EXAMPLES, looped

random = np.random.default_rng(0)


def assert_near(got, wanted, tolerance=2e-5):
    np.testing.assert_allclose(got.astype(np.float64), wanted, tolerance, tolerance)


@pytest.mark.every_target
@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_agree_with_their_loops(target, name):
    example = EXAMPLES[name]
    arguments = example.arguments(random)
    assert_near(target.call(example.text, **arguments), looped(example, arguments))


@pytest.mark.parametrize("name", ["lstm", "heat"])
def test_one_build_serves_every_length(name):
    example = EXAMPLES[name]
    op = pickle.loads(pickle.dumps(es.op(example.text, dynamic=True)))
    for length in (7, 2, 30, 1):
        arguments = example.arguments(random, t=length)
        assert_near(op(**arguments), looped(example, arguments))


def test_no_steps_give_an_empty_result():
    example = EXAMPLES["rnn"]
    assert es.op(example.text)(**example.arguments(random, t=0)).shape == (0, 3, 6)


def test_a_narrow_state_is_not_rounded_between_steps(target):
    text = "h[T, I] = h[T - 1, (I + 1) % 200].pad(0) + x[T, I]"
    got = target.call(text, np.ones((290, 200), ml_dtypes.bfloat16))
    assert got[287, 0] == 288  # in bfloat16, 256 + 1 is 256


def test_a_state_that_is_only_reduced_is_not_stored():
    text = EXAMPLES["heat"].text
    shown = str(es.op(text).source(es.Spec("float32", (9000,)), es.Spec("float32", (9, 9000))))
    assert "u_ring" in shown


def test_an_index_from_the_state_is_checked(target):
    op, links = target.op("p[T] = links[p[T - 1].pad(0)] where T in 6"), np.array([2, 3, 1, 0])
    assert target.call(op, links).tolist() == [2, 1, 3, 0, 2, 1]
    with pytest.raises(IndexError):
        target.call(op, np.array([2, 9, 1, 0]))


def test_scatters_before_and_after_keep_their_places():
    text = """
        before[T] = x[T] * 2
        x[ids[I]] +=. 1
        h[T] = h[T - 1].pad(0) + x[T] + before[T]
        h[ids[I]] =. 0
        y[T] = h[T] + before[T]
    """
    x, ids = np.arange(5.0), np.array([1, 3])
    updated = x + np.isin(np.arange(5), ids)
    wanted = np.cumsum(updated + 2 * x) * ~np.isin(np.arange(5), ids) + 2 * x
    assert es.op(text)(x, ids).tolist() == wanted.tolist()
    assert x.tolist() == updated.tolist()


def test_out_takes_a_strided_state():
    example = EXAMPLES["viterbi"]
    arguments, out = example.arguments(random), np.zeros((6, 38), np.float32).T[::2]
    es.op(example.text)(**arguments, out=out)
    assert_near(out, looped(example, arguments))


def test_leading_axes_and_functions():
    op = es.op(
        "def mix(old, new) = old / 2 + new; h[..., T] = mix(h[..., T - 1].pad(0), x[..., T])"
    )
    x = random.standard_normal((2, 3, 9))
    weights = np.tril(0.5 ** np.subtract.outer(np.arange(9.0), np.arange(9)))
    assert_near(op(x), x @ weights.T)
    assert_near(op(x[0, 0]), weights @ x[0, 0])


@pytest.mark.slow
def test_a_tuning_finds_every_candidate_right():
    example = EXAMPLES["rnn"]
    op, arguments = es.op(example.text), example.arguments(random, k=40)
    arguments["w"] /= 3  # or each step would amplify the rounding errors so far
    report = op.tune(arguments, trials=4, progress=False)
    assert all(trial.is_right for trial in report.trials)
    assert_near(op(**arguments), looped(example, arguments))


def test_a_tuning_that_could_not_be_checked_is_refused():
    with pytest.raises(es.ShapeError, match="at most 200,000 steps"):
        es.op(EXAMPLES["second_order"].text).tune(np.zeros(10**6, np.float32), trials=2)


@pytest.mark.slow
def test_an_export_runs_its_steps_from_c_and_from_python(tmp_path):
    example = EXAMPLES["heat"]
    arguments = example.arguments(random, k=3000)
    bench = Bench("cpu", tmp_path)
    folder = bench.export(example.text, arguments, dynamic={"f": [0]})
    arguments, last = example.arguments(random, k=3000, t=4), np.zeros(3000, np.float32)
    wanted = looped(example, arguments)
    assert_near(es.load(folder)(**arguments), wanted)
    bench.call(folder, **arguments, last=last)
    assert_near(last, wanted)
