import copy

import numpy as np
import pytest

import einsmith as es
from einsmith.language.canonical import outline
from einsmith.language.parse import parse
from einsmith.reference.evaluator import evaluate
from tests.language.typed import result, typed

PLAIN = "p[M,N] +=! x[M,K] * w[N,K]; y[M,N] = max(p[M,N] + b[N], 0) * alpha where N in 4"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffp[M,N]+=!x[M,K]*w[N,K]\r\n\r\n\ty[M,N]=max(p[M,N]+b[N],0)*alpha\r\nwhere N in 4\r\n",
        "p[M,N] +=\n x[M,K] * # c; d\n w[N,\nK];;y[M,N] = max(p[M,N]\n + b[N], 0) *\n alpha\n"
        "# note\n\n where\n N in\n 4;",
        "P[m,n] += ! X[m,k] * W[n,k]\rY[a,b] = (P[a,b]+B[b]).call(`max`, 0) * \\\n A where b in 4",
    ],
)
def test_spelling_changes_nothing(text):
    assert outline(parse(text))[0] == outline(parse(PLAIN))[0]


@pytest.mark.parametrize(
    ("old", "new"), [("w[N,K]", "w[K,N]"), ("+=!", ">=!"), (", 0)", ", 0.0)"), ("in 4", "in 5")]
)
def test_meaning_changes_the_outline(old, new):
    assert outline(parse(PLAIN.replace(old, new)))[0] != outline(parse(PLAIN))[0]


def test_the_outline_covers_outputs_but_not_the_order_of_arguments():
    assert outline(parse(PLAIN, outputs=["p"]))[0] != outline(parse(PLAIN))[0]
    assert outline(parse(PLAIN, inputs=["b", "alpha", "w", "x"])) == outline(parse(PLAIN))


def test_the_outline_tells_a_constant_from_a_tensor_of_its_name():
    assert outline(parse("y[I] = pi[I] * pi"))[0] != outline(parse("y[I] = inf[I] * inf"))[0]


def test_kinds_of_names():
    parsed = parse("Y[i] = s * A[i] if c[i + K] else inf where i in n; z[K] = Y[K] * pi + i")
    assert parsed.arguments == ("s", "A", "c", "K", "n", "i")
    assert parsed.scalars == ("s", "K", "n", "i")
    assert (parsed.sizes, parsed.outputs) == (("n",), ("z",))
    assert parse("y[I] = x[I + k]").sizes == ("k",)
    assert parse("y[I] = x[k, I]", inputs=["k", "x"]).scalars == ("k",)
    scatter = parse("d[I + k] +=. s[I]", inputs=["s", "d", "k"])
    assert (scatter.scalars, scatter.updated) == (("k",), ("d",))
    assert parse("y[I] = x[I] * a", inputs=["x"]).arguments == ("x", "a")


@pytest.mark.parametrize(
    "expression",
    [
        *("-2 ** 2", "2 ** -1", "2 ** 3 ** 2", "7 - 3 - 2", "-7 // 2 * 3 % 5", "1 + 2 << 3 & 28"),
        *("1 | 6 ^ 3 & 2", "1 < 2 < 2", "3 > 2 >= 2 != 1", "not 1 == 2", "~5 + 1", "1 / 3 * 3"),
        *("1 if 0 else 2 if 1 else 3", "1 < 2 or 1 < 0 and 0 > 1", "0x1F + 0b11 + 1_000", "5.e-1"),
        *(".5 + 1.", "-7.5 % 2", "+-+3", "2 * pi", "True + 1"),
    ],
)
def test_operators_are_pythons(expression):
    wanted = eval(expression, {"pi": np.pi})
    assert result(f"y[] = ({expression}).cast('float64')") == wanted


