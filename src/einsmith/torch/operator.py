"""Ops as a `torch.library` custom operator, for calls that PyTorch records or traces.

The operator's first argument is the op's recipe: its text and options as JSON. So an exported
graph stands alone, and runs in any process that has imported `einsmith.torch`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from einsmith.api.op import Op
from einsmith.api.parameters import Parameters, Values
from einsmith.api.pytorch import is_traced, is_transformed
from einsmith.api.recipe import read_recipe
from einsmith.api.transforms import SavingOp, op_of, result_names, saving_op, shared_op
from einsmith.errors import ShapeError
from einsmith.language.einsum import einsum_program
from einsmith.torch.gradients import backward_of
from einsmith.torch.shapes import call_types, empty_results, guessed

_Tensors = Sequence[torch.Tensor]
_Transformed = Callable[[str, Sequence[Any]], _Tensors] | None
"""What gives the results in the operator's place, from the recipe and the arguments."""

_LIBRARY = torch.library.Library("einsmith", "DEF")  # type: ignore[no-untyped-call]
_ARGUMENTS = "str recipe, Tensor[] tensors, str kinds, float[] floats, SymInt[] ints"
"""A list of mixed numbers cannot be exported, so `kinds` says where each scalar argument is: b or i
in `ints`, f in `floats`, or t at the end of `tensors`."""
_SEEDS = "int[] wanted, int[] seeded, Tensor[] seeds"
_TAGS = (torch.Tag.pt2_compliant_tag,)


def call(recipe: str, parameters: Parameters, values: Values, transformed: _Transformed) -> Any:
    """Calls an op through the operator. `torch.compile` traces this function itself."""
    named = dict(zip(parameters.arguments, values, strict=False))
    # The operator changes no argument, and its backward pass may need a scatter's old values.
    tensors = {
        name: _tensor(name, value).clone() if name in parameters.updated else _tensor(name, value)
        for name, value in named.items()
        if name not in parameters.scalars
    }
    if any(value is not None for value in values[len(named) :]):
        raise ShapeError(
            "out= cannot be used while PyTorch records gradients, or traces or transforms the call:"
            " use the result, or call under torch.no_grad()"
        )
    updated = [name for name in named if name in parameters.updated]
    names = [*parameters.outputs, *(name for name in updated if name not in parameters.outputs)]
    if transformed is not None:
        given = transformed(recipe, [tensors.get(name, value) for name, value in named.items()])
    else:
        scalars = [as_scalar(name, value) for name, value in named.items() if name not in tensors]
        saves = torch.is_grad_enabled() and any(each.requires_grad for each in tensors.values())
        given = operator_results(recipe, list(tensors.values()), scalars, saves)
    results = dict(zip(names, given[: len(names)], strict=True))
    for name in updated:
        results[name] = named[name].copy_(results[name])
    chosen = tuple(results[name] for name in parameters.outputs)
    return chosen if parameters.gives_tuple else chosen[0]


def call_einsum(recipe: str, operands: Sequence[Any], transformed: _Transformed) -> Any:
    tensors = [_tensor(f"operand {at}", operand) for at, operand in enumerate(operands)]
    if transformed is not None:
        return transformed(recipe, tensors)[0]
    return operator_results(recipe, tensors, [])[0]


def operator_results(
    recipe: str, tensors: list[torch.Tensor], scalars: list[Any], saves: bool = False
) -> _Tensors:
    """The tensors that `result_names` lists. With `saves`, others may follow."""
    results: _Tensors = torch.ops.einsmith.call(recipe, *_packed(tensors, scalars), saves=saves)
    return results


def _tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.generic) or hasattr(value, "__dlpack__"):
        return (
            torch.tensor(value)
            if isinstance(value, np.ndarray | np.generic)
            else from_dlpack(value)
        )
    raise ShapeError(f"{name} must be a tensor, not {type(value).__name__}")


