"""Inference of whole models."""

from __future__ import annotations

from benchmarks.jobs.architectures import (
    SMALL_RESNET,
    SMALL_TEXT,
    SMALL_VIT,
    image_step,
    llama,
    text_step,
)
from benchmarks.jobs.job import Group, Step

group = Group("models")


@group.job
def prefill_llama(full: bool) -> Step:
    model = llama("LlamaModel", full, layers=16)
    return text_step(model, (2, 2048) if full else SMALL_TEXT, train=False)


@group.job
def experts_qwen(full: bool) -> Step:
    experts, chosen, inner = (64, 8, 768) if full else (4, 2, 32)
    model = llama(
        "Qwen3MoeModel",
        full,
        layers=4,
        num_experts=experts,
        num_experts_per_tok=chosen,
        moe_intermediate_size=inner,
    )
    return text_step(model, (2, 2048) if full else SMALL_TEXT, train=False)


@group.job
def vit(full: bool) -> Step:
    return image_step("ViT", full, 64, SMALL_VIT)


@group.job
def swin(full: bool) -> Step:
    """The small form keeps a shifted window and a merging of patches."""
    small = {"image_size": 32, "window_size": 4, "embed_dim": 12}
    return image_step("Swin", full, 64, small | {"depths": [2, 1], "num_heads": [2, 4]})


@group.job
def convnext(full: bool) -> Step:
    """The small form's layer scale is 1, since the default would hide its blocks' errors."""
    small = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}
    return image_step("ConvNext", full, 64, small | {"layer_scale_init_value": 1.0})


@group.job
def mobilenet(full: bool) -> Step:
    """The small form's weights are larger, since with the default its activations vanish."""
    small = {"depth_multiplier": 0.05, "expand_ratio": 2, "finegrained_output": False}
    return image_step("MobileNetV2", full, 64, small | {"initializer_range": 0.4})


@group.job
def resnet_f32(full: bool) -> Step:
    return image_step("ResNet", full, 32, SMALL_RESNET, plain=True)


@group.job
def vit_f32(full: bool) -> Step:
    return image_step("ViT", full, 16, SMALL_VIT, plain=True)
