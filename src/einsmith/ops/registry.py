"""The operators by name. Names and argument orders are ATen's, as "addmm" or "add.Tensor".

A lowering takes a builder and then the operator's arguments: arrays for tensors, a `DType` for a
type, and a number or a symbolic scalar for a `Scalar`. It gives an array, or a tuple of them, in
the result's own type, or raises `Declined`. It changes no argument but through `Builder.update`.
"""

from __future__ import annotations

import difflib
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from einsmith.errors import ProgramError
from einsmith.language.source import UnlocatedError
from einsmith.ops.array import Array, Declined
from einsmith.ops.builder import Builder

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, repr=False)
class LibraryOperator:
    """An `Operator` that takes its arguments as its lowering does."""

    full_name: str
    function: Callable[..., Any]
    is_elementwise: bool = False

    @property
    def name(self) -> str:
        return self.full_name.partition(".")[0]

    def lower(self, builder: Builder, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return run_lowering(self.function, builder, args, kwargs)

    def __repr__(self) -> str:
        return self.full_name


_operators: dict[str, LibraryOperator] = {}


def lowers(*names: str, elementwise: bool = False) -> Callable[[Function], Function]:
    """Registers a lowering for overloads such as `add.Tensor`, or `relu` for the default one."""

    def register(function: Function) -> Function:
        for name in names:
            assert name not in _operators, f"{name} has two lowerings"
            _operators[name] = LibraryOperator(name, function, elementwise)
        return function

    return register


def lowers_elementwise(*names: str) -> Callable[[Function], Function]:
    return lowers(*names, elementwise=True)


def run_lowering(
    function: Callable[..., Any], builder: Builder, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Operand types that the language refuses decline the call."""
    try:
        result = function(builder, *args, **kwargs)
        if isinstance(result, Array):
            _ = result.dtype  # an array is lazy, and this checks its operands now
    except UnlocatedError as mistake:
        raise Declined(mistake.message) from None
    return result


def import_modules(package: str) -> None:
    """Imports each module of a package, for the functions that it registers."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")


@cache
def operators() -> Mapping[str, LibraryOperator]:
    import_modules("einsmith.ops.lowerings")
    return _operators


def lookup(name: str) -> LibraryOperator:
    if name in operators():
        return operators()[name]
    near = difflib.get_close_matches(name, operators())
    near = [key for key, each in operators().items() if each.name == name.partition(".")[0]] or near
    advice = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
    raise ProgramError(f"there is no operator {name!r}{advice}")
