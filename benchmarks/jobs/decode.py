"""Decoding: one token for each sequence, against a static cache that is nearly full."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from benchmarks.jobs.architectures import (
    SMALL_ENCODER,
    SMALL_VOCABULARY,
    llama,
    transformers_model,
)
from benchmarks.jobs.job import Group, Step, float_type
from benchmarks.jobs.quantised import Int4Linear, Int8Linear, quantise

group = Group("decode")

_SMALL_CONTEXT = 24


@group.job
def decode_1b(full: bool) -> Step:
    model = llama("LlamaForCausalLM", full, layers=16)
    return _decode_step(model, 1, 1024 if full else _SMALL_CONTEXT)


@group.job
def decode_1b_batch_16(full: bool) -> Step:
    model = llama("LlamaForCausalLM", full, layers=16)
    return _decode_step(model, 16, 2048 if full else _SMALL_CONTEXT)


@group.job
def decode_8b_quarter(full: bool) -> Step:
    model = llama("LlamaForCausalLM", full, layers=8, width=4096)
    return _decode_step(model, 1, 8192 if full else _SMALL_CONTEXT)


@group.job
def decode_8b_quarter_int8(full: bool) -> Step:
    model = llama("LlamaForCausalLM", full, layers=8, width=4096)
    quantise(model.model, Int8Linear)
    return _decode_step(model, 1, 1024 if full else _SMALL_CONTEXT)


@group.job
def decode_8b_quarter_int4(full: bool) -> Step:
    model = llama("LlamaForCausalLM", full, layers=8, width=4096)
    quantise(model.model, Int4Linear)
    return _decode_step(model, 1, 1024 if full else _SMALL_CONTEXT)


@group.job
def decode_gemma(full: bool) -> Step:
    """Gemma 3's 1B. Five layers in six have a full sliding window, which each step rolls on."""
    sizes = {
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "head_dim": 256,
        "sliding_window": 512,
        "vocab_size": 262144,
    }
    small = SMALL_ENCODER | {"head_dim": 16, "vocab_size": SMALL_VOCABULARY}
    settings = (sizes if full else small) | {"num_key_value_heads": 1}
    model = transformers_model("Gemma3ForCausalLM", float_type(full), **settings)
    return replace(_decode_step(model, 1, 1024 if full else _SMALL_CONTEXT), varies=full)


@group.job
def decode_phi(full: bool) -> Step:
    """Phi 1.5: layer norms, biases, and a rotary embedding on half of each head."""
    small = SMALL_ENCODER | {"vocab_size": SMALL_VOCABULARY}
    model = transformers_model("PhiForCausalLM", float_type(full), **({} if full else small))
    return _decode_step(model, 1, 1024 if full else _SMALL_CONTEXT)


def _decode_step(model: Any, batch: int, context: int) -> Step:
    model.eval()
    cache = import_module("transformers").StaticCache(config=model.config, max_cache_len=context)
    filled, words = context - 8, model.config.vocab_size
    with torch.no_grad():
        prompt = torch.randint(words, (batch, filled))
        model(prompt, past_key_values=cache, use_cache=True, logits_to_keep=1)

    def forward(token: Tensor, position: Tensor) -> Any:
        for layer in cache.layers:  # each call writes the same slot, so that it can be repeated
            layer.cumulative_length.fill_(filled)
            if layer.is_sliding:
                layer.cumulative_length_int = filled
        return model(token, position_ids=position, past_key_values=cache, use_cache=True).logits

    arguments = [torch.randint(words, (batch, 1)), torch.full((batch, 1), filled)]
    return Step(forward, arguments, least_bytes=_least_bytes(model, cache))


def _least_bytes(model: Any, cache: Any) -> int:
    """A step reads only a row of the embedding, unless that is also the last layer's weights."""
    weights = {id(each): each for each in (*model.parameters(), *model.buffers())}
    del weights[id(model.get_input_embeddings().weight)]
    last = model.get_output_embeddings().weight
    cached = (each for layer in cache.layers for each in (layer.keys, layer.values))
    return sum(each.nbytes for each in (*(weights | {id(last): last}).values(), *cached))
