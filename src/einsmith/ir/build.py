"""Constructors that simplify as they build. None of them changes a float result."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from einsmith.ir.expr import Apply, Combine, Const, Expr, Size, as_expr, as_size, joined
from einsmith.ir.linear import Linear, bounds, is_nonnegative, quotient, remainder
from einsmith.ir.operations import COMPARISONS, MEMBERSHIPS

TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)


def _integer_power(base: int, exponent: int) -> int:
    if exponent < 0 and abs(base) != 1:
        return 0
    return pow(base, abs(exponent), 2**64)


def _shift_count(count: int) -> int:
    """A count that no type has room for shifts every bit out."""
    return count if 0 <= count < 64 else 64


# Every operation on integers and bools is here, so that any size comes to a number.
_EXACT: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "max": max,
    "min": min,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "pow": _integer_power,
    "shl": lambda a, b: a << _shift_count(b),
    "shr": lambda a, b: a >> _shift_count(b),
    "not": lambda a: not a if isinstance(a, bool) else ~a,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    **dict.fromkeys(MEMBERSHIPS, lambda index, start, stop: start <= index < stop),
}
_OVER_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def const(value: bool | int | float, dtype: DType) -> Const:
    """`value` as `dtype` computes with it: integers wrap, narrow floats keep float32's digits."""
    if dtype is BOOL:
        return Const(bool(value), BOOL)
    if dtype.is_integer:
        least = dtype.limits[0]
        return Const((int(value) - least) % 2**dtype.bits + least, dtype)
    with np.errstate(over="ignore"):
        return Const(float(value if dtype is FLOAT64 else np.float32(value)), dtype)


def identity(combine: Combine, dtype: DType) -> Const:
    """The value that changes no result of `combine`."""
    if combine in (Combine.SUM, Combine.PRODUCT):
        return const(int(combine is Combine.PRODUCT), dtype)
    least, most = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return const(least if combine in (Combine.MAX, Combine.ARGMAX) else most, dtype)


def apply(name: str, *operands: Size) -> Expr:
    """The operation `name` of `ir.operations`. A Python int stands for an int64."""
    args = tuple(as_expr(operand) for operand in operands)
    if name == "select":
        return select(*args)
    if name == "uniform":
        return Apply(name, args, FLOAT32)
    dtype = args[0].dtype
    assert all(arg.dtype is dtype for arg in args), (name, [arg.dtype for arg in args])
    if dtype is BOOL:
        name = _OVER_BOOL.get(name, name)
    result = BOOL if name in COMPARISONS or name in MEMBERSHIPS else dtype
    if dtype.is_float:
        if name == "neg" and isinstance(args[0], Const):
            return const(-args[0].value, dtype)
        return Apply(name, args, result)
    values = [arg.value for arg in args if isinstance(arg, Const)]
    if name in _EXACT and len(values) == len(args):
        return const(_EXACT[name](*values), result)
    simpler = _logic(name, args) if dtype is BOOL else None
    if dtype is INT64:
        simpler = _simpler_index(name, args)
    return simpler or Apply(name, args, result)


@lru_cache(maxsize=2048)  # cost models and emitters build the same indices again and again
def _simpler_index(name: str, args: tuple[Expr, ...]) -> Expr | None:
    return _compare(name, *args) if name in COMPARISONS else _index(name, args)


def _index(name: str, args: tuple[Expr, ...]) -> Expr | None:
    """An int64 operation as a sum of terms, or None where it has no simpler form."""
    left, right = Linear.of(args[0]), Linear.of(args[-1])
    match name:
        case "add":
            return (left + right).expr()
        case "sub":
            return (left - right).expr()
        case "neg":
            return (left * -1).expr()
        case "mul" if not right.terms:
            return (left * right.constant).expr()
        case "mul" if not left.terms:
            return (right * left.constant).expr()
        case "floordiv" | "mod" if not right.terms and right.constant == 0:
            return args[1]
        case "floordiv" if not right.terms and right.constant > 0:
            return quotient(left, right.constant).expr()
        case "mod" if not right.terms and right.constant > 0:
            return remainder(left, right.constant).expr()
        case "max" | "min":
            order = apply("le", *args)
            if order is TRUE or apply("le", args[1], args[0]) is TRUE:
                return args[(order is TRUE) == (name == "max")]
            return Apply(name, args[::-1] if isinstance(args[0], Const) else args, INT64)
    return None


