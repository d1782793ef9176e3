"""One overload of an operator, with the lowering or the procedure that serves it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch._ops import OpOverload

from einsmith.api.pytorch import torch_type
from einsmith.ir.dtypes import DType
from einsmith.ops.array import Array
from einsmith.ops.builder import Builder
from einsmith.ops.registry import run_lowering
from einsmith.ops.scalars import require_fit
from einsmith.torch.dtypes import dtype_of
from einsmith.torch.generators import TorchGenerator

TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")

_SCALARS = ("number", "Optional[number]")
_OPERANDS = ("self", "other", "correction")


@dataclass(frozen=True, repr=False)
class Entry:
    """An `Operator` that takes its arguments as its schema does."""

    op: OpOverload
    functional: OpOverload
    function: Callable[..., Any]
    procedure: Callable[..., Any] | None
    written: tuple[str, ...] = ()
    """The arguments that receive the results: the first one in place, or those after `out=`."""

    def __repr__(self) -> str:
        """Stored tuning records are keyed by this text."""
        return repr(self.op)

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__)

    @property
    def is_elementwise(self) -> bool:
        copies = torch.ops.aten.clone.default, torch.ops.aten._to_copy.default
        is_random = torch.Tag.nondeterministic_seeded in self.op.tags
        return self.op in copies or (torch.Tag.pointwise in self.op.tags and not is_random)

    @property
    def is_procedure(self) -> bool:
        """Whether it has no lowering, and so cannot be part of a larger program."""
        return self.function is self.procedure

    def lower(self, builder: Builder, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The functional result. It is for the caller to put it in the `written` arguments."""
        args, kwargs = self.complete(args, kwargs)
        follow_pytorch(builder)
        kinds = self._kinds
        args = [_converted(kind, x) for kind, x in zip(kinds.values(), args, strict=False)]
        kwargs = {name: _converted(kinds[name], value) for name, value in kwargs.items()}
        results = run_lowering(self.function, builder, args, kwargs)
        if isinstance(results, Array):
            names = (each.name for each in self.op._schema.arguments)
            given = dict(zip(names, args, strict=False)) | kwargs
            for name in self._narrowed:
                if given.get(name) is not None:
                    require_fit(builder, given[name], results.dtype)
        return results

    @cached_property
    def _kinds(self) -> dict[str, str]:
        """Each argument's type in the schema, whether optional or not."""
        arguments = *self.op._schema.arguments, *self.functional._schema.arguments
        kinds: dict[str, str] = {}
        for each in arguments:
            kinds.setdefault(each.name, str(each.real_type).removeprefix("Optional[").rstrip("]"))
        return kinds

    @cached_property
    def _narrowed(self) -> list[str]:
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


def follow_pytorch(builder: Builder) -> None:
    """Gives a builder PyTorch's default float type and generators."""
    builder.default_float = dtype_of(torch.get_default_dtype())
    builder.generator = TorchGenerator()


def _converted(kind: str, value: Any) -> Any:
    """An argument as `einsmith.ops` takes it."""
    if value is None or isinstance(value, DType):
        return value
    if kind == "ScalarType":  # a number is the schema's default, which the lowering knows
        return dtype_of(value) if isinstance(value, torch.dtype) else None
    if kind == "Device":
        return torch.device(value).type
    return TorchGenerator(value) if kind == "Generator" else value


def is_constructor(op: OpOverload) -> bool:
    return any(each.name == "pin_memory" for each in op._schema.arguments)
