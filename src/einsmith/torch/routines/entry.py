"""One overload of an operator, with the lowering or the procedure that serves it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

from einsmith.api.pytorch import torch_type
from einsmith.language.source import Mistake
from einsmith.torch.symbolic.array import Declined
from einsmith.torch.symbolic.builder import Builder

TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")


@dataclass(frozen=True)
class Entry:
    op: OpOverload
    functional: OpOverload
    function: Callable[..., Any]
    procedure: Callable[..., Any] | None
    written: tuple[str, ...] = ()
    """The arguments that receive the results: the first one in place, or those after `out=`."""

    @property
    def is_procedure(self) -> bool:
        """Whether it has no lowering, and so cannot be part of a larger program."""
        return self.function is self.procedure

    def lower(self, builder: Builder, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The functional result. It is for the caller to put it in the `written` arguments."""
        args, kwargs = self.complete(args, kwargs)
        try:
            return self.function(builder, *args, **kwargs)
        except Mistake as mistake:
            raise Declined(mistake.message) from None

    def complete(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """With the defaults, and without the `out=` arguments."""
        positional, named = list(args), {}
        for argument in self.op._schema.arguments[len(args) :]:
            value = kwargs.get(argument.name, argument.default_value)
            if not argument.kwarg_only:
                positional.append(value)
            elif not argument.is_out:
                named[argument.name] = value
        if is_constructor(self.functional) and not is_constructor(self.op):
            out = kwargs[self.written[0]]
            dtype = out.dtype if isinstance(out, torch.Tensor) else torch_type(out.dtype)
            named |= dict.fromkeys(TENSOR_OPTIONS) | {
                "dtype": dtype,
                "device": getattr(out, "device", None),
            }
        return positional, named


def is_constructor(op: OpOverload) -> bool:
    return any(each.name == "pin_memory" for each in op._schema.arguments)
