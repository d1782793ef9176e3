"""What ranges from data mean, by the reference against plain loops, and what is refused."""

import numpy as np
import pytest

import einsmith as es
from einsmith.language.canonical import outline
from einsmith.language.parse import parse
from einsmith.reference.evaluator import evaluate
from einsmith.reference.sampling import expect, sample, sample_cost
from tests.language.typed import typed
from tests.ranges.cases import CASES, CSR, GROUPED, ROW


@pytest.mark.parametrize("name", CASES)
def test_the_reference_agrees_with_a_loop(name):
    case = CASES[name]
    program = typed(case.text, **case.arguments)
    got = evaluate(program, case.arguments)["y"]
    assert got.shape == case.expected.shape
    np.testing.assert_allclose(got, case.expected, rtol=1e-12, atol=1e-12)
    points = np.argwhere(np.ones(got.shape))[::-3]
    sampled = sample(program, case.arguments, "y", points).value
    np.testing.assert_allclose(sampled, got[tuple(points.T)], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_the_canonical_text_is_the_same_program(name):
    text, _ = outline(parse(CASES[name].text))
    assert outline(parse(text))[0] == text


def test_the_reference_follows_the_lengths():
    rng, rows = np.random.default_rng(0), 200_000
    p = np.r_[0, rng.integers(0, 4, rows).cumsum()]
    p[rows // 2 :] += 100_000
    v, x = rng.standard_normal(p[-1], np.float32), rng.standard_normal(50, np.float32)
    arguments = {"v": v, "x": x, "col": rng.integers(0, 50, p[-1]), "p": p}
    program = typed(CSR, **arguments)
    assert sample_cost(program, "y", 128) < 0.05
    found = expect(program, arguments)["y"]
    running = np.r_[0, (v.astype(np.float64) * x[arguments["col"]]).cumsum()]
    np.testing.assert_allclose(found.value, np.diff(running[p]), atol=1e-9)
    assert np.median(found.error) < 1e-5 and found.error.max() < 1


def test_a_condition_may_test_a_range():
    case = CASES["max"]
    text = "y[I] >=! x[J].when(J in range(p[I], p[I + 1]), -inf) where I in 7"
    assert (evaluate(typed(text, **case.arguments), case.arguments)["y"] == case.expected).all()


def test_a_scalar_beside_data_sets_no_extent():
    assert parse("y[I] +=! x[J] where J in range(p[I], min(p[I + 1], p[I] + k))").sizes == ()
    assert parse("y[I] +=! x[J] where J in range(max(I - k, 0), I + 1)").sizes == ("k",)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("y[I] +=! x[J] * x[K] where J in range(K, p[I]), K in range(J)", "depends on itself"),
        ("y[I] +=! x[J] where J in range(0, 9, p[I])", "step cannot vary"),
        ("y[I] +=! x[J] where J in range(p[I]), J in range(I)", "two extents"),
        ("y[I] +=! x[J] where J in range(p[I]), J in range(1, 5)", "two ranges"),
        ("y[I] +=! x[J] where J in range(x[I])", "must be an integer"),
        ("y[I] +=! x[J] where J in range(0, p[I], 0)", "step of `J` cannot be 0"),
        (f"y[J] = I where {ROW}", "`J` has no extent, and data cannot"),
        (f"y[I] = x[J] where {ROW}", "`J` is absent on the left"),
        (f"y[I] argmax=! x[J] * x[K] where {ROW}", "exactly one axis"),
        (f"y[I] +=! x[J] * K where {ROW}, K in J.val()", "range of `J` varies"),
        ("y[I] = x[I].when(I in range(0, 4, 2), 0)", "no step"),
    ],
)
def test_a_bad_program_is_refused(text, words):
    given = {"x": np.ones(9, np.float32), "p": np.arange(4)}
    with pytest.raises(es.ProgramError, match=words):
        typed(text, **{name: given[name] for name in parse(text).arguments})


@pytest.mark.parametrize(
    ("text", "shapes", "words"),
    [
        (
            "y[I] +=! x[J] where I in 4, J in range(I + 2)",
            {"x": 4},
            "the size is 4, and it reaches 4",
        ),
        ("y[I] +=! x[J] * x[I] where J in range(I - 1, 3)", {"x": 4}, "reaches -1"),
        (GROUPED, {"x": (8, 4), "w": (3, 4, 4), "p": 3}, "`p` is read out of bounds"),
        ("y[B] +=! x[B, T] where T in range(p[B])", {"x": (3, 4), "p": 2}, "`B` has extent 3"),
    ],
)
def test_what_sizes_alone_show_is_a_shape_error(text, shapes, words):
    arrays = {
        n: np.zeros(shape, np.int32 if n == "p" else np.float32) for n, shape in shapes.items()
    }
    with pytest.raises(es.ShapeError, match=words):
        typed(text, **arrays)


def test_antares_has_no_ranges_from_data():
    with pytest.raises(es.ProgramError, match="cannot depend on a tensor's values"):
        parse("y[I] +=! x[J] where J in p[I]", dialect="antares")
