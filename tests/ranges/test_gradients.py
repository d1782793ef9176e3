"""Gradients through ranges from data, against finite differences."""

import numpy as np
import pytest
import torch

import einsmith as es
from einsmith.autodiff.derive import derive, saving
from einsmith.language.parse import parse
from einsmith.plan.group import elements
from tests.autodiff.test_gradient import check
from tests.language.typed import describe, typed
from tests.programs.generator import random_case
from tests.programs.ranges import RangeWriter
from tests.ranges.cases import CASES
from tests.ranges.test_plans import planned

_SMOOTH = [name for name, case in CASES.items() if case.expected.dtype == np.float64]
_FINITE = "\nt[I] = y[I].when(p[I] < p[I + 1], 0)"


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("name", _SMOOTH)
def test_each_form(name):
    case = CASES[name]
    check(case.text + _FINITE * (name in ("max", "min")), case.arguments)


@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    case = random_case(seed, points=200, smooth=True, writer=RangeWriter)
    check(case.text, case.arguments, case.outputs)


@pytest.mark.mostly_slow(5)
@pytest.mark.parametrize("name", ["csr_matrix", "softmax", "grouped", "scatter", "packed"])
def test_gradcheck(name):
    case = CASES[name]
    op, given = es.op(case.text), {n: torch.tensor(a) for n, a in case.arguments.items()}
    floats = [n for n, each in given.items() if each.is_floating_point()]

    def call(*values):
        return op(given | {n: each.clone() for n, each in zip(floats, values, strict=True)})

    assert torch.autograd.gradcheck(
        call, [given[n].requires_grad_() for n in floats], fast_mode=True
    )


def backward_plan(text, **shapes):
    """The plan of all gradients, from whatever the forward pass saves."""
    kinds = {name: "int32" if name in ("p", "col", "cu", "a") else "float16" for name in shapes}
    arrays = {name: (kinds[name], *np.atleast_1d(shape).tolist()) for name, shape in shapes.items()}
    tensors = {name: describe(name, array) for name, array in arrays.items()}
    wanted = [name for name in shapes if kinds[name] == "float16"]
    gradient = derive(parse(text), tensors, {}, wanted, ["y"], uses_saved=True)
    saved = saving(parse(text), tensors, {})
    forward, names = (saved.parsed, saved.outputs) if saved else (parse(text), {})
    made = {t.name: t for t in typed(forward.text, outputs=forward.outputs, **arrays).outputs}
    for name, source in {**names, gradient.seeds["y"]: "y"}.items():
        arrays[name] = (made[source].dtype.label, *made[source].shape)
    backward = gradient.parsed
    own = {name: arrays[name] for name in backward.arguments}
    return planned(backward.text, own, inputs=backward.arguments, outputs=backward.outputs)


@pytest.mark.parametrize("name", ["csr_matrix", "softmax", "max"])
def test_no_kernel_spans_rows_times_members(name):
    shapes = {
        "v": 10**7,
        "col": 10**7,
        "p": 10**6,
        "x": (10**5, 8) if name == "csr_matrix" else 10**7,
    }
    plan = backward_plan(CASES[name].text, **{n: shapes[n] for n in CASES[name].arguments})
    for group in (each for each in plan.groups if each.kind != "ragged"):
        assert np.prod([float(axis.extent) for axis in (*group.axes, *group.reduced)]) < 1e9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["packed", "causal"])
def test_attention_stores_no_scores(name):
    x, ends = (2**15, 64), {"cu": 65} if name == "packed" else {"a": 2**15}
    plan = backward_plan(CASES[name].text, q=x, k=x, v=x, **ends)
    assert max(elements(write.tensor) for group in plan.groups for write in group.writes) < 2**23


def test_a_grouped_products_gradients_are_grouped_products():
    plan = backward_plan(CASES["grouped"].text, x=(4096, 256), w=(8, 512, 256), p=9)
    assert not any(group.kind == "ragged" for group in plan.groups)
