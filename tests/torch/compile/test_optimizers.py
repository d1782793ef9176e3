"""Optimizers and `_foreach_*`: each parameter is updated in one pass, and equal ones in a batch."""

import random

import pytest
import torch
from torch import optim

from einsmith.torch.compile.foreach import foreach_decompositions
from tests.torch.compile.support import assert_same, compiled, interpret, shorten_windows, strict

pytestmark = [strict, pytest.mark.usefixtures("no_build_workers")]

SHAPES = [(37, 29), (29,)] * 3 + [(3, 1, 5), ()]
OPTIMIZERS = {
    "adamw": (optim.AdamW, {"lr": 0.01}),
    "sgd": (optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    "adam": (optim.Adam, {"lr": 0.01, "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    "adadelta": (optim.Adadelta, {"weight_decay": 0.1}),
    "rmsprop": (optim.RMSprop, {"momentum": 0.5, "centered": True}),
    "adamax": (optim.Adamax, {}),
    "nadam": (optim.NAdam, {}),
    "rprop": (optim.Rprop, {}),
}


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


class Trainee:
    """Parameters and their optimizer, on the same numbers whatever the type and the device."""

    def __init__(self, name, dtype, device="cpu", shapes=SHAPES, clips=False, **settings):
        self._generator, self._clips = torch.Generator().manual_seed(0), clips
        self.weights = [self._random(shape).to(device, dtype).requires_grad_() for shape in shapes]
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight)
        kind, usual = OPTIMIZERS[name]
        self.optimizer = kind(self.weights, **{"foreach": True, **usual, **settings})

    def _random(self, shape):
        return torch.randn(shape, generator=self._generator)

    def step(self):
        if self._clips:
            torch.nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        self.optimizer.step()

    def train(self, step):
        """The first step is eager, since it makes the optimizer's state."""
        for each in (self.step, step, step, step):
            for weight in self.weights:
                weight.grad.copy_(self._random(weight.shape))
            each()
        states = (x for state in self.optimizer.state.values() for x in state.values())
        tensors = (*self.weights, *(weight.grad for weight in self.weights), *states)
        return [x.detach().cpu().double() for x in tensors]


def check(name, device="cpu", target=None, **settings):
    ours = Trainee(name, torch.float32, device, **settings)
    theirs = Trainee(name, torch.float64, **settings)
    step, report = compiled(ours.step, **({"target": target} if target else {}))
    assert_same(ours.train(step), theirs.train(theirs.step), 2e-5)
    return report


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_a_clipped_step_is_eager_modes(name, target):
    report = check(name, "cuda" if target.is_gpu else "cpu", target.name, clips=True)
    assert not report.fallbacks


@pytest.mark.sampled(3)
@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("name", [*OPTIMIZERS][2:])
def test_other_optimizers(name, foreach, monkeypatch):
    interpret(monkeypatch)
    assert not check(name, foreach=foreach, shapes=[(37, 29), (5,)]).fallbacks


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_on_a_gpu(name):
    report = check(name, "cuda", shapes=[(301, 1027)] * 3 + [(7,)] * 70)
    # NAdam keeps one number for each parameter on the host, and PyTorch copies it there.
    assert report.fallbacks == ({"copy_": 73} if name == "nadam" else {}), report.reasons


@pytest.mark.parametrize(("name", "written"), [("adamw", 3), ("sgd", 2)])
def test_equal_parameters_share_one_pass(name, written):
    trainee = Trainee(name, torch.float32, shapes=[(512, 256)] * 5)
    step, report = compiled(trainee.step, target="cuda:sm_90")
    trainee.step()
    step()
    (main,) = (kernel for kernel in report.kernels if "[512,256]" in kernel.title)
    assert (main.uses, main.launches) == (1, 1)
    assert main.title.endswith("5 at once")
    assert main.source.count("tl.store(") == written
    assert sum(kernel.uses * kernel.launches for kernel in report.kernels) <= 3


def test_a_learning_rate_that_changes_builds_nothing():
    ours, theirs = (
        Trainee("sgd", dtype, shapes=[(40, 9)], lr=torch.tensor(0.5), foreach=False)
        for dtype in (torch.float32, torch.float64)
    )
    step, report = compiled(ours.step)
    graphs = []
    for _ in range(2):
        assert_same(ours.train(step), theirs.train(theirs.step), 2e-5)
        graphs.append(report.graphs)
        for trainee in (ours, theirs):
            trainee.optimizer.param_groups[0]["lr"].mul_(0.5)
    assert graphs[0] == graphs[1]


def _arguments(op):
    """For each type in the schema, something that every operator can take."""
    shapes = (4, 3), (5,)
    makers = {
        "List[Tensor]": lambda: [torch.rand(shape) * 0.8 + 0.1 for shape in shapes],
        "Tensor": lambda: torch.tensor(0.3),
        "number": lambda: 0.7,
        "List[number]": lambda: [0.4, 1.5],
    }
    named = [(each, makers.get(str(each.type))) for each in op._schema.arguments]
    args = [make() for each, make in named if make and not each.kwarg_only]
    return args, {each.name: make() for each, make in named if make and each.kwarg_only}


def test_each_decomposition_is_atens_operator():
    for op, function in foreach_decompositions().items():
        args, kwargs = _arguments(op)
        torch.testing.assert_close(function(*args, **kwargs), op(*args, **kwargs), msg=str(op))


def test_a_batch_without_triton_launches_each_member():
    def halve(*tensors):
        torch._foreach_mul_(tensors, 0.5)

    run, report = compiled(halve, target="cuda:sm_90", providers=["simt"])
    run(*(torch.ones(3000) for _ in range(4)))
    assert [(kernel.uses, kernel.launches) for kernel in report.kernels] == [(1, 4)]


def test_batches_run_in_the_order_of_their_dependences(target):
    def relay(xs, ys, scale):
        sums = [x.sum() for x in xs]
        torch._foreach_add_(xs, [y * total for y, total in zip(ys, sums[::-1], strict=True)])
        torch._foreach_mul_(ys, scale)
        return [x.amax() for x in xs]

    device, generator = "cuda" if target.is_gpu else "cpu", torch.Generator().manual_seed(0)
    given = [torch.randn(33, 65, generator=generator) for _ in range(6)]
    ours, theirs = [x.to(device, copy=True) for x in given], [x.double() for x in given]
    run, _ = compiled(relay, target=target.name)
    results = run(ours[:3], ours[3:], torch.tensor(3.0))
    expected = relay(theirs[:3], theirs[3:], torch.tensor(3.0))
    assert_same([x.cpu().double() for x in (*results, *ours)], [*expected, *theirs], 1e-5)


def _random_updates(seed):
    """Tensors that are written from each other's old and new values, not always point for point."""
    choose = random.Random(seed)
    views = [*[lambda x: x] * 5, lambda x: x.T, lambda x: x[0], lambda x: x.mean(), torch.sin]
    steps = [
        (*choose.sample(range(4), 3), choose.choice(views), choose.random() < 0.5)
        for _ in range(choose.randint(2, 7))
    ]

    def update(*tensors):
        old = [x.clone() for x in tensors]
        for target, left, right, view, is_old in steps:
            source = old if is_old else tensors
            tensors[target].mul_(0.5).add_(source[left] * view(source[right]))
        return old[0] + tensors[1] if seed % 3 == 0 else None

    return update


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(24))
def test_random_joint_updates(seed, target, monkeypatch):
    if seed % 2:
        shorten_windows(monkeypatch)
    update, generator = _random_updates(seed), torch.Generator().manual_seed(seed)
    given = [torch.randn(19, 19, generator=generator) for _ in range(4)]
    ours = [x.to("cuda" if target.is_gpu else "cpu", copy=True) for x in given]
    theirs = [x.double() for x in given]
    result, expected = compiled(update, target=target.name)[0](*ours), update(*theirs)
    pairs = [(result, expected)] * (result is not None) + [*zip(ours, theirs, strict=True)]
    assert_same([x.cpu().double() for x, _ in pairs], [y for _, y in pairs], 1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shape", [(), (5,), (70, 129)])
def test_narrow_weights_beside_wide_state(shape, target):
    """Each type has a layout of its own on a GPU, so one element may be in several threads."""

    def update(weights, masters, velocities):
        torch._foreach_add_(velocities, [weight.float() for weight in weights], alpha=0.25)
        torch._foreach_sub_(masters, velocities)
        torch._foreach_copy_(weights, masters)

    device = "cuda" if target.is_gpu else "cpu"
    theirs = [
        [torch.randint(-8, 9, shape, device=device).to(dtype) for _ in range(3)]
        for dtype in (torch.bfloat16, torch.float32, torch.float32)
    ]
    ours = [[x.clone() for x in tensors] for tensors in theirs]
    run, report = compiled(update, target=target.name)
    for _ in range(4):
        run(*ours)
        update(*theirs)
    assert_same(ours, theirs, 0)
    assert not report.fallbacks


def _awkward_tensors():
    torch.manual_seed(0)
    flat = torch.randn(4 * 300 + 1)
    return [
        *(torch.randn(4, 6, 5, 5).to(memory_format=torch.channels_last) for _ in range(3)),
        *(torch.randn(40, 30)[::2, 1:] for _ in range(3)),
        *(torch.randn(0, 7) for _ in range(3)),
        *(torch.randn(9, 31, dtype=torch.float64).T for _ in range(3)),
        *flat[1:].split(300),
    ]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dynamic", [False, True])
def test_layouts_views_of_one_buffer_and_empty_tensors(dynamic, target):
    def update(xs, ys):
        torch._foreach_lerp_(ys, xs, 0.25)
        torch._foreach_addcmul_(xs, ys, ys, [0.5] * len(xs))
        return torch._foreach_norm(xs, 1)

    if target.is_gpu:
        pytest.skip("a copy to the GPU would lose the layouts")
    ours, theirs = ([_awkward_tensors() for _ in range(2)] for _ in range(2))
    run, _ = compiled(update, dynamic, target=target.name)
    for _ in range(2):
        assert_same([run(*ours), ours], [update(*theirs), theirs], 1e-5)


def test_foreach_has_gradients(monkeypatch):
    def total(xs):
        return sum(torch._foreach_norm(torch._foreach_mul(torch._foreach_exp(xs), xs)))

    interpret(monkeypatch)
    xs = [torch.randn(5, 7, requires_grad=True) for _ in range(3)]
    run, report = compiled(total)
    assert_same(torch.autograd.grad(run(xs), xs), torch.autograd.grad(total(xs), xs))
    assert not report.fallbacks
