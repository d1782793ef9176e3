"""Loops that generate: what they compile, copy and replay, and that they give eager's tokens."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.jobs.architectures import SMALL_VOCABULARY, llama
from einsmith.torch.compile import runner, specialization
from tests.torch.compile.support import assert_same, compiled, devices, interpret, strict

pytestmark = strict

HEADS, WIDTH = 2, 8


def step(x, keys, table):
    """Its offset into `table` and its scale follow from the cache's length."""
    count, past = x.size(1), keys.size(2)
    new = (x * table[past : past + count]).unflatten(2, (HEADS, WIDTH)).transpose(1, 2)
    keys = torch.cat([keys, new], 2)
    repeated = keys[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
    y = F.scaled_dot_product_attention(new.repeat(1, 2, 1, 1), repeated, repeated)
    return y[:, :, -1].flatten(1) / (past + 1) ** 0.5, keys


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(name)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


@devices
def test_a_growing_cache_is_compiled_and_planned_once(device, monkeypatch):
    plans = count_calls(monkeypatch, runner, "plan_launches")
    ours, report = compiled(step, dynamic=None)
    table = torch.randn(700, HEADS * WIDTH, device=device)
    keys = torch.randn(1, HEADS, 3, WIDTH, device=device)
    for length in [*range(3, 300), 650, 4]:  # it also shrinks, as for a new prompt
        if length != keys.size(2):
            keys = torch.randn(1, HEADS, length, WIDTH, device=device)
        x, before = torch.randn(1, 1, HEADS * WIDTH, device=device), keys.clone()
        results = ours(x, keys, table)
        assert_same(results, [t.float() for t in step(x.double(), keys.double(), table.double())])
        assert torch.equal(keys, before)
        keys = results[1]
    assert (report.graphs, len(plans)) == (1, 1)
    assert device == "cuda" or not report.fallbacks  # beside a GPU, ATen works the scale out


@pytest.mark.parametrize(
    ("function", "dynamic", "varies"),
    [
        (step, None, True),
        (step, False, False),
        (lambda *a: step(*a)[0], None, False),
        (lambda x, *a: (x + 1, *step(x, *a)), None, False),
    ],
    ids=["a step", "told not to", "no cache kept", "results for every position"],
)
def test_only_a_step_of_generation_has_its_lengths_opened(function, dynamic, varies, monkeypatch):
    interpret(monkeypatch)
    ours, report = compiled(function, dynamic=dynamic)
    arguments = [torch.randn(shape) for shape in ((1, 3, 16), (1, HEADS, 7, WIDTH), (20, 16))]
    assert_same(ours(*arguments), function(*arguments))
    assert any("~" in kernel.title for kernel in report.kernels) == varies


def prompts(*lengths, device="cpu"):
    return [torch.randint(1, SMALL_VOCABULARY, (1, n), device=device) for n in lengths]


@pytest.mark.unsampled
@pytest.mark.slow
def test_the_example_compiles_two_graphs_for_each_cache(monkeypatch):
    """On a tiny model with random weights. `thorough.py` runs the pretrained one."""
    from examples.generate import compare, quantise

    interpret(monkeypatch)
    graphs = count_calls(monkeypatch, specialization.GraphSpecialization, "__init__")
    model = llama("LlamaForCausalLM", False, 1, eos_token_id=None, initializer_range=0.5).eval()
    quantise(model)
    answers = compare(model, prompts(5, 11, 3), 4)
    assert len(graphs) == 4 and len({tuple(each.tolist()) for each in answers}) == 3


@pytest.mark.gpu
def test_generate_replays_its_steps(monkeypatch):
    from examples.generate import generate

    replays = count_calls(monkeypatch, torch.cuda.CUDAGraph, "replay")
    captures = count_calls(monkeypatch, torch.cuda.CUDAGraph, "capture_end")
    model = llama("LlamaForCausalLM", False, 1, eos_token_id=None, initializer_range=0.5)
    eager = model.cuda().eval().forward
    ours, _ = compiled(eager, dynamic=None, cuda_graphs=True)
    for prompt in prompts(9, 5, device="cuda"):
        results = []
        for model.forward in (eager, ours):
            results.append(generate(model, prompt, "static", 100))
        assert torch.equal(*results)
    assert len(replays) > 160 and len(captures) < 12
