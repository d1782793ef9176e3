"""Splitting axes that stand under `//` or `%`, so that indices become affine.

It gives a grouped convolution its groups, a transposed one its phases and packed weights their
fields, from the indices alone.
"""

from __future__ import annotations

import math
from dataclasses import replace

from einsmith.ir.build import all_of, apply, identity, select
from einsmith.ir.expr import Axis, Combine, Const, Expr, Fold, Op, Size, ceil_div
from einsmith.ir.linear import Linear
from einsmith.ir.walk import find, hint, rewrite, substitute
from einsmith.plan.algebra import assume, support
from einsmith.plan.group import Write, expressions_of, folds_in

_MOST_SPLITS = 6


def split_axes(
    axes: tuple[Axis, ...], writes: tuple[Write, ...]
) -> tuple[tuple[Axis, ...], tuple[Write, ...]]:
    for _ in range(_MOST_SPLITS):
        found = _divided(axes, [fold.body for fold in folds_in(*expressions_of(writes))])
        if found is None:
            break
        axis, base = found
        digits, whole, inside = _digits(axis, base)
        at = axes.index(axis)
        axes = (*axes[:at], *digits, *axes[at + 1 :])
        writes = tuple(_replaced(write, axis, whole, inside) for write in writes)
    outermost = folds_in(*expressions_of(writes))
    if any(folds_in(fold.body) for fold in outermost):
        return axes, writes
    return axes, tuple(write.mapped(lambda expr: rewrite(expr, _split_fold)) for write in writes)


def _replaced(write: Write, axis: Axis, whole: Size, inside: Expr) -> Write:
    write = write.mapped(lambda expr: substitute(expr, {axis: whole}))
    return replace(write, guard=all_of([write.guard, inside]))


def _divided(axes: tuple[Axis, ...], roots: list[Expr]) -> tuple[Axis, int] | None:
    """An axis, and the smallest period with which it steps through a quotient."""
    found = []
    for op in find(Op, *roots):
        match op:
            case Op("floordiv" | "mod", (value, Const(int(divisor)))) if (
                op.is_index and divisor > 1
            ):
                for axis in axes:
                    step = Linear.of(value).terms.get(axis, divisor)
                    base = divisor // math.gcd(step, divisor)
                    is_whole = isinstance(axis.extent, int) and axis.extent % base == 0
                    if 1 < base < hint(axis.extent) and (is_whole or base <= 8):
                        found.append((axis, base))
    return min(found, key=lambda pair: pair[1], default=None)


def _digits(axis: Axis, base: int) -> tuple[tuple[Axis, Axis], Size, Expr]:
    name, at, tag = axis.name.partition("@")
    high = Axis(f"{name}.hi{at}{tag}", ceil_div(axis.extent, base))
    low = Axis(f"{name}.lo{at}{tag}", base)
    whole = high * base + low
    return (high, low), whole, apply("lt", whole, axis.extent)


def _split_fold(node: Expr) -> Expr | None:
    if not isinstance(node, Fold) or node.combine.gives_index:
        return None
    fold = node
    for _ in range(_MOST_SPLITS):
        found = _divided(fold.axes, [fold.body])
        if found is None:
            break
        digits, whole, inside = _digits(*found)
        body = substitute(fold.body, {found[0]: whole})
        at = fold.axes.index(found[0])
        axes = (*fold.axes[:at], *digits, *fold.axes[at + 1 :])
        fold = Fold(fold.combine, axes, select(inside, body, identity(fold.combine, body.dtype)))
    for axis in fold.axes:
        fold = _solve_phase(fold, axis)
    return fold


def _solve_phase(fold: Fold, axis: Axis) -> Fold:
    """Drops an axis of which a guard `(axis + rest) % extent == c` lets only one value through."""
    for condition in support(fold) if fold.combine is Combine.SUM and len(fold.axes) > 1 else ():
        match condition:
            case Op("eq", (Op("mod", (value, Const(base))), Const(int(wanted)))):
                sign = Linear.of(value).terms.get(axis, 0)
                rest = apply("sub", value, axis * sign)
                is_solvable = abs(sign) == 1 and value.is_index and axis not in rest.free
                if is_solvable and base == axis.extent and 0 <= wanted < base:
                    only = (wanted - rest) * sign % axis.extent
                    body = substitute(assume(fold.body, [condition]), {axis: only})
                    return Fold(Combine.SUM, tuple(a for a in fold.axes if a is not axis), body)
    return fold
