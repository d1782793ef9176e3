"""Ops under `torch.func`'s transforms and forward-mode gradients.

A custom operator's own gradient is closed to those, so they get an `autograd.Function`. Each of its
rules calls another op, and so the transforms nest.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from einsmith.api.op import Op
from einsmith.api.pytorch import is_wrapped, torch_type
from einsmith.api.transforms import batched_op, result_names, tangent_op, with_tensor_scalars
from einsmith.runtime.layout import known
from einsmith.torch.gradients import backward_of
from einsmith.torch.operator import as_scalar, operator_results, recipe_op
from einsmith.torch.shapes import call_types, empty_results


def transformed_results(recipe: str, values: Sequence[Any]) -> Sequence[torch.Tensor]:
    """As `operator_results`, for the arguments in order."""
    op = recipe_op(recipe, values)
    named = dict(zip(op.inputs, values, strict=True))
    boxed = {name: named[name] for name in op._parsed.scalars if _is_boxed(op, name, named[name])}
    for name in op._parsed.scalars:
        named[name] = _like(boxed[name]) if name in boxed else as_scalar(name, named[name])
    if boxed:
        layouts = tuple((name, value.dtype, ()) for name, value in boxed.items())
        op = with_tensor_scalars(op, call_types(op._parsed, named), layouts)
    return _apply(op, named | boxed)


def _is_boxed(op: Op, name: str, value: Any) -> bool:
    """Whether a scalar argument has no one value: it may differ across a batch."""
    if not is_wrapped(value) or value.ndim:
        return False
    return name not in op._parsed.sizes or torch._C._functorch.is_batchedtensor(value)


def _like(value: torch.Tensor) -> bool | int | float:
    return 0.0 if value.is_floating_point() else False if value.dtype is torch.bool else 0


def _apply(op: Op, arguments: Mapping[str, Any]) -> Sequence[torch.Tensor]:
    functorch: Any = torch._C._functorch
    innermost = functorch.peek_interpreter_stack()
    # No `autograd.Function` runs under `functionalize`, and the operator is functional already.
    is_plain = innermost is not None and innermost.key() == functorch.TransformType.Functionalize
    function: Any = _Transformable.forward if is_plain else _Transformable.apply
    results: Sequence[torch.Tensor] = function(op, *(arguments[name] for name in op.inputs))
    return results


def _remembered(ctx: Any) -> dict[str, Any]:
    tensors = iter(ctx.saved_tensors)
    return {n: ctx.scalars[n] if n in ctx.scalars else next(tensors) for n in ctx.op.inputs}


class _Transformable(torch.autograd.Function):
    @staticmethod
    def forward(op: Op, *values: Any) -> tuple[torch.Tensor, ...]:
        named = dict(zip(op.inputs, values, strict=True))
        scalars = [named.pop(name) for name in op._parsed.scalars]
        return tuple(operator_results(op._recipe, [*named.values()], scalars))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.op, named = inputs[0], dict(zip(inputs[0].inputs, inputs[1:], strict=True))
        ctx.scalars = {name: named.pop(name) for name in ctx.op._parsed.scalars}
        ctx.save_for_backward(*named.values())
        ctx.save_for_forward(*named.values())
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        op, pairs = ctx.op, zip(result_names(ctx.op), gradients, strict=True)
        wanted = [
            name
            for name, is_wanted in zip(op.inputs, ctx.needs_input_grad[1:], strict=True)
            if is_wanted
        ]
        seeds = {name: seed for name, seed in pairs if seed is not None}
        found = {}
        if derived := backward_of(op, _remembered(ctx), wanted, seeds):
            found = dict(zip(derived.inputs, _apply(derived.op, derived.arguments), strict=True))
        return None, *map(found.get, op.inputs)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        op, arguments = ctx.op, _remembered(ctx)
        given = {n: each for n, each in zip(op.inputs, tangents, strict=True) if each is not None}
        empty, found = empty_results(op._parsed, arguments), {}
        if derived := tangent_op(op, call_types(op._parsed, arguments), tuple(given)):
            arguments |= {name: given[of] for of, name in derived.seeds.items()}
            for name, tensor in derived.unread.items():
                device = empty[tensor.name].device
                zero = torch.zeros((), dtype=torch_type(tensor.dtype), device=device)
                arguments[name] = zero.expand(known(tensor.shape))
            found = dict(zip(derived.gives, _apply(derived.op, arguments), strict=True))
        floats = {name: each for name, each in empty.items() if each.is_floating_point()}
        found |= {name: each.zero_() for name, each in floats.items() if name not in found}
        return tuple(map(found.get, result_names(op)))

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], op: Op, *values: Any) -> tuple[Any, Any]:
        named = dict(zip(op.inputs, values, strict=True))
        pairs = zip(op.inputs, dims[1:], strict=True)
        moved = {name: named[name].movedim(dim, 0) for name, dim in pairs if dim is not None}
        one = {
            name: torch.empty(v.shape[1:], dtype=v.dtype, device="meta")
            for name, v in moved.items()
        }
        whole, batched = batched_op(op, call_types(op._parsed, named | one), tuple(moved))
        for name in batched & named.keys() - moved.keys():
            moved[name] = named[name].expand(info.batch_size, *named[name].shape)
        places = tuple(0 if name in batched else None for name in result_names(op))
        return _apply(whole, named | moved), places