def test_a_dot_before_a_digit_starts_a_number():
    x = np.float32([0.25, 1.0])
    assert result("y[I] =.5 * x[I]", x=x).tolist() == [0.125, 0.5]
    assert result("y[] +=.5 * x[I]", x=x) == 0.625
    assert result("x[I] =. .5", x=x).tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("text", "marked", "words"),
    [
        ("c[M] = a[M, K]", "K", "+=!"),
        ("y[I] = epx(x[I])", "epx", "`exp`"),
        ("y[I] = x[I].cast('flaot32')", "'flaot32'", "`float32`"),
        ("y[I] = x[I].cast(`complex64`)", "`complex64`", "complex"),
        ("y[I] = x[I].pda(0)", "pda", "`pad`"),
        ("y[I] = (x[I] + 1).pad(0)", "pad", "x[I - 1].pad(0)"),
        ("y[I] = x[I].when(I < 1)", "when", "a.when(condition, b)"),
        ("y[I] = sum(x[I, K])", "sum", "+=!"),
        ("y[I] = max(x[I, K])", "max(x[I, K])", ">=!"),
        ("y[I] >= x[I, K]", ">=", "`>=!`"),
        ("y[I] = x[I", "[", "`]`"),
        ("y[I] = x[I)", ")", "`]`"),
        ("y[I] = x[1:2]", ":", "slices"),
        ("y[I] = x[I] $ 2", "$", "Remove"),
        ("y[I] = x[I]\n+ 2", "+", "end of the line"),
        ("y = x[I]", "=", "y[]"),
        ("y[I + 1] = x[I]", "I + 1", "scatter"),
        ("y[I] = x[I] * x", "x", "needs indices"),
        ("y[I] = x[I] + x[I, I]", "x[I, I]", "rank"),
        ("y[I] = y[I] + 1", "y[I]", "+=."),
        ("y[I] = x[I]; y[I] = 2 * x[I]", "y[I]", "twice"),
        ("y[I] = z[I]; z[I] = x[I]", "z[I]", "before"),
        ("y[I] = x[I] / N.val()", "N.val()", "not an axis"),
        ("y[I] = x[I] where I in 2, I in 3", "I", "two extents"),
        ("y[I] +=! x[K] where I in 2, K in range(K, I)", "K", "itself"),
        ("y[I] +=! x[K] where K in range(0, 9, x[I])", "x[I]", "step"),
        ("y[] argmax=! x[I, J]", "argmax=!", "one axis"),
        ("y[I] = 'a'", "'a'", "not a value"),
        ("y[I] = 99999999999999999999", "99999999999999999999", "float"),
        ("y[I] = __import__('os').system('true')", "__import__", "no function"),
    ],
)
def test_errors_point_and_suggest(text, marked, words):
    with pytest.raises(es.ProgramError) as caught:
        parse("# a comment\n" + text)
    heading, line, carets, suggestion = str(caught.value).split("\n")
    assert heading.startswith(f"line {2 + text.count(chr(10))}, column ")
    assert line[carets.index("^") : len(carets)] == marked
    assert suggestion and words in heading + suggestion


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"inputs": ["x", "w"]}, "never uses"),
        ({"inputs": []}, "lacks"),
        ({"inputs": ["x", "x"]}, "twice"),
        ({"inputs": ["x", "y"]}, "assigns"),
        ({"inputs": ["x", "I"]}, "not an axis"),
        ({"inputs": 3}, "list of names"),
        ({"outputs": ["Y"]}, "Did you mean `y`"),
        ({"outputs": []}, "empty"),
    ],
)
def test_bad_lists_of_names(options, words):
    with pytest.raises(es.ProgramError, match=words):
        parse("y[I] = x[I]", **options)


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_long_sums_stay_shallow(dtype):
    x = np.arange(600).astype(dtype)
    text = "y[I] = x[I + 0]" + "".join(f" {'+-'[k % 3 == 0]} x[I + {k}]" for k in range(1, 500))
    program = typed(text, x=x)
    assert program.statements[0].value.depth < 100
    wanted = x[:101] + sum(x[k : k + 101] * (-1 if k % 3 == 0 else 1) for k in range(1, 500))
    assert np.array_equal(evaluate(program, {"x": x})["y"], wanted)


def test_many_statements():
    text = "\n".join(f"t{k + 1}[I] = t{k}[I] + 1" for k in range(500))
    assert result(text, t0=np.zeros(2, np.int32)).tolist() == [500, 500]


@pytest.mark.parametrize(
    "pattern", ["({})", "-{}", "exp({})", "x[{}]", "{}.when(I < 1, 0)", "1 if I else {}", "2 ** {}"]
)
def test_nesting_has_a_stated_limit(pattern):
    def nested(depth):
        text = "x[I]"
        for _ in range(depth):
            text = pattern.format(text)
        return f"y[I] = {text}"

    assert typed(nested(95), x=("int64", 3)).outputs[0].shape == (3,)
    with pytest.raises(es.ProgramError, match="at most 100 deep"):
        parse(nested(3000))


@pytest.mark.parametrize("tail", [" / x[I]", " and x[I + 1] > 0", " < x[I]", " - I * I % 7"])
def test_long_chains_are_typed_or_refused(tail):
    try:
        assert typed("y[I] = x[I]" + tail * 400, x=(5,)).statements[0].value.depth <= 250
    except es.Error as error:
        assert "statement of its own" in str(error) or "bounds" in str(error)


def test_a_deep_chain_is_refused_before_anything_recurses_into_it():
    with pytest.raises(es.ProgramError, match="250 operations in a row"):
        typed("y[I] = x[I]" + " // x[I]" * 2000 + " * 2", x=("int64", 3))


@pytest.mark.parametrize("joint", [" & ", " and "])
def test_a_conjunction_may_be_long(joint):
    text = "y[I] = " + joint.join(f"(x[I] != {k})" for k in range(1200))
    assert result(text, x=np.int32([-1, 0, 700, 1199, 1200])).tolist() == [1, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("y[I] = x[I];" * 5001, "5,000 statements"),
        ("y[I] = x[I]" + "+1" * 100_000, "200,000 words and symbols"),
        ("y[I] = " + "(" * 900_000, "100 deep"),
        (" " * 1_000_001, "1,000,000 characters"),
        ("y[] +=! 1 where " + ", ".join(f"A{k} in 1" for k in range(33)), "32 axes"),
    ],
    ids=["statements", "tokens", "brackets", "characters", "axes"],
)
def test_size_has_stated_limits(text, words):
    with pytest.raises(es.ProgramError, match=words):
        parse(text)


@pytest.mark.parametrize(
    ("typed_in", "words"),
    [
        ("x[I].cast(\u2018int8\u2019)", "curled"),
        ("x[I] \u2212 1", "dash"),
        ("x[I]\u00b72", r"`\*`"),
    ],
)
def test_what_an_editor_changed_is_named(typed_in, words):
    with pytest.raises(es.ProgramError, match=words):
        parse(f"y[I] =\u00a0\u200b{typed_in}")


def test_a_copy_of_an_op_keeps_its_axes_apart_from_its_scalars():
    op = copy.deepcopy(es.op("t[I] +=! x[I, J]; y[I] = t[I] * J"))
    assert op(np.int32([[1, 2], [3, 4]]), 10).tolist() == [30, 70]


def test_an_index_divided_by_zero_is_zero():
    text = "y[I] = x[I // 0 + I % 0] * x[I]"
    assert es.op(text, dynamic=True)(np.int32([2, 3, 4])).tolist() == [4, 6, 8]
