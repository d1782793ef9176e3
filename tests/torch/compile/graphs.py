"""Random graphs of views, pointwise work, reductions, products and calls that stay in ATen."""

import random

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from einsmith.torch.compile import Report
from einsmith.torch.compile.entry import CompiledGraph, decompositions
from einsmith.torch.compile.options import read_options
from tests.torch.compile.support import assert_same

_TOLERANCE = 2e-4


def _attention(x, y):
    scores = (x @ x.transpose(-1, -2)) * 0.3
    return scores.softmax(-1) @ y


def _shifted_in_place(x):
    y = x.clone()
    y[1:] = x[:-1]
    return y


UNARY = [
    lambda x: x.tanh(),
    lambda x: x * 0.5 + 1,
    lambda x: x.clone(),
    lambda x: x.contiguous(),
    lambda x: x.double().sin().to(x.dtype),
    lambda x: x.transpose(0, -1),
    lambda x: x.movedim(1, -1),
    lambda x: x.flatten(0, 1),
    lambda x: x.flatten(-2),
    lambda x: x.unflatten(-1, (2, -1)),
    lambda x: x[..., 1:],
    lambda x: x[:, ::2],
    lambda x: x[1],
    lambda x: x[1:].clone().flatten(),
    lambda x: x.unfold(-1, 2, 1),
    lambda x: F.pad(x, (-1, 1)),
    _shifted_in_place,
    lambda x: x.chunk(2, -1)[1],
    lambda x: x[:, None].expand(-1, 2, *x.shape[1:]),
    lambda x: x.diagonal(),
    lambda x: x.mean(0, keepdim=True),
    lambda x: x.amax(-1),
    lambda x: x.softmax(-1),
    lambda x: x.cumsum(1),
    lambda x: x.sort(0).values,
    lambda x: x.flip(1),
    lambda x: F.layer_norm(x, x.shape[-1:], eps=0.1),
    lambda x: x + torch.arange(x.shape[-1]).cos(),
    lambda x: x / x.shape[0],
    lambda x: F.max_pool2d(x, 3, 1, 1),
]
BINARY = [
    torch.add,
    torch.mul,
    lambda x, y: torch.where(x.isnan(), x, y),
    lambda x, y: x + y.reshape(x.shape),
    lambda x, y: torch.cat([x, y], -1),
    lambda x, y: (x @ y).tanh(),
    lambda x, y: F.linear(x, y, y[:, 0]) * 0.3,
    lambda x, y: F.linear(x, y).tanh() * F.linear(x, y * 2).sigmoid(),
    lambda x, y: F.conv2d(x, y[:, :, :1, :1] * 0.5),
    lambda x, y: F.conv2d(F.pad(x, (0, 2, 1, 1)), y[:, :, :3, :3] * 0.2).relu(),
    _attention,
]


def inputs(batch):
    """The first dimension of the first two is the one that varies."""
    shapes = [(batch, 4, 6), (batch, 4, 4, 4), (6, 6), (4, 4, 4, 4), (4, 6), (6,)]
    return [torch.randn(shape) for shape in shapes]


def draw_graph(seed, length, unary=UNARY, binary=BINARY):
    """A function of `inputs`, from steps that are valid at every batch size."""
    choose, steps = random.Random(seed), []
    pools = [inputs(3), inputs(7)]
    while len(steps) < length:
        arity, count = choose.choice([1, 2, 2, 2]), len(pools[0])
        step = choose.choice(unary if arity == 1 else binary)
        places = [max(choose.choices(range(count), k=choose.randint(1, 4))) for _ in range(arity)]
        try:
            made = [step(*(pool[at] for at in places)) for pool in pools]
        except (RuntimeError, IndexError, ValueError):
            continue
        if all(0 < each.numel() < 3000 and each.abs().max() < 100 for each in made):
            steps.append((step, places))
            for pool, each in zip(pools, made, strict=True):
                pool.append(each)
    used = {at for _, places in steps for at in places}
    kept = [at for at in range(6, len(pools[0])) if at not in used or choose.random() < 0.1]

    def function(*values):
        values = list(values)
        for step, places in steps:
            values.append(step(*(values[at] for at in places)))
        return [values[at] for at in kept]

    return function


def check_random_graph(seed, length=14):
    """Odd seeds are traced with symbolic sizes, and run at another batch size too."""
    torch.manual_seed(seed)
    function = draw_graph(seed, length)
    check_graph(function, inputs(3), *[inputs(7)] * (seed % 2), check=assert_accurate)


def _assert_eager(results, function, values):
    assert_same(results, function(*values), _TOLERANCE)


def assert_accurate(results, function, values):
    """Random steps may cancel to nothing but eager mode's own roundings, so float64 judges."""
    exact = function(*(value.double() for value in values))
    for ours, eager, truth in zip(results, function(*values), exact, strict=True):
        assert ours.dtype == eager.dtype
        allowed = _TOLERANCE * truth.abs().max() + (eager - truth).abs().max()
        torch.testing.assert_close(ours.double(), truth, rtol=0, atol=float(allowed))


def check_graph(function, first, *later, check=_assert_eager):
    """With later inputs, sizes are symbolic. Gives the report, and how many inputs fitted."""
    mode = "symbolic" if later else "fake"
    traced = make_fx(function, decompositions(), tracing_mode=mode)(*first)
    module = make_fx(torch.func.functionalize(traced), tracing_mode=mode)(*first)
    options = read_options({"report": Report()}, None, False)
    graph, count = CompiledGraph(module, options), 0
    for values in (first, *later):
        if values is first or (_fits(traced, values) and _fits(module, values)):
            check(graph.run([*values]), function, values)
            count += 1
    return options.report, count


def _fits(module, values):
    fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    shapes = fakes[0].fake_mode.shape_env
    return shapes.evaluate_guards_for_args(fakes, values, ignore_static=False)
