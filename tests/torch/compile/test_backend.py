"""The back end with real kernels."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.attention
import torch.nn.functional as F
from torch import nn

import einsmith as es
from einsmith.errors import StoreWarning
from einsmith.graph.tuning import divide
from einsmith.kernel_cache.building import BuildJob
from einsmith.store.store import default_store
from einsmith.torch.bench.subjects import named_model
from einsmith.torch.compile import FallbackWarning, backend
from tests.torch.compile.support import assert_same, compiled, devices, strict, titles

_BY_NAME = """
import sys, torch
assert "einsmith" not in sys.modules
x = torch.randn(5, 7)
torch.testing.assert_close(torch.compile(lambda x: x * 2, backend="einsmith")(x), x + x)
assert "einsmith.torch.compile" in sys.modules
"""


def _layer(x, w):
    return (x @ w).relu()


@pytest.mark.slow
def test_it_is_found_by_name_with_no_import():
    subprocess.run([sys.executable, "-c", _BY_NAME], check=True)


@pytest.mark.slow
@strict
@devices
def test_llama_matches_at_two_lengths_with_one_graph(device):
    subject = named_model("llama", 2, 12, small=True).to(device, "float32")
    function, report = compiled(subject.module, dynamic=None)
    for length in (12, 7):
        ids = subject.args[0][:, :length].clone()
        torch._dynamo.mark_dynamic(ids, 1)
        with torch.no_grad():
            assert_same(function(ids, use_cache=False), subject.module(ids, use_cache=False))
    assert report.graphs == 1 and report.share >= 0.95


@pytest.mark.slow
@strict
@devices
def test_convnext_matches(device):
    subject = named_model("convnext", 2, 32, small=True).to(device, "float32")
    function, report = compiled(subject.module)
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        assert_same(function(*subject.args), subject.module(*subject.args))
    assert report.share == 1


@pytest.mark.slow
@strict
@devices
def test_training_matches_in_gradients_and_running_statistics(device):
    def make():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(72, 5)).to(device)

    ours, theirs = make(), make()
    function, report = compiled(ours)
    x, labels = torch.randn(4, 3, 6, 6, device=device), torch.randint(5, (4,), device=device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        for model in (function, theirs):
            nn.functional.cross_entropy(model(x), labels).backward()
    assert_same(*([each.grad for each in model.parameters()] for model in (ours, theirs)))
    assert_same(ours.state_dict(), theirs.state_dict())
    assert report.graphs == 2 and not report.fallbacks and report.served["convolution_backward"]


@strict
def test_dropout_follows_the_seed_and_its_gradient_has_the_same_mask():
    function, report = compiled(lambda x: nn.functional.dropout(x * 2, 0.25))
    x = (torch.rand(64, 64) + 1).requires_grad_()
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(function(x))
    assert torch.equal(*results[:2]) and not torch.equal(*results[1:])
    results[2].sum().backward()
    assert_same(x.grad * x, results[2])
    assert abs((x.grad == 0).float().mean() - 0.25) < 0.03 and not report.fallbacks


@strict
def test_an_index_out_of_range_raises_in_its_own_thread_and_leaves_the_graph_usable():
    table = nn.Embedding(10, 4).requires_grad_(False)
    function, _ = compiled(lambda ids: table(ids) * 2)
    with pytest.raises(IndexError, match="out of range"):
        function(torch.tensor([3, 10]))
    assert_same(function(torch.tensor([3, 9])), table.weight[[3, 9]] * 2)

    def failures(index):
        ids, count = torch.tensor([3, index]), 0
        for _ in range(300):
            try:
                function(ids)
            except IndexError:
                count += 1
        return count

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(failures, (9, 10))) == [0, 300]


@strict
def test_unaligned_inputs_work_first_or_later():
    memory, w = torch.randn(65), torch.randn(8, 8)
    for starts in [(0, 1), (1, 0)]:
        torch.compiler.reset()
        function, _ = compiled(_layer)
        for start in starts:
            x = memory[start : start + 64].view(8, 8)
            assert_same(function(x, w), _layer(x, w))


@strict
def test_the_triton_kernels_of_a_graph_match_under_the_interpreter():
    function, _ = compiled(lambda x, w: _layer(x, w).softmax(1), target="cuda:interpreter")
    x, w = torch.randn(2, 20, 20)
    assert_same(function(x, w), _layer(x, w).softmax(1))


@strict
def test_the_vendor_library_takes_the_products_when_it_alone_is_allowed():
    def model(x, w):
        return nn.functional.conv2d(nn.functional.conv2d(x, w), w).softmax(1)

    function, report = compiled(model, providers=["aten"])
    x, w = torch.randn(2, 4, 8, 8), torch.randn(4, 4, 3, 3) / 6
    assert_same(function(x, w), model(x, w))
    assert [kernel.provider for kernel in report.kernels] == ["aten", "aten", "generated"]


@strict
def test_equal_layers_are_tuned_once_and_a_later_compilation_builds_nothing(capfd, monkeypatch):
    def model(x, w):
        return _layer(_layer(_layer(x, w), w), w)

    x, w = torch.randn(8, 272), torch.randn(272, 272)  # too wide for two products to fuse
    function, first = compiled(model, tune=0.3, progress=True)
    assert_same(function(x, w), model(x, w))
    assert titles(first) == [(3, "mm, relu")] and first.kernels[0].seconds > 0
    shown = capfd.readouterr().err
    assert all(word in shown for word in ("mm, relu", "status", "progress", "best time", "tuned"))
    torch.compiler.reset()
    monkeypatch.setattr(BuildJob, "build", None)
    function, second = compiled(model)
    assert_same(function(x, w), model(x, w))
    assert second.kernels == first.kernels


def _scattered_maxima(y):
    places = (torch.arange(len(y), device=y.device) % 3)[:, None].expand_as(y)
    return y.new_zeros(3, y.shape[1]).scatter_reduce(0, places, y, "amax", include_self=False)


@strict
@pytest.mark.parametrize("maxima", [lambda y: y.amax(-1), _scattered_maxima])
@devices
def test_the_gradient_of_a_narrow_maximum_finds_its_element(maxima, device):
    def model(x):
        return maxima(x * 1.1 + x * x)

    # Powers of two, so that no rounding makes or breaks a tie.
    x = (2.0 ** (torch.randperm(36).view(6, 6) % 9 - 4)).to(device, torch.bfloat16)
    x.requires_grad_()
    gradients = [torch.autograd.grad(f(x).sum(), x) for f in (compiled(model)[0], model)]
    assert_same(*gradients, tolerance=2**-6)


def test_a_record_that_could_not_be_checked_is_used_the_next_time(monkeypatch):
    def fail(*args):
        raise es.TargetError("no space left")

    x, w = torch.randn(2, 24, 24)
    compiled(_layer, tune=0.1)[0](x, w)
    store = default_store()
    store.put_record(replace(store.records()[0], stamp="older"))
    store.clear()
    torch.compiler.reset()
    with monkeypatch.context() as patch, pytest.warns(StoreWarning, match="checked: no space"):
        patch.setattr("einsmith.tune.audit.build_artifact", fail)
        function, report = compiled(_layer)
        assert_same(function(x, w), _layer(x, w))
    assert report.kernels[0].seconds is None
    torch.compiler.reset()
    function, report = compiled(_layer)
    assert_same(function(x, w), _layer(x, w))
    assert report.kernels[0].seconds > 0


@pytest.mark.slow
@strict
def test_a_narrow_result_that_is_read_again_can_be_tuned():
    def model(x, y):
        return (total := x + y), nn.functional.layer_norm(total, total.shape[1:])

    function, report = compiled(model, tune=0.1)
    x, y = torch.randn(2, 16, 96).bfloat16()
    assert_same(function(x, y), model(x, y), 2e-2)
    assert report.kernels[0].seconds > 0


def test_the_budget_goes_where_the_time_is():
    shares = divide([60, 30, 9.9, 0.1], 20)
    assert len(shares) == 3 and sum(shares) == pytest.approx(20)
    assert shares[0] > 1.5 * shares[1] > 3 * shares[2]
    assert divide([5, 4], 1) == [1]


def test_a_kernel_that_fails_to_build_is_reported_and_left_to_aten(monkeypatch):
    build = BuildJob.build

    def without_products(job):
        if len(job.program.inputs) > 1:
            raise RuntimeError("broken")
        return build(job)

    monkeypatch.setattr(BuildJob, "build", without_products)
    function, report = compiled(lambda x, w: (x @ w).softmax(1))
    x, w = torch.randn(2, 16, 16)
    with pytest.warns(FallbackWarning, match="mm -> float32.16,16. could not be built.*broken"):
        assert_same(function(x, w), (x @ w).softmax(1))
    assert (report.served, report.fallbacks) == ({"_softmax": 1}, {"mm": 1})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"options": {"tunes": 3}}, "did you mean 'tune'"),
        ({"options": {"tune": "10s"}}, "number of seconds"),
        ({"options": {"tune": -1}}, "number of seconds"),
        ({"options": {"cuda_graphs": "yes"}}, "True or False"),
        ({"options": {"providers": ["cublas"]}}, "no provider 'cublas'"),
        ({"options": {"report": {}}}, "must be an einsmith.torch.compile.Report"),
        ({"mode": "fastest"}, "no mode 'fastest'"),
    ],
)
def test_bad_options_are_named(given, message):
    with pytest.raises(es.Error, match=message):
        backend(None, [], **given)


@strict
@pytest.mark.gpu
@pytest.mark.parametrize("providers", [["generated"], ["aten"]])
def test_cuda_graphs_replay_and_never_overwrite_a_result(providers, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: replays.append(replay(self)))

    def model(x, w, scale):
        return _layer(_layer(x, w) * scale, w).softmax(1)

    function, _ = compiled(model, cuda_graphs=True, providers=providers)
    x, w = torch.randn(2, 64, 64, device="cuda") / 4
    kept = None
    for turn in range(40):
        scale = torch.tensor(1.0 + turn // 20)
        result = function(x.normal_(), w, scale)
        # Checked on the CPU: a steady loop is one whose turns allocate alike on the GPU.
        assert_same(result.cpu(), model(x.cpu(), w.cpu(), scale), 1e-3)
        if turn == 10:
            kept = result, result.cpu()
    assert torch.equal(kept[0].cpu(), kept[1]) and len(replays) > 20


@strict
@pytest.mark.gpu
def test_a_mask_inside_attention_on_a_gpu():
    def model(x, tokens):
        places = torch.arange(x.shape[2], device=x.device)
        mask = (places <= places[:, None]) & (tokens != 0)[:, None, None]
        return nn.functional.scaled_dot_product_attention(x, x.flip(2), x, mask)

    function, report = compiled(model)
    x, tokens = torch.randn(8, 12, 512, 64).bfloat16(), torch.randint(4, (8, 512))
    tokens[:, 0] = 1
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        result = function(x.cuda(), tokens.cuda())
    assert_same(result.float().cpu(), model(x.float(), tokens), 2e-2)
    assert not report.fallbacks


@strict
@pytest.mark.parametrize("dynamic", [False, True])
@devices
def test_a_view_of_a_copy_of_a_slice_starts_where_the_slice_does(dynamic, device):
    def model(x, shifted):
        rest = F.dropout((x * 2)[1:], training=False).clone()
        return rest.t() + 1, x[2:].to(copy=True)[1] * 3, shifted.clone().flatten() - 1

    x, shifted = torch.randn(5, 4, device=device), torch.randn(9, 3, device=device)[2:]
    assert_same(compiled(model, dynamic)[0](x, shifted), model(x, shifted))
