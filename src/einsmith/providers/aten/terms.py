"""Taking expressions apart into factors, and reads into strided views."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from einsmith.errors import TargetError
from einsmith.ir.build import TRUE, apply, const
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import (
    Apply,
    Axis,
    Combine,
    Const,
    Expr,
    Param,
    Read,
    Size,
    Tensor,
    as_expr,
    as_size,
    product,
)
from einsmith.ir.linear import slope
from einsmith.ir.program import Statement
from einsmith.ir.walk import find, hint, substitute, walk
from einsmith.reference.pointwise import operate
from einsmith.runtime.vendor import VendorCall, VendorView

Step: TypeAlias = Statement | VendorCall
Axes: TypeAlias = Sequence[Axis]

LIBRARY_FLOATS = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64)


class Unfit(TargetError):
    """Why the library cannot take a statement."""


def factors(value: Expr) -> list[Expr]:
    """A quotient gives its divisor's reciprocal as a factor."""
    match value:
        case Apply("mul", (left, right)):
            return factors(left) + factors(right)
        case Apply("div", (top, bottom)) if not isinstance(top, Const):
            return [*factors(top), apply("div", const(1, value.dtype), bottom)]
    return [value]


def unconverted(value: Expr) -> Expr:
    """Without the outer conversions that change no value."""
    while isinstance(value, Apply) and value.name in ("cast", "promote"):
        inner, outer = value.args[0].dtype, value.dtype
        widens = inner.kind == outer.kind and inner.bits < outer.bits
        if not (widens or (inner is outer and isinstance(value.args[0], Read))):
            break
        value = value.args[0]
    return value


def constant(value: Expr) -> float | None:
    """The value of an expression of constants alone, such as `1 / sqrt(D.val())`."""
    found: dict[Expr, np.ndarray] = {}
    for node in walk(value):
        if isinstance(node, Const):
            found[node] = np.asarray(node.value)
        elif isinstance(node, Apply):
            with np.errstate(all="ignore"):
                found[node] = operate(node, *(found[arg] for arg in node.args))
        else:
            return None
    return float(found[value])


def scalar(value: Expr) -> float | Param | None:
    """A factor that the library can take as a number."""
    inner = (
        value.args[0]
        if isinstance(value, Apply) and value.name == "promote"
        else unconverted(value)
    )
    if isinstance(inner, Apply) and inner.name == "cast" and inner.dtype.bits >= 32:
        inner = (
            inner.args[0] if inner.dtype.is_float and not inner.args[0].dtype.is_float else inner
        )
    return inner if isinstance(inner, Param) else constant(value)


def is_plain(statement: Statement, combine: Combine | None) -> bool:
    return statement.combine is combine and statement.guard is TRUE and not statement.is_scatter


@dataclass(frozen=True)
class AffineNest:
    """A statement whose indices are as affine as they can be made: an axis under `//` is split
    in two, and one with a single value is gone."""

    result: Read
    axes: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    value: Expr
    renaming: Mapping[Axis, Size]

    @staticmethod
    def of(tensor: Tensor, axes: Axes, reduced: Axes, value: Expr) -> AffineNest:
        renaming: dict[Axis, Size] = {axis: 0 for axis in (*axes, *reduced) if axis.extent == 1}
        for op in find(Apply, value):
            match op:
                case Apply("floordiv", (Axis(name, int(size)) as axis, Const(int(base)))):
                    if axis in axes and 1 < base < size and size % base == 0:
                        high, low = Axis(f"{name}.high", size // base), Axis(f"{name}.low", base)
                        renaming.setdefault(axis, high * base + low)
        indices = tuple(as_expr(renaming.get(axis, axis)) for axis in axes)
        kept = tuple(axis for axis in reduced if axis not in renaming)
        value = substitute(value, renaming)
        return AffineNest(Read(tensor, indices), tuple(find(Axis, *indices)), kept, value, renaming)


@dataclass(frozen=True)
class Strided:
    """A read whose address is affine in its axes."""

    tensor: Tensor
    offset: Size
    steps: Mapping[Axis, Size]

    @staticmethod
    def of(value: Expr) -> Strided | None:
        if not isinstance(value, Read) or value.checked:
            return None
        address = as_expr(value.tensor.offset(value.indices))
        steps = {axis: step for axis in value.free if (step := slope(address, axis)) is not None}
        if not address.is_index or len(steps) < len(value.free):
            return None
        if any(step.free if isinstance(step, Expr) else step < 0 for step in steps.values()):
            return None
        if any(hint(step) < 0 for step in steps.values()):
            return None
        return Strided(value.tensor, as_size(substitute(address, dict.fromkeys(steps, 0))), steps)

    def ordered(self, axes: Iterable[Axis]) -> list[Axis]:
        """Outermost first."""
        return sorted(axes, key=lambda axis: -hint(self.steps.get(axis, 0)))

    def view(self, *dims: Axes) -> VendorView | None:
        """With a dimension for each list of axes; None where one has no single stride."""
        shape = [product([axis.extent for axis in axes]) for axes in dims]
        strides: list[Size] = [0] * len(dims)
        for dim in reversed(range(len(dims))):
            steps = [self.steps.get(axis, 0) for axis in dims[dim]]
            for outer, inner, axis in zip(steps, steps[1:], dims[dim][1:], strict=False):
                if outer != inner * axis.extent:
                    return None
            strides[dim] = steps[-1] if steps else 1
            if not steps and dim + 1 < len(dims):  # the stride that a dense tensor would have
                later = range(dim + 1, len(dims) if dim == 0 else dim + 2)
                strides[dim] = max((shape[at] * strides[at] for at in later), key=hint)
        return VendorView(self.tensor, self.offset, tuple(shape), tuple(strides))


def view_of(value: Expr, *dims: Axes) -> VendorView | None:
    strided = Strided.of(value)
    return None if strided is None else strided.view(*dims)


def stored(name: str, value: Expr, dims: Sequence[Axes]) -> tuple[Statement, Read]:
    """A statement that stores `value` densely in this order, and the read that finds it there."""
    axes = tuple(axis for each in dims for axis in each)
    tensor = Tensor.dense(name, value.dtype, tuple(axis.extent for axis in axes))
    return Statement(tensor, axes, value), Read(tensor, axes)
