"""`def`, and the hints for a function that does not exist."""

import numpy as np
import pytest

import einsmith as es
from einsmith.language.canonical import outline
from einsmith.language.parse import parse
from einsmith.text import likely
from tests.language.typed import result, typed

x = np.arange(5.0) - 2


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("def f(v, b) = v * sigmoid(b * v)\ny[I] = f(x[I], 2)", "x[I] * sigmoid(2 * x[I])"),
        ("def f(v) = v - 1; y[I] = 2 * f(x[I] + 3) ** 2", "2 * ((x[I] + 3) - 1) ** 2"),
        ("def f(a, b) = a - b; def g(b, a) = f(b, a) * a; y[I] = g(x[I], 4)", "(x[I] - 4) * 4"),
        ("def f(x, I) = x * I; y[I] = f(I, x[I])", "I * x[I]"),
        ("def f(pi) = pi * 2; y[I] = f(x[I]) + pi", "x[I] * 2 + pi"),
        ("def f(v) = v * pi; def g(pi) = f(pi); y[I] = g(x[I])", "x[I] * pi"),
        ("def f(i) = x[i]; def g(x) = f(x) + x; y[I] = g(I)", "x[I] + I"),
        ("def before(i) = x[i - 1].pad(9); y[I] = before(I) + x[I]", "x[I - 1].pad(9) + x[I]"),
        ("def f(i) = i.val() - 1 - i; y[I] = x[f(I)] + x[I]", "x[I.val() - 1 - I] + x[I]"),
        ("def f(v) = (v > 0).cast(v.dtype); y[I] = f(x[I])", "(x[I] > 0).cast(x.dtype)"),
        ("def one() = 1.5; y[I] = x[I] + one()", "x[I] + 1.5"),
        ("def gelu(v) = v + 1; y[I] = gelu(x[I])", "x[I] + 1"),
        ("def x(v) = -v; y[I] = x[I].call('x')", "-x[I]"),
        ("def f(\n  v,\n) = (v +\n 1)  # a comment\n\ndef g(v) = v\ny[I] = f(x[I])", "x[I] + 1"),
    ],
)
def test_a_call_is_its_body_and_shares_its_records(text, plain):
    assert outline(parse(text)) == outline(parse(f"y[I] = {plain}"))
    np.testing.assert_array_equal(result(text, x=x), result(f"y[I] = {plain}", x=x))


def test_a_body_takes_scalar_arguments_in_the_order_of_the_text():
    text = "def f(v) = v * k; def g(k) = f(k) + k; t[I] = x[I] + c; y[I] = g(t[I])"
    assert parse(text).arguments == ("k", "x", "c")
    np.testing.assert_array_equal(result(text, x=x, c=1, k=3), (x + 1) * 4)


def test_an_ignored_argument_is_still_an_input_that_sets_extents():
    text = "def first(a, b) = a; y[I] +=! first(x[I], w[J])"
    np.testing.assert_array_equal(result(text, x=x, w=np.full(3, np.nan)), x * 3)


def test_a_choice_in_a_body_guards_the_reads_in_its_arguments():
    program = typed("def f(c, v) = v if c else 0; y[I] = f(I > 0, x[I - 1]) + x[I]", x=x)
    assert not any(read.checked for read in program.statements[0].reads)


