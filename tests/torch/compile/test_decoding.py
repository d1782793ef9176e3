"""A language model's step: few launches, no copy of the cache, and weights that load early."""

import copy

import pytest
import torch
import torch.nn.functional as F

from benchmarks.jobs.quantised import Int4Linear, Int8Linear, quantise
from tests.torch.compile.support import compiled, strict

transformers = pytest.importorskip("transformers")
pytestmark = strict

SIZES = {"hidden_size": 512, "intermediate_size": 768, "num_attention_heads": 8, "vocab_size": 600}
MODELS = {
    "llama": ("Llama", {"num_key_value_heads": 2}, None),
    "int8": ("Llama", {"num_key_value_heads": 2}, Int8Linear),
    "int4": ("Llama", {"num_key_value_heads": 2}, Int4Linear),
    "qwen3": ("Qwen3", {"num_key_value_heads": 4, "head_dim": 64}, None),
    "phi": ("Phi", {}, None),
    "phi3": ("Phi3", {"pad_token_id": 0}, None),
    "neox": ("GPTNeoX", {}, None),
    "gemma": ("Gemma3", {"num_key_value_heads": 1, "head_dim": 128, "sliding_window": 32}, None),
    "gpt2": ("GPT2", {}, None),
}


def model_of(name, layers, dtype):
    family, settings, layer = MODELS[name]
    kind = getattr(transformers, f"{family}{'LMHeadModel' if name == 'gpt2' else 'ForCausalLM'}")
    model = kind(kind.config_class(**SIZES, **settings, num_hidden_layers=layers)).to(dtype).eval()
    if layer:
        quantise(model.model, layer)
    return model


@pytest.mark.sampled(3)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    ("name", "batch", "launches"), [("llama", 1, 5), ("qwen3", 3, 5), ("phi", 1, 4)]
)
def test_a_layer_takes_few_launches(name, batch, launches):
    with torch.device("meta"):
        model = model_of(name, 4, torch.bfloat16)
        cache = transformers.StaticCache(config=model.config, max_cache_len=256)
        cache.early_initialization(
            batch, model.config.num_key_value_heads, 64, torch.bfloat16, "meta"
        )
        token = torch.zeros(batch, 1, dtype=torch.long)
    step, report = compiled(model.forward, target="cuda:sm_90")
    with torch.no_grad():
        step(token, position_ids=token, past_key_values=cache)
    # The first layer also makes the rotary tables, and the last is followed by logits and counters.
    assert sum(each.uses * each.launches for each in report.kernels) <= 4 * launches + 4, report
    assert not report.fallbacks


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "dtype"), [(1, torch.bfloat16), (5, torch.float16)])
@pytest.mark.parametrize("name", MODELS)
def test_steps_are_as_near_to_float64_as_eager_mode_is(name, batch, dtype):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, tokens = model_of(name, 3, dtype), torch.randint(600, (batch, 44))
    wide = copy.deepcopy(model).double()

    def logits(prompt, step):
        cache = transformers.StaticCache(config=model.config, max_cache_len=100)
        prompt(tokens[:, :40], past_key_values=cache)
        places = torch.arange(44, device="cuda").expand(batch, -1)
        steps = ((tokens[:, [at]], places[:, [at]]) for at in range(40, 44))
        return torch.cat([step(t, position_ids=p, past_key_values=cache).logits for t, p in steps])

    step, report = compiled(model.forward, dynamic=None)
    with torch.no_grad():
        exact = logits(wide, wide)
        ours, eager = ((logits(model, each) - exact).norm() for each in (step, model))
    assert ours < 1.3 * eager and not report.fallbacks


@pytest.mark.gpu
def test_weights_that_a_graph_has_just_written_are_not_loaded_early():
    def step(x, first, weights, source):
        x = F.linear(x, first)
        weights.copy_(source)
        return F.linear(x, weights), F.linear(x, source * 2)

    with torch.device("cuda"):
        x, first, weights = torch.ones(1, 2048), torch.eye(2048), torch.zeros(4096, 2048)
    x, first, weights = (each.bfloat16() for each in (x, first, weights))
    function, _ = compiled(step)
    sources = [torch.full_like(weights, 2.0**-power) for power in range(4)]
    results = [function(x, first, weights, sources[turn % 4]) for turn in range(200)]
    for turn, (once, twice) in enumerate(results):
        assert (once == 2048 / 2 ** (turn % 4)).all() and (twice == 2 * once).all()
