"""Feeds every parser damaged text. Each must give a result or an `es.Error`, and nothing else.

python -m tests.language.fuzz 0 20000 [einsmith antares autort einsum compute config]
"""

import json
import math
import random
import re
import sys
import traceback
import warnings
from contextlib import suppress
from functools import cache, partial

import numpy as np

import einsmith as es
from einsmith.autodiff.derive import symbolic
from einsmith.compat.compute import read_compute
from einsmith.compiler.config import FIELDS
from einsmith.ir.walk import hint
from einsmith.language.bind import bind
from einsmith.language.canonical import outline
from einsmith.language.einsum import einsum_program
from einsmith.language.parse import parse
from einsmith.providers.selection import read_config
from einsmith.reference.evaluator import evaluate
from tests.language.typed import describe, result

PROGRAMS = {
    "einsmith": [
        "p[M, N] +=! x[M, K] * x[N, K]; y[M, N] = max(p[M, N] + v[N], 0) * s",
        "y[P] >=! v[P * 2 + R - 1].pad(-inf) where P in v.shape[0] // 2, R in range(0, 3, 1)",
        "x[i[I] % 3, J] +=. x[I, J].cast(v.dtype).when([I < 2, not J == 1], const(1, 'float32'))",
        "y[I] argmax=! (i[I] << 2 & ~K) / I.val() if 0 < K <= n or i[K] else s ** 2 where K in n",
        "y[I, I, 0] = v[-I + 2] + v[I // 2 + I % 2].call('exp') + v[I * n >> 1]",
        "t[I] |=! x[I, J] > z[]\ny[I] = clamp(b[I] ^ t[I], -1, 2 ** 3) where I in range(1, 3)",
        "def f(a, n) = a * gelu(a + n) ** -1.5 * s\ndef g(j) = v[j] + f(j, 2); y[I] = g(I)",
        "y[..., N] +=! x[..., K] * x[N, K]; t[...] = y[...] if uniform(n, i[0]) < s else silu(s)",
    ],
    "antares": [
        "t[N] >=! x[N, K]; t[N] += (x[N, K] - t[N]).call(`exp`); y[N, K] = x[N, K] / t[N]",
        "y[N] = v[(N - 1) / 2].when([N > 0, N < 4], const(0.0).cast(v[].dtype())) where N in n:4",
        "y[] |=! b[N].when([~b[N] & i[N], N == 1], 0, merge_op=`any`) // alter(`n:2`) + 1 / 2",
        "y[N] = f_op(`max`, v[N].up_cast(), 0.5).call(`floor`, [], `int64`) % x.val(1) - z[]",
        "x[i[N], -0 + M] >=. N.cast((v[K] * N.val()).dtype()).call(`remainder`) where M in 2",
    ],
    "autort": [
        "w[S] = (b[S / 2] >> S % 2 * 4).call(strs.bitwise_and, 15) * v[S].like(1)\ny[] +=! w[S]",
        "x[i[N] % 2, N] = v[N % v.size(0)].to(x.dtype()).when((i[N] > 0) & (N < 2) | b[N])",
        "y[N] <=! v[b[K].unsigned_cast()].when(K < N) where N in 3\nv[N] = y[N].when(z[] > 0)",
    ],
}
COMPUTES = [
    '- a, (b, c) = 2, [3, 4]; a += b ** 2 // c; einstein_v2(f"y[N] = x[N] where N in {a:d}",'
    ' {"x": {"dtype": "float32", "shape": [a * 2, *[c][1:]]}}, extra_outputs=["y"]) ## @: plan',
    '- s = "int8[%d, N:4]" % max(1, -2 << 1); d = {"x": s if s and 1 < 2 else 0};\\\n einstein_v2('
    'input_dict={**d}, exprss="""y[M] +=! x[0, N] * alter(`N:2`) where M in N:3""" + ";" * 2)',
]
CONFIGURED = [
    ("c[M, N] +=! a[M, K] * b[K, N]", [(40, 24), (24, 33)]),
    ("m[I] >=! a[I, K]; y[I, K] = exp(a[I, K] - m[I]) * b[K]", [(9, 70), (70,)]),
    ("y[I, J] = a[J, I] + b[I]", [(20, 17), (17,)]),
    ("y[I, J] +=! a[I, K].when(K <= J, 0) * b[I] where J in 40", [(3, 40), (3,)]),
    ("s[I, J] +=! a[I, K] * a[J, K]; y[I, D] +=! exp(s[I, J]) * b[J, D]", [(32, 16), (32, 16)]),
]
PLACES = [
    ("cpu:avx2", None),
    ("cuda:sm_90", None),
    ("cuda:sm_80", "simt"),
    ("webgpu:generic", None),
]
ARRAYS = {
    "x": np.ones((3, 3), np.float32),
    "v": np.ones(3, np.float16),
    "i": np.arange(3),
    "b": np.arange(3, dtype=np.int8),
    "z": np.ones((), np.float64),
}
ODD_WORDS = ["1e400", "0.5", "9223372036854775807", "2147483648", "18446744073709551615", "-1", "0"]
ODD_WORDS += ["True", "None", "nan", "uint64", "'bool'", "'float8_e5m2'", "é", "\n", "()", "[]"]
ODD_LETTERS = "\0\\\"'`#;:.{}\r\t²٣\u0301\u201c\u2028\ufeff\ud800%"
ODD_FIELDS = [
    0,
    -1,
    1,
    2,
    3,
    8,
    16,
    64,
    4096,
    2**70,
    0.5,
    True,
    False,
    None,
    {},
    [],
    [[]],
    [0],
    [1],
]
ODD_FIELDS += [[0, 1], [1, 0], [2, 2], [1, 1, 1], [64, 64], ["pad"], ["depth", "lane"], "", "all"]
ODD_FIELDS += ["map", "reduce", "contract", "chain", "scan", "simt", "hopper", "aten", "ck", "fma"]


