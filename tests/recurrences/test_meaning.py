"""What a recurrence means: its shapes, types and errors, and the reference's values."""

import numpy as np
import pytest

import einsmith as es
from einsmith.reference.sampling import expect, sample
from tests.language.typed import result, typed
from tests.recurrences.cases import EXAMPLES, looped

random = np.random.default_rng(0)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_reference_agrees_with_a_loop(name):
    example = EXAMPLES[name]
    arguments = example.arguments(random, "float64")
    np.testing.assert_allclose(result(example.text, **arguments), looped(example, arguments), 1e-11)


@pytest.mark.parametrize("name", EXAMPLES)
def test_samples_agree_with_the_whole_and_catch_a_wrong_value(name):
    arguments = EXAMPLES[name].arguments(random, b=9, t=7)
    program = typed(EXAMPLES[name].text, **arguments)
    (output,) = program.outputs
    whole = expect(program, arguments)[output.name]
    points = np.stack([random.integers(0, size, 2) for size in output.shape], 1)
    some = sample(program, arguments, output.name, points)
    np.testing.assert_allclose(some.value, whole.value[tuple(points.T)], 1e-12)
    assert some.accepts(some.value.astype(np.float32)).all()
    assert not some.accepts(some.value + 0.01).any()


@pytest.mark.parametrize(
    ("text", "given", "dtype"),
    [
        ("h[T] = h[T - 1].pad(0.0) * 0.5 + x[T]", "float16", "float16"),
        ("h[T] = h[T - 1].pad(const(0, 'float64')) + x[T]", "float32", "float64"),
        ("h[T] = h[T - 1].pad(0) * 31 + x[T]", "uint8", "uint8"),
        ("h[T] = h[T - 1].pad(0) / 2 + x[T]", "int32", "float32"),
        ("h[T] = h[T - 1].pad(False) ^ x[T]", "bool", "bool"),
        ("h[T] = (h[T - 1].pad(0) + 1).when(x[T], 0)", "bool", "int64"),
        ("h[T] = x[T] - h[T - 1] if T > 0 else x[T]", "bfloat16", "bfloat16"),
        ("p[T] = h[T - 1].pad(0.0); h[T] = p[T] * x[T]", "bfloat16", "bfloat16"),
        ("h[T] = x[h[T - 1].pad(0)] where T in 3", "int16", "int16"),
    ],
)
def test_the_state_has_the_narrowest_type_that_its_statement_gives_back(text, given, dtype):
    assert typed(text, x=(given, 5)).outputs[0].dtype.label == dtype


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("h[T, I] = h[T - 1, I].pad(0) + x[T + 1, I * 2]", (5, 4)),
        ("h[T, I] = h[T - 1, I].pad(x[0, I]) * 2 where T in 9", (9, 8)),
        ("p[T, I] = h[T - 1, I].pad(0); h[T, I] = p[T, I] + x[T, I]", (6, 8)),
        ("h[T, 0] +=! h[T - 1, 0].pad(0) + x[T, I]", (6, 1)),
        ("h[I, T] = h[I, T - 1] + x[T, I] where T in range(1, 6)", (8, 6)),
    ],
)
def test_extents_spread_round_the_cycle(text, shape):
    assert typed(text, x=(6, 8)).outputs[0].shape == shape


@pytest.mark.parametrize(
    ("text", "kind", "words"),
    [
        ("h[T] = h[T] + x[T]", es.ProgramError, "constant step back"),
        ("a[T] = h[T] + x[T]; h[T] = a[T]", es.ProgramError, "in a cycle"),
        ("h[T] = h[T // 2] + x[T]", es.ProgramError, "constant step back"),
        ("h[T] = h[T - k].pad(0) + x[T]", es.ProgramError, "constant step back"),
        ("h[T] = h[T - 1].pad(0) + h[T + 1].pad(0) + x[T]", es.ProgramError, "along one axis"),
        (
            "d[I, J] = d[I - 1, J].pad(0) + d[I, J - 1].pad(x[I] * x[J])",
            es.ProgramError,
            "one axis",
        ),
        ("a[T] = h[T - 1].pad(0); h[T] = x[T]", es.ProgramError, "used before it is assigned"),
        ("h[T] = h[T - 1] + x[T]", es.ShapeError, "`.pad`"),
        ("h[T] = h[T - 1].pad(x[0])", es.ProgramError, "`T` has no extent"),
        ("h[T] = h[T - 1].pad(0) + x[T] / h.shape[0]", es.ProgramError, "follow from this"),
        ("a[T] = h[T - 1].pad(0); x[T] +=. 1; h[T] = a[T] + x[T]", es.ProgramError, "a scatter"),
        ("a[T] = h[T - 1].pad(0) where T in 9; h[T] = a[T] where T in 5", es.ShapeError, "5 steps"),
    ],
)
def test_errors_name_the_cause(text, kind, words):
    with pytest.raises(kind, match=words):
        typed(text, x=(5,), k=1)


def test_out_cannot_hold_a_part_of_the_state():
    with pytest.raises(es.ProgramError, match="initial state"):
        typed("h[T] = h[T - 1] + x[T] where T in range(1, 5)", given={"h": (5,)}, x=(5,))
