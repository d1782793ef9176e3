"""Attention's masks as the conditions that they were made from.

Models build a tensor of 0 and -inf with an element for each pair of positions. As a condition
inside the kernel it is never stored, and a causal one lets whole tiles be skipped.
"""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace

import torch

from einsmith.torch.compile.values import Operation, View, is_elementwise, mapped

aten = torch.ops.aten

_MASKS = ("attn_mask", "attn_bias")
_CONSTRUCTORS = (aten.arange, aten.ones, aten.new_ones, aten.full)
_MOST_OPERATIONS = 16
_MOST_LOADS = 3


def mask_of(operation: Operation) -> View | None:
    """The mask of a forward attention."""
    schema = operation.op._schema
    if "scaled_dot_product" not in schema.name or schema.name.endswith("backward"):
        return None
    names = (argument.name for argument in schema.arguments)
    given = {**dict(zip(names, operation.args, strict=False)), **operation.kwargs}
    return next((given[name] for name in _MASKS if isinstance(given.get(name), View)), None)


def take_condition(operation: Operation) -> None:
    """Gives attention `condition` for its mask `where(condition, 0, -inf)`."""
    mask = mask_of(operation)
    maker, dims = (mask.buffer.producer, mask.dimensions) if mask else (None, None)
    if mask is None or maker is None or dims is None or maker.op is not aten.where.self:
        return
    if [_constant(view) for view in maker.args[1:]] != [0, -math.inf]:
        return
    whole = maker.args[0].broadcast(mask.buffer.shape)
    strides = tuple(0 if dim is None else whole.strides[dim] for dim in dims)
    condition = replace(whole, shape=mask.shape, strides=strides)
    operation.args, operation.kwargs = mapped(
        (operation.args, operation.kwargs), lambda leaf: condition if leaf is mask else leaf
    )


def _constant(view: View) -> object:
    maker = view.buffer.producer
    return maker.args[0] if maker and maker.op is aten.scalar_tensor.default else None


def _is_logic(operation: Operation) -> bool:
    is_plain = is_elementwise(operation.op) or operation.op.overloadpacket in _CONSTRUCTORS
    return is_plain and not any(buffer.dtype.is_floating_point for buffer in operation.buffers)


def mask_operations(attention: Operation, region: Container[Operation]) -> set[Operation]:
    """The logic behind its mask, if that is cheap enough to repeat for each score."""
    found: set[Operation] = set()
    loads: set[View] = set()
    pending = [mask] if (mask := mask_of(attention)) else []
    while pending:
        view = pending.pop()
        maker = view.buffer.producer
        if maker is None or maker not in region or not _is_logic(maker) or not view.is_indexable:
            loads.add(view)
        elif maker not in found:
            found.add(maker)
            pending += maker.operands
    is_cheap = len(found) <= _MOST_OPERATIONS and len(loads) <= _MOST_LOADS
    return found if is_cheap and not any(view.buffer.producer in found for view in loads) else set()
