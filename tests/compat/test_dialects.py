"""Where Antares's and AutoRT's languages differ from ours, and which of their faults are gone."""

import pickle

import numpy as np
import pytest

import einsmith as es
from einsmith.language.canonical import outline
from einsmith.language.parse import parse
from einsmith.reference.evaluator import evaluate

random = np.random.default_rng(0)

F = np.float32([-2.5, -0.5, 0.0, 1.25, 7.75])
INTEGERS = np.int32([-7, -4, 0, 5, 9])
ARRAYS = {
    "f": F,
    "h": F.astype("float16"),
    "d": F.astype("float64"),
    "i": INTEGERS,
    "j": np.int32([2, -3, 4, -2, 3]),
    "b": np.int8([-128, 0, 1, 2, 127]),
    "w": np.int64([2**40, -(2**40), 1, 2, 3]),
}
N = np.arange(5)


def typed_result(text, dialect="antares", inputs=None, **arrays):
    """By the reference evaluator, which needs no build."""
    op = es.op(text, dialect=dialect, inputs=inputs)
    arguments = {name: (ARRAYS | arrays)[name] for name in op.inputs}
    program = op._variant(arguments).program
    output = program.outputs[-1]
    return np.asarray(evaluate(program, arguments)[output.name]).astype(output.dtype.numpy)


def assert_same(found, dtype, wanted):
    assert (found.dtype.name, found.shape) == (dtype, np.shape(wanted))
    if found.dtype.kind == "f":
        np.testing.assert_allclose(found, wanted, rtol=2 * np.finfo(dtype).eps)
    else:
        assert found.tolist() == np.asarray(wanted, dtype).tolist()


TRUNCATED = np.trunc(INTEGERS / ARRAYS["j"])
EXPRESSIONS = [
    ("i[N] / j[N]", "int32", TRUNCATED),
    ("i[N] // j[N]", "int32", TRUNCATED),
    ("i[N] / 2", "int32", np.trunc(INTEGERS / 2)),
    ("(N - 3) / 2", "int32", np.trunc((N - 3) / 2)),
    ("(N - 3) // -2", "int32", np.trunc((N - 3) / -2)),
    ("const(-7) / 2", "int32", [-3] * 5),
    ("i[N] / 0", "int32", [0] * 5),
    ("f[N] // 2", "float32", F / 2),
    ("i[N] // 2.0", "float32", INTEGERS / 2),
    ("1 / 2 * f[N]", "float32", F / 2),
    ("i[N] % j[N]", "int32", INTEGERS % ARRAYS["j"]),
    ("f[N] > 0", "int8", F > 0),
    ("(f[N] > 0) + (i[N] > 0)", "int8", 2 * (F > 0)),
    ("(f[N] > 0) - (f[N] < 0)", "int8", np.sign(F)),
    ("-1 < i[N] < 6", "int8", [0, 0, 1, 1, 0]),
    ("b[N] & j[N]", "int8", [1, 0, 1, 1, 1]),
    ("b[N] | i[N] * 0", "int8", [1, 0, 1, 1, 1]),
    ("~b[N]", "int8", [0, 1, 0, 0, 0]),
    ("h[N] * 0.5", "float32", F / 2),
    ("h[N] * 2", "float16", F * 2),
    ("h[N] * h[N]", "float16", F * F),
    ("d[N] * 0.1", "float64", ARRAYS["d"] * float(np.float32(0.1))),
    ("b[N] + 1", "int32", [-127, 1, 2, 3, 128]),
    ("w[N] + 1", "int64", ARRAYS["w"] + 1),
    ("N + 5000000000", "int64", N + 5000000000),
    ("N", "int32", N),
    ("N.val() + f.val(0)", "int32", [10] * 5),
    ("N.cast(`float`)", "float32", N),
    ("f[N].call(`floor`)", "int32", np.floor(F)),
    ("h[N].call(`ceil`)", "int32", np.ceil(F)),
    ("d[N].call(`ceil`)", "int64", np.ceil(F)),
    ("f[N].call(`rfloor`)", "float32", np.floor(F)),
    ("d[N].call(`rceil`)", "float64", np.ceil(F)),
    ("f[N].call(`remainder`)", "float32", F - np.floor(F)),
    ("f[N].call(`sigmoid`)", "float32", 1 / (1 + np.exp(-ARRAYS["d"]))),
    ("h[N].call(`tanh`)", "float16", np.tanh(ARRAYS["d"])),
    ("h[N].call(`max`, 0.0)", "float16", np.maximum(F, 0)),
    ("f[N].call(`max`, (i[N], 1))", "float32", np.maximum(np.maximum(F, INTEGERS), 1)),
    ("f[N].call(`fabsf`, [], `int16`)", "int16", np.trunc(np.abs(F))),
    ("f[N].call(`abs`, output_dtype=`float64`)", "float64", np.abs(F)),
    ("f_op(`min`, f[N], 1.0)", "float32", np.minimum(F, 1)),
    ("f[N].when([N == 0, N == 4], 1.0, merge_op=`any`)", "float32", [-2.5, 1, 1, 1, 7.75]),
    ("f[N].when([N > 0, N < 4], 1.0, merge_op=`all`)", "float32", [1, -0.5, 0, 1.25, 1]),
    ("f[N - 1].when((N > 0) & (N < 4), 9.0)", "float32", [9, -2.5, -0.5, 0, 9]),
    ("N.cast(h.dtype())", "float16", N),
    ("N.cast(h[99, M, K].dtype())", "float16", N),
    ("N.cast((h[N + 99] * 0.5).dtype())", "float32", N),
    ("f[N].cast(N.dtype())", "int32", np.trunc(F)),
    ("b[N].up_cast()", "int32", ARRAYS["b"]),
    ("h[N].up_cast()", "float32", F),
    ("w[N].up_cast()", "int64", ARRAYS["w"]),
    ("N + alter(`n:3`)", "int32", N + 3),
    ("f[N] * alter(`scale:0.5`)", "float32", F / 2),
    ("const(3, `int16`)", "int16", [3] * 5),
    ("f[] + N", "float32", F[0] + N),
]


