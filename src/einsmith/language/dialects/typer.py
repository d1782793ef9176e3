"""Antares's types and arithmetic, in terms of ours.

Axes and literals stay weak among themselves, so that indices keep their 64 bits and their proofs.
They become int32 and float32 where they meet a tensor, or are stored.
"""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.ir.build import all_of, apply, cast, conjuncts, const, select
from einsmith.ir.dtypes import BOOL, DTYPES, FLOAT32, FLOAT64, INT32, INT64, DType
from einsmith.ir.expr import Apply, Expr
from einsmith.ir.linear import bounds
from einsmith.language.expressions import JUMPS, Typer
from einsmith.language.functions import call, chain, choose, compare
from einsmith.language.grammar import COMPARISONS
from einsmith.language.source import UnlocatedError
from einsmith.language.syntax import Call, Node, Number, OperatorChain
from einsmith.language.values import Value, category, common_type, converted, literal, sum_type

_ARITHMETIC = ("+", "-", "*", "/", "//", "%", "**", "<<", ">>")


class AntaresTyper(Typer):
    def stored(self, node: Node) -> Value:
        value = self.value(node)
        if not value.weak:
            return value
        return Value(value.to({BOOL: DType.INT8, INT64: INT32}.get(value.dtype, FLOAT32)))

    def _value(self, node: Node) -> Value:
        if _is_literal(node):
            return _within_int32(self._as_python(node))
        if isinstance(node, OperatorChain) and node.operators[0] in ("and", "or", *COMPARISONS):
            return _int8(self._logic(node).expr)
        if isinstance(node, OperatorChain):
            return self._chain(node)
        if not isinstance(node, Call):
            return super()._value(node)
        if node.function in ("const", "like"):
            return self.value(node.args[-1])
        if node.function == "cast_like":
            return converted(self.value(node.args[0]), self.stored(node.args[1]).dtype)
        # What `unsigned_cast` gives depends on its operand's own width.
        with self.indexing(self.is_in_index and node.function != "unsigned_cast"):
            args = [self.value(arg) for arg in node.args]
        is_jump = node.function in (*JUMPS, "~", "rfloor", "rceil")
        return _function(node.function, [*map(self.rounded, args)] if is_jump else args)

    def _accumulated(self, value: Value, assignment: str) -> Expr:
        return value.widened(sum_type(value.dtype)) if assignment == "+=!" else value.expr

    def _as_python(self, node: Node) -> Value:
        """Antares leaves arithmetic between bare literals to Python, so `1 / 2` is a half."""
        return Typer(self.context, {}).value(node)

    def _chain(self, node: OperatorChain) -> Value:
        operands, operators = node.operands, node.operators
        count = next(at for at, each in enumerate((*operands, None)) if not _is_literal(each))
        if count > 1 and operators[0] in _ARITHMETIC:
            operands = (
                OperatorChain(node.span, operands[:count], operators[: count - 1]),
                *operands[count:],
            )
            operators = operators[count - 1 :]
        return chain([self.value(operand) for operand in operands], operators, self._operator)

    def _operator(self, symbol: str, *args: Value) -> Value:
        if symbol in ("&", "|") and all(_is_test(arg.expr) for arg in args):
            return _int8(apply("and" if symbol == "&" else "or", *(arg.truth for arg in args)))
        operands = _aligned(*args)
        if symbol not in ("/", "//"):
            return call(symbol, *operands)
        dtype = common_type(*operands)
        if not dtype.is_integer:
            return call("/", *operands)
        left, right = (operand.to(dtype) for operand in operands)
        return Value(self._quotient(left, right), weak=all(operand.weak for operand in operands))

    def _quotient(self, left: Expr, right: Expr) -> Expr:
        """Rounded towards zero. Where the signs are known it is a floor, which indices favour."""
        floored, zero = apply("floordiv", left, right), const(0, left.dtype)
        if bounds(right)[0] >= 0:
            held = [part for condition in self.conditions for part in conjuncts(condition)]
            if bounds(left)[0] >= 0 or apply("le", zero, left) in held:
                return floored
            if left.is_index and left.dtype is INT64 and bounds(left)[0] > INT64.limits[0]:
                sides = (apply("max", side, 0) for side in (left, -left))
                return apply("sub", *(apply("floordiv", side, right) for side in sides))
        differ = apply("xor", apply("lt", left, zero), apply("lt", right, zero))
        overshot = all_of([differ, apply("ne", apply("mod", left, right), zero)])
        return select(overshot, apply("add", floored, const(1, left.dtype)), floored)

    def _compare(self, symbol: str, left: Value, right: Value) -> Value:
        # Between integers the types change nothing, and a plain test is easier to prove with.
        has_float = left.dtype.is_float or right.dtype.is_float
        return compare(symbol, *(_aligned(left, right) if has_float else (left, right)))

    def _choose(self, condition: Expr, chosen: Value, otherwise: Value) -> Value:
        return choose(condition, *_aligned(chosen, otherwise))


def _function(name: str, args: Sequence[Value]) -> Value:
    first, dtype = args[0], args[0].dtype
    match name, len(args):
        case "~" | "not", _:
            return _int8(apply("not", first.truth))
        case "isnan" | "isinf" | "isfinite", _:
            return _int8(call(name, first).expr)
        case "bitwise_not", _:
            return call("~", first)
        case "floor" | "ceil", _ if dtype.is_float:
            return converted(call(name, first), INT64 if dtype is FLOAT64 else INT32)
        case "rfloor" | "rceil", _:
            return call(name[1:], first)
        case "remainder", 1:
            return call("-", first, call("floor", first))
        case "up_cast", _ if dtype.bits < 32:
            return Value(first.to(FLOAT32 if dtype.is_float else INT32))
        case "up_cast", _:
            return first
        case "unsigned_cast", _ if not dtype.is_integer:
            advice = "Convert it first, as in `.to(strs.int32)`."
            raise UnlocatedError(f"`.unsigned_cast()` takes an integer, not {dtype}", advice)
        case "unsigned_cast", _:
            return Value(cast(first.expr, DTYPES[f"uint{32 if first.weak else dtype.bits}"]))
    # A call keeps its receiver's type, so that float16's maximum with 0.0 is float16.
    return call(name, *args)


def _aligned(*values: Value) -> list[Value]:
    """Operands on which our promotion gives what int32 and float32 literals would."""
    kinds = {category(value.dtype) for value in values if value.weak}
    if all(value.weak for value in values):
        return list(values)

    def one(value: Value) -> Value:
        dtype = value.dtype
        if value.weak:
            return Value(value.expr, weak=True) if dtype.is_float else value
        if dtype.bits < 32 and (2 if dtype.is_float else 1) in kinds:
            return Value(value.to(FLOAT32 if dtype.is_float else INT32))
        return value

    return [one(value) for value in values]


def _is_literal(node: Node | None) -> bool:
    match node:
        case Call(_, symbol, parts) | OperatorChain(_, parts, (symbol, *_)):
            return symbol in _ARITHMETIC and all(map(_is_literal, parts))
    return isinstance(node, Number)


def _within_int32(value: Value) -> Value:
    """An integer literal that int32 cannot hold is an int64."""
    exact, (least, most) = value.literal, INT32.limits
    if not isinstance(exact, int) or least <= exact <= most:
        return value
    return converted(literal(exact), INT64 if exact <= INT64.limits[1] else DType.UINT64)


def _int8(condition: Expr) -> Value:
    return Value(cast(condition, DType.INT8))


def _is_test(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.name == "cast" and expr.args[0].dtype is BOOL
