"""Training: a whole model's loss and every gradient."""

from __future__ import annotations

from benchmarks.jobs.architectures import (
    SMALL_ENCODER,
    SMALL_RESNET,
    SMALL_TEXT,
    SMALL_VIT,
    SMALL_VOCABULARY,
    image_step,
    llama,
    text_step,
    transformers_model,
)
from benchmarks.jobs.job import Group, Step, float_type

group = Group("train")


@group.job
def train_gpt2(full: bool) -> Step:
    small = {"n_embd": 32, "n_head": 2, "n_layer": 1, "vocab_size": SMALL_VOCABULARY}
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    settings = no_dropout if full else no_dropout | small
    model = transformers_model("GPT2LMHeadModel", float_type(full), **settings)
    return text_step(model, (8, 1024) if full else SMALL_TEXT, train=True)


@group.job
def train_llama(full: bool) -> Step:
    model = llama("LlamaForCausalLM", full, layers=8)
    return text_step(model, (4, 2048) if full else SMALL_TEXT, train=True)


@group.job
def train_bert_dropout(full: bool) -> Step:
    settings = {} if full else SMALL_ENCODER | {"vocab_size": SMALL_VOCABULARY}
    model = transformers_model("BertForMaskedLM", float_type(full), **settings)
    return text_step(model, (16, 512) if full else SMALL_TEXT, train=True, varies=True)


@group.job
def train_vit(full: bool) -> Step:
    return image_step("ViT", full, 64, SMALL_VIT, train=True)


@group.job
def train_resnet(full: bool) -> Step:
    return image_step("ResNet", full, 64, SMALL_RESNET, train=True)