def _compare(name: str, left: Expr, right: Expr) -> Expr | None:
    """One spelling for each comparison of indices, so that equal guards are one node."""
    first, second = Linear.of(left), Linear.of(right)
    gap = second - first
    if not (first.never_wraps() and second.never_wraps() and gap.never_wraps()):
        return None
    if name in ("lt", "le"):
        return _nonnegative(gap + -(name == "lt"))
    low, high = gap.range()
    if low > 0 or high < 0 or low == high:
        return const((low == high == 0) == (name == "eq"), BOOL)
    return None


def _nonnegative(form: Linear) -> Expr:
    """`form >= 0` in lowest terms, as `edge <= value` or `value < edge`."""
    if is_nonnegative(form):
        return TRUE
    if form.range()[1] < 0:
        return FALSE
    common = math.gcd(*form.terms.values())
    varying = Linear({term: factor // common for term, factor in form.terms.items()})
    constant = form.constant // common
    rising = varying.ordered()[0][1] > 0
    value, edge = (varying.expr(), -constant) if rising else ((varying * -1).expr(), constant + 1)
    match value:
        case Apply("floordiv", (inner, Const(int(step)))) if step > 0 and abs(edge * step) < 2**62:
            value, edge = inner, edge * step
            return apply("le", edge, value) if rising else apply("lt", value, edge)
    if rising:
        return Apply("le", (as_expr(edge), value), BOOL)
    return Apply("lt", (value, as_expr(edge)), BOOL)


def _logic(name: str, args: tuple[Expr, ...]) -> Expr | None:
    match name, args:
        case "and", _:
            return all_of(args)
        case "or", (left, right):
            if TRUE in args or FALSE in args or left is right:
                return TRUE if TRUE in args else right if left is FALSE else left
        case "not", (Apply("not", (inner,)),):
            return inner
        case "not", (Apply(("lt" | "le") as order, (left, right)),) if not left.dtype.is_float:
            return apply("le" if order == "lt" else "lt", right, left)
    return None


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that `condition` is the conjunction of; none for TRUE."""
    match condition:
        case Apply("and", (left, right)):
            return conjuncts(left) + conjuncts(right)
    return [] if condition is TRUE else [condition]


def all_of(conditions: Iterable[Expr]) -> Expr:
    parts = list(dict.fromkeys(part for each in conditions for part in conjuncts(each)))
    if FALSE in parts or not parts:
        return FALSE if parts else TRUE
    return joined("and", parts)


def in_range(index: Size, extent: Size) -> Expr:
    return all_of([apply("le", 0, index), apply("lt", index, extent)])


def select(condition: Expr, chosen: Size, otherwise: Size) -> Expr:
    left, right = as_expr(chosen), as_expr(otherwise)
    assert condition.dtype is BOOL and left.dtype is right.dtype, (left.dtype, right.dtype)
    if isinstance(condition, Const):
        return left if condition.value else right
    if left is TRUE and right is FALSE:
        return condition
    match left:
        # A condition that reads a tensor stays under the one that guards the read.
        case Apply("select", (inner, value, fallback)) if fallback is right and inner.is_index:
            return select(all_of([condition, inner]), value, right)
    return Apply("select", (condition, left, right), left.dtype)


def cast(value: Size, dtype: DType) -> Expr:
    """An explicit conversion. To a narrow float it always rounds."""
    value = as_expr(value)
    if value.dtype is dtype and not dtype.is_narrow_float:
        return value
    if isinstance(value, Const) and dtype.is_narrow_float:
        with np.errstate(all="ignore"):
            return const(float(np.array(value.value, np.float64).astype(dtype.numpy)), dtype)
    if isinstance(value, Const) and (dtype.is_float or not value.dtype.is_float):
        return const(value.value, dtype)
    match value:
        case Apply("cast", (inner,)) if inner.dtype is dtype and dtype.is_integer:
            low, high = bounds(inner)
            if value.dtype.is_integer and bounds(value) == (low, high):
                return inner
    return Apply("cast", (value,), dtype)


def promote(value: Size, dtype: DType) -> Expr:
    """An implicit conversion, which leaves a narrow float's extra digits in place."""
    value = as_expr(value)
    if value.dtype is dtype or not dtype.is_narrow_float:
        return value if value.dtype is dtype else cast(value, dtype)
    return (
        const(value.value, dtype) if isinstance(value, Const) else Apply("promote", (value,), dtype)
    )


def is_finite(value: Expr) -> Expr:
    return apply("lt", apply("abs", value), const(math.inf, value.dtype))


def maximum(left: Size, right: Size) -> Size:
    return as_size(apply("max", left, right))


def minimum(left: Size, right: Size) -> Size:
    return as_size(apply("min", left, right))
