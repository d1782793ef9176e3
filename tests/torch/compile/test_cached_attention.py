"""A few queries against a cache that is partly filled."""

import math

import pytest
import torch

from tests.torch.compile.support import compiled, devices, strict
from tests.torch.compile.test_attention import attend, repeated, skipping_chains

pytestmark = strict


def two_layers(q, k, v, mask):
    k, v = repeated(k, 2), repeated(v, 2)
    return attend(attend(q, k, v, mask), k, v, mask)


@devices
@pytest.mark.parametrize("source", ["a position", "a tensor"])
def test_what_lies_far_outside_the_visible_keys_is_never_read(device, source):
    q, (k, v) = (
        torch.randn(3, 4, 1, 32, device=device),
        torch.randn(2, 3, 2, 2000, 32, device=device),
    )
    ends = torch.tensor([5, 900, 1999], device=device).view(3, 1, 1, 1)

    def window(ends):
        j = torch.arange(2000, device=device)
        return (j <= ends) & (j > ends - 300)

    mask = window(ends)
    if source == "a tensor":
        mask[1, ..., 700:720] = False
    exact = two_layers(q.double(), k.double(), v.double(), mask)
    far = ~window(ends + 256) & ~window(ends) & ~window(ends - 256)
    v.masked_fill_(far.mT, math.nan)
    if source == "a tensor":
        (step, report), given = compiled(two_layers), mask
    else:
        (step, report), given = compiled(lambda *x: two_layers(*x[:3], window(x[3]))), ends
    torch.testing.assert_close(step(q, k, v, given), exact.float())
    assert all(skipping_chains(report)) and skipping_chains(report)
    assert report.served["einsmith_compile.mask_reach"] == (source == "a tensor")
