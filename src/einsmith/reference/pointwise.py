"""The IR's operations on NumPy arrays. Every float is a float64; an integer keeps its own type."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from einsmith.ir.dtypes import BOOL, FLOAT64, INT64, DType
from einsmith.ir.expr import Apply, Const, Expr, Param
from einsmith.ir.operations import MEMBERSHIPS
from einsmith.ir.philox import uniform
from einsmith.ir.walk import walk

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"


def held_as(dtype: DType) -> np.dtype[Any]:
    return np.dtype(np.float64) if dtype.is_float else dtype.numpy


def rounded(values: Array, dtype: DType) -> Array:
    """Floats rounded to `dtype`, and held as float64."""
    if dtype is FLOAT64:
        return values
    return values.astype(dtype.numpy).astype(np.float64)


def _each(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.fromiter(map(function, x.ravel().tolist()), np.float64).reshape(x.shape)


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    negative = exponent < 0
    result = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (base != 1) & (base != -1), np.zeros_like(result), result)


@cache
def _uniform_formula(count: int) -> tuple[Expr, list[Expr]]:
    operands: list[Expr] = [Param(f"operand {at}", INT64) for at in range(count)]
    return uniform(operands), operands


def _uniform(*args: Array) -> Any:
    formula, operands = _uniform_formula(len(args))
    # A step at a time, the formula's 200 values would each be held at the whole size.
    flat = [each.ravel() for each in np.broadcast_arrays(*args)]
    starts = range(0, max(flat[0].size, 1), _RUN)
    runs = ([each[start : start + _RUN] for each in flat] for start in starts)
    parts: list[Any] = [evaluate_pure(formula, dict(zip(operands, r, strict=True))) for r in runs]
    return np.concatenate(parts).reshape(np.broadcast_shapes(*(each.shape for each in args)))


_RUN = 1 << 14
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "div": np.divide,
    "round": np.rint,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "pow": _power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _each(math.erf),
    "erfc": _each(math.erfc),
    "uniform": _uniform,
    "select": np.where,
    "pin": lambda x: x,
    "range_of": lambda number, *_: number,
    **dict.fromkeys(MEMBERSHIPS, lambda index, start, stop: (start <= index) & (index < stop)),
    "fma": lambda a, b, c: a * b + c,
}


def operate(node: Apply, *args: Array) -> Array:
    """`node` over the values of its operands. The caller silences NumPy's warnings."""
    if node.name == "bitcast":
        bits = args[0].astype(node.args[0].dtype.numpy)
        return bits.view(node.dtype.numpy).astype(held_as(node.dtype))
    if node.name not in ("cast", "promote"):
        return np.asarray((_OPERATIONS.get(node.name) or getattr(np, node.name))(*args))
    value = args[0]
    if node.dtype is BOOL:
        return np.asarray(value != 0)
    if node.dtype.is_float:
        value = value.astype(np.float64, copy=False)
        return rounded(value, node.dtype) if node.name == "cast" else value
    if value.dtype.kind == "f" and node.dtype is not DType.UINT64:
        value = value.astype(np.int64)
    return value.astype(node.dtype.numpy)


def evaluate_pure(root: Expr, leaves: Mapping[Expr, Array] | None = None) -> Array | None:
    """The value of `root`, or None if it depends on more than constants and `leaves`."""
    values = dict(leaves or {})
    with np.errstate(all="ignore"):
        for node in walk(root):
            if isinstance(node, Const):
                values[node] = np.array(node.value, held_as(node.dtype))
            elif isinstance(node, Apply):
                values[node] = operate(node, *(values[arg] for arg in node.args))
            elif node not in values:
                return None
    return values[root]
