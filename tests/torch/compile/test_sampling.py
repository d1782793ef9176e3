"""Top-k, sorting and `multinomial` inside compiled graphs."""

import math

import pytest
import torch

import einsmith as es
from tests.torch.compile.support import compiled, devices, strict

pytestmark = strict


def probabilities(logits):
    """Temperature, top-k and top-p, in the operators that `transformers` uses."""
    scores = logits / 0.7
    scores = scores.masked_fill(scores < scores.topk(20).values[..., -1, None], -math.inf)
    ordered, order = scores.sort()
    is_removed = ordered.softmax(-1).cumsum(-1) <= 0.1
    is_removed[..., -1:] = False
    return scores.masked_fill(is_removed.scatter(1, order, is_removed), -math.inf).softmax(-1)


@pytest.mark.slow
@devices
def test_a_sampling_step_is_right(device, own_sorts):
    def step(logits):
        shares = probabilities(logits)
        return shares, shares.multinomial(1)

    logits = torch.randn(2, 700, device=device) * 2
    ours, report = compiled(step)
    shares, tokens = ours(logits)
    exact = probabilities(logits.double())
    torch.testing.assert_close(shares.double(), exact, rtol=1e-5, atol=0)
    assert exact.gather(1, tokens).all() and not report.fallbacks


@devices
def test_top_k_of_a_long_row_has_a_gradient(device):
    x = torch.randn(3, 5000, device=device, requires_grad=True)
    slopes = torch.randn(3, 20, device=device)
    ours, report = compiled(lambda x: (x * 2).topk(20))
    found, expected = ours(x), (x * 2).topk(20)
    assert torch.equal(found.values, expected.values) and not report.fallbacks
    assert torch.equal(*(torch.autograd.grad(each[0], x, slopes)[0] for each in (found, expected)))


@pytest.mark.slow
@devices
def test_top_k_follows_sizes_that_vary(device, own_sorts):
    ours, report = compiled(lambda x, k: x.topk(k, largest=False), dynamic=True)
    for rows, length, k in [(3, 4000, 20), (5, 3001, 17), (40, 40, 39)]:
        x = torch.randint(300, (rows, length), device=device)
        expected = [each[:, :k] for each in x.sort(stable=True)]
        assert all(map(torch.equal, ours(x, k), expected))
    assert not report.fallbacks


def test_a_sort_that_aten_does_faster_is_left_to_it_and_reported():
    x = torch.randn(64, 20000)
    ours, report = compiled(lambda x: x.sort().values)
    assert torch.equal(ours(x), x.sort().values)
    assert report.fallbacks == {"sort": 1} and "faster" in report.reasons["sort"]


@pytest.mark.sampled(2)
@devices
@pytest.mark.parametrize(
    ("length", "count", "replacement"),
    [(4100, 1, False), (9, 1, False), (9, 2, False), (9, 2, True)],
)
def test_multinomial_draws_in_proportion_and_checks_its_weights(device, length, count, replacement):
    weights, places = torch.zeros(8000, length, device=device), [1, 2, -1]
    weights[:, places] = torch.tensor([1, 2, 5.0], device=device)
    ours, report = compiled(lambda x: x.multinomial(count, replacement))
    torch.manual_seed(0)
    drawn = ours(weights)
    shares = drawn[:, 0].bincount(minlength=length) / len(drawn)
    torch.testing.assert_close(shares, weights[0] / 8, rtol=0.12, atol=0)
    assert count == 1 or replacement == bool((drawn[:, 0] == drawn[:, 1]).any())
    assert not torch.equal(drawn, ours(weights)) and not report.fallbacks
    torch.manual_seed(0)
    assert torch.equal(drawn, ours(weights))
    for row in ([2, -1, 5], [1, math.nan, 2], [1, math.inf, 2], [0, 0, 0]):
        weights[77, places] = torch.tensor(row, dtype=weights.dtype, device=device)
        with pytest.raises(RuntimeError, match="probabilities"):
            ours(weights)
            es.synchronize()


@pytest.mark.gpu
def test_each_replay_of_a_captured_draw_has_new_numbers():
    weights, graph = torch.ones(64, 1000, device="cuda"), torch.cuda.CUDAGraph()
    ours, _ = compiled(lambda x: x.multinomial(1))
    ours(weights)
    with torch.cuda.graph(graph):
        drawn = ours(weights)
    graph.replay()
    first = drawn.clone()
    graph.replay()
    assert not torch.equal(first, drawn)
