"""Models from `transformers`, and the steps that run them on text and on images."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch

from benchmarks.jobs.job import Step, float_type

SMALL_TEXT = 2, 24
"""The batch and the length."""
SMALL_VOCABULARY = 100
SMALL_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
SMALL_VIT = SMALL_ENCODER | {"image_size": 32, "patch_size": 8}
SMALL_RESNET = {
    "embedding_size": 8,
    "hidden_sizes": [32],
    "depths": [1],
    "downsample_in_first_stage": True,
}


def transformers_model(name: str, dtype: torch.dtype, **settings: Any) -> Any:
    model_class = getattr(import_module("transformers"), name)
    return model_class(model_class.config_class(**settings)).to(dtype)


def llama(name: str, full: bool, layers: int, width: int = 2048, **settings: Any) -> Any:
    """The sizes of Llama 3.2's 1B at width 2,048, and of Llama 3's 8B at 4,096."""
    if full:
        sizes = {
            "hidden_size": width,
            "intermediate_size": {2048: 8192, 4096: 14336}[width],
            "num_hidden_layers": layers,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "vocab_size": 128256,
        }
    else:
        sizes = SMALL_ENCODER | {
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "vocab_size": SMALL_VOCABULARY,
        }
    return transformers_model(name, float_type(full), **sizes, **settings)


def text_step(model: Any, shape: tuple[int, int], *, train: bool, varies: bool = False) -> Step:
    tokens = torch.randint(model.config.vocab_size, shape)
    model.config.use_cache = False
    model.train(train)
    if not train:
        return Step(lambda ids: model(ids)[0], [tokens])
    return Step(lambda ids: model(ids, labels=ids).loss, [tokens], [*model.parameters()], varies)


def image_step(
    name: str,
    full: bool,
    batch: int,
    small: dict[str, Any],
    *,
    train: bool = False,
    plain: bool = False,
) -> Step:
    """A classifier at its default sizes, or with the settings in `small`.

    `plain` is how most users leave a model: float32 and channels-first.
    """
    dtype = torch.float32 if plain else float_type(full)
    layout = torch.contiguous_format if plain else torch.channels_last
    batch, side, classes, settings = (batch, 224, 1000, {}) if full else (2, 32, 10, small)
    model = transformers_model(
        f"{name}ForImageClassification", torch.float32, num_labels=classes, **settings
    )
    model.to(dtype, memory_format=layout).train(train)
    images = torch.randn(batch, 3, side, side).to(dtype, memory_format=layout)
    if not train:
        return Step(lambda x: model(x).logits, [images])
    labels = torch.randint(classes, (batch,))
    return Step(lambda x, y: model(x, labels=y).loss, [images, labels], [*model.parameters()])
