"""Cutting, layouts and memory, with each partition run by the reference evaluator."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import einsmith as es
from einsmith.torch.compile import FallbackWarning, specialization
from tests.torch.compile.graphs import check_random_graph
from tests.torch.compile.support import assert_same, compiled, interpret, strict, titles
from tests.torch.compile.training import check_random_training

pytestmark = strict


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    interpret(monkeypatch)
    with torch.no_grad():
        yield


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("seed", range(10))
def test_random_graphs(seed):
    check_random_graph(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_training(seed):
    with torch.enable_grad():
        check_random_training(seed, "compile")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.norm = nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(), nn.Linear(32, 16))

    def forward(self, x):
        heads = (each(x).unflatten(2, (2, 8)).transpose(1, 2) for each in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = self.norm(x + self.out(mixed))
        return self.norm(x + self.mlp(x))


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("dynamic", [False, True])
def test_equal_layers_share_their_programs(dynamic):
    model = nn.Sequential(Block(), Block(), Block()).eval()
    function, report = compiled(model, dynamic)
    for batch, length in [(3, 5), (4, 7)][: 1 + dynamic]:
        x = torch.randn(batch, length, 16)
        assert_same(function(x), model(x))
    assert (report.graphs, report.share) == (1, 1.0)
    found = [(uses, title) for uses, title in titles(report) if "layer_norm" not in title]
    assert found[:3] == [(3, "3 addmm"), (3, "flash_attention"), (3, "addmm, add")]
    assert {uses for uses, _ in found} == {3}


def test_a_convolution_takes_its_padding_and_epilogue_and_passes_on_channels_last():
    first, second = (nn.Conv2d(4, 4, 3, padding=padding, bias=False) for padding in (0, 1))
    norm = nn.BatchNorm2d(4).eval()
    norm.running_mean.normal_()

    def model(x):
        y = norm(first(F.pad(x, (0, 2, 1, 1)))).relu()
        return (norm(second(y)) + y).relu()

    function, report = compiled(model)
    x = torch.randn(2, 4, 5, 6)
    assert_same(result := function(x), model(x))
    assert result.stride() == model(x).stride()
    assert titles(report) == [
        (1, "constant_pad_nd, convolution, batch_norm, relu"),
        (1, "convolution, batch_norm, add, relu"),
    ]


def test_attention_that_is_spelt_out_is_one_program():
    def attention(q, k, v, mask):
        return (q @ k.transpose(2, 3) / 3 + mask).softmax(-1) @ v

    function, report = compiled(attention)
    values = *torch.randn(3, 2, 2, 24, 16), torch.randn(24, 24)
    assert_same(function(*values), attention(*values))
    assert titles(report) == [(1, "2 bmm, div, add, softmax")]


def test_an_epilogue_stops_before_it_would_store_more():
    def model(x, w):
        y = x @ w + x
        return y, y.double().square().mean(-1)

    function, report = compiled(model)
    x, w = torch.randn(2, 8, 8)
    assert_same(function(x, w), model(x, w))
    assert titles(report) == [(1, "mm, add"), (1, "to_copy, pow, mean")]


def test_what_cannot_be_lowered_runs_in_aten_and_is_counted():
    def model(x):
        spectrum = torch.fft.rfft(x.tanh())
        return (spectrum * 2).abs().sum(1) + torch.linalg.inv(x).amax(0)

    function, report = compiled(model)
    x = torch.randn(6, 6) + 4 * torch.eye(6)
    assert_same(function(x), model(x))
    assert set(report.fallbacks) >= {"_fft_r2c", "mul", "abs", "linalg_inv_ex"}
    assert {"tanh", "sum", "amax", "add"} == set(report.served)
    assert "complex64" in report.reasons["mul"] and "_fft_r2c" in str(report)


def test_a_product_that_is_left_to_aten_warns_once(monkeypatch):
    monkeypatch.setattr(specialization, "_warned", set())
    x = torch.randn(4, 4, dtype=torch.complex64)
    with pytest.warns(FallbackWarning, match="mm runs in ATen: the type complex64") as caught:
        for function in (lambda x: x @ x @ x, lambda x: x @ x + 1):
            assert_same(compiled(function)[0](x).real, function(x).real)
    assert [each.category for each in caught].count(FallbackWarning) == 1


def test_mutations_and_aliases_are_eager_modes():
    def model(x, y):
        before = x.clone()
        x[1:].mul_(2)
        y += x
        total = x + y
        return before, total, total.t(), x + y, x[0]

    function, _ = compiled(model)
    ours = torch.randn(3, 4), torch.randn(3, 4)
    theirs = [each.clone() for each in ours]
    results = function(*ours)
    assert_same((results, ours), (model(*theirs), theirs))
    addresses = [each.data_ptr() for each in results]
    assert addresses[1] == addresses[2] != addresses[3] and addresses[4] == ours[0].data_ptr()
    assert addresses[0] != ours[0].data_ptr()


def test_sizes_that_depend_on_data_stay_in_aten():
    def model(x):
        return x.exp()[x > 0].sum() + x.cos()

    function, report = compiled(model)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x in torch.randn(2, 9):
            assert_same(function(x), model(x))
    assert report.graphs == 1 and "depends on data" in report.reasons["sum"]


def test_much_larger_sizes_get_schedules_of_their_own():
    function, report = compiled(lambda x: x.softmax(0), dynamic=True)
    for size, graphs in [(3, 1), (40, 1), (900, 2), (5, 2)]:
        x = torch.randn(size)
        assert_same(function(x), x.softmax(0))
        assert report.graphs == graphs


def test_control_flow_and_custom_operators_run_between_regions():
    twice = es.op("y[I, J] = x[I, J] * 2")

    def model(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.exp(),))
        return twice(y + 1).t() - torch.tensor([1.0, 2.0, 3.0])

    function, report = compiled(model)
    for x in (torch.rand(3, 4), -torch.rand(3, 4)):
        assert_same(function(x), model(x))
    assert set(report.fallbacks) == {"cond", "einsmith.call"} and report.graphs == 1


def test_a_result_of_aten_in_an_unforeseen_layout_is_copied():
    @torch.library.custom_op("einsmith_tests::by_columns", mutates_args=())
    def by_columns(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t()

    by_columns.register_fake(torch.empty_like)
    function, _ = compiled(lambda x: by_columns(x).cumsum(1))
    x = torch.randn(3, 5)
    assert_same(function(x), x.cumsum(1))


@pytest.mark.slow
def test_training_with_sizes_that_vary():
    ours = Block().eval()
    theirs = copy.deepcopy(ours)
    function, report = compiled(ours, dynamic=True)
    for shape in [(3, 5, 16), (2, 6, 16)]:
        x, weights = torch.randn(2, *shape)
        with torch.enable_grad():
            for model in (function, theirs):
                model(x).backward(weights)
    # A softmax ignores the keys' bias, so its gradient is only rounding noise.
    grads = [[p.grad for n, p in m.named_parameters() if n != "k.bias"] for m in (ours, theirs)]
    assert_same(*grads)
    assert (report.graphs, report.share) == (2, 1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mask_is_worked_out_inside_attention(dynamic):
    def model(x, tokens):
        places = torch.arange(x.shape[2])
        mask = (places <= places[:, None]) & (tokens != 0)[:, None, None]
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x, x, mask)
        return x, places.sum()

    function, report = compiled(model, dynamic)
    x, tokens = torch.randn(2, 3, 24, 16), torch.arange(48).view(2, 24) % 5
    assert_same(function(x, tokens), model(x, tokens))
    attentions = [(uses, title) for uses, title in titles(report) if "attention" in title]
    assert sum(uses for uses, _ in attentions) == 2
    assert all("arange, le, ne, bitwise_and, flash_attention" in title for _, title in attentions)


def test_a_mask_that_is_broadcast_along_the_keys_is_made_whole():
    def model(x, rows):
        return F.scaled_dot_product_attention(x, x, x, attn_mask=rows.expand(5, 5))

    function, report = compiled(model)
    x, rows = torch.randn(2, 3, 5, 4), torch.tensor([[True], [False], [True], [True], [True]])
    assert_same(function(x, rows), model(x, rows))
    assert titles(report) == [(1, "clone, flash_attention")]
