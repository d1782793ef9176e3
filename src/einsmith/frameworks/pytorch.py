"""Hands PyTorch the calls that it records or traces, as a custom operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from einsmith.api.parameters import Parameters, Values
from einsmith.api.pytorch import is_traced, records_gradients, refuse_tangents


def intercepts(values: Values) -> bool:
    if not any(isinstance(value, torch.Tensor) for value in values):
        return False
    refuse_tangents(values)
    return records_gradients(values) or is_traced(values)


def call(recipe: str, parameters: Parameters, values: Values) -> Any:
    from einsmith.torch import operator  # which registers it, and takes a while

    return operator.call(recipe, parameters, values)


def einsum(recipe: str, operands: Sequence[Any]) -> Any:
    from einsmith.torch import operator

    return operator.call_einsum(recipe, operands)
