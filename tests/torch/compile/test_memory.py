"""What a training step saves, and when it lets go of it."""

import copy
import weakref

import pytest
import torch
from torch import nn

from einsmith.torch.compile import runner
from tests.torch.compile.support import assert_same, compiled, interpret, strict

pytestmark = strict


def gradients(function, arguments, trained, scale=1.0):
    result = function(*arguments)
    torch.manual_seed(1)
    cotangent = torch.randn(result.shape, dtype=torch.float64).bfloat16().to(result) * scale
    return [result.detach(), *torch.autograd.grad(result, trained, cotangent)]


def widened(tensors):
    return [each.double() for each in tensors]


def _trained(arguments, dtype=None):
    copies = [
        x.to(dtype, copy=True).requires_grad_() if x.is_floating_point() else x for x in arguments
    ]
    return copies, [each for each in copies if each.requires_grad]


def assert_near_float64(ours, function, arguments, scale=1.0):
    """The result and each gradient are about as near as eager mode's."""
    exact = gradients(function, *_trained(arguments, torch.float64), scale)
    results = (gradients(each, *_trained(arguments), scale) for each in (ours, function))
    for got, eager, truth in zip(*results, exact, strict=True):
        assert (got.dtype, got.shape) == (eager.dtype, eager.shape)
        allowed = 2 * (eager - truth).norm() + 2 * torch.finfo(got.dtype).eps * truth.norm()
        assert (got - truth).norm() <= allowed


def saved_by(function, arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x), lambda _: None):
        function(*_trained(arguments)[0])
    return saved


def largest_saved(function, arguments):
    """In elements."""
    return max(each.numel() for each in saved_by(function, arguments))


@pytest.fixture
def segment_calls(monkeypatch):
    """Cuts plans wherever that saves a byte. Gives a list of what to call before each segment."""
    callbacks, bind = [], runner.bind_plan

    def bind_watched(*arguments):
        run = bind(*arguments)
        return lambda *addresses: ([each() for each in callbacks], run(*addresses))[1]

    monkeypatch.setattr(runner, "_HOST_SLACK", 0)
    monkeypatch.setattr(runner, "bind_plan", bind_watched)
    interpret(monkeypatch)
    return callbacks


def tower():
    return nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(300, 300), nn.Tanh())))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_backward_pass_frees_each_saved_tensor_after_its_last_use(segment_calls, dynamic):
    model, x = tower(), torch.randn(40, 300)
    exact = copy.deepcopy(model).double()
    expected = gradients(exact, [x.double()], [*exact.parameters()])
    function, saved, alive = compiled(model, dynamic)[0], [], []

    def pack(tensor):
        saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    segment_calls.append(lambda: alive.append(sum(each() is not None for each in saved)))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        results = gradients(function, [x], [*model.parameters()])
    assert_same(widened(results), expected)
    counts = [count for count in alive if count]
    assert counts == sorted(counts, reverse=True) and len({*counts}) >= 3


def test_a_retained_graph_keeps_its_saved_tensors(segment_calls):
    model, x = tower(), torch.randn(40, 300)
    loss = compiled(model)[0](x).sum()
    first = torch.autograd.grad(loss, [*model.parameters()], retain_graph=True)
    assert_same(torch.autograd.grad(loss, [*model.parameters()]), first, 0)
