"""Whatever is taken for an affine function of its indices must have those values."""

import random

import torch
from torch.fx import Interpreter
from torch.fx.experimental.proxy_tensor import make_fx

from einsmith.torch.compile.positions import Positions

STEPS = (
    lambda r, x, y: x + r.randint(-2, 2),
    lambda r, x, y: torch.sub(x, y, alpha=r.randint(1, 2)),
    lambda r, x, y: x + y,
    lambda r, x, y: x != r.randint(0, 1),
    lambda r, x, y: x == y,
    lambda r, x, y: x.to(r.choice([torch.bool, torch.int64, torch.int8])),
    lambda r, x, y: x.cumsum(r.randrange(-1, x.ndim)),
    lambda r, x, y: x.unsqueeze(r.randint(0, x.ndim)),
    lambda r, x, y: x.expand(r.randint(1, 3), *x.shape),
    lambda r, x, y: x.reshape(r.choice([(-1,), x.shape[::-1]])),
    lambda r, x, y: x[..., r.randint(-2, 2) : r.choice([None, 1, 3]) : r.randint(1, 2)],
    lambda r, x, y: torch.cat([x, y], r.choice([0, -1])),
    lambda r, x, y: x.diff(prepend=x[..., :1] - r.randint(1, 2)),
    lambda r, x, y: x[(y,) * x.ndim],
)


def _program(seed):
    r = random.Random(seed)
    values = [torch.arange(r.randint(0, 2), r.randint(3, 5), r.randint(1, 2)) for _ in range(3)]
    for _ in range(30):
        step, x, y, state = r.choice(STEPS), r.choice(values), r.choice(values), r.random()
        try:
            values.append(step(random.Random(state), x, y))
        except (RuntimeError, IndexError):
            continue
    return values


def test_random_index_arithmetic():
    kinds = set()
    for seed in range(40):
        module = make_fx(lambda _, seed: _program(seed))(None, seed)
        module.graph.eliminate_dead_code()  # the calls that failed
        run = Interpreter(module, garbage_collect_values=False)
        run.run(None, seed)
        for node, found in Positions(module.graph)._known.items():
            x = run.env[node]
            expected = torch.full(x.shape, found.start)
            for dim, step in enumerate(found.steps):
                expected += step * torch.arange(x.size(dim)).view(-1, *[1] * (x.ndim - dim - 1))
            assert torch.equal(x.long(), expected), (seed, node)
            kinds.add(node.target.overloadpacket.__name__)
    assert kinds >= {"index", "cumsum", "cat", "slice", "ne", "sub", "expand", "view"}
