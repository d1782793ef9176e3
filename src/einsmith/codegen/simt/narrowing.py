"""Integer narrowing, for a dialect that emulates int64 and so pays for each operation on one.

    0 <= cast<int64>(i) and cast<int64>(i) < 50    becomes    0 <= i and i < 50, for an int32 i

`codegen/widths.py` already narrows what stays well inside 32 bits. This takes the rest.
"""

from __future__ import annotations

from einsmith.codegen.widths import operand_type, printed_type
from einsmith.ir.build import apply, cast
from einsmith.ir.dtypes import INT32, INT64
from einsmith.ir.expr import Apply, Expr
from einsmith.ir.linear import bounds
from einsmith.ir.operations import COMPARISONS
from einsmith.ir.walk import rewrite, walk

_NEED_HIGH_WORDS = COMPARISONS | {"floordiv", "mod", "max", "min"}


def low_word(value: Expr) -> Expr:
    """`value` modulo 2^32. Its sums and products need only the low words of their operands."""
    low: dict[Expr, Expr] = {}
    for node in walk(value, stop=lambda node: not _is_wide_arithmetic(node)):
        if isinstance(node, Apply) and _is_wide_arithmetic(node):
            low[node] = apply(node.name, *(low[arg] for arg in node.args))
        else:
            low[node] = cast(node, INT32)
    return low[value]


def narrowed(expr: Expr) -> Expr:
    """`expr`, comparing and dividing in int32 wherever the operands and the result fit."""

    def narrow(node: Expr) -> Expr | None:
        match node:
            case Apply(name, args) if name in _NEED_HIGH_WORDS and operand_type(node) is INT64:
                if all(map(_fits, (node, *args))):
                    return cast(apply(name, *map(low_word, args)), node.dtype)
        return None

    return rewrite(expr, narrow)


def _is_wide_arithmetic(node: Expr) -> bool:
    return (
        isinstance(node, Apply)
        and node.name in ("add", "sub", "mul")
        and printed_type(node) is INT64
    )


def _fits(value: Expr) -> bool:
    (low, high), (least, most) = bounds(value), INT32.limits
    return least <= low and high <= most
