"""The converters by operator.

A converter takes a `NodeContext`, the node's inputs (None for an absent one), and its attributes by
keyword. It gives a value or a tuple of them, or raises `Declined`. An attribute that is not in its
signature is refused by name, so a new one is never ignored.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from einsmith.graph.values import mapped
from einsmith.ir.dtypes import DType
from einsmith.ops.array import full
from einsmith.ops.builder import Builder
from einsmith.ops.registry import import_modules, run_lowering

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class InlineConstant:
    """A tensor of one number, which is compiled into the kernel."""

    value: bool | int | float
    dtype: DType
    shape: tuple[int, ...]


@dataclass(frozen=True, repr=False)
class OnnxOperator:
    """An `Operator` for what ATen's names lack, or spell with other rules."""

    name: str
    function: Callable[..., Any]
    is_elementwise: bool

    def lower(self, builder: Builder, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        def inlined(leaf: Any) -> Any:
            is_inline = isinstance(leaf, InlineConstant)
            return full(leaf.shape, leaf.value, leaf.dtype) if is_inline else leaf

        return run_lowering(self.function, builder, *mapped((args, kwargs), inlined))

    def __repr__(self) -> str:
        return f"onnx.{self.name}"


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    attributes: Collection[str]
    choices: Mapping[str, Collection[Any]]
    """The values that are served, for the attributes that have others."""


_converters: dict[str, Converter] = {}
_operator_names: set[str] = set()


def named_operator(name: str, function: Callable[..., Any], elementwise: bool) -> OnnxOperator:
    assert name not in _operator_names, f"two operators are named {name}"
    _operator_names.add(name)
    return OnnxOperator(name, function, elementwise)


def operator(function: Callable[..., Any]) -> OnnxOperator:
    """From a lowering, as `ops.registry` describes them. Its name is the function's."""
    return named_operator(function.__name__, function, False)


def elementwise_operator(function: Callable[..., Any]) -> OnnxOperator:
    return named_operator(function.__name__, function, True)


def _register(name: str, function: Any, signed: Any, choices: Mapping[str, Any]) -> None:
    assert name not in _converters, f"{name} has two converters"
    parameters = inspect.signature(signed).parameters.values()
    keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    _converters[name] = Converter(function, keywords, choices)


def converts(*names: str, **choices: Collection[Any]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            _register(name, function, function, choices)
        return function

    return register


def implements(name: str, **choices: Collection[Any]) -> Callable[[OnnxOperator], OnnxOperator]:
    """For an ONNX operator that is one operation, on the node's own inputs and attributes."""

    def register(op: OnnxOperator) -> OnnxOperator:
        _register(name, lambda c, *xs, **kw: c.apply(op, *xs, **kw), op.function, choices)
        return op

    return register


@cache
def converters() -> Mapping[str, Converter]:
    import_modules("einsmith.onnx.converters")
    return _converters
