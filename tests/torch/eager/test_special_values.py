"""Infinities, NaN, signed zeros and the ends of each type, which OpInfo's samples leave out."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from einsmith.torch import use

FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-30, 88.0, -100.0, 1e30]
FLOATS += [math.inf, -math.inf, math.nan]

OF_FLOATS = {
    "floor_divide": torch.floor_divide,
    "trunc_divide": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "remainder": torch.remainder,
    "pow": torch.pow,
    "roots": lambda x, y: (x**0.5, x**-0.5),
    "clamp": lambda x, y: (x.clamp(y), x.clamp(-1, 1), x.maximum(y), x.relu(), x.sign()),
    "activations": lambda x, y: (F.silu(x), F.elu(x), F.logsigmoid(x), F.threshold(x, 0, 7)),
    "skipping_nan": lambda x, y: (x.fmin(y), x.fmax(y), x.hypot(y), x.signbit()),
    "nan_to_num": lambda x, y: (x.nan_to_num(), x.angle()),
    "softmax": lambda x, y: ((pairs := torch.stack([x, y], -1)).softmax(-1), pairs.logsumexp(-1)),
    "extremes": lambda x, y: (*(pairs := torch.stack([y, x, y], -1)).max(-1), *pairs.cummin(-1)),
}
OF_INTEGERS = {
    "division": lambda x, y: (x // y, x % y, x.fmod(y), torch.div(x, y, rounding_mode="trunc")),
    "wrapping": lambda x, y: (x * y, x + 200, x.abs(), x.pow(y), x << y, x >> y, x == 128),
}


def _pairs(values, **options):
    vector = torch.tensor(values, **options)
    return torch.meshgrid(vector, vector, indexing="ij")


def _agree(function, x, y):
    with use() as log:
        ours = function(x, y)
    assert_close(ours, function(x, y), equal_nan=True)
    assert not log.fallbacks


@pytest.mark.parametrize("name", OF_FLOATS)
def test_floats(device, name):
    x, y = _pairs(FLOATS, device=device)
    if name == "remainder":  # ATen's vector code gives NaN where the quotient overflows
        x = x.masked_fill((x / y).isinf(), 1)
    _agree(OF_FLOATS[name], x, y)


@pytest.mark.parametrize("name", OF_INTEGERS)
def test_integers(device, name):
    _agree(
        OF_INTEGERS[name], *_pairs([-128, -7, -1, 1, 2, 9, 127], dtype=torch.int8, device=device)
    )


def test_a_number_is_rounded_before_it_is_sought_among_narrow_floats(device):
    def searches(x, number):
        return torch.isin(x, number), torch.bucketize(number, x)

    _agree(searches, torch.tensor([0.1, 0.2, 0.3], dtype=torch.float16, device=device), 0.1)