def split(text):
    return re.findall(r"`[^`]*`|'[^']*'|\d+\.\d+|\w+|[-+*/<>=!&|]+\.?|[^ ]", text)


def damaged(chance, seeds):
    """A seed with a few words replaced, dropped or added, and now and then a stray letter."""
    words = [word for seed in seeds for word in split(seed)] + ODD_WORDS
    text = chance.choice(seeds)
    for _ in range(chance.choice((1, 1, 2, 3))):
        old = chance.choice(split(text) or [""])
        start = chance.choice([found.start() for found in re.finditer(re.escape(old), text)])
        alike = [word for word in words if word[0].isalnum() == old[:1].isalnum()]
        donor = chance.choice(seeds)
        part = chance.choice(re.findall(r"\w+\[[^\[\]]*\]|\.\w+\([^()]*\)|\([^()]*\)", donor))
        new = chance.choices(
            [chance.choice(alike), "", old + part, part, old + chance.choice(ODD_LETTERS)],
            [12, 2, 2, 2, 1],
        )[0]
        text = text[:start] + new + text[start + len(old) :]
    return text


def program_case(dialect, chance):
    text = damaged(chance, PROGRAMS[dialect])
    yield text
    parsed = parse(text, dialect=dialect)
    again = parse(text, parsed.listed, parsed.outputs, dialect)
    assert outline(again) == outline(parsed)
    names = [name for name in parsed.arguments if name not in parsed.scalars]
    arrays = {name: ARRAYS.get(name, ARRAYS["v"]) for name in names}
    tensors = {name: describe(name, array) for name, array in arrays.items()}
    scalars = {name: 2 if name in parsed.sizes else int for name in parsed.scalars}
    with suppress(es.Error):
        bind(parsed, symbolic(tensors)[0], scalars)
    program = bind(parsed, tensors, scalars)
    loops = [(*each.axes, *each.reduced) for each in program.statements]
    if all(math.prod(max(hint(axis.extent), 1) for axis in axes) < 1000 for axes in loops):
        with suppress(IndexError):
            evaluate(program, arrays | dict.fromkeys(parsed.scalars, 2))


