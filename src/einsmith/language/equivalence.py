"""Whether a program typed for symbolic sizes computes what it does when typed for their values.

An index means the same either way. A size that is used as a value may not: a literal can decide a
type, as in `2 ** -k`, where a symbol cannot.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from einsmith.ir.expr import Apply, Expr, Read, Sym
from einsmith.ir.program import Program, Statement
from einsmith.ir.walk import evaluate_size, find, substitute
from einsmith.language.parse import Parsed
from einsmith.language.syntax import Element, Extent, Name, Node, ShapeOf


def is_alike(parsed: Parsed, general: Program, exact: Program, sizes: Mapping[str, int]) -> bool:
    """`sizes` are the symbols' values in `exact`. It may say no where the two only look unlike."""
    assignments = [scope.assignment for scope in parsed.statements]
    valued = {each.target.tensor for each in assignments if _uses_a_size(parsed, each.value)}
    plain = {each.target.tensor for each in assignments} - valued

    def form(statement: Statement) -> tuple[object, ...]:
        axes = (*statement.axes, *statement.reduced)
        extents = [evaluate_size(axis.extent, sizes) for axis in axes]
        return statement.tensor.name, statement.tensor.dtype, extents

    if [*map(form, general.statements)] != [*map(form, exact.statements)]:
        return False
    return all(
        _is_same(substitute(ours, {sym: sizes[sym.name] for sym in find(Sym, ours)}), theirs)
        for first, second in zip(general.statements, exact.statements, strict=True)
        if first.tensor.name not in plain
        for ours, theirs in ((first.value, second.value), (first.guard, second.guard))
    )


def _uses_a_size(parsed: Parsed, node: Node) -> bool:
    """Outside any index."""
    match node:
        case Element(padding=padding):
            return padding is not None and _uses_a_size(parsed, padding)
        case Name(_, name):
            return name in parsed.sizes
        case Extent() | ShapeOf():
            return True
    return any(_uses_a_size(parsed, child) for child in node.children)


def _is_same(general: Expr, exact: Expr) -> bool:
    """But for index arithmetic, which known extents simplify further, and the choices it makes."""

    @cache
    def is_same(ours: Expr, theirs: Expr) -> bool:
        if ours is theirs or ours.dtype is not theirs.dtype:
            return ours is theirs
        if ours.is_index and ours.free:
            return theirs.is_index
        match ours, theirs:
            case Read(), Read():
                return ours.tensor.name == theirs.tensor.name
            case Apply(name, args), Apply(other, others) if (name, len(args)) == (
                other,
                len(others),
            ):
                if all(map(is_same, args, others)):
                    return True
        match ours:
            case Apply("select", (test, chosen, otherwise)) if test.is_index:
                return is_same(chosen, theirs) or is_same(otherwise, theirs)
        return False

    return is_same(general, exact)
