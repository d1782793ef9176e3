"""An op's backward pass as another op."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from einsmith.api.op import Op
from einsmith.api.options import Options
from einsmith.api.spec import element_type
from einsmith.autodiff.derive import Gradient, Saving, derive, saving
from einsmith.errors import ShapeError
from einsmith.ir.expr import Tensor
from einsmith.language.parse import Parsed, parse
from einsmith.torch.shapes import empty_results, guessed, scalar_kinds

_Layouts = tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]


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


@dataclass(frozen=True)
class SavingOp:
    op: Op
    """The forward op, with further outputs."""
    outputs: Mapping[str, str]
    """For each tensor that the backward pass takes, the output that holds it."""


def backward(op: Op, /, *args: Any) -> Backward:
    """The backward pass that `op(*args)` would record, with ones for the results' gradients."""
    arguments = dict(zip(op.inputs, op._parameters.arrange(args, {}), strict=True))
    wanted = [name for name, value in arguments.items() if getattr(value, "requires_grad", False)]
    for name, value in arguments.items():
        if name not in op._parsed.scalars and not isinstance(value, torch.Tensor):
            raise ShapeError(f"{name} must be a PyTorch tensor, not {type(value).__name__}")
    seeds = {name: empty.fill_(1) for name, empty in empty_results(op._parsed, arguments).items()}
    saved = None
    if forward := saving_op(op, arguments):
        with torch.no_grad():
            results = dict(zip(forward.op.outputs, forward.op(arguments), strict=True))
        saved = {name: results[output] for name, output in forward.outputs.items()}
    found = backward_of(op, arguments, wanted, seeds, saved)
    if found is None:
        raise ShapeError("no result of this op depends smoothly on an argument that requires grad")
    return replace(found, forward=forward.op) if forward else found


def saving_op(op: Op, arguments: Mapping[str, Any]) -> SavingOp | None:
    """None where the backward pass needs only the arguments, or the op is pinned to a config."""
    parsed = op._parsed
    kinds = tuple(scalar_kinds(parsed, arguments).items())
    found = None if op._options.config else _saving(parsed, _layouts(parsed, arguments), kinds)
    if found is None:
        return None
    text, outputs = found.parsed.text, found.parsed.outputs
    return SavingOp(shared_op(text, parsed.arguments, outputs, op._options), found.outputs)


def backward_of(
    op: Op,
    arguments: Mapping[str, Any],
    wanted: Collection[str],
    seeds: Mapping[str, torch.Tensor],
    saved: Mapping[str, torch.Tensor] | None = None,
) -> Backward | None:
    """None where no gradient flows from the results in `seeds` to the `wanted` inputs."""
    parsed = op._parsed
    layouts = _layouts(parsed, arguments)
    kinds = tuple(scalar_kinds(parsed, arguments).items())
    if saved and (saves := _saving(parsed, layouts, kinds)) and saves.is_needless:
        saved = None
    # As in the forward pass, only a scalar's first value gets a kernel of its own.
    sizes, first = [pair for pair in kinds if pair[0] in parsed.sizes], _first_sizes(parsed.text)
    varies = op._options.dynamic != () and any(
        first.setdefault(n, size) != size for n, size in sizes
    )
    gradient = _derived(parsed, layouts, kinds, tuple(wanted), tuple(seeds), varies, bool(saved))
    if gradient.parsed is None:
        return None
    names, options = gradient.parsed.arguments, op._options
    dynamic = options.dynamic
    if isinstance(dynamic, tuple):
        dynamic = tuple(entry for entry in dynamic if entry[0] in names) or (dynamic and None)
    options = replace(options, config=None, dynamic=dynamic, dialect=gradient.parsed.dialect)
    # One layout for the seeds, so that what was tuned serves whatever comes after the op.
    values = {**arguments, **{name: seeds[of].contiguous() for of, name in gradient.seeds.items()}}
    values |= saved or {}
    return Backward(
        shared_op(gradient.parsed.text, names, gradient.parsed.outputs, options),
        {name: values[name] for name in names},
        tuple(gradient.outputs),
        op,
    )


def _layouts(parsed: Parsed, arguments: Mapping[str, Any]) -> _Layouts:
    arrays = ((name, value) for name, value in arguments.items() if name not in parsed.scalars)
    return tuple((name, value.dtype, tuple(map(guessed, value.shape))) for name, value in arrays)


def _tensors(layouts: _Layouts) -> dict[str, Tensor]:
    return {
        name: Tensor.dense(name, element_type(dtype, name), shape) for name, dtype, shape in layouts
    }


@lru_cache(maxsize=1024)
def _saving(
    parsed: Parsed, layouts: _Layouts, scalars: tuple[tuple[str, type | int], ...]
) -> Saving | None:
    return saving(parsed, _tensors(layouts), dict(scalars))


@lru_cache(maxsize=1024)
def _first_sizes(text: str) -> dict[str, type | int]:
    """Filled in by a program's first backward pass."""
    return {}


@lru_cache(maxsize=1024)
def _derived(
    parsed: Parsed,
    layouts: _Layouts,
    scalars: tuple[tuple[str, type | int], ...],
    wanted: tuple[str, ...],
    results: tuple[str, ...],
    names_scalars: bool,
    uses_saved: bool,
) -> Gradient:
    tensors = _tensors(layouts)
    return derive(parsed, tensors, dict(scalars), wanted, results, names_scalars, uses_saved)


@lru_cache(maxsize=1024)
def shared_op(
    text: str, inputs: tuple[str, ...] | None, outputs: tuple[str, ...], options: Options
) -> Op:
    """One op for all the calls that give one text, whose sizes can then turn dynamic."""
    return Op(parse(text, inputs, outputs, options.dialect), options, gives_tuple=True)
