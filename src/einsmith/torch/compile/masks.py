"""Attention's masks as the conditions that they were made from.

Models build a tensor of 0 and -inf with an element for each pair of positions. As a condition
inside the kernel it is never stored, and a causal one lets whole tiles be skipped.
"""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace

from torch._ops import OpOverload

from einsmith.graph.values import Buffer, Operation, View, mapped

_MASKS = ("attn_mask", "attn_bias")


def _mask_of(op: OpOverload, operation: Operation) -> View | None:
    """The mask of a forward attention."""
    schema = op._schema
    if "scaled_dot_product" not in schema.name or schema.name.endswith("backward"):
        return None
    names = (argument.name for argument in schema.arguments)
    given = {**dict(zip(names, operation.args, strict=False)), **operation.kwargs}
    return next((given[name] for name in _MASKS if isinstance(given.get(name), View)), None)


def take_condition(op: OpOverload, operation: Operation, updated: Container[Buffer]) -> None:
    """Gives attention `condition` for its mask `where(condition, 0, -inf)`."""
    mask = _mask_of(op, operation)
    maker, dims = (mask.buffer.producer, mask.dimensions) if mask else (None, None)
    if mask is None or maker is None or dims is None or maker.op.name != "where":
        return
    if [_constant(view) for view in maker.args[1:]] != [0, -math.inf]:
        return
    if maker.args[0].buffer.memory in updated:  # the condition may have changed since
        return
    whole = maker.args[0].broadcast(mask.buffer.shape)
    strides = tuple(0 if dim is None else whole.strides[dim] for dim in dims)
    condition = replace(whole, shape=mask.shape, strides=strides)
    operation.args, operation.kwargs = mapped(
        (operation.args, operation.kwargs), lambda leaf: condition if leaf is mask else leaf
    )


def _constant(view: View) -> object:
    maker = view.buffer.producer
    return maker.args[0] if maker and maker.op.name == "scalar_tensor" else None
