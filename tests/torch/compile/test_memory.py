"""What a training step saves, and when it lets go of it."""

import copy
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from einsmith.torch.compile import Report, backend, runner
from tests.torch.compile.support import assert_same, compiled, interpret, strict, titles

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
    callbacks, bind = [], runner.PlanWriter.bind

    def bind_watched(*arguments):
        run = bind(*arguments)
        return lambda *addresses: ([each() for each in callbacks], run(*addresses))[1]

    monkeypatch.setattr(runner, "_HOST_SLACK", 0)
    monkeypatch.setattr(runner.PlanWriter, "bind", bind_watched)
    interpret(monkeypatch)
    return callbacks


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_rows_statistics_take_one_pass(dtype, device):
    """With an offset, blocks that are masked throughout, and a last one that is ragged."""
    logits = torch.randn(5, 20_001, device=device) * 5 + 1000
    logits[1, :5000], logits[2, 9000:] = -math.inf, -math.inf
    arguments = [logits.to(dtype), torch.full((5,), 7000, device=device)]
    ours, report = compiled(F.cross_entropy)
    assert_near_float64(ours, F.cross_entropy, arguments)
    assert report.served["einsmith_compile.row_statistics"] == 1


def test_an_activation_is_computed_again_inside_its_gradient(monkeypatch):
    def layer(x, up, down):
        return (0.5 * (h := x @ up) * (1 + torch.tanh(h + 0.04 * h**3))) @ down

    interpret(monkeypatch)
    ours, arguments = (
        compiled(layer)[0],
        [torch.randn(shape) for shape in ((9, 8), (8, 32), (32, 8))],
    )
    assert_near_float64(ours, layer, arguments)
    assert sum(each.numel() == 9 * 32 for each in saved_by(ours, arguments)) == 2


def test_nothing_is_computed_again_from_an_input_that_has_changed(monkeypatch):
    def step(x, state):
        result = x * state.cos() * (state * 2)
        state.add_(1)
        return result

    interpret(monkeypatch)
    x, state = torch.randn(50, requires_grad=True), torch.randn(50)
    expected = state.double().cos() * state * 2
    compiled(step)[0](x, state).sum().backward()
    assert_same(x.grad.double(), expected)


def test_rows_of_an_odd_width_are_padded_once_for_both_gradients():
    report = Report()
    with torch.device("meta"):
        layer, x = nn.Linear(256, 5001, bias=False).bfloat16(), torch.randn(2, 512, 256).bfloat16()
    options = {"target": "cuda:sm_90", "report": report}
    y = torch.compile(layer, backend=backend, options=options)(x.requires_grad_())
    y.backward(torch.empty_like(y))
    assert sorted(titles(report)) == [(1, "constant_pad_nd"), (1, "mm"), (1, "mm"), (1, "mm")]


@pytest.mark.gpu
def test_rows_of_an_odd_width_on_a_gpu():
    shapes = (2, 512, 256), (5001, 256)
    arguments = [torch.randn(shape, device="cuda").bfloat16() for shape in shapes]
    assert_near_float64(compiled(F.linear)[0], F.linear, arguments)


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
