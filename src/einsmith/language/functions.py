"""The operators and functions of the language, in terms of the IR's operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from einsmith.ir.build import FALSE, apply, cast, const, select
from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from einsmith.ir.expr import Const, Expr
from einsmith.ir.linear import bounds
from einsmith.ir.operations import UNARY_MATH
from einsmith.ir.terms import Term
from einsmith.language.activations import ACTIVATIONS
from einsmith.language.source import UnlocatedError
from einsmith.language.values import Value, common_type, literal, sum_type
from einsmith.reference.pointwise import evaluate_pure

_RUN = 48
"""How many operands of a chain are merged strictly from left to right."""
_MAX_DEPTH = 250


@dataclass(frozen=True)
class Function:
    build: Callable[..., Expr]
    """Takes operands that share a type."""
    arity: int = 1
    """0 for two or more."""
    domain: str = "float"
    """`float` makes floats of other operands. `number` refuses bool, `bits` refuses floats,
    `integer` refuses both, and `any` refuses nothing."""


def _op(name: str, arity: int = 1, domain: str = "float") -> Function:
    return Function(partial(apply, name), arity, domain)


def _like(value: float, other: Expr) -> Const:
    return const(value, other.dtype)


def _abs(x: Expr) -> Expr:
    if x.dtype.kind in ("bool", "uint"):
        return x
    return apply("max", x, -x) if x.is_index and x.dtype is INT64 else apply("abs", x)


def _power(base: Expr, exponent: Expr) -> Expr:
    power = exponent.value if isinstance(exponent, Const) else None
    if isinstance(base, Const) and isinstance(power, int) and power >= 0:
        if base.dtype is INT64 and abs(base.value) > 1 and power * math.log2(abs(base.value)) >= 63:
            raise UnlocatedError(
                "this power does not fit in 64 bits", "Make its base a float: `10.0`."
            )
        return const(pow(int(base.value), power, 2**64), base.dtype)
    if power in (0, 1):
        return base if power else _like(1, base)
    if power in (2, 3, 4):
        square = apply("mul", base, base)
        return square if power == 2 else apply("mul", square, base if power == 3 else square)
    if base.dtype.is_float and power in (-1, -2):
        return apply("div", _like(1, base), _power(base, _like(-power, base)))
    if power in (0.5, -0.5):
        return apply("sqrt" if power > 0 else "rsqrt", base)
    return apply("pow", base, exponent)


def _shift(name: str, x: Expr, count: Expr) -> Expr:
    # As arithmetic, an index stays within the reach of extent inference and bounds proofs.
    if x.is_index and isinstance(count, Const) and x.dtype is INT64 and 0 <= count.value < 63:
        return apply("mul" if name == "shl" else "floordiv", x, 2 ** int(count.value))
    return apply(name, x, count)


def _bitwise_and(x: Expr, mask: Expr) -> Expr:
    if x.is_index and x.dtype is INT64 and isinstance(mask, Const):
        base = int(mask.value) + 1
        if 0 < base < 2**62 and base.bit_count() == 1:
            return apply("mod", x, base)
    return apply("and", x, mask)


def _rounding(name: str, x: Expr) -> Expr:
    return apply(name, x) if x.dtype.is_float else x


def _fmod(x: Expr, y: Expr) -> Expr:
    if x.dtype.is_float:
        return apply("fmod", x, y)
    floored, zero = apply("mod", x, y), _like(0, x)
    signs_differ = apply("xor", apply("lt", x, zero), apply("lt", y, zero))
    overshot = apply("and", signs_differ, apply("ne", floored, zero))
    return select(overshot, apply("sub", floored, y), floored)


def _sign(x: Expr) -> Expr:
    zero = _like(0, x)
    negative = select(apply("lt", x, zero), _like(-1, x), zero)
    return select(apply("lt", zero, x), _like(1, x), negative)


def _isnan(x: Expr) -> Expr:
    return apply("ne", x, x) if x.dtype.is_float else FALSE


def _isinf(x: Expr) -> Expr:
    return apply("eq", apply("abs", x), _like(math.inf, x)) if x.dtype.is_float else FALSE


def _formula(formula: Callable[[Term], Term], x: Expr) -> Expr:
    return formula(Term(x)).expr


_ROUNDINGS = ("floor", "ceil", "trunc", "round")
FUNCTIONS: dict[str, Function] = {
    **{name: _op(name) for name in sorted(UNARY_MATH)},
    **{name: Function(partial(_rounding, name), 1, "any") for name in _ROUNDINGS},
    **{name: _op(name, 2) for name in ("atan2", "hypot", "copysign")},
    "max": _op("max", 0, "any"),
    "min": _op("min", 0, "any"),
    "abs": Function(_abs, 1, "any"),
    "pow": Function(_power, 2, "number"),
    "fmod": Function(_fmod, 2, "number"),
    "remainder": _op("mod", 2, "number"),
    "sign": Function(_sign, 1, "number"),
    "clamp": Function(lambda x, low, high: apply("min", apply("max", x, low), high), 3, "any"),
    "relu": Function(lambda x: apply("max", x, _like(0, x)), 1, "number"),
    **{each.__name__: Function(partial(_formula, each)) for each in ACTIVATIONS},
    "isnan": Function(_isnan, 1, "any"),
    "isinf": Function(_isinf, 1, "any"),
    "isfinite": Function(lambda x: apply("not", apply("or", _isnan(x), _isinf(x))), 1, "any"),
}
_UNARY = {
    "-": _op("neg", 1, "number"),
    "+": Function(lambda x: x, 1, "any"),
    "~": _op("not", 1, "bits"),
}
_BINARY = {
    "+": _op("add", 2, "any"),
    "-": _op("sub", 2, "number"),
    "*": _op("mul", 2, "any"),
    "/": _op("div", 2),
    "//": _op("floordiv", 2, "number"),
    "%": _op("mod", 2, "number"),
    "**": FUNCTIONS["pow"],
    "&": Function(_bitwise_and, 2, "bits"),
    "|": _op("or", 2, "bits"),
    "^": _op("xor", 2, "bits"),
    "<<": Function(partial(_shift, "shl"), 2, "integer"),
    ">>": Function(partial(_shift, "shr"), 2, "integer"),
}
_ASSOCIATIVE = {"-": "+"} | {name: name for name in ("+", "*", "&", "|", "^", "max", "min")}
_RELATIONS = {"<": "lt", ">": "lt", "<=": "le", ">=": "le", "==": "eq", "!=": "ne"}


def _function(name: str, arity: int) -> Function:
    return FUNCTIONS.get(name) or (_UNARY if arity == 1 else _BINARY)[name]


def domain_of(name: str, arity: int) -> str:
    return _function(name, arity).domain


def call(name: str, *args: Value) -> Value:
    """A function or an operator, by its name or symbol."""
    if name == "not":
        return Value(apply("not", args[0].truth), args[0].weak)
    if len(args) > 2 and not FUNCTIONS[name].arity:
        return chain(args, [name] * (len(args) - 1))
    function = _function(name, len(args))
    dtype = common_type(*args)
    if dtype is BOOL and function.domain in ("number", "integer"):
        advice = "Use `not` or `^` for logic, or convert with `.cast('int32')`."
        raise UnlocatedError(f"`{name}` does not take bool operands", advice)
    if dtype.is_float and function.domain in ("bits", "integer"):
        advice = "Write `**` for a power." if name == "^" else ""
        advice = advice or "Put comparisons in brackets, or convert with `.cast('int32')`."
        raise UnlocatedError(f"`{name}` is bitwise, and does not take {dtype}", advice)
    # Between weak integers, as in Python, `2 ** -1` is a half.
    inverse = function.build is _power and args[0].weak and (args[1].literal or 0) < 0
    if not dtype.is_float and (function.domain == "float" or (inverse and args[1].weak)):
        dtype = FLOAT32
    return _lifted(function.build, dtype, args, widens=name == "*")


def choose(condition: Expr, chosen: Value, otherwise: Value) -> Value:
    dtype = common_type(chosen, otherwise)
    return _lifted(partial(select, condition), dtype, (chosen, otherwise), widens=True)


def _lifted(build: Callable[..., Expr], dtype: DType, args: Sequence[Value], widens: bool) -> Value:
    """`build` over values: weak if all are, folded if all are literals, and with its `wide` twin.

    `widens` is for the operations that a sum above them does in its own type.
    """
    expr = build(*(arg.to(dtype) for arg in args))
    if not all(arg.weak for arg in args):
        wider = sum_type(dtype)
        if widens and wider is not dtype and dtype is not BOOL:
            return Value(expr, wide=build(*(arg.widened(wider) for arg in args)))
        return Value(expr)
    wide = build(*(arg.to(FLOAT64) for arg in args)) if dtype.is_float else expr
    if not wide.free and all(arg.literal is not None for arg in args):
        exact = evaluate_pure(wide)
        if exact is not None:
            return literal(exact.item())
    return Value(expr, weak=True, wide=wide if expr.dtype.is_float else None)


def shallow(value: Value) -> Value:
    """`value`, unless it is too deep for the passes that recurse."""
    if value.expr.depth > _MAX_DEPTH:
        advice = "Give a part of it a statement of its own."
        raise UnlocatedError(f"this takes over {_MAX_DEPTH} operations in a row", advice)
    return value


def chain(
    operands: Sequence[Value], operators: Sequence[str], call: Callable[..., Value] = call
) -> Value:
    """Merges from left to right, but a long associative chain in runs, so that it stays shallow."""
    runs: list[Value] = []
    total, length, merge = operands[0], 1, ""
    for name, operand in zip(operators, operands[1:], strict=True):
        same_type = common_type(total, operand) is total.dtype and total.weak <= operand.weak
        if _ASSOCIATIVE.get(name) != merge or not same_type:
            total, runs = _merged(merge, [*runs, total], call), []
            length, merge = 1, _ASSOCIATIVE.get(name, "")
        if length < _RUN:
            total, length = shallow(call(name, total, operand)), length + 1
        else:
            runs.append(total)
            total, length = operand if total.weak else Value(operand.to(total.dtype)), 1
            total = call("-", total) if name == "-" else total
    return _merged(merge, [*runs, total], call)


def _merged(name: str, parts: list[Value], call: Callable[..., Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    return call(name, _merged(name, parts[:half], call), _merged(name, parts[half:], call))


def compare(symbol: str, left: Value, right: Value) -> Value:
    if symbol in (">", ">="):
        left, right = right, left
    name, dtype, weak = _RELATIONS[symbol], common_type(left, right), left.weak and right.weak
    if weak:
        return _lifted(partial(apply, name), dtype, (left, right), widens=False)
    loose, firm = (left, right) if left.weak else (right, left)
    if loose.weak and dtype is DType.UINT64 and (loose.literal is None or loose.literal < 0):
        # A negative number is below every element, as 0 is below 1.
        plain = apply(name, left.to(dtype), right.to(dtype))
        below = apply(name, int(right.weak), int(left.weak))
        return Value(select(apply("lt", loose.to(INT64), 0), below, plain))
    if loose.weak and dtype.is_integer and dtype is not DType.UINT64:
        # A number outside the tensor's type is compared as it is, not wrapped.
        if (loose.literal or 0) > INT64.limits[1]:  # above every element, as 1 is above 0
            return Value(apply(name, int(left.weak), int(right.weak)))
        (low, high), (least, most) = bounds(loose.expr), dtype.limits
        dtype = dtype if least <= low and high <= most else INT64
    operands = {firm: firm.to(dtype), loose: loose.to(dtype)}
    if loose.weak and dtype.is_narrow_float and loose.dtype.is_float:
        # As in PyTorch, a float16 0.1 equals the literal 0.1.
        rounded = cast(loose.expr, dtype)
        if not isinstance(rounded, Const) or np.isfinite(rounded.value):
            operands[loose] = rounded
    return Value(apply(name, operands[left], operands[right]))
