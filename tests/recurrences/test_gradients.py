"""Gradients through time, against finite differences and PyTorch's own of a loop."""

import numpy as np
import pytest
import torch

import einsmith as es
from tests.autodiff.test_gradient import check
from tests.recurrences.cases import EXAMPLES

random = np.random.default_rng(0)


@pytest.mark.parametrize("name", EXAMPLES)
def test_derived_programs_agree_with_finite_differences(name):
    check(EXAMPLES[name].text, EXAMPLES[name].arguments(random, "float64", t=6))


def test_a_gather_of_the_states_is_summed_before_the_reverse_recurrence():
    text = "h[T] = tanh(h[T - 1].pad(0) + x[T]); y[I] = h[ids[I]]"
    check(text, {"x": random.standard_normal(7), "ids": np.array([6, 2, 2, 0])})


def test_a_stabiliser_that_is_part_of_the_state_keeps_its_gradient():
    text = """
        m[T] = max(f[T] + m[T - 1].pad(0), i[T])
        n[T] = exp(f[T] + m[T - 1].pad(0) - m[T]) * n[T - 1].pad(1) + exp(i[T] - m[T])
    """
    check(text, {"f": random.standard_normal(7), "i": random.standard_normal(7)})


@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("name", ["gated", "lstm", "delta_rule", "viterbi"])
def test_gradcheck(name):
    example = EXAMPLES[name]
    op, arguments = es.op(example.text), example.arguments(random, "float64", b=2, t=4, k=3, v=2)
    tensors = [torch.from_numpy(arguments[each]).requires_grad_() for each in op.inputs]
    assert torch.autograd.gradcheck(op, tensors, fast_mode=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["gated", "rnn", "lstm", "delta_rule", "forward_algorithm"])
def test_gradients_on_a_gpu(name, dtype):
    example = EXAMPLES[name]
    arguments = example.arguments(random, b=20, t=70, k=72, v=40)
    narrow = {n: (torch.from_numpy(a) * 0.3).to("cuda", dtype) for n, a in arguments.items()}
    found = []
    for function, kind in (
        (es.op(example.text), dtype),
        (lambda **named: example.loop(torch, **named), torch.float64),
    ):
        leaves = {n: each.to(kind).detach().requires_grad_() for n, each in narrow.items()}
        result = function(**leaves)
        seed = torch.arange(result.numel(), device="cuda").sin().reshape(result.shape)
        found.append(
            [result, *torch.autograd.grad(result, [*leaves.values()], seed.to(dtype).to(kind))]
        )
    for ours, theirs in zip(*found, strict=True):
        assert (ours - theirs).norm() <= (1e-4 if dtype is torch.float32 else 0.05) * theirs.norm()
