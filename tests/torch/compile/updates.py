"""Random functions that change their inputs, and views of them, between reads."""

import random

import torch

from tests.torch.compile.support import assert_same, compiled

SIDE = 20
VIEWS = [
    lambda x: x,
    lambda x: x.T,
    lambda x: x.view(-1).view(SIDE, SIDE) if x.is_contiguous() else x,
    lambda x: x[3].expand(SIDE, SIDE),
]
READS = [
    lambda x, y: x * 0.5 + y.sin(),
    lambda x, y: x.clone(),
    lambda x, y: (x @ y).tanh(),
    lambda x, y: x.softmax(1) - y.mean(0),
    lambda x, y: x.sort(1).values,
    lambda x, y: x.flip(0),
    lambda x, y: torch.nn.functional.layer_norm(x + torch.eye(SIDE, device=x.device), [SIDE]),
]


def _rows(x, start):
    return torch.arange(start, SIDE, 7, device=x.device)


WRITES = [
    lambda x, y: x.copy_(y),
    lambda x, y: x.mul_(0.5).add_(y),
    lambda x, y: x.T[2:9].copy_(y[5:12]),
    lambda x, y: x[4, 1::2].sub_(y[0, :10]),
    lambda x, y: x.index_copy_(0, _rows(x, 1), y[:3]),
    lambda x, y: x[2:].index_add_(1, _rows(x, 0), y[2:, :3]),
    lambda x, y: x.index_put_((_rows(x, 2),), y[7]),
    lambda x, y: x.diagonal().copy_(y[1]),
    lambda x, y: x.div_(x.abs().amax() + 1),
]


def random_function(seed, steps):
    def function(*inputs):
        values = list(inputs)
        for read, write, (a, b, target), (first, second) in plan:
            x, y = VIEWS[first](values[a % len(values)]), VIEWS[second](values[b % len(values)])
            values.append(READS[read](x, y))
            if write is not None:
                WRITES[write](inputs[target % len(inputs)], values[-1 - b % (len(values) - 3)])
        return values[-1], values[len(values) // 2] + 1

    draw = random.Random(seed).randrange
    plan = [
        (
            draw(len(READS)),
            draw(len(WRITES)) if draw(2) else None,
            [draw(100) for _ in range(3)],
            [draw(len(VIEWS)) for _ in range(2)],
        )
        for _ in range(steps)
    ]
    return function


def check_random_updates(seed, device="cpu"):
    function = random_function(seed, steps=4 + seed % 12)
    torch.manual_seed(seed)
    ours = [torch.randn(SIDE, SIDE, dtype=torch.float64, device=device) for _ in range(3)]
    theirs = [each.clone() for each in ours]
    run, report = compiled(function)
    assert_same([run(*ours), ours], [function(*theirs), theirs], 1e-9)
    assert report.graphs == 1
