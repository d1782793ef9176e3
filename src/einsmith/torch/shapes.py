"""A program's view of PyTorch's arguments, whose sizes may be symbolic while it is traced."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from einsmith.api.pytorch import torch_type
from einsmith.api.spec import element_type
from einsmith.api.transforms import CallTypes
from einsmith.errors import ShapeError
from einsmith.ir.expr import Apply, Const, Expr, Size, Sym, Tensor
from einsmith.ir.walk import evaluate_size, find, walk
from einsmith.language.bind import bind
from einsmith.language.parse import Parsed

_UNKNOWN_HINT = 64
"""Stands in for a size that depends on data."""

_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": torch.sym_max,
    "min": torch.sym_min,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
}


def guessed(size: int | torch.SymInt) -> int:
    """Enough to spell a program, without making PyTorch specialise on the size."""
    if isinstance(size, int):
        return size
    return _UNKNOWN_HINT if size.node.hint is None else int(size.node.hint)


def scalar_kinds(parsed: Parsed, arguments: Mapping[str, Any]) -> dict[str, type | int]:
    """The scalar arguments as `bind` takes them."""
    kinds: dict[str, type | int] = {}
    for name in parsed.scalars:
        value = arguments[name]
        if isinstance(value, bool | torch.SymBool):
            kinds[name] = bool
        elif isinstance(value, int | torch.SymInt):
            kinds[name] = int(value) if name in parsed.sizes else int
        else:
            kinds[name] = float
    return kinds


def call_types(parsed: Parsed, arguments: Mapping[str, Any]) -> CallTypes:
    arrays = ((name, value) for name, value in arguments.items() if name not in parsed.scalars)
    layouts = tuple((name, value.dtype, tuple(map(guessed, value.shape))) for name, value in arrays)
    return CallTypes(layouts, tuple(scalar_kinds(parsed, arguments).items()))


def empty_results(parsed: Parsed, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Uninitialised outputs and scatter targets. Sizes that PyTorch holds as symbols stay so."""
    arrays = {name: arguments[name] for name in parsed.arguments if name not in parsed.scalars}
    symbols: dict[str, Sym] = {}
    actual: dict[Expr, Any] = {}

    def opened(size: int | torch.SymInt) -> Size:
        if isinstance(size, int):
            return size
        symbol = Sym(str(size), guessed(size))
        actual[symbols.setdefault(symbol.name, symbol)] = size
        return symbol

    tensors = {
        name: Tensor.dense(name, element_type(array.dtype, name), tuple(map(opened, array.shape)))
        for name, array in arrays.items()
    }
    program = bind(parsed, tensors, scalar_kinds(parsed, arguments))
    for condition in program.assumptions:
        torch._check(_value(condition, actual))  # type: ignore[no-untyped-call]
    device = common_device(arrays)
    return {
        tensor.name: torch.empty(
            [_value(size, actual) for size in tensor.shape],
            dtype=torch_type(tensor.dtype),
            device=device,
        )
        for tensor in (*program.outputs, *(tensors[name] for name in parsed.updated))
    }


def common_device(arrays: Mapping[str, torch.Tensor]) -> torch.device:
    devices = {array.device: name for name, array in arrays.items()}
    if len(devices) > 1:
        where = ", and ".join(f"{name} is on {device}" for device, name in devices.items())
        raise ShapeError(f"the arguments must be on one device, but {where}")
    return next(iter(devices), torch.device("cpu"))


def _value(size: Size, actual: Mapping[Expr, Any]) -> Any:
    if isinstance(size, int):
        return size
    if any(op.name not in _SYMBOLIC for op in find(Apply, size)):
        # Taking a symbolic size as an int makes PyTorch specialise on it.
        result = evaluate_size(size, {sym.name: int(actual[sym]) for sym in find(Sym, size)})
        return result if size.dtype.is_integer else bool(result)
    values = dict(actual)
    for node in walk(size):
        if isinstance(node, Const):
            values[node] = node.value
        elif isinstance(node, Apply):
            values[node] = _SYMBOLIC[node.name](*(values[arg] for arg in node.args))
    return values[size]