def as_scalar(name: str, value: Any) -> Any:
    if isinstance(value, bool | int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    if getattr(value, "requires_grad", False) and torch.is_grad_enabled():
        raise ShapeError(
            f"{name} is a scalar argument, which takes no gradient:"
            f" to learn it, read it as a tensor in the program, as in {name}[]"
        )
    if getattr(value, "shape", None) == ():
        return value.item()
    raise ShapeError(f"{name} must be a bool, an int or a float, not {type(value).__name__}")


def _packed(tensors: list[torch.Tensor], scalars: list[Any]) -> tuple[Any, ...]:
    kinds, floats, ints = "", [], []
    for value in scalars:
        if not isinstance(value, float | torch.SymFloat):
            is_bool = isinstance(value, bool | torch.SymBool)
            kinds += "b" if is_bool else "i"
            ints.append(int(value) if is_bool else value)
        elif torch.compiler.is_dynamo_compiling() and _varies(value):
            # As a float it would have the graph compiled again for each value.
            kinds += "t"
            one: Any = torch.ones((), dtype=torch.float64, device="cpu")
            tensors = [*tensors, one * value]
        else:
            kinds += "f"
            floats.append(value)
    return tensors, kinds, floats, ints


def _varies(value: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    return not has_static_value(value)


def _bound(
    recipe: str, tensors: _Tensors, kinds: str, floats: Sequence[Any], ints: Sequence[Any]
) -> tuple[Op, dict[str, Any]]:
    """The op of a recipe, and its arguments by name."""
    op = recipe_op(recipe, tensors)
    count, whole = len(op.inputs) - len(op._parsed.scalars), iter(ints)
    arrays, boxed = iter(tensors[:count]), tensors[count:]
    sources = {
        "b": map(bool, whole),
        "i": whole,
        "f": iter(floats),
        "t": (each.item() if type(each) is torch.Tensor else 0.0 for each in boxed),
    }
    numbers = (next(sources[kind], None) for kind in kinds if kind in sources)
    arguments = {n: next(numbers if n in op._parsed.scalars else arrays, None) for n in op.inputs}
    if any(value is None for value in arguments.values()):
        raise ShapeError(f"the arguments do not fit the op, which takes ({', '.join(op.inputs)})")
    return op, arguments


def recipe_op(recipe: str, arguments: Sequence[Any]) -> Op:
    operands = arguments if read_recipe(recipe).is_einsum else ()
    shapes = tuple(tuple(map(guessed, each.shape)) for each in operands)
    return _op(recipe, shapes, tuple(each.dtype for each in operands))


@lru_cache(maxsize=1024)
def _op(recipe: str, shapes: tuple[tuple[int, ...], ...], dtypes: tuple[torch.dtype, ...]) -> Op:
    read = read_recipe(recipe)
    if read.is_einsum:
        inputs = tuple(f"x{at}" for at in range(len(shapes)))
        text = einsum_program(read.text, shapes, dtypes, read.path)
        return shared_op(text, inputs, ("y",), read.options)
    return op_of(recipe)


def _saving(op: Op, arguments: dict[str, Any]) -> SavingOp | None:
    return saving_op(op, call_types(op._parsed, arguments))


def _forward(call: Sequence[Any], saves: bool) -> tuple[Op, dict[str, Any]]:
    """With `saves`, what the backward pass takes comes after the op's own results."""
    op, arguments = _bound(*call)
    saving = _saving(op, arguments) if saves else None
    return saving.op if saving else op, arguments


def _run(*call: Any, saves: bool = False) -> list[torch.Tensor]:
    op, arguments = _forward(call, saves)
    for name in op._parsed.updated:
        arguments[name] = arguments[name].clone(memory_format=torch.contiguous_format)
    results = arguments | dict(zip(op.outputs, _plain_call(op, arguments), strict=True))
    return [torch.as_tensor(results[name]) for name in result_names(op)]


def _plain_call(op: Op, arguments: dict[str, Any]) -> Any:
    with torch.no_grad():
        return op._run_directly(tuple(arguments.values()))


def _fake(*call: Any, saves: bool = False) -> list[torch.Tensor]:
    op, arguments = _forward(call, saves)
    results = empty_results(op._parsed, arguments)
    return [results[name] for name in result_names(op)]


def _gradients(
    wanted: Sequence[int], seeded: Sequence[int], seeds: _Tensors, *call: Any, records: bool = False
) -> list[torch.Tensor]:
    """The gradients of the `wanted` tensors, from those of the `seeded` results.

    Any further `seeds` are what the forward pass saved.
    """
    op, arguments = _bound(*call)
    inputs = [name for name in op.inputs if name not in op._parsed.scalars]
    results = result_names(op)
    named_seeds = {results[at]: seed for at, seed in zip(seeded, seeds, strict=False)}
    saving = _saving(op, arguments) if len(seeds) > len(seeded) else None
    saved = dict(zip(saving.outputs, seeds[len(seeded) :], strict=True)) if saving else None
    found = {}
    if backward := backward_of(op, arguments, [inputs[at] for at in wanted], named_seeds, saved):
        values = backward.arguments
        given = backward.op(values) if records else _plain_call(backward.op, values)
        found = dict(zip(backward.inputs, given, strict=True))
    return [
        found[name] if name in found else arguments[name].new_zeros(arguments[name].shape)
        for name in (inputs[at] for at in wanted)
    ]


def _fake_gradients(
    wanted: Sequence[int], seeded: Any, seeds: Any, recipe: str, tensors: _Tensors, *scalars: Any
) -> list[torch.Tensor]:
    return [tensors[at].new_empty(tensors[at].shape) for at in wanted]


def _remember(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: Any) -> None:
    ctx.recipe, tensors, *ctx.scalars = inputs
    ctx.count, saved = len(tensors), []
    op, arguments = _bound(*inputs)
    if keyword_only_inputs["saves"] and (saving := _saving(op, arguments)):
        saved = [output[saving.op.outputs.index(name)] for name in saving.outputs.values()]
        ctx.mark_non_differentiable(*output[len(op.outputs) :])
    ctx.wanted = [at for at, tensor in enumerate(tensors) if tensor.requires_grad]
    ctx.save_for_backward(*tensors, *saved)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradients: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
    kept = list(ctx.saved_tensors)
    # A gradient that is itself recorded recomputes what was saved, so that it has a gradient too.
    tensors, saved = kept[: ctx.count], [] if torch.is_grad_enabled() else kept[ctx.count :]
    seeds = {at: gradient for at, gradient in enumerate(gradients) if gradient is not None}
    call = ctx.recipe, tensors, *ctx.scalars
    arguments: tuple[Any, ...] = (ctx.wanted, list(seeds), [*seeds.values(), *saved], *call)
    if torch.compiler.is_compiling() or is_traced([*tensors, *seeds.values()]):
        # The backward program depends on the sizes, which a trace may leave open.
        found = torch.ops.einsmith.gradients(*arguments)
    else:
        is_seen = torch.is_grad_enabled() or is_transformed([*seeds.values()])
        found = _gradients(*arguments, records=is_seen)
    by_place = dict(zip(ctx.wanted, found, strict=True))
    # PyTorch takes an empty list of scalars for a list of tensors.
    nothing: list[Any] = [[] if numbers == [] else None for numbers in ctx.scalars]
    return None, [by_place.get(at) for at in range(len(tensors))], *nothing


for _name, _parameters, _kernel, _stand_in in (
    ("call", f"{_ARGUMENTS}, *, bool saves=False", _run, _fake),
    ("gradients", f"{_SEEDS}, {_ARGUMENTS}", _gradients, _fake_gradients),
):
    _schema = f"({_parameters}) -> Tensor[]"
    torch.library.define(f"einsmith::{_name}", _schema, lib=_LIBRARY, tags=_TAGS)
    torch.library.impl(f"einsmith::{_name}", "default", _kernel, lib=_LIBRARY)
    torch.library.register_fake(f"einsmith::{_name}", _stand_in, lib=_LIBRARY)
torch.library.register_autograd("einsmith::call", _backward, setup_context=_remember, lib=_LIBRARY)
