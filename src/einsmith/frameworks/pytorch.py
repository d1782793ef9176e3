"""Hands PyTorch the calls that it records or traces, as a custom operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from einsmith.api.parameters import Parameters, Values
from einsmith.api.pytorch import is_traced, is_transformed, records_gradients
from einsmith.errors import ProgramError


def intercepts(values: Values) -> bool:
    if not any(isinstance(value, torch.Tensor) for value in values):
        return False
    return records_gradients(values) or is_traced(values) or is_transformed(values)


def call(recipe: str, parameters: Parameters, values: Values) -> Any:
    from einsmith.torch import operator  # which registers it, and takes a while

    return operator.call(recipe, parameters, values, _transformed(values))


def einsum(recipe: str, operands: Sequence[Any]) -> Any:
    from einsmith.torch import operator

    return operator.call_einsum(recipe, operands, _transformed(operands))


def run_eagerly(run: Callable[[Values], Any], values: Values) -> Any:
    raise ProgramError("this op cannot record gradients or be traced: use torch.no_grad()")


def _transformed(values: Sequence[Any]) -> Callable[..., Any] | None:
    """What runs a call under `torch.func`, or on tensors with tangents."""
    is_active = torch._C._are_functorch_transforms_active()
    if torch.compiler.is_dynamo_compiling():
        if not is_active:
            return None
        from einsmith.torch.traced_transforms import transformed_results as traced

        return traced  # type: ignore[no-any-return]
    from einsmith.torch.transforms import transformed_results

    return transformed_results if is_active or is_transformed(values) else None
