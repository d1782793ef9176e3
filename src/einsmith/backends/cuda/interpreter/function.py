"""A kernel's control flow and reductions, as nested Python closures."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from einsmith.backends.cuda.interpreter.memory import KernelFault, Machine, access_for
from einsmith.backends.cuda.interpreter.numerics import Function
from einsmith.backends.cuda.interpreter.syntax import MlirBlock, MlirOperation, Value, parse
from einsmith.backends.cuda.interpreter.values import expanded, function_for

Scope: TypeAlias = dict[str, Any]
Body: TypeAlias = Callable[[Scope, Sequence[Value]], list[Value]]
"""Runs a block on its arguments, and gives what its last operation passes on."""

_SCOPE, _MACHINE, _BLOCK = "scope", "machine", "block"
_ENDINGS = {"tt.return", "tt.reduce.return", "tt.scan.return", "scf.yield", "scf.condition"}


class InterpretedKernel:
    """A Triton kernel, from the text of its intermediate form."""

    def __init__(self, text: str) -> None:
        function = parse(text)
        self._body = _body(function.blocks[0], function.operands)

    def run(self, machine: Machine, arguments: Sequence[Value]) -> None:
        """Runs each block in turn. A descriptor is followed by its shape and its strides."""
        scope: Scope = {_MACHINE: machine}
        scope[_SCOPE] = scope
        try:
            with np.errstate(all="ignore"):
                for block in range(machine.blocks):
                    scope[_BLOCK] = np.int32(block)
                    self._body(scope, arguments)
        finally:
            scope.clear()


def _body(block: MlirBlock, declared: Sequence[str] = ()) -> Body:
    names = block.arguments or declared
    passed = [name for op in block.body if op.name in _ENDINGS for name in op.operands]
    steps = [(*_step(op), op.results) for op in block.body if op.name not in _ENDINGS]

    def run(scope: Scope, arguments: Sequence[Value]) -> list[Value]:
        scope.update(zip(names, arguments, strict=True))
        read = scope.__getitem__
        for function, operands, results in steps:
            value = function(*map(read, operands))
            if len(results) == 1:
                scope[results[0]] = value
            elif results:
                scope.update(zip(results, value, strict=True))
        return [scope[name] for name in passed]

    return run


def _step(op: MlirOperation) -> tuple[Function, Sequence[str]]:
    """A function, and the names in the scope that it is called with."""
    if op.name in _NESTED:
        function, operands = _NESTED[op.name](op)
        if len(op.results) == 1:
            return (lambda *values: function(*values)[0]), (_SCOPE, *operands)
        return function, (_SCOPE, *operands)
    if op.name == "tt.get_program_id":
        return (lambda block: block * np.int32(op.keyword == "x")), (_BLOCK,)
    if op.name == "tt.get_num_programs":
        return (lambda machine: np.int32(machine.blocks if op.keyword == "x" else 1)), (_MACHINE,)
    if op.name == "llvm.intr.assume":
        return _assume, op.operands
    if (access := access_for(op)) is not None:
        return _hinted(access, op), (_MACHINE, *op.operands)
    return _hinted(function_for(op), op), op.operands


def _assume(condition: Value) -> None:
    if not condition:
        raise KernelFault("an assumption is false")


def _hinted(function: Function, op: MlirOperation) -> Function:
    """Tests what `multiple_of`, `max_contiguous` and `max_constancy` have promised of the result.

    A false hint changes nothing here, and on a GPU it loads the wrong elements.
    """
    hints = {
        name: [int(number) for number in re.findall(r"\d+", numbers)]
        for name, numbers in re.findall(r"tt\.(\w+) = dense<([^>]*)>", op.text)
    }
    if not hints:
        return function
    result = op.types[0 if op.name == "tt.addptr" else -1]
    unit = result.element.itemsize if op.name == "tt.addptr" else 1

    def checked(*operands: Value) -> Value:
        value = function(*operands)
        full = np.atleast_1d(expanded(value, result.shape))
        for axis, side in enumerate(full.shape):
            lines = np.moveaxis(full, axis, -1).reshape(-1, side)
            along = {name: numbers[axis % len(numbers)] for name, numbers in hints.items()}
            for name, step in (("contiguity", unit), ("constancy", 0)):
                runs = lines.reshape(-1, min(along.get(name, 1), side))
                if (np.diff(runs) != step).any():
                    raise KernelFault(f"the hint of {name} is false: {op.name}{op.text}")
            starts = np.diff(lines, prepend=lines[:, :1]) != unit
            if (lines[starts].astype(np.int64) % along.get("divisibility", 1)).any():
                raise KernelFault(f"the hint of divisibility is false: {op.name}{op.text}")
        return value

    return checked


def _for(op: MlirOperation) -> tuple[Function, Sequence[str]]:
    counter, start, stop, step, *carried = op.operands
    body = _body(op.blocks[0], (counter, *carried[::2]))

    def loop(scope: Scope, first: Value, last: Value, stride: Value, *state: Value) -> Value:
        if stride <= 0:
            raise KernelFault(f"a loop has the step {stride}")
        kind, values = first.dtype.type, list(state)
        for index in range(int(first), int(last), int(stride)):
            values = body(scope, (kind(index), *values))
        return values

    return loop, (start, stop, step, *carried[1::2])


def _while(op: MlirOperation) -> tuple[Function, Sequence[str]]:
    test, body = _body(op.blocks[0], op.operands[::2]), _body(op.blocks[1])

    def loop(scope: Scope, *state: Value) -> Value:
        going, *values = test(scope, state)
        while going:
            going, *values = test(scope, body(scope, values))
        return values

    return loop, op.operands[1::2]


def _if(op: MlirOperation) -> tuple[Function, Sequence[str]]:
    then, otherwise, *_ = map(_body, (*op.blocks, MlirBlock((), ())))
    return (lambda scope, condition: (then if condition else otherwise)(scope, ())), op.operands


def _fold(op: MlirOperation) -> tuple[Function, Sequence[str]]:
    """A reduction or a scan. Both are trees, as on a GPU, and merge whole arrays at a time."""
    body, shape = _body(op.blocks[0]), op.types[0].shape
    axis = int(op.attribute("axis"))
    direction = -1 if op.attribute("reverse") == "true" else 1

    def lanes_first(values: Sequence[Value]) -> list[Value]:
        return [np.moveaxis(expanded(value, shape), axis, 0)[::direction] for value in values]

    def merge(scope: Scope, values: list[Value], left: slice, right: slice) -> list[Value]:
        operands = [value[part] for part in (left, right) for value in values]
        return [expanded(value, operands[0].shape) for value in body(scope, operands)]

    def reduce(scope: Scope, *operands: Value) -> Value:
        values = lanes_first(operands)
        while len(values[0]) > 1:
            values = merge(scope, values, slice(0, None, 2), slice(1, None, 2))
        return [value[0] for value in values]

    def scan(scope: Scope, *operands: Value) -> Value:
        values = lanes_first(operands)
        for level in range(shape[axis].bit_length() - 1):
            gap = 1 << level
            merged = merge(scope, values, slice(None, -gap), slice(gap, None))
            values = [np.concatenate([a[:gap], b]) for a, b in zip(values, merged, strict=True)]
        return [np.moveaxis(value[::direction], 0, axis) for value in values]

    return (reduce if op.name == "tt.reduce" else scan), op.operands


_NESTED = {
    "scf.for": _for,
    "scf.while": _while,
    "scf.if": _if,
    "tt.reduce": _fold,
    "tt.scan": _fold,
}
