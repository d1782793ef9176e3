"""Ranges that OpInfo's small samples leave out, against SciPy and float64."""

import math

import pytest
import torch
from scipy import special
from torch.testing import assert_close

from einsmith.ops.registry import operators
from einsmith.torch.aten.table import overload, table

SPAN = torch.cat([torch.linspace(-80, 80, 4001), torch.logspace(-30, 1.9, 500)]).double()
NEAR_ONE = torch.cat([SPAN / 80.01, 1 - torch.logspace(-24, -1, 200, 2, dtype=torch.float64)])
EDGES = torch.tensor([0.0, -0.0, 1, -1, -2, 2, -1e30, math.inf, -math.inf, math.nan]).double()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["i0", "special_i0e", "special_i1", "erfinv", "digamma"])
def test_special_functions_keep_their_digits(served, device, name, dtype):
    x = (NEAR_ONE if name == "erfinv" else SPAN).to(dtype)
    x = x[x > 0] if name == "digamma" else x
    others = torch.cat([EDGES, -SPAN[2001:2200] - 0.013]).to(device, dtype)
    with served(name):
        ours = overload(name)(torch.cat([x.to(device), others]))
    exact = torch.from_numpy(getattr(special, name.removeprefix("special_"))(x.double().numpy()))
    eps = torch.finfo(dtype).eps
    floor = 4 * eps if name == "digamma" else 0  # it has a zero, at 1.46
    assert_close(ours[: len(x)].double().cpu(), exact, rtol=12 * eps, atol=floor)
    assert_close(ours[len(x) :], overload(name)(others), equal_nan=True)


def test_logcumsumexp_of_long_rows_that_rise_steeply(served, device):
    x = torch.randn(3, 1, 150, device=device) + torch.arange(150, device=device) * 40
    x[1, :, :70], x[1, :, 100], x[2, :, 90] = -math.inf, math.inf, math.nan
    x = torch.cat([x, torch.randn_like(x)], 1).transpose(0, 2)
    with served("logcumsumexp"):
        ours = x.logcumsumexp(0)
    assert_close(ours, x.double().logcumsumexp(0).float(), equal_nan=True)


@pytest.mark.parametrize("limits", [(-1.3, 2.9), (0, 0)])
def test_histc_puts_an_edge_in_atens_bin(served, device, limits):
    edges = torch.linspace(-1.3, 2.9, 38, device=device)
    x = torch.cat([edges, *(edges.nextafter(edges + side) for side in (-1, 1))])
    with served("histc"):
        ours = x.histc(37, *limits)
    assert torch.equal(ours, x.histc(37, *limits))


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    "shapes", [((40, 8), (4, 8, 12)), ((4, 12, 8), (8, 40)), ((8, 40), (40, 12))]
)
def test_grouped_products_with_empty_and_uneven_groups(served, device, shapes):
    x, y = (torch.randn(shape, device=device) for shape in shapes)
    with served("_grouped_mm"):
        ours = torch._grouped_mm(x, y, torch.tensor([3, 3, 38, 40], device=device).int())
    sizes, x, y = [3, 0, 35, 2], x.double(), y.double()
    if x.ndim == y.ndim:
        expected = torch.stack([*map(torch.mm, x.split(sizes, 1), y.split(sizes))])
    elif x.ndim == 2:
        expected = torch.cat([*map(torch.mm, x.split(sizes), y)])
    else:
        expected = torch.cat([*map(torch.mm, x, y.split(sizes, 1))], 1)
    assert_close(ours, expected.float())


def test_the_library_knows_each_operator_that_aten_calls_pointwise():
    entries = {name: table()[op] for name in operators() if (op := overload(name))}
    pointwise = [name for name, entry in entries.items() if entry.is_elementwise]
    assert "gelu" in pointwise
    assert [name for name in pointwise if not operators()[name].is_elementwise] == []
    assert all(repr(entry) == repr(entry.op) for entry in entries.values())
