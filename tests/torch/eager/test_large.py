"""Calls too large for the fully strided kernels, which OpInfo's small samples seldom reach."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from einsmith.torch import use

CALLS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last) * x[0, :, :1, :1],
    "slices": lambda x: x[:, 1::2, 3:, :-1] - x[:, ::2, :-3, 1:],
    "flip": lambda x: x.flip(1, 3),
    "roll": lambda x: x.roll((3, -5), (1, 3)),
    "repeat": lambda x: x[:, :3].repeat(1, 2, 1, 3),
    "pad": lambda x: F.pad(x, (2, -1, 0, 30), value=1.5),
    "reflect": lambda x: F.pad(x, (2, 3, 1, 4), mode="reflect"),
    "stack": lambda x: (torch.stack([x, x.flip(1, 3)], 2), torch.cat(list(x), 1)),
    "triu": lambda x: x.triu(2),
    "columns": lambda x: x.sum((0, 2), keepdim=True),
    "argmax": lambda x: (x.argmax(), *x.max(1)),
    "variance": lambda x: torch.var_mean(x, (1, 3)),
    "scan": lambda x: x.cumsum(1),
    "group norm": lambda x: F.group_norm(x, 3, x[0, :, 0, 0], x[1, :, 0, 0]),
    "batch norm": lambda x: (
        F.batch_norm(x, mean := x[0, :, 0, 0].clone(), spread := mean * mean, training=True),
        mean,
        spread,
    ),
    "arange": lambda x: torch.arange(-7, 3000, 3, device=x.device),
}


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("name", CALLS)
def test_matches_aten_in_values_and_strides(device, name):
    x = torch.randn(5, 12, 19, 23, device=device, dtype=torch.float64)
    with use() as log:
        ours = CALLS[name](x)
    assert_close(ours, CALLS[name](x), check_stride=True)
    assert log.served and not log.fallbacks, log


def test_unaligned_views_after_aligned_ones(device):
    x = torch.randn(5000, device=device).half()
    with use() as log:
        ours = [x[start : start + 4096].abs() for start in (0, 1, 8, 3)]
    assert_close(ours, [x[start : start + 4096].abs() for start in (0, 1, 8, 3)])
    assert log.served == {"abs": 4}


def test_weights_at_odd_addresses():
    x, values = torch.randn(24, 40), torch.randn(40, 48)
    memory = bytearray(b"\0" + values.numpy().tobytes())
    weight = torch.frombuffer(memory, dtype=torch.float32, offset=1).view(40, 48)
    with use() as log:
        ours = x @ weight, weight[0] * 2
    assert_close(ours, (x @ values, values[0] * 2))
    assert not log.fallbacks