def einsum_case(chance):
    """NumPy's values, wherever both take the subscripts."""
    marks = ["i", "j", "k", "I", "...", ",", "->", " ", ".", "-", "é", "1"]
    subscripts = "".join(
        chance.choices(marks, [9, 9, 5, 1, 3, 6, 2, 1, 0.2, 0.2, 0.1, 0.1], k=chance.randrange(9))
    )
    terms = subscripts.partition("->")[0].split(",")
    ranks = [sum(map(str.isalpha, t)) + chance.randrange(3) * ("..." in t) for t in terms]
    shapes = [[chance.choice((2, 2, 2, 2, 2, 1, 3, 0)) for _ in range(rank)] for rank in ranks]
    yield f"{subscripts!r} on {shapes}"
    arrays = [np.arange(1, math.prod(shape) + 1).reshape(shape) for shape in shapes]
    try:
        wanted = np.einsum(subscripts, *arrays)
    except ValueError:
        wanted = None
    try:
        found = result(
            einsum_program(subscripts, shapes), **{f"x{at}": a for at, a in enumerate(arrays)}
        )
    except es.Error:
        assert wanted is None, "NumPy takes it"
        raise
    assert wanted is None or np.array_equal(found, wanted)


def compute_case(chance):
    text = damaged(chance, COMPUTES)
    yield text
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python's parser remarks on odd escapes
        compute = read_compute(text)
        assert compute.text.isprintable() and read_compute(compute.text).key == compute.key


@cache
def provider_set(program, place):
    (text, shapes), (target, providers) = CONFIGURED[program], PLACES[place]
    dtype = "float16" if target == "cuda:sm_90" else "float32"
    op = es.op(text, target=target, providers=providers)
    found = op._variant(*(es.Spec(dtype, shape) for shape in shapes)).provider_set
    return found, found.default().to_text()


def config_case(chance):
    program, place = chance.randrange(len(CONFIGURED)), chance.randrange(len(PLACES))
    supplier, text = provider_set(program, place)
    config = json.loads(text)
    kernel, names = config["kernels"][0], list(FIELDS)
    for _ in range(chance.choice((1, 1, 2))):
        if chance.random() < 0.1:
            config[chance.choice([*config, "provider"])] = chance.choice(ODD_FIELDS)
        else:
            name = chance.choice(names)
            kind = type(json.loads(json.dumps("" if name == "skeleton" else FIELDS[name].default)))
            alike = [value for value in ODD_FIELDS if type(value) is kind]
            kernel[name] = chance.choice(alike if chance.random() < 0.9 else ODD_FIELDS)
    text = json.dumps(config)
    text = text[: chance.randrange(len(text))] if chance.random() < 0.03 else text
    yield f"{CONFIGURED[program][0]} on {PLACES[place]} with {text}"
    supplier.generate(read_config(text))


KINDS = {dialect: partial(program_case, dialect) for dialect in PROGRAMS}
KINDS |= {"einsum": einsum_case, "compute": compute_case, "config": config_case}


def is_accepted(kind, seed):
    """A case first gives its input, so that a failure can show it, and then runs."""
    case = KINDS[kind](random.Random(seed))
    shown = next(case)
    try:
        next(case, None)
    except es.Error:
        return False
    except Exception as error:
        error.add_note(f"{kind} {seed}: {shown!a}")
        raise
    return True


def main(first, count, *kinds):
    seen = set()
    for kind in kinds or KINDS:
        accepted = failed = 0
        for seed in range(int(first), int(first) + int(count)):
            try:
                accepted += is_accepted(kind, seed)
            except Exception as error:
                failed += 1
                place = traceback.extract_tb(error.__traceback__)[-1]
                if (place.filename, place.lineno) not in seen:
                    seen.add((place.filename, place.lineno))
                    traceback.print_exception(error, limit=-3)
        print(f"{kind}: {accepted} of {count} accepted, {failed} failed", flush=True)
    return bool(seen)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