@pytest.mark.parametrize(("expression", "dtype", "wanted"), EXPRESSIONS)
def test_expressions(expression, dtype, wanted):
    assert_same(typed_result(f"y[N] = {expression} where N in 5"), dtype, wanted)


def test_the_expressions_compile(target):
    text = ";".join(f"y{at}[N] = {each[0]} where N in 5" for at, each in enumerate(EXPRESSIONS))
    op = target.op(text, dialect="antares", outputs=[f"y{at}" for at in range(len(EXPRESSIONS))])
    results = target.call(op, **ARRAYS)
    for result, (_, dtype, wanted) in zip(results, EXPRESSIONS, strict=True):
        assert_same(result, dtype, wanted)


@pytest.mark.parametrize(
    ("expression", "dtype", "wanted"),
    [
        ("i[N] & 6", "int32", INTEGERS & 6),
        ("i[N] | j[N]", "int32", INTEGERS | ARRAYS["j"]),
        ("i[N].call(strs.bitwise_and, 6)", "int32", INTEGERS & 6),
        ("f[N].call(strs.max, [0.0]).to(strs.int16)", "int16", [0, 0, 0, 1, 7]),
        ("f[N - 1].when((N > 0) & (N < 4), 9.0)", "float32", [9, -2.5, -0.5, 0, 9]),
        ("b[N].unsigned_cast() + 1", "int32", [129, 1, 2, 3, 128]),
        ("N * f.size(0) * h[N].like(2)", "int32", N * 10),
        ("f[N].when(N > 1).when(i[N] < 9)", "float32", [0, 0, 0, 1.25, 0]),
    ],
)
def test_autort_expressions(expression, dtype, wanted):
    assert_same(typed_result(f"y[N] = {expression} where N in 5", "autort"), dtype, wanted)


@pytest.mark.parametrize(
    ("text", "dtype", "wanted"),
    [
        ("y[N] = f[N]\n  + 1\n  where N in 2;\n", "float32", F[:2] + 1),
        ("y[N] = f[N] where N in n:3", "float32", F[:3]),
        ("y[N] = f[N] where M in 3", "float32", F),
        ("y[N] +=! f[N] where M in 3", "float32", 3 * F),
        ("y[N] = short[N] + f[N]", "float32", F[:2] + 1),
        ("y[N] = short[-0 + N * 1] + f[N]", "float32", F[:2] + 1),
        ("y[N] = f[N].when(N > 1, short[N])", "float32", [1, 1, *F[2:]]),
        ("y[] +=! f[N]", "float32", [F.sum()]),
        ("y[] >= f[N]", "float32", [F.max()]),
        ("y[] = single[] + single[0] * single.val(0)", "float32", [6]),
        ("y[] &=! b[N]", "int8", [0]),
        ("y[] |=! f[N] > 7", "int8", [1]),
        ("t[N] = f[N]; t[N] = t[N] + 1; t[] +=! t[N]; y[N] = t[0] + f[N]", "float32", F + 11),
        ("f[N] = f[N] * 2; f[N] = f[N] + 1", "float32", 2 * F + 1),
        ("y[HO] = f[-0 + HO]", "float32", F),
    ],
)
def test_statements(text, dtype, wanted):
    arrays = {"short": np.ones(2, "float32"), "single": np.array(3, "float32")}
    assert_same(typed_result(text, **arrays), dtype, wanted)


