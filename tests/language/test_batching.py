"""A batched program gives, for each member of the batch, what the program gives for it."""

import random

import numpy as np
import pytest

from einsmith.language.batching import batched_text
from einsmith.language.parse import parse
from einsmith.reference.evaluator import evaluate
from tests.language.typed import result, typed
from tests.programs.corners import CornerWriter
from tests.programs.functions import FunctionWriter
from tests.programs.generator import random_case
from tests.programs.ranks import RankWriter
from tests.programs.recurrences import RecurrenceWriter


def check(text, arguments, others, outputs=None):
    """`others` holds a second value for each batched input."""
    parsed = parse(text, outputs=outputs)
    ranks = {n: v.ndim for n, v in arguments.items() if n not in parsed.scalars}
    whole, batched = batched_text(parsed.for_ranks(ranks), list(others))
    members = arguments, arguments | others
    stacked = {n: np.stack([each[n] for each in members]) for n in arguments if n in batched}
    values = arguments | stacked
    got = evaluate(typed(whole, parsed.arguments, parsed.outputs, **values), values)
    for at, member in enumerate(members):
        wanted = evaluate(typed(text, outputs=outputs, **member), member)
        for name in parsed.outputs:
            own = got[name][at] if name in batched else got[name]
            np.testing.assert_allclose(own, wanted[name], 1e-9, 1e-9, err_msg=whole, strict=True)


def check_seed(seed, writer):
    case, chance = random_case(seed, 300, writer=writer), random.Random(seed)
    arrays = [n for n, v in case.arguments.items() if isinstance(v, np.ndarray)]
    chosen = chance.sample(arrays, chance.randint(min(len(arrays), 1), len(arrays)))
    if chosen and " =. " not in case.text and not case.breaks_a_limit():
        values = (case.arguments[name] for name in chosen)
        others = [np.array(np.flip(v) if v.dtype.kind == "f" else v) for v in values]
        check(case.text, case.arguments, dict(zip(chosen, others, strict=True)), case.outputs)


@pytest.mark.parametrize("writer", [FunctionWriter, CornerWriter, RankWriter, RecurrenceWriter])
def test_random_programs(writer):
    for seed in range(8):
        check_seed(seed, writer)


@pytest.mark.parametrize(
    "text",
    [
        "y[k] = x[k] * 2; z[I] = y[I] * k + k / I.val()",
        "def first(a, b) = a; y[I] +=! first(w[I], x[J])",
        "def f(i) = x[i] / x.shape[0]; y[B] = f(B) * w[B] + x.shape[-1]",
        "h[..., T] = w[..., T] * h[..., T - 1].pad(x[0]) + 1",
        "y[I] = 1 where I in x.shape[0]; y[i[J]] +=. x[J].cast('int64')",
    ],
)
def test_forms_that_need_care(text):
    x, w = np.random.default_rng(0).standard_normal((2, 4)) * 3
    given = {"x": x, "w": w, "k": 3, "i": np.array([1, 1, 3, 0])}
    check(text, {name: given[name] for name in parse(text).arguments}, {"x": -w})


NEW_FORMS = [
    "y[..., I] +=! v[..., J] * x[..., i[..., J]] where J in range(p[..., I], p[..., I + 1])",
    "y[..., M] +=! x[..., M] * w[..., E] where M in range(p[..., E], p[..., E + 1])",
    "y[..., I] >=! f(x[..., J]) where J in range(p[..., I], p[..., after(I)])",
    "y[..., I] +=! x[..., J] if J in range(p[..., I], p[..., I + 1]) else 1 where I in 3",
    "y[..., I, R] top=! f(x[..., J] - w[..., I]) where R in 2",
    "y[..., R] argtop=! x[..., J] + uniform(3, J) where R in 3",
    "y[..., T] = f(y[..., after(T)].pad(w[..., 0])) + x[..., T]",
    "a[..., T] +=! y[..., T - 1, K].pad(0); y[..., T, K] = f(a[..., T]) * w[..., K] + x[..., T]",
]


def new_form(form):
    """Its text, and two values for each input."""
    text, data = f"def f(v) = tanh(v) * v; def after(n) = n + 1; {form}", np.random.default_rng(0)
    given = {name: data.standard_normal((2, 6)) for name in "vx"}
    given |= {"w": data.standard_normal((2, 3)), "i": data.integers(0, 6, (2, 6))}
    given |= {"p": np.array([[0, 1, 3, 6], [1, 3, 4, 5]])}
    return text, {name: given[name] for name in parse(text).arguments}


@pytest.mark.parametrize("form", NEW_FORMS)
def test_ranges_ranks_and_recurrences_take_functions_ellipses_and_batches(form):
    text, pairs = new_form(form)
    first, second = ({name: pair[at] for name, pair in pairs.items()} for at in (0, 1))
    wanted = [result(text.replace("..., ", ""), **each) for each in (first, second)]
    np.testing.assert_allclose(result(text, **pairs), wanted)
    for chosen in [*([name] for name in pairs), list(pairs)]:
        check(text, first, {name: second[name] for name in chosen})
