"""Attention written out in float64, and what the tests of fused attention compare with it."""

import math

import pytest
import torch

from einsmith.ir.walk import hint
from tests.torch.compile.support import assert_same

TOLERANCES = {torch.float64: 1e-6, torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 4e-3}
devices_in_full = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.unsampled), pytest.param("cuda", marks=pytest.mark.gpu)],
)
"""On the CPU only with --full."""


def operands(device, dtype, batch=2, heads=(4, 4), rows=70, keys=None, width=16):
    torch.manual_seed(0)
    shapes = [(batch, heads[0], rows, width), *[(batch, heads[1], keys or rows, width)] * 2]
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def widened(tensors):
    return [x.detach().double().requires_grad_() for x in tensors]


def written_out(q, k, v, change=None, visible=None, factor=1, scale=None):
    """The result and the logsumexp. `change` takes the scores, and `factor` scales the weights."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.size(3) ** -0.5)
    scores = change(scores) if change else scores
    scores = scores if visible is None else scores.where(visible, -math.inf)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.where(~is_empty, 0)
    logsumexp = scores.logsumexp(-1, keepdim=True).where(~is_empty, -math.inf)
    return (scores.softmax(-1) * ~is_empty * factor) @ v, logsumexp[..., 0]


def assert_gradients(result, trained, expected, references):
    """The result, and its gradients for a random cotangent."""
    cotangent = torch.randn_like(result)
    ours = result, *torch.autograd.grad(result, trained, cotangent)
    theirs = expected, *torch.autograd.grad(expected, references, cotangent.double())
    assert_same([x.double() for x in ours], theirs, TOLERANCES[result.dtype])


def groups_of(report):
    plans = (kernel._details.providers.compiler.plan("full") for kernel in report.kernels)
    return [group for plan in plans for group in plan.groups]


def largest_stored(report):
    """The most elements in any tensor that a kernel reads or writes."""
    tensors = (each.tensor for group in groups_of(report) for each in (*group.writes, *group.reads))
    return max(math.prod(map(hint, x.shape)) for x in tensors)
