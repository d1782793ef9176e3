"""The text of COMPUTE_V1: what it may say, and that nothing in it ever runs."""

import numpy as np
import pytest

import einsmith as es
from einsmith.compat.backends import backend_for
from einsmith.compat.compute import DEFAULT, read_compute
from einsmith.compat.interpreter import interpret

COPY = 'einstein_v2("y[N] = x[N]", {"x": "float32[4]"})'


@pytest.mark.parametrize(
    "text",
    [
        "a, (b, c) = 7, [2, 3]; d = e = a // b * c - a % c; e += 2 ** 10; v = [d, e, -a / 2]",
        "n = 8; v = f'{n * 2:03d} {n / 3:.2f} {{x}} {n!r:>{n}}' + '%d, %s' % (n, 'a') + 'b' * 2",
        "a = 1; \\\n  b = '''x \\\n y\n z'''\r\nv = a, b  ## @: plan/default",
        "s = [4, 5, 6]; v = {'k': s[1:] + [s[-1], *s], **{'m': max(s), 'n': len(s) > 2 >= 1}}",
        "a = 0; v = (1 if a else 2, a or 3, a and 4, not a, int(7 / 2), abs(-2), str(5), ~5 << 3)",
    ],
)
def test_values_are_pythons(text):
    scope = {}
    exec(text, scope)
    assert interpret(f"{text}\neinstein_v2(v, key=v)") == ([scope["v"]], {"key": scope["v"]})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("import os", "an import"),
        ("from os import path", "an import"),
        ("__import__('os').system('true')", "a call of `__import__`"),
        ("open('x', 'w')", "a call of `open`"),
        ("a = eval('1')", "a call of `eval`"),
        ("a = f'{exec(\"1\")}'", "a call of `exec`"),
        ("a = ().__class__", "the attribute `.__class__`"),
        ("a = '{0.__class__}'.format(1)", "the attribute `.format`"),
        ("a = lambda: 1", "`lambda`"),
        ("a = [n for n in (1, 2)]", "a comprehension"),
        ("while True: pass", "a loop"),
        ("def f(): pass", "a function definition"),
        ("a = b'x'", "type bytes"),
        ("a = [1]; a[0] = 2", "an item"),
        ("a = b", "`b`, which it never sets"),
        ("a, b = 1, 2, 3", "3 value.* 2 names"),
        ("a = 1 / 0", "division by zero"),
        ("a = 1 +", "syntax error at line 1"),
        ("a = \u201cb\u201d", "invalid character"),
        ("a = 9 ** 9 ** 9", "too large"),
        ("a = 1 << 10 ** 12", "too large"),
        ("a = 2 ** 100; a *= a", "too large"),
        ("a = 1e308 ** 2", "OverflowError"),
        ("a = 'x' * 10 ** 12", "too much work"),
        ("a = 10 ** 12 * [0]", "too much work"),
        ("a = 'xx'" + "; a = a + a" * 60, "too much work"),
        ("a = [1]" + "; a = [a, a]" * 60, "too much work"),
        ("a = f'{1:1000000000000}'", "width"),
        ("a = '%1000000000000d' % 1", "width"),
        ("a = '%*d' % (10 ** 12, 1)", "width"),
        ("a = " + "-" * 5000 + "1", "nested"),
        ("a = 1" + " + 1" * 20000, "nested"),
        ("#" * 300_000, "at most 200,000 characters"),
        (COPY, "`einstein_v2` before the end"),
    ],
    ids=lambda value: value[:30],
)
def test_the_rest_is_refused_by_name(text, words):
    with pytest.raises(es.ProgramError, match=words):
        read_compute(f"- {text}\n{COPY}")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("a = 1", "must end in"),
        (f"{COPY}; a = 1", "must end in"),
        ('einstein_v2("y[N] = x[N]")', "takes exprss, input_dict"),
        ('einstein_v2("y[N] = x[N]", {}, exprss="")', "given twice"),
        ('einstein_v2("y[N] = x[N]", input_dic={})', "not one of its arguments"),
        ('einstein_v2("y[N] = x[N]", {"X": "int8[1]"})', "Did you mean `X`"),
        ('einstein_v2("y[N] = x[N] * a", {"x": "int8[1]"})', "`a` is not a tensor"),
        ('einstein_v2("y[N] = x[N]", {"x": "flaot32[1]"})', "`float32`"),
        ('einstein_v2("y[N] = x[N]", {"x": {"shape": [1]}})', "must be"),
        ('einstein_v2("y[N] = x[N]", {"x": {"dtype": "int8", "shape": [-1]}})', "whole number"),
        ('einstein_v2("y[N] = x[N]", {"x": "int8[2, 2]"})', "its shape is"),
        ('einstein_v2("y[N] = x[N]", {"x": f"int8[{10 ** 20}]"})', "too large"),
        ('einstein_v2("y[N] = N where N in 1000000000000000", {})', "too large"),
        ('einstein_v2("y[N] = x[N]", {"x": "int8[1]"}, ["z"])', "never assigned"),
    ],
)
def test_a_wrong_call_is_explained(call, words):
    with pytest.raises(es.Error, match=words):
        read_compute(f"- {call}")


