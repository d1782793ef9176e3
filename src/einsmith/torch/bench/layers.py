"""A model's layers, each with the arguments that a run gives it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from einsmith.torch.bench.subjects import Subject

_LEAST_BLOCK = 4
"""A block has more parts than a convolution with its norm and activation."""


def distinct_layers(model: Subject) -> list[Subject]:
    """One of each kind and size, in the order in which they run, with how many there are."""
    found: dict[object, Subject] = {}

    def note(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        layer = Subject(name, module, args, kwargs)
        key = type(module), *(each.shape for each in (*layer.tensors, *module.parameters()))
        found[key] = replace(found[key], count=found[key].count + 1) if key in found else layer

    with ExitStack() as hooks, torch.no_grad():
        for name, module in _layers(model.module, "", _size(model.module)):
            hook = module.register_forward_pre_hook(partial(note, name), with_kwargs=True)
            hooks.callback(hook.remove)
        model.module(*model.args, **model.kwargs)
    return list(found.values())


def _layers(module: nn.Module, prefix: str, total: int) -> Iterator[tuple[str, nn.Module]]:
    """The blocks that lists repeat, and beside them the largest parts that have weights."""
    for name, child in module.named_children():
        if _size(child) > max(total // 2, 1) or any(map(_repeats_blocks, child.modules())):
            yield from _layers(child, f"{prefix}{name}.", total)
        elif next(child.parameters(), None) is not None:
            yield f"{prefix}{name}", child


def _repeats_blocks(module: nn.Module) -> bool:
    kinds = [type(child) for child in module.children() if _size(child) >= _LEAST_BLOCK]
    return isinstance(module, nn.ModuleList | nn.Sequential) and len(set(kinds)) < len(kinds)


def _size(module: nn.Module) -> int:
    return sum(map(_size, module.children())) or 1
