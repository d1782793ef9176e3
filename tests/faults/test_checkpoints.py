"""The backward pass sees the random numbers that the forward pass drew."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import einsmith.torch
from tests.faults.support import through

NOISES = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "randn_like": lambda x: x * torch.randn_like(x),
    "uniform": lambda x: x * torch.empty_like(x).uniform_(),
}
"""Each is linear, so at 1 its gradient equals its result."""


def _assert_same_noise(function, device, forward=nullcontext, backward=nullcontext):
    x = torch.ones(8, 64, device=device, requires_grad=True)
    with forward():
        y = function(x)
    with backward():
        y.sum().backward()
    torch.testing.assert_close(x.grad, y.detach())
    assert y.std() > 0.1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("routed", ["forward", "backward"])
def test_one_pass_alone_is_routed(device, routed, reentrant):
    def noisy(x):
        for noise in NOISES.values():
            x = checkpoint(noise, x, use_reentrant=reentrant)
        return x

    _assert_same_noise(noisy, device, **{routed: einsmith.torch.use})


@pytest.mark.parametrize("routed", ["forward", "backward"])
def test_a_compiled_checkpoint(device, routed):
    function = through("compile", lambda x: checkpoint(NOISES["dropout"], x, use_reentrant=False))
    _assert_same_noise(function, device, **{routed: einsmith.torch.use})


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_other_random_calls_are_served(device, mode):
    with mode(), einsmith.torch.use() as log:
        torch.rand(8, device=device)
    assert log.served["rand"] == 1


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("budget", [0.0, 0.01])
@pytest.mark.parametrize("name", NOISES)
def test_a_memory_budget_draws_nothing_again(device, name, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        _assert_same_noise(through("compile", NOISES[name]), device)


def test_a_memory_budget_beside_a_checkpoint(device):
    def function(x):
        return F.dropout(checkpoint(NOISES["dropout"], x, use_reentrant=False), 0.3)

    with torch._functorch.config.patch(activation_memory_budget=0.0):
        _assert_same_noise(through("compile", function), device)


def test_two_draws_in_training_are_not_merged(device):
    def function(x):
        return x * (torch.randn_like(x) - torch.randn_like(x))

    _assert_same_noise(through("compile", function), device)


@pytest.mark.slow
def test_tracing_outlives_a_block_that_it_began_in():
    script = """if True:
        import einsmith.torch, torch
        from torch._dispatch.python import enable_python_dispatcher
        with einsmith.torch.use(skip="clone"), enable_python_dispatcher():
            torch.empty(1).clone()
        with enable_python_dispatcher():
            torch.empty(1).clone()
    """
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
