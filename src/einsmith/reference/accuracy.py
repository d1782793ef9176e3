"""Running error analysis: how far from the exact value a right kernel's result may be."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np

from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from einsmith.ir.expr import Apply
from einsmith.ir.operations import COMPARISONS
from einsmith.reference.pointwise import Array, operate, rounded

_MATH_ROUNDOFFS = 16
_EXACT = frozenset(
    {"neg", "abs", "max", "min", "copysign", "floor", "ceil", "trunc", "round", "pin"}
)
_CORRECTLY_ROUNDED = frozenset({"add", "sub", "mul", "promote"})
_EXPONENTIAL = frozenset({"exp", "exp2", "expm1", "sigmoid", "sinh", "cosh", "erfc", "pow"})
_APPROXIMATED = frozenset({"tanh", "erf", "erfc"})
_APPROXIMATE_ROUNDOFFS = 2
"""On 16-bit floats these use a GPU's tanh instruction, good to a unit in float16's last place."""
_DIVISIONS = frozenset({"div", "floordiv", "mod", "fmod"})


@dataclass(frozen=True)
class Bounded:
    value: Array
    error: Array | None = None
    """None where the value is exact. Infinite where any result is right; 1 for a doubtful bool."""

    @property
    def slack(self) -> Array:
        return np.zeros(()) if self.error is None else self.error


@dataclass(frozen=True)
class Precision:
    roundoff: float
    tiny: float
    """The error that underflow can cause."""
    largest: float
    has_infinity: bool


@cache
def precision(dtype: DType) -> Precision:
    import ml_dtypes

    info = ml_dtypes.finfo(dtype.numpy)
    # The reference's own float64 arithmetic errs as much as the kernel's.
    roundoff = float(info.eps) * (2 if dtype is FLOAT64 else 0.5)
    tiny = max(float(info.smallest_subnormal), 2.0**-1022 if dtype is FLOAT64 else 2.0**-126)
    has_infinity = bool(np.isinf(np.array(np.inf).astype(dtype.numpy)))
    return Precision(roundoff, tiny, float(info.max), has_infinity)


def distance(first: Array, second: Array) -> Array:
    """Zero between equal infinities or two NaNs, and infinite between NaN and a number."""
    gap = np.abs(first.astype(np.float64, copy=False) - second)
    if np.isnan(gap).any():
        same = (first == second) | (np.isnan(first) & np.isnan(second))
        gap = np.where(same, 0.0, np.where(np.isnan(gap), np.inf, gap))
    return np.asarray(gap)


def after_rounding(x: Bounded, dtype: DType, roundoffs: float = 1) -> Bounded:
    """`x` once it has been worked out in `dtype`, or might have been."""
    limits, size = precision(dtype), np.abs(x.value)
    reach = size + x.slack
    added = (limits.roundoff * reach + limits.tiny) * roundoffs
    # A type with no infinity stores one as NaN, though a value that is kept wider stays infinite.
    exact = (reach == 0) | np.isnan(size) | (np.isinf(size) & limits.has_infinity)
    if roundoffs == 1 and dtype is not FLOAT64:
        exact |= (x.slack == 0) & (rounded(x.value, dtype) == x.value)
    added = np.where(exact, 0.0, np.where(reach > limits.largest, np.inf, added))
    return Bounded(x.value, x.slack + added)


def spread(function: Callable[..., Array], value: Array, args: Sequence[Bounded]) -> Array | None:
    """How far a function that is monotone near its operands moves as they do."""
    if all(arg.error is None for arg in args):
        return None
    ends = [
        (arg.value,) if arg.error is None else (arg.value - arg.error, arg.value + arg.error)
        for arg in args
    ]
    moves = [distance(function(*corner), value) for corner in itertools.product(*ends)]
    unknown = reduce(np.logical_or, [np.isinf(arg.slack) for arg in args])
    return np.where(unknown, np.inf, reduce(np.maximum, moves))


def bounded_operation(node: Apply, args: Sequence[Bounded]) -> Bounded:
    value = operate(node, *(arg.value for arg in args))
    if node.name == "select":
        return _selection(value, *args)
    if node.name in ("cast", "bitcast", "uniform") or not node.dtype.is_float:
        return Bounded(value, _discrete_error(node, value, args))
    if not node.args[0].dtype.is_float:
        return after_rounding(Bounded(value, args[0].error), FLOAT32)
    if node.name in _EXPONENTIAL:
        # These are worked out through a product of the operand, which is rounded.
        roundoffs = 2 * precision(node.dtype.computed).roundoff
        size = np.nan_to_num(np.abs(args[-1].value), posinf=0.0)
        whole = (node.name == "pow") & (args[0].value <= 0)
        moved = args[-1].slack + np.where(whole, 0.0, roundoffs * size)
        args = [*args[:-1], Bounded(args[-1].value, moved)]
    error = spread(lambda *corner: operate(node, *corner), value, args)
    if error is not None:
        error = np.maximum(error, _hidden_by_corners(node.name, args))
    if node.name in _EXACT:
        return Bounded(value, error)
    if node.name in _APPROXIMATED and node.dtype.is_narrow_float:
        return after_rounding(Bounded(value, error), DType.FLOAT16, _APPROXIMATE_ROUNDOFFS)
    roundoffs = 1 if node.name in _CORRECTLY_ROUNDED else _MATH_ROUNDOFFS
    return after_rounding(Bounded(value, error), node.dtype.computed, roundoffs)


def _hidden_by_corners(name: str, args: Sequence[Bounded]) -> Array:
    """The error from a pole, a jump or an extremum that lies between the operands' extremes."""
    first, last = args[0], args[-1]
    if name in ("sin", "cos"):
        return first.slack
    near_zero = (last.slack > 0) & (np.abs(last.value) <= last.slack)
    wild = near_zero if name in _DIVISIONS else np.zeros((), bool)
    if name == "tan":
        wild = np.abs(np.cos(first.value)) <= first.slack
    elif name == "pow":
        wild = (first.slack > 0) & (np.abs(first.value) <= first.slack) & (last.value < 0)
    elif name in ("mod", "fmod"):
        jumps = spread(np.floor_divide, first.value // last.value, args)
        wild = wild | (jumps is not None and jumps > 0)
    return np.where(wild, np.inf, 0.0)


def _selection(value: Array, condition: Bounded, chosen: Bounded, otherwise: Bounded) -> Bounded:
    if condition.error is None and chosen.error is None and otherwise.error is None:
        return Bounded(value)
    error = np.where(condition.value, chosen.slack, otherwise.slack)
    if condition.error is not None:
        either = distance(chosen.value, otherwise.value) + chosen.slack + otherwise.slack
        error = np.where(condition.error > 0, either, error)
    return Bounded(value, error)


def _discrete_error(node: Apply, value: Array, args: Sequence[Bounded]) -> Array | None:
    """The error of a conversion, a comparison, or arithmetic on integers."""
    first, source = args[0], node.args[0].dtype
    if node.name == "cast" and source.is_float and node.dtype is not BOOL:
        if node.dtype.is_float and node.dtype.bits >= max(source.bits, 32):
            return first.error
        error = spread(lambda end: operate(node, end), value, args)
        if node.dtype.is_float:
            # Targets differ on whether float8 saturates.
            outside = (node.dtype.bits == 8) & (np.abs(first.value) > precision(node.dtype).largest)
        else:
            least, most = node.dtype.limits
            outside = ~(
                (first.value - first.slack > least - 1) & (first.value + first.slack < most + 1)
            )
        return (
            np.where(outside, np.inf, 0.0 if error is None else error) if outside.any() else error
        )
    if all(arg.error is None for arg in args):
        return None
    slack = np.asarray(sum(arg.slack for arg in args))
    if node.name in COMPARISONS:
        close = (slack > 0) & (distance(first.value, args[1].value) <= slack)
        return np.asarray(np.isinf(slack) if node.args[0] is node.args[1] else close, np.float64)
    if node.dtype is BOOL:
        return np.asarray(slack > 0, np.float64)
    if node.name == "cast" and node.dtype.is_float:
        size = np.nan_to_num(np.abs(value), nan=np.inf, posinf=np.inf) + slack
        return np.where(slack > 0, slack + 2 * precision(node.dtype).roundoff * size, 0.0)
    if node.name in ("cast", "add", "sub", "neg", "abs", "max", "min") and node.dtype is INT64:
        return slack
    return np.where(slack > 0, np.inf, 0.0)
