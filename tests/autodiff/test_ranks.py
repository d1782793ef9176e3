"""Gradients of `top=!`, and of scores that are read at the places of `argtop=!`."""

import numpy as np
import pytest
import torch

import einsmith as es
from einsmith.autodiff.derive import derive
from einsmith.ir.dtypes import FLOAT32
from einsmith.ir.expr import Tensor
from einsmith.language.parse import parse
from einsmith.torch.gradients import backward
from tests.autodiff.test_gradient import check
from tests.programs.generator import random_case
from tests.programs.ranks import RankWriter

NEAREST = """
    d[I, J] +=! (q[I, D] - x[J, D]) ** 2
    at[I, R] argtop=! -d[I, J] where R in 2
    y[I, R] = sqrt(d[I, at[I, R]])
"""
ROUTING = """
    s[I, J] +=! q[I, D] * x[J, D]
    v[R, I] top=! s[I, J] where R in 2
    z[I] +=! exp(v[R, I])
    y[I, R] = exp(v[R, I]) / z[I]
"""


def points(*shape, dtype=torch.float64):
    values = np.random.default_rng(shape).normal(size=shape)
    return torch.tensor(values, dtype=dtype, requires_grad=True)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("length", [5, 260])
@pytest.mark.parametrize("text", [NEAREST, ROUTING], ids=["nearest", "routing"])
def test_gradcheck_passes(text, length):
    assert torch.autograd.gradcheck(es.op(text), (points(3, 2), points(length, 2)), fast_mode=True)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "text",
    [
        "beam[T, R] top=! beam[T - 1, J // 2].pad(0) * 0.5 + g[T, J] where R in 3",
        "v[I, R] top=! g[I, J] ** 2 where J in range(1, 6, 2), R in range(1, 3)",
    ],
    ids=["beam", "ranges"],
)
def test_other_forms_pass_gradcheck(text):
    assert torch.autograd.gradcheck(es.op(text), (points(4, 6),), fast_mode=True)


def test_the_backward_pass_does_not_search_again():
    op, arguments = es.op(ROUTING), (points(3, 2), points(260, 2))
    found = backward(op, *arguments)
    assert "top=!" not in found.op.text
    assert found.forward.explain(*arguments).count("sort ->") == op.explain(*arguments).count(
        "sort ->"
    )


@pytest.mark.sampled(4)
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    case = random_case(seed, points=200, smooth=True, writer=RankWriter)
    check(case.text, case.arguments, case.outputs)


def test_the_first_of_ties_takes_the_gradient():
    s = torch.tensor([[1.0, 3, 3, 3, 7]], requires_grad=True)
    values = es.op("v[I, R] top=! s[I, J] where R in 3")(s)
    values.backward(torch.tensor([[1.0, 2, 4]]))
    assert s.grad.tolist() == [[0, 2, 4, 0, 1]]


def test_ties_in_a_range_from_data_do_not_share_a_gradient():
    s = torch.tensor([3.0, 3, 1, 7], requires_grad=True)
    op = es.op("v[I, R] top=! s[J] where J in range(ptr[I], ptr[I + 1]), R in 2")
    op(s, torch.tensor([0, 3, 4])).backward(torch.tensor([[1.0, 2], [4, 8]]))
    assert s.grad.tolist() == [1, 2, 0, 4]


def test_a_score_that_is_not_chosen_gives_no_nan():
    s = torch.tensor([0.0, 4, 16], requires_grad=True)
    es.op("r[J] = sqrt(s[J]); v[R] top=! r[J] where R in 2")(s).sum().backward()
    assert s.grad.tolist() == [0, 0.25, 0.125]


def test_a_search_has_no_gradient_for_each_pair():
    parsed = parse(NEAREST)
    tensors = {name: Tensor.dense(name, FLOAT32, (n, 8)) for name, n in (("q", 99), ("x", 9999))}
    text = derive(parsed, tensors, {}, ["q", "x"], ["y"]).parsed.text
    pairs = [line for line in text.splitlines() if "I, J" in line.partition("=")[0]]
    assert pairs and not any(line.startswith("d_") for line in pairs)
