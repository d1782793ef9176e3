"""The table of ATen's overloads that eager dispatch and the `torch.compile` back end serve.

Lowerings are written for the functional form. The in-place and `out=` forms follow from schemas.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from einsmith.ops.registry import Function, import_modules, operators
from einsmith.torch.eager_ops.entry import TENSOR_OPTIONS, Entry, is_constructor

_decompositions: dict[str, Callable[..., Any]] = {}
_procedures: dict[str, Callable[..., Any]] = {}


def decomposes(*names: str) -> Callable[[Function], Function]:
    """Registers a lowering that needs PyTorch, and so cannot be in `einsmith.ops`."""
    return _registrar(names, _decompositions)


def performs(*names: str) -> Callable[[Function], Function]:
    """Registers a function of real tensors, for an operator that is more than one program.

    It takes no builder, runs its steps as `EagerOp`s, and may raise `Declined`.
    Where the operator has a lowering too, only eager dispatch uses this.
    """
    return _registrar(names, _procedures)


def _registrar(names: Sequence[str], registered: dict[str, Any]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            assert name not in registered, f"{name} has two lowerings"
            registered[name] = function
        return function

    return register


def overload(name: str) -> Any:
    """None where this version of PyTorch lacks it."""
    packet, _, variant = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), variant or "default", None)


@cache
def table() -> Mapping[OpOverload, Entry]:
    import_modules(__package__)
    lowerings = {name: each.function for name, each in operators().items()} | _decompositions
    own, derived = {}, {}
    for name, function in (_procedures | lowerings).items():
        procedure = _procedures.get(name)
        if op := overload(name):
            own[op] = Entry(op, op, function, procedure, _written(op))
            for form in _other_forms(op):
                derived[form] = Entry(form, op, function, procedure, _written(form))
    return derived | own


def _other_forms(op: OpOverload) -> Iterator[OpOverload]:
    name = op.overloadpacket.__name__
    in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
    for packet in (op.overloadpacket, getattr(torch.ops.aten, in_place, None)):
        for variant in packet.overloads() if packet else ():
            form = getattr(packet, variant)
            if _written(form) and _operands(form) == _operands(op):
                yield form


def _operands(op: OpOverload) -> list[tuple[str, bool]]:
    """A constructor's `out=` form takes the options from that tensor."""
    ignored = TENSOR_OPTIONS if is_constructor(op) else ()
    arguments = (each for each in op._schema.arguments if not (each.is_out or each.name in ignored))
    return [(str(each.type), each.kwarg_only) for each in arguments]


def _written(op: OpOverload) -> tuple[str, ...]:
    arguments = op._schema.arguments
    if outs := tuple(each.name for each in arguments if each.is_out):
        return outs
    is_in_place = arguments and arguments[0].is_write and len(op._schema.returns) == 1
    return (arguments[0].name,) if is_in_place else ()
