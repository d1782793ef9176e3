"""Named architectures, as `transformers` defines them, at full size and in a small form."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Architecture:
    model: str
    """The class in `transformers`."""
    small: dict[str, Any]
    full: dict[str, Any] = field(default_factory=dict)
    """What differs from its configuration's defaults. `small` goes on top."""


_TEXT = {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": 4096,
}
_IMAGENET = {"num_labels": 1000}

ARCHITECTURES = {
    "resnet": Architecture(
        "ResNetForImageClassification",
        full=_IMAGENET,
        small={"embedding_size": 32, "hidden_sizes": [128, 256], "depths": [2, 2]},
    ),
    "regnet": Architecture(
        "RegNetForImageClassification",
        full=_IMAGENET,
        small={"hidden_sizes": [64, 128], "depths": [1, 2], "groups_width": 16},
    ),
    "mobilenet": Architecture(
        "MobileNetV1ForImageClassification",
        full=_IMAGENET,
        small={"depth_multiplier": 0.25},
    ),
    "efficientnet": Architecture(
        "EfficientNetForImageClassification",
        full={"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, **_IMAGENET},
        small={
            "kernel_sizes": [3, 5],
            "in_channels": [32, 16],
            "out_channels": [16, 24],
            "strides": [1, 2],
            "num_block_repeats": [1, 2],
            "expand_ratios": [1, 6],
        },
    ),
    "convnext": Architecture(
        "ConvNextForImageClassification",
        full=_IMAGENET,
        small={"num_stages": 2, "hidden_sizes": [64, 128], "depths": [2, 2]},
    ),
    "bert": Architecture("BertModel", small=_TEXT),
    "gpt2": Architecture(
        "GPT2LMHeadModel",
        full={"bos_token_id": 0, "eos_token_id": 0},
        small={"n_embd": 256, "n_head": 4, "n_layer": 2, "vocab_size": 4096},
    ),
    "llama": Architecture(
        "LlamaForCausalLM",
        full={
            "hidden_size": 2048,
            "intermediate_size": 5632,
            "num_hidden_layers": 22,
            "num_key_value_heads": 4,
        },
        small={**_TEXT, "num_key_value_heads": 2},
    ),
    "neox": Architecture(
        "GPTNeoXForCausalLM",
        full={
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_attention_heads": 12,
            "num_hidden_layers": 12,
        },
        small=_TEXT,
    ),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        small={"d_model": 256, "d_ff": 1024, "num_heads": 4, "num_layers": 2, "vocab_size": 4096},
    ),
}
"""At full size: ResNet-50, RegNetY-4GF, MobileNetV1, EfficientNet-B0, ConvNeXt-T, BERT-base,
GPT-2, TinyLlama's 1.1B, Pythia's 160M and T5-small."""
