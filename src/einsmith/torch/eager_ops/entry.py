"""One overload of an operator, with the lowering or the procedure that serves it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch._ops import OpOverload

from einsmith.api.pytorch import torch_type
from einsmith.language.source import Mistake
from einsmith.ops.array import Array, Declined
from einsmith.ops.builder import Builder
from einsmith.torch.symbolic.scalars import require_fit

TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")

_SCALARS = ("number", "Optional[number]")
_OPERANDS = ("self", "other", "correction")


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
            results = self.function(builder, *args, **kwargs)
        except Mistake as mistake:
            raise Declined(mistake.message) from None
        if isinstance(results, Array):
            names = (each.name for each in self.op._schema.arguments)
            given = dict(zip(names, args, strict=False)) | kwargs
            for name in self._converted:
                if given.get(name) is not None:
                    require_fit(builder, given[name], results.dtype)
        return results

    @cached_property
    def _converted(self) -> list[str]:
        """The scalars that ATen converts to the result's type. An operand wraps instead."""
        name = self.functional.overloadpacket.__name__
        return [
            each.name
            for each in self.functional._schema.arguments
            if (str(each.type) in _SCALARS and each.name not in _OPERANDS and name != "arange")
            or (each.name == "value" and name in ("masked_fill", "index_fill"))
        ]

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