def test_the_new_words_are_still_names():
    text = "def[I] = gelu[I] * uniform\nsilu[def] = def[def] + softplus[]"
    got = result(text, gelu=x, uniform=2, softplus=np.array(1.0))
    np.testing.assert_array_equal(got, x * 2 + 1)
    assert parse("y[I] = x[I] *\ndef\nz[I] = y[I]").scalars == ("def",)


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("def f(v) = f(v); y[] = f(1)", 12, "`f` calls itself"),
        ("def f(v) = g(v); def g(v) = f(v); y[] = f(1)", 12, "`g` is used before it is defined"),
        ("y[] = relu(1); def relu(v) = v", 7, "`relu` is used before it is defined"),
        ("def f(v) = v; def f(v) = v; y[] = 1", 19, "`f` is defined twice"),
        ("def const(v) = v; y[] = 1", 5, "`const` cannot be redefined"),
        ("def f(v, v) = v; y[] = 1", 10, "`f` has two parameters named `v`"),
        ("def f(v) = v; y[] = f(1, 2)", 21, "`f` takes 1 argument, not 2"),
        ("def f(v) = v[0]; y[] = 1", 12, "the parameter `v` is one value"),
        ("def f(v) = v * I; y[I] = f(x[I])", 16, "a function sees no axes"),
        ("def f(v) = v * w[J]; y[I] +=! f(x[I])", 18, "a function sees no axes"),
        ("def f(v) = v / I.val(); y[I] = f(x[I])", 16, "a function sees no axes"),
        ("def f(v) = v * w[...]; y[...] = f(x[...])", 18, "a function sees no axes"),
        ("def f(i) = i.val(); y[I] = f(x[I])", 30, "the function takes `i.val()`"),
        ("def f(v): return v", 9, "expected `=`"),
        ("def f(v, b=1) = v", 11, "expected `,` or `)`"),
        ("def if(v) = v", 5, "expected a function's name"),
        ("def f(v) = v where I in 3", 14, "expected an operator or the end of the function"),
        ("def f(v) = v", 1, "the program has only functions"),
        ("y[] = uniform()", 7, "`uniform` takes 1 to 32 integers"),
        ("y[I] = uniform(I, x[I])", 19, "an argument of `uniform` must be an integer"),
    ],
)
def test_errors_point_at_their_cause(text, column, message):
    with pytest.raises(es.ProgramError) as caught:
        typed(text, x=x, w=x)
    assert str(caught.value).startswith(f"line 1, column {column}: {message}")


def test_an_error_in_a_body_shows_the_call_too():
    with pytest.raises(es.ProgramError) as caught:
        typed("def low(v) = v & 1\ndef f(v) = low(v)\ny[I] = f(n[I]) + f(x[I])", x=x, n=("int8", 5))
    lines = str(caught.value).splitlines()
    assert lines[0].startswith("line 1, column 14: `&` is bitwise")
    assert lines[3] == "line 3, column 18: in this call of `f`"


def test_expansion_has_a_stated_limit():
    doubling = "def f0(v) = v + 1\n" + "".join(
        f"def f{n + 1}(v) = f{n}(f{n}(v))\n" for n in range(200)
    )
    squares = "def f(v) = v * v\ny[I] = " + "f(" * 60 + "x[I]" + ")" * 60
    for text in (doubling + "y[] = f200(1)", squares):
        with pytest.raises(es.ProgramError, match="may add at most 50,000"):
            parse(text)


def test_the_other_dialects_have_no_new_forms():
    for text in ("def f(v) = v; y[N] = f(x[N])", "y[...] = x[...]", "y[N] = uniform(N) + x[N]"):
        with pytest.raises(es.ProgramError):
            parse(text, dialect="antares")


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *(("sqr", "sqrt"), ("tnah", "tanh"), ("sigmiod", "sigmoid"), ("GELU", "gelu")),
        *(("maximum", "max"), ("arctan", "atan"), ("soft_plus", "softplus"), ("swihs", "swish")),
        *((name, None) for name in ("selu", "elu", "mish", "sinc", "softmax", "lgamma", "g")),
        *((name, None) for name in ("leaky_relu", "hardtanh", "cbrt", "square", "logsumexp")),
    ],
)
def test_a_hint_is_offered_only_when_it_is_likely(name, meant):
    with pytest.raises(es.ProgramError, match="there is no function") as caught:
        parse(f"def swish(v) = v; y[I] = {name}(x[I])")
    advice = str(caught.value).splitlines()[-1]
    assert advice.startswith(f"Did you mean `{meant}`?" if meant else "Define it")


def test_short_names_are_not_slips_for_each_other():
    assert likely("gelu", ["relu"]) is likely("z", ["x", "y"]) is likely("w1", ["w2"]) is None
    assert (likely("bb", ["a", "b"]), likely("Y", ["x", "y"])) == ("b", "y")
    assert likely("int4", ["int8"]) is likely("floor_div", ["floor"]) is None
    assert (likely("sine", ["sinh", "sin"]), likely("alfa", ["alpha"])) == ("sin", "alpha")
