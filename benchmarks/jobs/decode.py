"""Decoding: one token for each sequence, against a static cache that is nearly full."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.jobs.architectures import llama
from benchmarks.jobs.job import Group, Step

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
    for parent in list(model.model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Int8Linear(child))
    return _decode_step(model, 1, 1024 if full else _SMALL_CONTEXT)


class Int8Linear(nn.Module):
    """Weight-only quantisation, with a scale for each output."""

    scale: Tensor
    codes: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        scale = weight.abs().amax(1) / 127
        codes = (weight / scale[:, None]).round().clamp(-127, 127).to(torch.int8)
        self.register_buffer("scale", scale)
        self.register_buffer("codes", codes)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.codes.to(x.dtype)) * self.scale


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
        return model(token, position_ids=position, past_key_values=cache, use_cache=True).logits

    return Step(forward, [torch.randint(words, (batch, 1)), torch.full((batch, 1), filled)])
