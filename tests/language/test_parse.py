import random
import re

import numpy as np
import pytest
from language.typed import result, typed

import einsmith as es
from einsmith.language.canonical import outline
from einsmith.language.parse import parse
from einsmith.language.reference import evaluate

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
        ("y[I] +=! x[K] where I in 2, K in I", "I", ".when"),
        ("y[I] = 1 where I in x[0]", "x[0]", "values"),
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


SEEDS = [
    "p[M, N] +=! x[M, K] * x[N, K]; y[M, N] = max(p[M, N] + v[N], 0) * s",
    "y[P] >=! v[P * 2 + R - 1].pad(-inf) where P in v.shape[0] // 2, R in range(0, 3, 1)",
    "x[i[I] % 3, J] +=. x[I, J].cast(v.dtype).when([I < 2, not J == 1], const(1, 'float32'))",
    "y[I] argmax=! (i[I] << 2 & ~K) / I.val() if 0 < K <= n or i[K] else s ** 2 where K in n",
    "y[I, I, 0] = v[-I + 2] + v[I // 2 + I % 2].call('exp') + v[I * n >> 1]",
]


def test_no_malformed_program_reaches_an_internal_error():
    chance = random.Random(0)
    pieces = [re.findall(r"\w+|[-+*/<>=!.&|]+|\S", text) for text in SEEDS]
    words = sorted({word for piece in pieces for word in piece})
    words += ["1e400", "0.5", "9223372036854775807", "-1", "True", "nan", "\n", "\0", "é", "uint64"]
    arrays = {"x": np.ones((3, 3), np.float32), "v": np.ones(3, np.float16), "i": np.arange(3)}
    accepted = 0
    for _ in range(4000):
        tokens = list(chance.choice(pieces))
        for _ in range(chance.choice((1, 1, 2, 3))):
            at = chance.randrange(len(tokens))
            alike = [word for word in words if word[0].isalnum() == tokens[at][0].isalnum()]
            tokens[at : at + chance.choice((0, 1, 1, 1))] = chance.sample(
                alike, chance.choice((0, 1, 1))
            )
        text = " ".join(tokens)
        try:
            parsed = parse(text)
            outline(parsed)
            values = {
                n: 2 if n in parsed.scalars else arrays.get(n, arrays["v"])
                for n in parsed.arguments
            }
            typed(text, **values)
            accepted += 1
        except es.Error:
            continue
        except Exception as error:
            error.add_note(text)
            raise
    assert 100 < accepted < 3000
