"""Integer promotion: a literal or a scalar argument must not make an integer tensor wrap."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from einsmith.ir.build import all_of, apply, cast, const, select
from einsmith.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from einsmith.ir.expr import Apply, Const, Expr, Param, Read, Size, Sym, as_expr
from einsmith.ir.program import Limit
from einsmith.ir.walk import find, hint, substitute
from einsmith.language.functions import call, choose, domain_of
from einsmith.language.sizes import Assumptions, extremes
from einsmith.language.source import UnlocatedError
from einsmith.language.values import Value, common_type, literal, sum_type

_UINT64 = DType.UINT64
_GROWING: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "**": lambda a, b: int(a ** min(b, 64 + b % 2)),
    "<<": lambda a, b: a << min(b, 64),
    ">>": operator.rshift,
}


@dataclass
class Integers:
    """Applies operators, and widens the result where an operand's type cannot hold a number.

    A scalar argument's value comes with each call, so it gets a limit in place of a wider type.
    """

    assumptions: Assumptions = field(default_factory=Assumptions)
    limits: dict[Limit, None] = field(default_factory=dict)

    def call(self, name: str, *args: Value) -> Value:
        name = "**" if name == "pow" else name
        if name == "not":
            return call(name, *args)
        if (exact := _between_literals(name, args)) is not None:
            return exact
        dtype = common_type(*args)
        if dtype.is_float or domain_of(name, len(args)) == "float":
            return call(name, *(_as_float(arg, dtype) for arg in args))
        if name == "**" and dtype.is_integer and self._is_fraction(*args):
            base, exponent = args
            twins = (_true_power(base.expr, exponent.expr, each) for each in (FLOAT32, FLOAT64))
            narrow, wide = twins
            return Value(narrow, True, wide) if base.weak and exponent.weak else Value(narrow)
        if name == "&" and dtype.kind == "uint":  # no bit of the result is outside the type
            return call(name, *args)
        return call(name, *self._fitted(args, dtype))

    def choose(self, condition: Expr, *branches: Value) -> Value:
        dtype = common_type(*branches)
        if dtype.is_float:
            return choose(condition, *(_as_float(each, dtype) for each in branches))
        return choose(condition, *self._fitted(branches, dtype))

    def _fitted(self, values: Sequence[Value], dtype: DType) -> Sequence[Value]:
        if all(value.weak for value in values) and not any(map(_is_huge, values)):
            return values
        if all(self.fits(value, dtype) for value in values):
            return values
        if dtype.bits == 64 or any(map(_is_huge, values)):
            advice = "Convert an operand with `.cast`, or write the number as a float."
            raise UnlocatedError(f"a number here does not fit in {dtype}", advice)
        return [each if each.weak else Value(each.widened(INT64)) for each in values]

    def fits(self, value: Value, dtype: DType) -> bool:
        """Whether `dtype` holds a weak integer, which is assumed or required from now on."""
        if not (value.weak and value.dtype.is_integer and dtype.is_integer):
            return True
        least, most = dtype.limits
        if value.literal is not None:
            return least <= value.literal <= most
        if dtype is INT64:
            return True
        ends = _ends(value.expr)
        if ends is None:
            return dtype is _UINT64
        return self._holds(ends, least, min(most, INT64.limits[1]), f"fit in {dtype}")

    def _holds(self, ends: tuple[Size, Size], least: int, most: int, aim: str) -> bool:
        tests = (test for end in ends for test in (apply("le", least, end), apply("le", end, most)))
        inside = all_of(tests)
        if params := find(Param, inside):
            names = " and ".join(f"`{param.name}`" for param in params)
            self.limits[Limit(inside, f"a number from {names} must {aim}: {least} to {most}")] = (
                None
            )
            return True
        is_inside = bool(hint(inside))
        if find(Sym, inside):
            self.assumptions.assume(inside if is_inside else apply("not", inside))
        return is_inside

    def _is_fraction(self, base: Value, exponent: Value) -> bool:
        """Whether an integer's power is meant as a float, as `2 ** -k` is."""
        if not exponent.weak:
            return isinstance(exponent.expr, Apply) and exponent.expr.name == "neg"
        if base.literal is not None and exponent.literal is not None:
            return False  # worked out at once, as in Python
        ends = _ends(exponent.expr)
        if ends is None:
            return False
        params = find(Param, exponent.expr)
        if params and hint(substitute(as_expr(ends[1]), dict.fromkeys(params, 2**20))) < 0:
            return True
        most = INT64.limits[1]
        if base.weak and base.literal is not None and abs(base.literal) > 1:
            most = next(n for n in range(64) if abs(base.literal) ** (n + 1) > INT64.limits[1])
        return not self._holds(ends, 0, most, "be an exponent that gives an int64")


