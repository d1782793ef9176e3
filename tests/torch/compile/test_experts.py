"""Mixtures of experts: their routing, and whole blocks from `transformers`."""

import copy

import pytest
import torch
import transformers

from tests.torch.compile.support import assert_same, compiled, devices, interpret, strict

pytestmark = strict


def routed(scores, rows):
    ids = scores.topk(2).indices.reshape(-1)
    early = torch.histc(ids.view(-1, 2).float(), scores.size(1), 0, scores.size(1))
    keys, order = ids.sort(stable=True)
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=order.device)
    counts = torch.histc(keys.float(), scores.size(1), 0, scores.size(1) - 1)
    spread = rows[order // 2].masked_fill((keys >= scores.size(1))[:, None], 0) * keys[:, None]
    back = torch.empty_like(spread).index_copy(0, order, spread)
    summed = rows.index_add(0, order // 2, spread)
    biases = rows.new_zeros(scores.size(1), 3).index_add(0, keys.clamp(min=0), spread)
    return biases, keys, order, inverse, order.argsort(), early, counts, back, summed


@devices
@pytest.mark.sampled(3)
@pytest.mark.parametrize(("tokens", "experts"), [(333, 7), (1, 64), (300, 200)])
def test_routing_is_a_stable_counting_sort_and_gathers(device, tokens, experts):
    function, report = compiled(routed)
    scores, rows = (
        torch.randn(tokens, experts, device=device),
        torch.randn(tokens, 3, device=device),
    )
    for bias in (0, 100):  # the second sends every token to the last two
        scores[:, -2:] += bias
        assert_same(function(scores, rows), routed(scores, rows))
    assert not report.fallbacks
    assert not {"sort", "histc", "index_put", "index_copy", "index_add"} & {*report.served}


@pytest.mark.slow
def test_routing_at_run_time_sizes(monkeypatch):
    interpret(monkeypatch)
    function, report = compiled(routed, dynamic=None)
    for tokens in (200, 300, 513):
        scores, rows = torch.randn(tokens, 7), torch.randn(tokens, 3)
        assert_same(function(scores, rows), routed(scores, rows))
    assert not report.fallbacks


@pytest.mark.parametrize(
    ("keys", "is_small"),
    [
        (lambda x: x.clamp(0, 9), True),
        (lambda x: x % 10 * 3 + 1, True),
        (lambda x: x.to(torch.uint8), True),
        (lambda x: (x % 8).masked_fill(x > 500, 8), True),
        (lambda x: x.clamp(-1, 9), False),
        (lambda x: x.clamp(max=9), False),
        (lambda x: (x % 200).to(torch.int8), False),
        (lambda x: (x % 100).to(torch.int8) * 2, False),
        (lambda x: torch.sub(x % 10 + 10, x % 7, alpha=3), False),
    ],
)
def test_only_keys_that_are_surely_small_are_counted(monkeypatch, keys, is_small):
    def sort(x, rows):
        values, order = keys(x).sort(stable=True)
        return values, order, rows.index_copy(0, order, rows.masked_fill(values >= 8, 0))

    interpret(monkeypatch)
    function, report = compiled(sort)
    x, rows = torch.randint(-1000, 1000, (150,)), torch.randn(150)
    assert_same(function(x, rows), sort(x, rows))
    assert ("einsmith_compile.counting_sort" in report.served) == is_small


def block_of(family, dtype, device):
    sizes = {"hidden_size": 32, "intermediate_size": 24, "moe_intermediate_size": 24}
    sizes |= {"num_experts": 10, "num_local_experts": 10, "num_experts_per_tok": 2}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    model_class = getattr(transformers, f"{family}Model")
    config = model_class.config_class(**sizes, vocab_size=8, pad_token_id=0, initializer_range=0.2)
    block = model_class(config).layers[0].mlp.to(device, dtype)
    wide = copy.deepcopy(block).double()
    block.experts.config._experts_implementation = "grouped_mm"
    wide.experts.config._experts_implementation = "eager"
    return block, wide


def results(block, x, grad):
    x = x.detach().requires_grad_()
    y = block(x)
    return [y, *torch.autograd.grad(y, [x, *block.parameters()], grad)]


@devices
@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize(("family", "tokens"), [("Qwen3Moe", 90), ("Mixtral", 1), ("Olmoe", 20)])
def test_a_block_trains_with_nothing_left_to_aten(monkeypatch, device, family, tokens):
    if device == "cpu":
        interpret(monkeypatch)
    block, wide = block_of(family, torch.float32, device)
    function, report = compiled(block)
    x, grad = torch.randn(2, 1, tokens, 32, device=device)
    wanted = [each.float() for each in results(wide, x.double(), grad.double())]
    assert_same(results(function, x, grad), wanted)
    assert not report.fallbacks


def test_a_gather_keeps_its_check_unless_its_index_is_surely_in_range():
    def gathered(scores, table):
        ids = scores.topk(2).indices
        return table[ids.clamp(max=5)], table[ids]

    function, report = compiled(gathered)
    scores, table = -torch.arange(7.0).expand(3, 7).contiguous(), torch.randn(6, 4)
    assert_same(function(scores, table), gathered(scores, table))
    assert report.served["index"] == 1
    with pytest.raises(IndexError):
        function(-scores, table)


@devices
@pytest.mark.slow
def test_in_bfloat16_the_gate_rides_in_the_grouped_product(device):
    block, wide = block_of("Qwen3Moe", torch.bfloat16, device)

    def experts(block, x, scores):
        weights, ids = scores.topk(2)
        return block.experts(x, ids, weights.to(x.dtype))

    function, report = compiled(experts)
    x = torch.randn(90, 32, device=device).bfloat16()
    scores = torch.rand(90, 10, device=device)
    with torch.no_grad():
        assert_same(function(block, x, scores).double(), experts(wide, x.double(), scores), 0.02)
    assert not report.fallbacks
    assert any("grouped_mm" in each.title and "silu" in each.title for each in report.kernels)
