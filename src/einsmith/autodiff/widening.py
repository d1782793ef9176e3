"""Holds some of a 16-bit program's tensors in float32, and rounds again where it must.

e = exp(s - top), with a float32 top   ->   e is float32, and rounded as a product's operand
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from einsmith.autodiff.rules import as_type
from einsmith.ir.build import apply, cast, select
from einsmith.ir.dtypes import FLOAT32
from einsmith.ir.expr import Apply, Const, Expr, Read
from einsmith.ir.factors import is_product
from einsmith.ir.program import Statement
from einsmith.ir.ragged import GuardedTerm, is_ragged
from einsmith.ir.recurrences import Recurrence, members, sections
from einsmith.ir.walk import walk, with_children
from einsmith.language.source import fresh_name


def with_wide(
    statements: Sequence[Statement], wide: Collection[str], kept: Collection[str], names: set[str]
) -> list[Statement]:
    """The `wide` tensors become float32, and so does what follows from them, but for the `kept`."""
    # A recurrence reads its tensors before they are defined, so they widen together.
    follows = set(wide)
    for section in sections(statements) if wide else ():
        own = members(section)
        if any(read.tensor.name in follows for each in own for read in each.reads):
            follows.update(each.tensor.name for each in own)
            wide = {*wide, *section.dim_of} if isinstance(section, Recurrence) else wide
    widened, done = set(wide), []
    kept = {*kept, *(each.tensor.name for each in statements if each.is_scatter)}
    # An operand that the planner stores is then stored as the matrix unit takes it.
    pointwise = {each.tensor.name for each in statements if not each.reduced} - widened
    others = (each for each in statements if not is_product(each))
    kept |= pointwise - {read.tensor.name for each in others for read in each.reads}
    for statement in statements:
        tensor = statement.tensor
        points = len(statement.axes) + len(statement.reduced) if is_product(statement) else 0
        if points and is_ragged(statement):  # an axis that only cuts ranges is in no operand
            points = len(GuardedTerm.of(statement).term.free)
        value, _, *indices = (_retyped(each, widened, points) for each in statement.expressions)
        if tensor.name in wide and tensor.dtype.is_narrow_float:
            value = cast(value, FLOAT32)
        if value.dtype is not statement.value.dtype:
            if tensor.name in kept and not statement.reduced:
                value = cast(value, statement.value.dtype)
            elif tensor.name in kept:
                total = replace(
                    tensor, name=fresh_name(f"{tensor.name}_wide", names), dtype=FLOAT32
                )
                done.append(replace(statement, tensor=total, value=value))
                statement = replace(statement, combine=None, reduced=())
                value = cast(Read(total, statement.axes), tensor.dtype)
            elif tensor.dtype.is_float:
                tensor = replace(tensor, dtype=FLOAT32)
                widened.add(tensor.name)
        places = tuple(indices) if statement.is_scatter else None
        done.append(replace(statement, tensor=tensor, value=value, indices=places))
    return done


def _retyped(root: Expr, widened: Collection[str], points: int) -> Expr:
    """In a product over that many axes, each operand gets its own type back."""
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        args = [done[child] for child in node.children]
        if points and len(node.free) == points:
            args = [as_type(new, old.dtype) for new, old in zip(args, node.children, strict=True)]
        has_grown = any(
            new.dtype is not old.dtype for new, old in zip(args, node.children, strict=True)
        )
        match node:
            case Read(tensor) if tensor.name in widened and tensor.dtype.is_narrow_float:
                done[node] = Read(replace(tensor, dtype=FLOAT32), tuple(args))
            case Apply("bitcast", (source,)):
                done[node] = with_children(node, [as_type(args[0], source.dtype)])
            case Apply("select") if has_grown:
                done[node] = select(args[0], *map(_wide, args[1:]))
            case Apply("div", (_, Const(divisor))) if has_grown and 2**-60 < abs(divisor) < 2**60:
                # The result is rounded to 16 bits later, so it needs no exact quotient.
                done[node] = apply("mul", args[0], Const(1 / divisor, FLOAT32))
            case Apply(name) if has_grown and name not in ("cast", "promote"):
                done[node] = apply(name, *map(_wide, args))
            case _:
                done[node] = with_children(node, args)
    return done[root]


def _wide(value: Expr) -> Expr:
    match value:
        case Const(number):
            return Const(number, FLOAT32)
        case Apply("promote", (source,)):
            return cast(source, FLOAT32)
    return cast(value, FLOAT32)
