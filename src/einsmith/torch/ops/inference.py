"""Functions that run directly, but as custom operators where they are traced or differentiated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from einsmith.api.pytorch import is_traced, records_gradients, refuse_tangents
from einsmith.errors import ShapeError
from einsmith.ops.array import Declined

Function = Callable[..., Any]


def inference(
    *,
    writes: Sequence[str] = (),
    fake: Function = lambda *_: None,
    autograd: tuple[Function, Function] | None = None,
) -> Callable[[Function], Function]:
    """The function's annotations are its schema. `fake` gives empty results for its arguments.

    `autograd` holds the `setup_context` and the `backward` of `torch.library.register_autograd`.
    """

    def register(function: Function) -> Function:
        name = function.__name__.lstrip("_")

        def direct(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except IndexError as error:
                raise IndexError(f"{name}: {error}") from None
            except Declined as declined:
                raise ShapeError(f"{name}: {declined}") from None

        schema = torch.library.infer_schema(function, mutates_args=writes)
        operator = torch.library.custom_op(
            f"einsmith::{name}", direct, mutates_args=writes, schema=schema
        )
        operator.register_fake(fake)
        if autograd:
            operator.register_autograd(autograd[1], setup_context=autograd[0])

        def call(*arguments: Any) -> Any:
            is_watched = torch.compiler.is_compiling() or is_traced(arguments)
            if not is_watched:
                refuse_tangents(arguments)
            return (operator if is_watched or records_gradients(arguments) else direct)(*arguments)

        return call

    return register
