"""The example that exports a language model, on a small one with random weights."""

import pytest
import torch
import transformers

from examples.smollm.export import export, generate_eagerly, generate_in_c


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_c_program_generates_eagers_tokens(tmp_path, target):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 90, "initializer_range": 0.3}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, **sizes, **heads)
    model = transformers.LlamaForCausalLM(config).eval()
    export(model, tmp_path, target, 64)
    for length in (1, 2, 37):
        request = torch.randint(3, 90, (length,)).tolist(), 20, 90
        tokens = generate_in_c(tmp_path, *request)
        assert tokens == generate_eagerly(model, *request) and len(set(tokens)) > 5
