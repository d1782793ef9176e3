"""An op that a module calls, as statements of the model's graph, which fuse with the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from einsmith.api.pytorch import torch_type
from einsmith.api.transforms import result_names
from einsmith.ir.build import cast, const
from einsmith.ir.expr import Expr, Param, Read, Tensor, as_expr
from einsmith.ir.walk import hint, rewrite
from einsmith.language.bind import bind
from einsmith.ops.array import Array, require
from einsmith.ops.builder import Builder
from einsmith.ops.outputs import rewritten
from einsmith.torch.compile.operators import define
from einsmith.torch.operator import recipe_op

CALL = torch.ops.einsmith.call.default
_KINDS = {"b": bool, "i": int, "f": float}


def _lower(
    b: Builder,
    recipe: str,
    arrays: Sequence[Array],
    kinds: str,
    floats: Sequence[Any],
    ints: Sequence[Any],
    *,
    saves: bool = False,
) -> list[Array]:
    require({*kinds} <= _KINDS.keys(), "a scalar argument is a tensor")
    outlines = (
        SimpleNamespace(shape=map(hint, x.shape), dtype=torch_type(x.dtype)) for x in arrays
    )
    op = recipe_op(recipe, [*outlines])
    parsed, sources = op._parsed, {True: iter(floats), False: iter(ints)}
    given = dict(zip((n for n in op.inputs if n not in parsed.scalars), arrays, strict=True))
    types = dict(zip((n for n in op.inputs if n in parsed.scalars), kinds, strict=True))
    numbers = {name: next(sources[kind == "f"]) for name, kind in types.items()}
    program = bind(
        parsed,
        {name: Tensor.dense(name, x.dtype, x.shape) for name, x in given.items()},
        {n: numbers[n] if n in parsed.sizes else _KINDS[kind] for n, kind in types.items()},
    )
    ours: dict[str, Tensor] = {}
    for name, x in given.items():  # a scatter changes a copy
        held = b.stored(Array(x.shape, x.at) if name in parsed.updated else x).tensor
        assert held is not None
        ours[name] = held
    for tensor in (statement.tensor for statement in program.statements):
        if tensor.name not in ours:
            ours[tensor.name] = replace(tensor, name=b.name(tensor.name))

    def inlined(node: Expr) -> Expr | None:
        if isinstance(node, Read):
            return replace(node, tensor=ours[node.tensor.name])
        if not isinstance(node, Param):
            return None
        number = numbers[node.name]
        if isinstance(number, Array | Expr):
            return cast(number.at(()).expr if isinstance(number, Array) else number, node.dtype)
        return const(number, node.dtype)

    for limit in program.limits:
        condition = as_expr(rewrite(limit.condition, inlined))
        require(hint(condition), limit.message)
        b.assumptions.append(condition)
    b.assumptions += program.assumptions
    b.statements += [
        replace(rewritten(each, inlined), tensor=ours[each.tensor.name])
        for each in program.statements
    ]
    return [Array.of(ours[name]) for name in result_names(op)]


inlined_call = define("op", str(CALL._schema).removeprefix("einsmith::call"), CALL, CALL, _lower)
"""`torch.compile` calls an op as it is, with its own options and tuning. A model must hold it."""
