"""A compiled function changes its inputs in place, as eager mode does."""

import random

import pytest
import torch
import torch.nn.functional as F

from einsmith.plan.group import points
from einsmith.torch.compile.aliasing import _Separation
from tests.torch.compile.support import (
    assert_same,
    compiled,
    devices,
    interpret,
    shorten_windows,
    strict,
)
from tests.torch.compile.updates import check_random_updates

pytestmark = strict


def by_index_copy(cache, at, token):
    return cache.index_copy_(2, at, token)


def by_index(cache, at, token):
    cache[:, :, at] = token


def by_slice(cache, at, token):
    cache[:, :, 5:6] = token


def by_nested_views(cache, at, token):
    cache[0, 1:, 7] = token[0, 1:, 0] * 2


def by_index_in_a_view(cache, at, token):
    cache[0].index_copy_(1, at, token[0])


def by_adding_to_a_slice(cache, at, token):
    cache[:, :, 5:6] += token


def with_attention(cache, at, token):
    cache[:, :, at] = token.tanh()
    return F.scaled_dot_product_attention(token, cache, cache)


def twice(cache, at, token):
    cache[:, :, at] = token
    first = cache.sum(2)
    cache[:, :, at + 1] = first.unsqueeze(2)
    return first, cache.amax(2)


CACHE_WRITES = [
    *(by_index_copy, by_index, by_slice, by_nested_views, by_index_in_a_view),
    *(by_adding_to_a_slice, with_attention, twice),
]


def check(function, *inputs, calls=2, **options):
    """Each call's results and inputs are eager mode's."""
    run, report = compiled(function, **options)
    ours, theirs = ([_twin(x) for x in inputs] for _ in range(2))
    for _ in range(calls):
        assert_same([run(*ours), ours], [function(*theirs), theirs])
    return report


def _twin(x):
    """With the same strides and offset."""
    whole = torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage().clone())
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def cache_inputs(device="cpu", length=40):
    cache, token = (torch.randn(1, 3, n, 16, device=device) for n in (length, 1))
    return cache, torch.tensor([9], device=device), token


@pytest.mark.sampled(2)
@devices
@pytest.mark.parametrize("write", CACHE_WRITES)
def test_a_write_to_a_cache_touches_only_its_token(write, device):
    report = check(write, *cache_inputs(device))
    assert not report.fallbacks
    programs = [kernel._details.job.program for kernel in report.kernels]
    written = [points(each.axes) for program in programs for each in program.statements]
    assert max(written) <= 3 * 40  # the token, or attention's scores


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def old_values_later(a, b):
    before = a * 2
    kept = a.clone()
    a.add_(b)
    return (before + a) @ b.T, kept + a


def shifted(a, b):
    a[1:] = a[:-1].clone()


def transposed(a, b):
    a.copy_(a.T.clone())


def normalised(a, b):
    a.div_(a.abs().sum(1, keepdim=True))
    return a + b


def moments(a, b):
    a.mul_(0.9).add_(b, alpha=0.1)
    b.sub_(a.sin())
    return a.sum() + b.sum()


def product_into_itself(a, b):
    a.copy_(a @ b / 8)


def between_calls_of_aten(a, b):
    before = a.sort(1).values
    a[2] = b[0]
    return before, a.sort(0).values


def read_as_bits(a, b):
    bits = a.view(torch.int32) & 1
    a.add_(1)
    return bits + (a > 0)


def result_is_not_the_input(a, b):
    result = a + b
    a.copy_(result)
    return result


def through_out(a, b):
    doubled = b * 2
    torch.index_add(doubled, 0, torch.arange(24, device=a.device), b, out=a)
    return doubled


def gathered_from_itself(a, b):
    a[torch.arange(24).flip(0)] = a.clone()


def counter(a, b):
    a[0, 0] += 1
    return b * a[0, 0]


def masked(a, b):
    a[b > 0] = 0.0
    a.diagonal().copy_(b[0])


HAZARDS = [
    *(swap, old_values_later, shifted, transposed, normalised, moments, product_into_itself),
    *(between_calls_of_aten, read_as_bits, result_is_not_the_input, through_out),
    *(gathered_from_itself, counter, masked),
]


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@devices
@pytest.mark.parametrize("function", HAZARDS)
def test_old_and_new_values_are_told_apart(function, device):
    with torch.device(device):
        check(function, torch.randn(24, 24), torch.randn(24, 24))


@pytest.mark.parametrize("function", [swap, old_values_later, moments, counter])
def test_small_inputs_are_written_last(function, monkeypatch):
    interpret(monkeypatch)
    check(function, torch.randn(4, 4), torch.randn(4, 4))