def test_arguments_are_sorted_as_strings():
    text = "y[N] = input2[N] + input10[N] * data[N]"
    assert es.op(text, dialect="antares").inputs == ("data", "input10", "input2")
    order = ("input2", "unused", "data", "input10")
    op = es.op(text, dialect="autort", inputs=order)
    assert op.inputs == order
    assert op(F, INTEGERS, F, F).tolist() == (F + F * F).tolist()


def test_a_shorter_tensor_is_never_read_past_its_end():
    with pytest.raises(es.ShapeError, match="`short` is read out of bounds"):
        typed_result("y[N] = f[N] + short[N]", short=F[:2])
    op = es.op("y[N] = a[N] + b[N]", dialect="antares", dynamic=True)
    assert op(F[:3], F).tolist() == (2 * F[:3]).tolist()
    assert op(F, F).tolist() == (2 * F).tolist()
    with pytest.raises(es.ShapeError, match="out of bounds"):
        op(F, F[:3])


def test_nan_in_a_maximum_wins_from_any_place():
    x = np.ones((4, 4), "float32")
    np.fill_diagonal(x, np.nan)
    assert np.isnan(es.op("y[N] >=! x[N, K]", dialect="antares")(x)).all()


def test_scatters_add_and_skip(target):
    ids = random.integers(-1, 4, 50).astype("int32")
    x = random.integers(0, 9, 50).astype("float32")
    op = target.op(
        "total[ids[N]] += x[N].when(ids[N] >= 0)", dialect="autort", inputs=["ids", "x", "total"]
    )
    wanted = 1 + np.bincount(ids[ids >= 0], x[ids >= 0], 4)
    assert target.call(op, ids, x, np.ones(4, "float32")).tolist() == wanted.tolist()


def test_a_skipped_store_keeps_what_was_there():
    for inputs in (["f", "y"], ["f"]):
        y, op = (
            np.full(5, 9, "float32"),
            es.op("y[N] = f[N].when(f[N] > 0)", dialect="autort", inputs=inputs),
        )
        assert (op(F, y) if "y" in inputs else op(F, out=y)) is y
        assert y.tolist() == [9, 9, 9, 1.25, 7.75]
    assert_same(typed_result("y[] <=! f[N].when(f[N] > 0)", "autort"), "float32", [1.25])


def test_a_scatter_onto_rank_0():
    total = np.zeros((), "float32")
    es.op("total[] +=. f[N]", dialect="antares")(F, total)
    assert total == F.sum()


@pytest.mark.parametrize(
    ("dialect", "text", "words"),
    [
        ("antares", "t[N] = f[N]\ny[N] = t[N]", "`;` between two statements"),
        ("antares", "y[N] = f[N] + M", "`M` is absent on the left"),
        ("antares", "y[N] = f[N].when(N > 0)", "`.when` is not used like this"),
        ("antares", "y[N] = f[N].when(N > 0, 0.0, merge=`any`)", "no argument `merge`"),
        ("antares", "y[N] = f[N].call(`system`)", "no function `system`"),
        ("antares", "y[N] = f[N].cast(`float32@8`)", "no type"),
        ("antares", "y[N] = (f[N] + 1).dtype()", "not a value"),
        ("antares", "y[N] = f[N] + alter(`n`)", "not a named value"),
        ("autort", "y[N] = f[N].when(N > 0) + 1", "must come last"),
        ("autort", "f[N] +=! f[N] * i[K]", "`\\+=.`"),
        ("autort", "y[N] = f[N].unsigned_cast()", "takes an integer"),
        ("Antares", "y[N] = f[N]", "Did you mean `antares`"),
    ],
)
def test_mistakes_are_named(dialect, text, words):
    with pytest.raises(es.ProgramError, match=words):
        typed_result(text, dialect)


def test_one_text_in_two_dialects_shares_nothing():
    text = "y[N] = i[N] // 2"
    assert outline(parse(text))[0] != outline(parse(text, dialect="antares"))[0]
    ours, theirs = es.op(text), pickle.loads(pickle.dumps(es.op(text, dialect="antares")))
    assert ours(INTEGERS).tolist() == [-4, -2, 0, 2, 4]
    assert theirs(INTEGERS).tolist() == [-3, -2, 0, 2, 4]
