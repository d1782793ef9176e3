"""Typed values, and PyTorch's rules for mixing their types."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from einsmith.ir.build import apply, cast, const, promote
from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from einsmith.ir.expr import Apply, Const, Expr, Param
from einsmith.language.source import UnlocatedError


@dataclass(frozen=True)
class Value:
    expr: Expr
    weak: bool = False
    """Whether it is made of literals, scalar arguments, axes and extents, and so widens nothing."""
    wide: Expr | None = None
    """The same value worked out in a wider type, for a context that wants that: float64 for a weak
    float, and the type of its sum for a narrow product."""

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def literal(self) -> bool | int | float | None:
        """The exact value of a weak constant."""
        exact = self.wide or self.expr
        return exact.value if self.weak and isinstance(exact, Const) else None

    def to(self, dtype: DType) -> Expr:
        """This value as an operand of type `dtype`."""
        if self.literal is not None:
            return const(self.literal, dtype)
        return promote(
            self.wide if self.weak and self.wide and dtype is FLOAT64 else self.expr, dtype
        )

    def widened(self, dtype: DType) -> Expr:
        """This value as a term of a sum of type `dtype`."""
        return self.to(dtype) if self.weak else promote(self.wide or self.expr, dtype)

    @property
    def truth(self) -> Expr:
        if self.dtype is BOOL:
            return self.expr
        if self.literal is not None:
            return const(self.literal != 0, BOOL)
        match self.expr:
            case Apply("cast", (test,)) if test.dtype is BOOL:
                return test
        return apply("ne", self.expr, const(0, self.dtype))


def literal(value: bool | int | float) -> Value:
    if isinstance(value, bool):
        return Value(const(value, BOOL), weak=True)
    if isinstance(value, float):
        return Value(const(value, FLOAT32), weak=True, wide=const(value, FLOAT64))
    unsigned = const(value, DType.UINT64) if value > INT64.limits[1] else None
    return Value(const(value, INT64), weak=True, wide=unsigned)


def parameter(name: str, kind: type) -> Value:
    if kind is float:
        return Value(Param(name, FLOAT32), weak=True, wide=Param(name, FLOAT64))
    return Value(Param(name, BOOL if kind is bool else INT64), weak=True)


def category(dtype: DType) -> int:
    """Bool, then integers, then floats."""
    return 2 if dtype.is_float else int(dtype.is_integer)


def promote_types(left: DType, right: DType) -> DType:
    """As `torch.promote_types`."""
    if left is right:
        return left
    low, high = sorted((left, right), key=lambda dtype: (category(dtype), dtype.bits))
    has_float8 = any(each.is_float and each.bits == 8 for each in (low, high))
    has_wide_unsigned = any(each.kind == "uint" and each.bits > 8 for each in (low, high))
    if has_float8 or (has_wide_unsigned and not high.is_float):
        common = FLOAT32 if high.is_float else INT64
        advice = f"Convert one or both with `.cast`, as in `.cast('{common}')`."
        raise UnlocatedError(f"{left} and {right} have no common type", advice)
    if category(low) == category(high) and low.bits == high.bits:
        return FLOAT32 if high.is_float else DType.INT16
    return high


def common_type(*values: Value) -> DType:
    strong = [value.dtype for value in values if not value.weak]
    weak = max((value.dtype for value in values if value.weak), key=category, default=BOOL)
    if not strong:
        return weak
    dtype = reduce(promote_types, strong)
    return weak if category(weak) > category(dtype) else dtype


def sum_type(dtype: DType) -> DType:
    if dtype is BOOL:
        return INT64
    if dtype.is_float:
        return FLOAT32 if dtype.bits == 8 else dtype
    if dtype.bits < 32:
        return DType.UINT32 if dtype.kind == "uint" else INT32
    return dtype


def converted(value: Value, dtype: DType) -> Value:
    """`value.cast(dtype)`."""
    if dtype is BOOL:
        return Value(value.truth)
    exact = value.literal
    if exact is not None and dtype.is_float:
        return Value(cast(const(exact, FLOAT64), dtype))
    if exact is not None and math.isfinite(exact):
        return Value(const(exact, dtype))
    return Value(cast(value.to(FLOAT64) if value.weak and dtype is FLOAT64 else value.expr, dtype))