def test_a_result_keeps_its_values_when_the_input_changes_again():
    run, _ = compiled(result_is_not_the_input)
    a, b = torch.randn(24, 24), torch.randn(24, 24)
    result, expected = run(a, b), a.clone()
    a.zero_()
    assert_same(result, expected)


@pytest.mark.parametrize("write", [by_index_copy, by_slice, twice])
def test_a_cache_may_be_a_view_with_gaps_at_an_offset(write, monkeypatch):
    interpret(monkeypatch)
    _, at, token = cache_inputs()
    check(write, torch.randn(1, 41, 4, 17).transpose(1, 2)[:, 1:, 1:, 1:], at, token)


def test_a_later_input_that_is_less_aligned_is_still_updated():
    run, _ = compiled(by_slice)
    cache, at, token = cache_inputs()
    run(cache, at, token)
    other = torch.zeros(cache.numel() + 1)[1:].view(cache.shape)
    run(other, at, token)
    assert_same(other[:, :, 5:6], token)


@pytest.mark.parametrize("write", [by_index, by_nested_views, twice])
def test_with_dynamic_sizes(write, monkeypatch):
    interpret(monkeypatch)
    run, report = compiled(write, dynamic=True)
    for length in (40, 23):
        ours = cache_inputs(length=length)
        theirs = [x.clone() for x in ours]
        assert_same([run(*ours), ours], [write(*theirs), theirs])
    assert (report.graphs, report.fallbacks) == (1, {})


def test_a_bad_index_raises_and_writes_nothing():
    run, _ = compiled(by_index)
    cache, _, token = cache_inputs()
    before = cache.clone()
    with pytest.raises(IndexError):
        run(cache, torch.tensor([40]), token)
    assert torch.equal(cache, before)


def scaled_by_new_state(x, state):
    state.add_(1)
    return (x * (state * 2)).sin()


def scaled_by_old_state(x, state):
    y = (x * (state * 2)).sin()
    state.add_(1)
    return y


@pytest.mark.parametrize("function", [scaled_by_new_state, scaled_by_old_state])
@pytest.mark.parametrize("size", [8, 300])
def test_a_backward_pass_sees_the_values_of_its_own_call(function, size, monkeypatch):
    interpret(monkeypatch)
    x, state = torch.randn(3, size, requires_grad=True), torch.randn(size)

    def gradient(run):
        own = state.clone()
        return torch.autograd.grad((run(x, own) + run(x, own)).sum(), x), own

    assert_same(gradient(compiled(function)[0]), gradient(function))


@pytest.mark.gpu
def test_a_cuda_graph_updates_once_in_each_call():
    with torch.device("cuda"):
        check(moments, torch.randn(24, 24), torch.randn(24, 24), calls=6, cuda_graphs=True)


@pytest.mark.parametrize("seed", range(8, 12))
def test_random_updates_across_short_windows(seed, monkeypatch):
    interpret(monkeypatch)
    shorten_windows(monkeypatch)
    check_random_updates(seed)


def test_the_quick_test_of_sharing_agrees_with_the_bytes():
    """Tensors move and change their lengths, a few at a time, as in a loop."""
    choose, memory = random.Random(0), torch.zeros(60, dtype=torch.uint8)
    separation, spans = _Separation([3, None, 2, None, 4], {0, 3}), [(0, 3)] * 5
    verdicts = []
    for _ in range(3000):
        at = choose.randrange(5)
        spans[at] = choose.randrange(50), (3, choose.randint(1, 5), 2, choose.randint(1, 5), 4)[at]
        if any(spans[at][1] != fixed for at, fixed in ((2, 2), (4, 4))):
            continue
        held = [set(range(start, start + length)) for start, length in spans]
        is_apart = not any(held[a] & held[b] for a in (0, 3) for b in range(5) if a != b)
        assert separation.holds([memory[start : start + n] for start, n in spans]) == is_apart
        verdicts.append(is_apart)
    assert 500 < sum(verdicts) < 2500


def test_a_batch_norms_running_statistics_do_not_get_its_result_stored():
    def layers(device):
        torch.manual_seed(0)
        with torch.device(device):
            return torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.BatchNorm1d(96))

    ours, theirs, x = layers("cpu"), layers("cpu"), torch.randn(3000, 64)
    with torch.no_grad():
        function, _ = compiled(lambda x: ours(x).logsumexp(1))
        for _ in range(2):
            torch.testing.assert_close(function(x), theirs(x).logsumexp(1))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
        absent = layers("meta")
        function, report = compiled(lambda x: absent(x).logsumexp(1), target="cuda:sm_90")
        function(torch.empty(30000, 64, device="meta"))
    assert any("batch_norm, logsumexp" in kernel.title for kernel in report.kernels)
