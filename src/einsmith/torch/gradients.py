"""An op's backward pass as another op."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from einsmith.api.op import Op
from einsmith.api.transforms import gradient_op, saving_op
from einsmith.errors import ShapeError
from einsmith.torch.shapes import call_types, empty_results


@dataclass(frozen=True)
class Backward:
    op: Op
    """An ordinary op: tuning it speeds up every later backward pass over such arguments."""
    arguments: dict[str, Any]
    """For `op`: what it needs of the forward call's, of what that saved, and of the seeds."""
    inputs: tuple[str, ...]
    """The forward input that each of its outputs is the gradient of."""
    forward: Op
    """What runs while gradients are recorded: the op itself, or one that also saves tensors."""


def backward(op: Op, /, *args: Any) -> Backward:
    """The backward pass that `op(*args)` would record, with ones for the results' gradients."""
    arguments = dict(zip(op.inputs, op._parameters.arrange(args, {}), strict=True))
    wanted = [name for name, value in arguments.items() if getattr(value, "requires_grad", False)]
    for name, value in arguments.items():
        if name not in op._parsed.scalars and not isinstance(value, torch.Tensor):
            raise ShapeError(f"{name} must be a PyTorch tensor, not {type(value).__name__}")
    seeds = {name: empty.fill_(1) for name, empty in empty_results(op._parsed, arguments).items()}
    saved = None
    if forward := saving_op(op, call_types(op._parsed, arguments)):
        with torch.no_grad():
            results = dict(zip(forward.op.outputs, forward.op(arguments), strict=True))
        saved = {name: results[output] for name, output in forward.outputs.items()}
    found = backward_of(op, arguments, wanted, seeds, saved)
    if found is None:
        raise ShapeError("no result of this op depends smoothly on an argument that requires grad")
    return replace(found, forward=forward.op) if forward else found


def backward_of(
    op: Op,
    arguments: Mapping[str, Any],
    wanted: Collection[str],
    seeds: Mapping[str, torch.Tensor],
    saved: Mapping[str, torch.Tensor] | None = None,
) -> Backward | None:
    """None where no gradient flows from the results in `seeds` to the `wanted` inputs."""
    found = gradient_op(op, call_types(op._parsed, arguments), wanted, seeds, bool(saved))
    if found is None:
        return None
    # One layout for the seeds, so that what was tuned serves whatever comes after the op.
    given = {name: seeds[of].contiguous() for of, name in found.seeds.items()}
    values = {**arguments, **(saved or {}), **given}
    return Backward(found.op, {name: values[name] for name in found.op.inputs}, found.gives, op)
