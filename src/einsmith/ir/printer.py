"""Expressions and programs as text, for people to read. `language.printing` writes what parses."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from einsmith.ir.build import TRUE
from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Apply, Axis, Combine, Const, Expr, Fold, Param, Read, Size, Sym, Tensor
from einsmith.ir.program import Program, Statement
from einsmith.ir.walk import find, walk

_ATOM = 9
_INFIX = {
    "lt": ("<", 3),
    "le": ("<=", 3),
    "eq": ("==", 3),
    "ne": ("!=", 3),
    "add": ("+", 4),
    "sub": ("-", 4),
    "mul": ("*", 5),
    "div": ("/", 5),
    "floordiv": ("//", 5),
    "mod": ("%", 5),
}
_LOGIC = {"or": ("or", 1), "and": ("and", 2)}
_LONGEST_REPEATED = 32
"""A value that is used twice gets a name, unless its text is this short."""


def identifier(name: str) -> str:
    """A name as it is, or in quotes where it has spaces or other signs."""
    return name if re.fullmatch(r"[\w@.]+", name) else json.dumps(name, ensure_ascii=False)


def fold_name(combine: Combine) -> str:
    return combine.name.lower()


class Printer:
    """Collects lines. A shared value is named in a line before its use, so the text stays linear.

    A name stands for text, and so may mention the axes of a fold that uses it.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 0
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append(f"{'  ' * self.depth}{text}" if text else "")

    def text(self) -> str:
        return "\n".join(self.lines) + "\n"

    def values(self, *roots: Size) -> list[str]:
        exprs = [root for root in roots if isinstance(root, Expr)]
        nodes = list(walk(*exprs))
        uses = Counter(itertools.chain(exprs, *(node.children for node in nodes)))
        done: dict[Expr, tuple[str, int]] = {}
        for node in nodes:
            text, level = self._node(node, [done[child] for child in node.children])
            if uses[node] > 1 and node.children and len(text) > _LONGEST_REPEATED:
                name = f"%{next(self._numbers)}"
                self.line(f"{name} = {text}")
                text, level = name, _ATOM
            done[node] = text, level
        return [done[root][0] if isinstance(root, Expr) else str(root) for root in roots]

    def _node(self, node: Expr, children: list[tuple[str, int]]) -> tuple[str, int]:
        if isinstance(node, Apply):
            infix = (_INFIX | _LOGIC if node.dtype is BOOL else _INFIX).get(node.name)
            if infix:
                symbol, level = infix
                (left, first), (right, second) = children
                match node:
                    case Apply("add", (_, Const(int(value)))) if value < 0:
                        symbol, right = "-", str(-value)
                is_chained = first == level == _INFIX["lt"][1]
                left = f"({left})" if first < level or is_chained else left
                return f"{left} {symbol} {right if second > level else f'({right})'}", level
        return self.atom(node, [text for text, _ in children]), _ATOM

    def atom(self, node: Expr, children: list[str]) -> str:
        """A node that needs no brackets. Later stages add their own kinds."""
        listed = ", ".join(children)
        match node:
            case Const(value, dtype):
                return _shortest(value, dtype.computed.bits)
            case Axis(name) | Sym(name) | Param(name):
                return identifier(name)
            case Read(tensor, _, checked):
                return f"{'checked ' * checked}{identifier(tensor.name)}[{listed}]"
            case Fold(combine, axes):
                return f"{fold_name(combine)}({listed} for {self.ranges(axes)})"
            case Apply("cast" | "promote" | "bitcast" as name):
                return f"{name}<{node.dtype}>({listed})"
        assert isinstance(node, Apply), node
        return f"{node.name}({listed})"

    def ranges(self, axes: Sequence[Axis]) -> str:
        extents = self.values(*(axis.extent for axis in axes))
        return ", ".join(f"{identifier(a.name)} < {n}" for a, n in zip(axes, extents, strict=True))

    def declaration(self, tensor: Tensor) -> str:
        text = f"{identifier(tensor.name)}: {tensor.dtype}[{', '.join(self.values(*tensor.shape))}]"
        if tensor.strides != Tensor.dense("", tensor.dtype, tensor.shape).strides:
            text += f" strides [{', '.join(self.values(*tensor.strides))}]"
        return text

    def store(
        self,
        tensor: Tensor,
        indices: Iterable[Expr],
        value: Expr,
        guard: Expr = TRUE,
        combine: Combine | None = None,
        notes: str = "",
    ) -> None:
        shown, test, *at = self.values(value, guard, *indices)
        operator = f"{fold_name(combine)}=" if combine else "="
        condition = f" if {test}" * (guard is not TRUE)
        target = f"{identifier(tensor.name)}[{', '.join(at)}]"
        self.line(f"{target} {operator} {shown}{condition}{notes and f'  # {notes}'}")

    def check(self, failed: Expr, message: str) -> None:
        self.line(f"fail {json.dumps(message, ensure_ascii=False)} if {self.values(failed)[0]}")


def _shortest(value: bool | int | float, bits: int) -> str:
    return str(np.float32(value)) if isinstance(value, float) and bits == 32 else repr(value)


def print_program(program: Program) -> str:
    printer = Printer()
    for tensor in program.inputs:
        printer.line(f"input {printer.declaration(tensor)}")
    for param in program.params:
        printer.line(f"scalar {identifier(param.name)}: {param.dtype}")
    sizes = (s for t in program.inputs for s in (*t.shape, *t.strides) if isinstance(s, Expr))
    for symbol in find(Sym, *sizes):
        printer.line(f"size {identifier(symbol.name)} like {symbol.hint}")
    for condition in program.assumptions:
        printer.line(f"assume {printer.values(condition)[0]}")
    for limit in program.limits:
        printer.line(f"require {printer.values(limit.condition)[0]}")
    for statement in program.statements:
        _statement(printer, statement)
    printer.line(f"return {', '.join(identifier(tensor.name) for tensor in program.outputs)}")
    return printer.text()


def _statement(printer: Printer, statement: Statement) -> None:
    tensor, value, combine = statement.tensor, statement.value, statement.combine
    printer.line(f"for {printer.ranges(statement.axes)}:" if statement.axes else "once:")
    printer.depth += 1
    if statement.fault:
        printer.check(value, statement.fault)
    elif statement.indices is not None:
        notes = "scatter" + ", checked" * statement.checked + ", unique" * statement.is_unique
        printer.store(tensor, statement.indices, value, statement.guard, combine, notes)
    else:
        value = Fold(combine, statement.reduced, value) if combine else value
        rank = "" if statement.rank is None else f", ranked along dimension {statement.rank}"
        printer.store(tensor, statement.axes, value, statement.guard, notes=f"{tensor.dtype}{rank}")
    printer.depth -= 1
