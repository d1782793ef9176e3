"""Sorting and data-dependent sizes, at lengths that op_db's samples do not reach."""

import math

import pytest
import torch
from torch.testing import assert_close

import einsmith.torch
from einsmith.torch.eager_ops.kernels import kernel_count


def assert_same(ours, theirs):
    assert_close(tuple(ours), tuple(theirs), rtol=0, atol=0, equal_nan=True)


def with_ties(shape, device):
    x = torch.randint(-40, 40, shape, device=device).float()
    specials = torch.tensor([math.nan, math.inf, -math.inf, -0.0], device=device)
    return torch.where(x < -36, specials[x.long() % 4], x)


@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize("length", [9001, 16384, 20011])
def test_a_long_sort_is_stable_and_puts_nan_last(device, served, own_sorts, length):
    x = with_ties((length, 3), device)
    with served("sort"):
        ours = x.sort(dim=0, stable=True)
    assert_same(ours, x.sort(dim=0, stable=True))


@pytest.mark.slow
@pytest.mark.parametrize("k", [50, 700])
def test_top_k_of_long_rows_takes_the_first_of_ties(device, served, own_sorts, k):
    x = with_ties((3, 9001), device)
    with served("topk"):
        ours = x.topk(k)
    assert_same(ours, (each[:, :k] for each in x.sort(stable=True, descending=True)))


@pytest.mark.slow
def test_top_k_of_other_sizes_shares_its_kernels(device, served):
    counts = []
    for rows, length, k in [(4, 30004, 52), (6, 32000, 60), (5, 25000, 56)]:
        x = with_ties((rows, length), device)
        with served("topk"):
            ours = x.topk(k, largest=False)
        assert_same(ours, (each[:, :k] for each in x.sort(stable=True)))
        counts.append(kernel_count())
    assert len(set(counts)) == 1


def test_a_sort_that_aten_does_faster_is_left_to_it(device):
    x = torch.randn(64, 20000, device=device)
    with einsmith.torch.use() as log:
        x.sort()
    assert log.fallbacks == {"sort": 1} and "faster" in log.reasons["sort"]


def test_unique_gives_groups_and_counts(device, served, own_sorts):
    x = torch.randint(3000, (90, 101), device=device).float()
    with served("_unique2"):
        ours = x.unique(return_inverse=True, return_counts=True)
    assert_same(ours, x.unique(return_inverse=True, return_counts=True))


@pytest.mark.slow
def test_isin_searches_many_tests(device, served, own_sorts):
    x, tests = with_ties((20000,), device) * 3, with_ties((9500,), device) * 2
    with served("isin"):
        ours = torch.isin(x, tests)
    assert torch.equal(ours, (x[:, None] == tests[~tests.isnan()].unique()).any(1))


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_masks_select_in_row_major_order(device, served, share):
    x = torch.randn(130, 77, device=device).T
    mask, values = torch.rand_like(x) < share, x.clone()
    with served("nonzero", "masked_select", "index", "index_put_"):
        ours = mask.nonzero(), x.masked_select(mask), x[mask]
        values[mask] = -ours[2]
    assert_same((*ours, values), (mask.nonzero(), x[mask], x[mask], x.where(~mask, -x)))


def test_repeat_interleave_skips_empty_counts(device, served):
    repeats = torch.randint(4, (9000,), device=device)
    with served("repeat_interleave"):
        ours = repeats.repeat_interleave(repeats)
    assert torch.equal(ours, repeats.repeat_interleave(repeats))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: x.topk(7), RuntimeError, "out of range"),
        (lambda x: x[torch.tensor([True, False])], IndexError, "shape of the mask"),
        (lambda x: x[torch.tensor([6])], IndexError, "out of bounds"),
        (lambda x: x.repeat_interleave(x - 1), RuntimeError, "negative"),
        (lambda x: (x - 1).bincount(), RuntimeError, "non-negative"),
    ],
)
def test_bad_arguments_get_the_errors_of_aten(call, error, words):
    x = torch.arange(6)
    with einsmith.torch.use(skip="sub"), pytest.raises(error, match=words):
        call(x)
