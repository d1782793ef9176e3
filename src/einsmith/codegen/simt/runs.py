"""Vectorisation analysis: when consecutive elements of a dim can be accessed as one vector."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from einsmith.ir.build import TRUE, conjuncts
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Apply, Axis, Const, Expr, Tensor
from einsmith.ir.linear import Linear, known_factor, slope
from einsmith.ir.walk import find, substitute
from einsmith.lower.tile import Load, Store, Tile, TileDim


@dataclass(frozen=True)
class MemoryAccess:
    """Elements at `offset` from an address that is a multiple of `alignment` bytes."""

    offset: Expr
    itemsize: int
    alignment: int
    mask: Expr = TRUE

    @staticmethod
    def of(step: Load | Store) -> MemoryAccess:
        return MemoryAccess(
            step.offset, step.tensor.dtype.itemsize, step.tensor.alignment, step.mask
        )


@dataclass(frozen=True)
class VectorRun:
    width: int = 1
    is_ragged: bool = False
    """Whether the mask may change inside a vector. If true at both ends, it is true between."""
    is_reversed: bool = False
    """Whether addresses fall along the dim, so that a vector starts at its last element."""


def readable(tensor: Tensor) -> int:
    """The elements from its first to its last, or 0 if they are not known to lie so."""
    pairs = zip(tensor.shape, tensor.strides, strict=True)
    reaches = [(size - 1) * step for size, step in pairs]
    known = [reach for reach in reaches if isinstance(reach, int) and reach >= 0]
    return 1 + sum(known) if len(known) == len(reaches) else 0


def split_into_runs(expr: Expr, dim: TileDim, width: int) -> tuple[Axis, Expr]:
    """An axis over a run's elements, and `expr` in terms of it."""
    within = Axis("place in a vector", width)
    vector = Axis("vector of a lane", dim.extent // width)
    return within, substitute(expr, {dim: vector * width + within})


@lru_cache(maxsize=4096)
def is_shared_by_run(expr: Expr, dim: TileDim, width: int) -> bool:
    """Whether every element of a run has the same value."""
    if width == 1 or any(dim in tile.free for tile in find(Tile, expr)):
        return False
    within, split = split_into_runs(expr, dim, width)
    return within not in split.free


@lru_cache(maxsize=4096)
def run_along(access: MemoryAccess, dim: TileDim, most: int, most_bytes: int) -> VectorRun:
    """The widest vector, of up to `most` elements."""
    if any(dim in tile.free for tile in find(Tile, access.offset, access.mask)):
        return VectorRun()  # a variable may differ from each element to the next
    width = min(most_bytes, access.alignment) // access.itemsize
    width = min(width, most & -most, dim.extent & -dim.extent)
    while width > 1 and dim in access.offset.free:
        within, offset = split_into_runs(access.offset, dim, width)
        if (step := slope(offset, within)) not in (1, -1):
            if slope(access.offset, dim) is not None:
                break
        elif _remainder(Linear.of(offset), within, width) == (0 if step == 1 else width - 1):
            _, mask = split_into_runs(access.mask, dim, width)
            moving = [condition for condition in conjuncts(mask) if within in condition.free]
            cuts = [_cuts(condition, within, width) for condition in moving]
            if None not in cuts:
                return VectorRun(width, any(cuts), is_reversed=step == -1)
        width //= 2
    return VectorRun()


def _remainder(form: Linear, within: Axis, width: int) -> int | None:
    """`form` modulo `width` at a vector's first element, where that is known."""
    for term, factor in form.terms.items():
        match term:
            case Apply("mod", (value, Const(int(base)))) if base * factor % width == 0 < base:
                whole = form + (Linear.of(value) - Linear({term: 1})) * factor
                if within not in term.free:
                    return _remainder(whole, within, width)
    others = (known_factor(term) * f for term, f in form.terms.items() if term is not within)
    return None if any(factor % width for factor in others) else form.constant % width


def _cuts(condition: Expr, within: Axis, width: int) -> bool | None:
    """Whether the condition may change inside a vector; None where it may do so twice."""
    match condition:
        case Apply(("lt" | "le") as order, (left, right)) if condition.is_index:
            slack = Linear.of(right) - Linear.of(left) + -(order == "lt")
            is_affine = all(term is within or within not in term.free for term in slack.terms)
            if left.dtype is INT64 and is_affine and slack.never_wraps():
                first = _remainder(slack, within, width)
                step = slack.terms.get(within, 0)
                return first is None or not 0 <= first + step * (width - 1) < width
    return None