def _ends(value: Expr) -> tuple[Size, Size] | None:
    """Sizes, over symbols and scalar arguments, that a weak integer lies between."""
    stand_ins = {p: Sym(f"{p.name} value", 1) for p in find(Param, value) if p.dtype is INT64}
    index = substitute(value, stand_ins)
    if not index.is_index:
        return None
    if not value.free:
        return value, value
    match value:
        case Apply("shl", (Const(int(base)), count)) if base > 0 and (ends := _ends(count)):
            return 0, apply("shl", base, apply("min", ends[1], 63 - base.bit_length()))
    low, high = extremes(index)
    if (low, high) == INT64.limits:
        return None
    back = {sym: param for param, sym in stand_ins.items()}
    return substitute(as_expr(low), back), substitute(as_expr(high), back)


def _is_huge(value: Value) -> bool:
    return value.dtype.is_integer and (value.literal or 0) > INT64.limits[1]


def _between_literals(name: str, args: Sequence[Value]) -> Value | None:
    """Arithmetic on integer literals is Python's."""
    numbers = [arg.literal for arg in args if arg.dtype.is_integer]
    exact = [number for number in numbers if isinstance(number, int)]
    if name not in _GROWING or len(exact) != len(args):
        return None
    left, right = [0, *exact][-2:]
    if right < 0 and name in ("**", "<<", ">>"):
        return None
    result = _GROWING[name](left, right)
    if not INT64.limits[0] <= result <= _UINT64.limits[1]:
        raise UnlocatedError(
            "this number does not fit in 64 bits", "Make a part of it a float: `10.0`."
        )
    return literal(result)


def _as_float(value: Value, dtype: DType) -> Value:
    """Beside a float, an integer's power is neither truncated to 0 nor wrapped."""
    match value.expr:
        case Apply("pow", (base, exponent)) if value.dtype.is_integer:
            narrow, wide = (_true_power(base, exponent, each) for each in (FLOAT32, FLOAT64))
            if value.weak:
                return Value(narrow, True, wide)
            dtype = dtype if dtype.is_float else FLOAT32
            return Value(wide if dtype is FLOAT64 else Value(narrow).to(dtype))
    return value


def _true_power(base: Expr, exponent: Expr, dtype: DType) -> Expr:
    """By way of the integers' power while that fits, since `pow` of floats need not be exact."""
    size = apply("abs", cast(exponent, INT64))
    whole = cast(apply("pow", cast(base, INT64), size), dtype)
    is_negative = apply("lt", cast(exponent, INT64), 0)
    exact = select(is_negative, apply("div", const(1, dtype), whole), whole)
    bits = apply("mul", apply("log2", apply("abs", cast(base, dtype))), cast(size, dtype))
    estimate = apply("pow", cast(base, dtype), cast(exponent, dtype))
    return select(apply("lt", bits, const(62, dtype)), exact, estimate)


def in_64_bits(value: Value) -> Value:
    is_narrow = value.dtype.is_integer and value.dtype.bits < 64
    return Value(cast(value.expr, INT64)) if is_narrow else value


def summed(value: Value) -> Expr:
    """A sum's term. Integers take 64 bits, but for products, which matrix units sum in 32."""
    term = value.widened(sum_type(value.dtype))
    return term if _tensor_factors(term) > 1 else in_64_bits(Value(term)).expr


def _tensor_factors(term: Expr) -> int:
    match term:
        case Apply("mul", factors):
            return sum(map(_tensor_factors, factors))
        case Apply("select", (_, *branches)):
            return max(map(_tensor_factors, branches))
        case Apply("cast", (inner,)) if inner.dtype.is_integer:
            return _tensor_factors(inner)
    return int(bool(find(Read, term)))
