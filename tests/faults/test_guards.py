"""A value that a condition leaves out gives no gradient, whether it has a name or not."""

import pytest
import torch
from torch.testing import assert_close

import einsmith as es

NAN = float("nan")


def _gradient(text, x, *others):
    x = x.clone().requires_grad_()
    es.op(text)(x, *others).sum().backward()
    return x.grad


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("l[I] = log(x[I]); y[I] = l[I] if x[I] > 0 else 0", [0, 0.25, 1]),
        (
            "l[I] = log(x[I]); m[I] = l[I] + 1; n[I] = 2 * m[I]; y[] +=! n[I].when(x[I] > 0, 0)",
            [0, 0.5, 2],
        ),
        (
            "l[I] = log(x[I]); m[I] = l[I] * x[I] / x[I]; y[I] = 0 if x[I] <= 0 else m[I]",
            [0, 0.25, 1],
        ),
        ("r[I] = sqrt(x[I]); y[I] = r[I + 1]", [0, 0.25, 0.5]),
        ("r[I] = sqrt(x[I]); y[I] +=! r[K].when(K > I, 0) where I in 3", [0, 0.25, 1]),
        (
            "r[I] = 1 / x[I]; y[I] = r[I].when(x[I] > 2, 0) + r[I].when(x[I] == 1, 0)",
            [0, -1 / 16, -1],
        ),
        ("r[I] = sqrt(x[I]); y[] >=! r[I]", [0, 0.25, 0]),
        ("s[I] +=! sqrt(x[I]) where J in 2; y[I] = s[I] if I > 0 else 0", [0, 0.5, 1]),
    ],
)
def test_an_unused_element_gives_no_nan(device, text, expected):
    x = torch.tensor([0.0, 4, 1], device=device)
    assert_close(_gradient(text, x), x.new_tensor(expected))


def test_an_element_that_no_index_picks_gives_no_nan(device):
    x, ids = torch.tensor([0.0, 4, 1], device=device), torch.tensor([1, 2, 1], device=device)
    assert _gradient("l[I] = log(x[I]); y[J] = l[ids[J]]", x, ids).tolist() == [0, 0.5, 1]


def test_missing_targets_give_no_nan(device):
    x, wanted = torch.ones(3, device=device), torch.tensor([0, NAN, 3], device=device)
    text = "e[I] = (x[I] - t[I]) ** 2; y[] +=! e[I] if isfinite(t[I]) else 0"
    assert _gradient(text, x, wanted).tolist() == [2, 0, -4]


def test_an_element_that_is_used_keeps_its_infinity(device):
    x = torch.tensor([0.0, 4], device=device)
    found = _gradient("l[I] = log(x[I]); y[I] = l[I] if x[I] >= 0 else 0", x)
    assert found.tolist() == [float("inf"), 0.25]


def test_a_guarded_value_has_its_second_gradient():
    x = torch.tensor([-1.0, 4, 0.5], dtype=torch.float64, requires_grad=True)
    op = es.op("l[I] = log(x[I]); y[I] = l[I] * l[I] if x[I] > 0 else x[I]")
    assert torch.autograd.gradgradcheck(op, [x], [torch.zeros_like(x, requires_grad=True)])