def test_inputs_and_outputs_are_sorted_and_only_the_used_count():
    compute = read_compute(
        '- einstein_v2(extra_outputs=["z", "t"], exprss="z[] +=! b[N]; t[N] = b[N] + a10[];'
        ' u[N] = (t[N] * a2[N]).cast(kind.dtype())", input_dict={"b": "float[3]", "spare": 0,'
        ' "a2": {"dtype": "int8", "shape": (6 / 2,)}, "a10": {"dtype": "float16", "shape": []},'
        ' "kind": "int64[9]"})'
    )
    assert [tensor.name for tensor in compute.sources] == ["a10", "a2", "b"]
    assert compute.inputs["a10"] == es.Spec("float16", (1,))
    assert compute.inputs["b"] == es.Spec("float32", (3,))
    assert compute.outputs == ("t", "u", "z")
    assert compute.program.outputs[1].dtype.label == "int64"


def test_a_named_size_follows_its_input_or_else_takes_its_sample():
    compute = read_compute(
        '- einstein_v2("y[N, M] = x[N % alter(`n:2`)] * alter(`k:10`) where N in n:2, M in m:3",'
        ' {"x": {"dtype": "int32", "shape": ["n:4"]}})'
    )
    assert compute.dynamic == {"x": [0]}
    for count in (4, 7):
        x = np.arange(count, dtype="int32")
        assert compute.op()(x)[0].tolist() == np.repeat(10 * x[:, None], 3, 1).tolist()


@pytest.mark.parametrize("ending", ["\n", " # \\", " # ??/", " # \u2028int main;"])
def test_the_text_fits_one_comment_of_c(ending):
    written = read_compute(
        f'- n = 4\neinstein_v2("""y[N] =\n x[N]""", {{"x": f"int8[{{n}}]"}}){ending}'
    )
    assert written.text.isprintable() and written.text.endswith(")")
    again = read_compute(written.text)
    assert (again.key, again.text) == (written.key, written.text)
    assert read_compute(DEFAULT).text == DEFAULT


def test_back_ends():
    assert (backend_for("c-scpu").target, backend_for("c-scpu").threads) == ("cpu", 1)
    kinds = {
        "c-cuda_win64": "cuda",
        "c-rocm": "rocm",
        "c-ocl_intel": "opencl",
        "c-vulkan": "webgpu",
    }
    assert {name: backend_for(name).target for name in kinds} == kinds
    for name, words in [("c-ipu", "Use c-mcpu"), ("c-cdua", "c-cuda"), ("c-ocl_\nx", "no")]:
        with pytest.raises(es.TargetError, match=words):
            backend_for(name)
