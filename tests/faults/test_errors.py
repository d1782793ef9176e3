"""Where eager mode raises, so do both ways in, and the message names the cause."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

import einsmith as es
import einsmith.torch
from tests.faults.support import (
    BF16,
    COMPILE,
    F16,
    F32,
    assert_eager,
    assert_refused,
    randn,
    through,
)

DIVISIONS = {
    "floor": lambda a, b: a // b,
    "trunc": lambda a, b: a.div(b, rounding_mode="trunc"),
    "remainder": lambda a, b: a % b,
    "fmod": torch.fmod,
    "of a number": lambda a, b: torch.remainder(7, b),
    "masked too late": lambda a, b: torch.where(b == 0, 0, a // b),
    "reduced": lambda a, b: (a // b)[1:].sum(),
}


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("name", DIVISIONS)
def test_integer_division_by_zero_raises_on_the_cpu(name):
    assert_refused(DIVISIONS[name], tensor([7, 8]), tensor([0, 2]), match="ZeroDivision")


def test_division_without_a_zero_is_served(device):
    a, b = (tensor(each, device=device) for each in ([[7, -8, 9]] * 2, [-2, 3, 4]))
    assert_eager(lambda a, b: (a // b, a.clone().remainder_(b), a[:0] // (b * 0)), a, b)
    with einsmith.torch.use() as log:
        a //= b
    assert not log.fallbacks


@pytest.mark.gpu
def test_a_gpu_lets_a_model_mask_a_division_by_zero():
    assert_eager(DIVISIONS["masked too late"], tensor([7, 8]).cuda(), tensor([0, 2]).cuda())


def test_a_divisor_that_varies_or_wraps_to_zero_raises():
    x = tensor([7, 8], dtype=torch.uint8)
    for divisor in (0, 256):
        assert_refused(lambda x, n: x // n, x, divisor, match="ZeroDivision", first=(x, 3))


WITH_A_NUMBER = {
    "clamp": lambda x, n: x.clamp(max=n),
    "masked_fill": lambda x, n: x.masked_fill(x > 2, n),
    "full_like": lambda x, n: torch.full_like(x, n),
    "pad": lambda x, n: F.pad(x, (1, 1), value=n),
    "alpha": lambda x, n: x.add(x, alpha=n),
}


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_a_varying_number_that_the_type_cannot_hold_raises(device, name):
    x, function = tensor([1, 100], dtype=torch.int8, device=device), WITH_A_NUMBER[name]
    assert_refused(function, x, 300, match="overflow", first=(x, 3))


def test_numbers_that_fit_are_served_around_one_that_does_not(device):
    x, clamp = tensor([1, 100], dtype=torch.int8, device=device), WITH_A_NUMBER["clamp"]
    assert_eager(clamp, x, 3, then=[(x, 127), (x, 50)], dynamic=True)
    with einsmith.torch.use() as log:
        with pytest.raises(RuntimeError, match="overflow"):
            clamp(x, 128)
        assert clamp(x, 127).tolist() == [1, 100]
    assert log.served["clamp"] == 1


@pytest.mark.parametrize(("dtype", "number"), [(F16, 1e5), (BF16, 3.4e38), (F32, 1e39)])
def test_a_float_that_the_type_cannot_hold_raises(device, dtype, number):
    x, fill = randn(5, device=device, dtype=dtype), WITH_A_NUMBER["masked_fill"]
    assert_refused(fill, x, number, match="overflow")
    assert_eager(fill, x * 9, -math.inf)


def test_a_float_that_follows_from_sizes_must_fit(device):
    def fill(x):
        return x.masked_fill(x > 0, x.shape[0] * 1e4)

    x = randn(8, device=device, dtype=F16)
    assert_refused(fill, x, match="overflow", ways=COMPILE, first=(x[:3].clone(),))


def test_a_fill_value_in_a_tensor_must_fit(device):
    x, fill = tensor([1, 100], dtype=torch.int8, device=device), WITH_A_NUMBER["masked_fill"]
    assert_refused(fill, x, tensor(300, device=device), match="overflow|does not fit")
    assert_eager(fill, x, tensor(-128, device=device))


@pytest.mark.parametrize(
    ("function", "args", "cause"),
    [
        (F.binary_cross_entropy, ([1.5, 0.5], [1.0, 1.0]), "between 0 and 1"),
        (F.binary_cross_entropy, ([0.5, 0.5], [1.0, -1.0]), "between 0 and 1"),
        (torch.bernoulli, ([0.5, 1.5],), "between 0 and 1|p_in <= 1"),
        (torch.normal, ([0.0, 0.0], [1.0, -1.0]), "std >= 0"),
        (torch.masked_scatter, ([1.0, 2.0], [True, True], [5.0]), "source"),
    ],
)
def test_a_bad_value_is_not_blamed_on_an_index(device, function, args, cause):
    args = [tensor(each, device=device) for each in args]
    assert_refused(function, *args, match=cause, error=RuntimeError)


def test_indices_are_checked_though_no_element_is_read():
    x, bad = torch.zeros(0, 3), tensor([5])
    assert_refused(lambda x, i: x.index_select(1, i), x, bad, match="out of")
    assert_eager(lambda x, i: x.index_select(1, i), x, tensor([2]))


def test_all_of_a_sorter_is_checked(device):
    def search(x, sorter):
        return torch.searchsorted(x, x[:1] - 1, sorter=sorter)

    x, sorter = torch.arange(4.0, device=device), tensor([0, 1, 2, 9], device=device)
    assert_refused(search, x, sorter, match="out of range")


UPDATES = {
    "index_add_": lambda x, at: x.index_add_(0, at, torch.ones_like(x)),
    "scatter_add_": lambda x, at: x.scatter_add_(0, at, torch.ones_like(x)),
    "index_put_": lambda x, at: x.index_put_((at,), torch.ones_like(x), accumulate=True),
    "put_": lambda x, at: x.put_(at, torch.ones_like(x), accumulate=True),
    "scatter_reduce_": lambda x, at: x.scatter_reduce_(0, at, x * 0 + 2, "prod"),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_bad_index_applies_no_update_twice(device, name):
    x, at = torch.ones(3, device=device), tensor([0, 7, 2], device=device)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        through("enable", UPDATES[name])(x, at)
        es.synchronize()
    assert set(x.tolist()) <= {1, 2}


def test_a_zero_divisor_divides_nothing_twice():
    x = tensor([64, 64, 64])
    with pytest.raises(RuntimeError, match="ZeroDivision"), einsmith.torch.use():
        x //= tensor([2, 0, 2])
    assert {x[0].item(), x[2].item()} <= {32, 64}


@pytest.mark.gpu
def test_a_fault_in_an_operator_of_several_programs_raises_at_its_next_call():
    x, at = torch.ones(3).cuda(), tensor([7]).cuda()
    with einsmith.torch.use():
        x[at]
        torch.cuda.synchronize()
        with pytest.raises(IndexError, match="earlier call"):
            x[at]


@pytest.mark.parametrize(
    ("function", "x", "cause"),
    [
        (lambda x: F.smooth_l1_loss(x, x, beta=-1.0), [1.0], "negative"),
        (lambda x: torch.logaddexp(x, x), [1], "not implemented"),
        (lambda i: F.max_unpool2d(i.float(), i, 2), [[[[-1]]]], "invalid max index"),
    ],
)
def test_checks_that_a_formula_lacks(function, x, cause):
    assert_refused(function, tensor(x), match=cause)
