"""One spelling for programs that differ only in names, spacing and comments."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from einsmith.language.parse import Parsed
from einsmith.language.scope import Scope
from einsmith.language.syntax import (
    IN_RANGE,
    Assignment,
    Call,
    Cast,
    Choice,
    Element,
    Extent,
    Name,
    Node,
    Number,
    OperatorChain,
    ShapeOf,
    Skip,
    StringLiteral,
    TypeOf,
    descend,
)


def outline(parsed: Parsed) -> tuple[str, tuple[str, ...]]:
    """The program and its outputs as canonical text, and its arguments in that text's order."""
    names: dict[str, str] = {}
    lines = []
    for scope in parsed.statements:
        assignment = scope.assignment
        nodes = descend(assignment.target, assignment.value, *_limits(scope))
        bare: dict[str, str] = {}
        axes: dict[str, str] = {}
        for node in nodes:
            match node:
                case Name(_, name) | Extent(_, name) if name in scope.axes:
                    axes.setdefault(name, f"I{len(axes)}")
                case Name(_, name) if name in parsed.scalars:
                    bare[name] = names.setdefault(name, f"t{len(names)}")
                case Element(_, name) | ShapeOf(_, name) | TypeOf(_, name):
                    names.setdefault(name, f"t{len(names)}")
        for name in scope.axes:
            axes.setdefault(name, f"I{len(axes)}")
        bare |= axes
        target, value = (_text(each, names, bare) for each in (assignment.target, assignment.value))
        limits = sorted(
            (axes[clause.axis.name], ", ".join(_text(each, names, bare) for each in clause.limits))
            for clause in assignment.clauses
        )
        clauses = [f"{axis} in range({ends})" for axis, ends in limits]
        where = " where " + ", ".join(clauses) if clauses else ""
        lines.append(f"{target} {assignment.operator} {value}{where}")
    for name in parsed.arguments:
        names.setdefault(name, f"t{len(names)}")
    lines.append("# gives " + ", ".join(names[name] for name in parsed.outputs))
    if parsed.is_antares:
        lines.append("# with Antares's arithmetic")
    return "\n".join(lines), tuple(name for name in names if name in parsed.arguments)


def statement_text(assignment: Assignment) -> str:
    """Under its own names."""
    nodes = list(descend(assignment.target, assignment.value, *assignment.limits))
    names = {n.tensor: n.tensor for n in nodes if isinstance(n, Element | ShapeOf | TypeOf)}
    text = partial(_text, names=names, bare={})
    clauses = ", ".join(
        f"{clause.axis.name} in range({', '.join(map(text, clause.limits))})"
        for clause in assignment.clauses
    )
    sides = f"{text(assignment.target)} {assignment.operator} {text(assignment.value)}"
    return f"{sides} where {clauses}" if clauses else sides


def _limits(scope: Scope) -> list[Node]:
    clauses = (own[n] for own in (scope.clauses, scope.ranges) for n in scope.axes if n in own)
    return [limit for clause in clauses for limit in clause.limits]


def _text(node: Node, names: Mapping[str, str], bare: Mapping[str, str]) -> str:
    """`bare` renames axes and scalars. A constant keeps its name, even if a tensor has it too."""
    parts = [_text(child, names, bare) for child in node.children]
    match node:
        case Number(_, value):
            return repr(value).replace("inf", "1e999")
        case Skip():
            return "None"
        case StringLiteral(_, text):
            return f"'{text}'"
        case Name(_, name):
            return bare.get(name, name)
        case Extent(_, axis):
            return f"{bare.get(axis, axis)}.val()"
        case ShapeOf(_, tensor, dim):
            return f"{names[tensor]}.shape[{dim}]"
        case TypeOf(_, tensor):
            return f"{names[tensor]}.dtype"
        case Element(_, tensor, indices, padding):
            read = f"{names[tensor]}[{', '.join(parts[: len(indices)])}]"
            return f"{read}.pad({parts[-1]})" if padding else read
        case Cast():
            return f"const({parts[0]}, {parts[1]})"
        case Choice():
            return f"({parts[1]} if {parts[0]} else {parts[2]})"
        case Call(_, function) if function == IN_RANGE:
            return f"({parts[0]} in range({parts[1]}, {parts[2]}))"
        case Call(_, "**"):
            return f"pow({', '.join(parts)})"
        case Call(_, "+" | "-" | "~" | "not" as symbol):
            return f"({symbol} {parts[0]})"
        case Call(_, function):
            return f"{function}({', '.join(parts)})"
    assert isinstance(node, OperatorChain), node
    rest = (f" {symbol} {part}" for symbol, part in zip(node.operators, parts[1:], strict=True))
    return f"({parts[0]}{''.join(rest)})"
