"""`topk` of a product or of `cdist`, in a compiled graph that stores no scores."""

import pytest
import torch

from einsmith.ops import fused_selection
from tests.torch.compile.support import compiled, devices, strict

pytestmark = strict

SEARCHES = {
    "product": lambda q, x: ((q @ x.T) * 0.5).topk(4),
    "cdist": lambda q, x: torch.cdist(q, x).topk(4, largest=False),
    "manhattan": lambda q, x: torch.cdist(q, x, p=1).topk(4, largest=False),
}


@pytest.mark.sampled(3)
@devices
@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_is_one_program(monkeypatch, device, name):
    monkeypatch.setattr(fused_selection, "_MOST_STORED", 0)
    q, x = torch.randn(2, 20, 16, device=device), torch.randn(2001, 16, device=device)
    x[5] = torch.nan
    ours, report = compiled(SEARCHES[name])
    found, expected = ours(q, x), SEARCHES[name](q.double(), x.double())
    torch.testing.assert_close(found[0].double(), expected[0], rtol=1e-5, atol=0, equal_nan=True)
    assert torch.equal(found[1], expected[1])
    (kernel,) = report.kernels
    assert "maxima" in kernel.explain() and not report.fallbacks
