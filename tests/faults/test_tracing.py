"""Results that PyTorch's own tracing gets wrong for every back end."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import einsmith.torch
from einsmith.torch.compile import Report, backend
from tests.faults.support import (
    COMPILE,
    assert_eager,
    assert_refused,
    channels_last,
    randn,
    through,
)


def _double_then_add(x, y):
    x.mul_(2)
    return x + y


def _apart(z):
    return z[:4], z[4:].clone()


SHARINGS = {
    "none": _apart,
    "halves": lambda z: (z[:4], z[4:]),
    "shifted": lambda z: (z[:4], z[2:6]),
    "shifted back": lambda z: (z[3:7], z[2:6]),
    "whole": lambda z: (z[:4], z[:4]),
}


@pytest.mark.parametrize("first", SHARINGS)
def test_changed_inputs_may_share_memory_in_any_call(device, first):
    ours = through("compile", _double_then_add)
    for name in (first, *SHARINGS):
        z, expected = (torch.arange(8.0, device=device) for _ in range(2))
        found = ours(*SHARINGS[name](z))
        assert torch.equal(found, _double_then_add(*SHARINGS[name](expected))), name
        assert torch.equal(z, expected), name


def test_parts_of_one_pool_that_do_not_overlap_stay_compiled(device):
    pool, ours = torch.ones(4, 4, device=device), through("compile", _double_then_add)
    ours(pool[0], pool[1])
    with einsmith.torch.use() as log:  # it would see the calls of a graph that ran in eager mode
        assert ours(pool[3], pool[0]).tolist() == [4] * 4
    assert "add" not in log.served


def test_two_storages_may_hold_the_same_memory():
    memory = torch.ones(4).numpy()
    found = through("compile", _double_then_add)(*map(torch.from_numpy, (memory, memory)))
    assert found.tolist() == [4] * 4


VIEWS = {
    "unfold": lambda x: (x * 2).unfold(0, 3, 1),
    "as_strided": lambda x: x.sin().as_strided((3, 3), (1, 1)),
    "expand": lambda x: (x * 2).expand(3, 6),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_returned_view_that_overlaps_has_its_gradient(device, name):
    assert_eager(VIEWS[name], torch.arange(6.0, device=device), ways=COMPILE, grad=True)


def test_a_maximum_has_its_gradient_under_a_memory_budget_of_zero(device):
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        x = randn(6, 33, device=device)
        assert_eager(lambda x: x.softmax(0).amax(1), x, ways=COMPILE, grad=True)


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    ("mode", "shape", "factor"),
    [
        ("nearest", (9, 9), 1.1),
        ("nearest", (4, 6), (1.2, 1.5)),
        ("nearest", (4, 6), (2.2, 1.1)),
        ("nearest", (9, 130), 1.1),
        ("nearest", (9,), 1.1),
        ("nearest-exact", (4, 6), (1.2, 1.5)),
        ("bilinear", (4, 6), (1.2, 1.5)),
        ("bicubic", (9, 9), 1.1),
        ("trilinear", (3, 4, 12), 1.1),
    ],
)
def test_interpolation_by_a_factor_that_rounds_away(device, mode, shape, factor):
    def function(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    assert_eager(function, randn(1, 2, *shape, device=device), grad=True)


@pytest.mark.slow
def test_interpolation_as_sizes_vary(device):
    small, large = (channels_last(randn(2, 4, n, n + 1, device=device)) for n in (7, 23))

    def function(x):
        return F.interpolate(x, scale_factor=1.1)

    assert_eager(function, large, then=[(small,)], ways=COMPILE, dynamic=True)


def test_nearest_coordinates_of_a_float64_image(device):
    x = randn(1, 1, 33, device=device, dtype=torch.float64)
    assert_eager(lambda x: F.interpolate(x, scale_factor=2.3, mode="nearest-exact"), x)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_interpolation_of_bytes(mode):
    image = (randn(1, 3, 9, 8) * 60).to(torch.int64).to(torch.uint8)
    assert_eager(lambda x: F.interpolate(x, (14, 5), mode=mode), image)


def test_idle_dropout_gives_its_input(device):
    def function(x):
        F.dropout(x, 0.5, training=False).add_(1)
        return F.dropout(x, 0.0)

    assert_eager(function, randn(5, device=device), ways=COMPILE)


def test_forward_mode_tangents_are_kept(device):
    ours, x = through("compile", lambda x: x * x), randn(5, device=device)
    ours(x)
    with forward_ad.dual_level():
        y = ours(forward_ad.make_dual(x, torch.ones_like(x)))
        assert torch.equal(forward_ad.unpack_dual(y).tangent, 2 * x)


def _shift(x):
    x[1:] = x[:-1]


@pytest.mark.parametrize(
    "function", [_shift, lambda x: x[1:].add_(x[:-1]), lambda x: x[:1].expand(3).add_(1)]
)
def test_a_write_over_its_own_operand_raises(device, function):
    assert_refused(function, randn(5, device=device), match="memory location", ways=COMPILE)


def test_a_write_beside_its_operand_is_compiled(device):
    def function(x):
        x[:, 0] += x[:, 1]
        x[0] = x[1]
        return x * 2

    report = Report()
    torch.compiler.reset()
    ours = torch.compile(function, backend=backend, options={"report": report})
    assert torch.equal(ours(randn(3, 2, device=device)), function(randn(3, 2, device=device)))
    assert report.served["mul"] == 1
