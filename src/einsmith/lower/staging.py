"""Operand packing: a pre-pass copies an operand into the layout that a schedule wants.

y[P] +=! x[P + R - 1].pad(0) * w[R]   ->   xp[Q] = x[Q - 1].pad(0);  y[P] +=! xp[P + R] * w[R]
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from einsmith.ir.build import TRUE, all_of, apply, cast, conjuncts, const, maximum, promote, select
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import (
    Apply,
    Axis,
    Combine,
    Const,
    Expr,
    Fold,
    Read,
    Size,
    Tensor,
    as_expr,
    ceil_div,
)
from einsmith.ir.linear import Linear, bounds
from einsmith.ir.walk import find, hint, substitute
from einsmith.lower.panels import in_panels, pre_pass
from einsmith.lower.scalars import within
from einsmith.lower.schedule import Schedule
from einsmith.lower.winograd import filter_copies
from einsmith.plan.algebra import guarded
from einsmith.plan.contraction import contraction
from einsmith.plan.group import Group
from einsmith.plan.mapping import exact_type, holds
from einsmith.plan.score_terms import chain_sides, mask_tests

MODES = ("", "pad", "depth", "lane", "guarded", "panels")
"""None; the same order; the depth axes innermost; the tile's row or column axes innermost; as
`depth`, but with no margins, so that a kernel can still skip its padding; see `lower.panels`."""

_MOST_PHASES = 4
_LEAST_MARGIN = 1024
"""Elements of padding that a copy may have on each side, however small its tensor."""


@dataclass(frozen=True)
class _Coordinate:
    """A dimension of the copy, and the index at which the consumer reads it."""

    axis: Axis
    index: Expr


def operands(group: Group) -> list[Expr]:
    """What `Schedule.staged` counts: a contraction's sides, or else the reads inside folds.

    The tests of a chain's masks follow those, and then the operands that it computes.
    """
    if found := contraction(group):
        sides = [each.a for each in found.products] + [each.b for each in found.products]
        return list(dict.fromkeys(plain_read(side) or side for side in sides))
    reads, computed = find(Read, *group.folds), [x for x in chain_sides(group) if not plain_read(x)]
    return [*reads, *mask_tests(group).values(), *computed]


def plain_read(side: Expr) -> Read | None:
    """The read that an operand is, apart from guards and widening."""
    value = guarded(side, 0)[1]
    match value:
        case Apply("cast" | "promote", (inner,)) if holds(value.dtype, inner.dtype):
            return plain_read(inner)
    return value if isinstance(value, Read) else None


def stage(group: Group, schedule: Schedule, name: str) -> tuple[list[Group], Group]:
    """The pre-passes, and the group reading from them."""
    copies, staged = filter_copies(group, schedule, name) if schedule.winograd_side else [], group
    for at, (operand, mode) in enumerate(zip(operands(group), schedule.staged, strict=False)):
        if not mode:
            continue
        pool, positions = (group.reduced, schedule.depth)
        if mode == "lane":
            pool, positions = group.axes, schedule.rows + schedule.cols
        inner = () if mode == "pad" else tuple(pool[position] for position in positions)
        title = f"{name} copy {at}"
        if mode == "panels":
            copy, copied = in_panels(staged, operand, schedule, title)
            staged = _reading(staged, operand, copied)
        elif isinstance(operand, Read) and mode == "guarded":
            copy, staged = _stage_whole(staged, operand, inner, title, schedule)
        elif isinstance(operand, Read):
            copy, staged = _stage_read(staged, operand, inner, title, schedule)
        else:
            copy, staged = _stage_value(staged, operand, inner, title, schedule)
        copies.append(replace(copy, approx_division=group.approx_division))
    return copies, staged


def _stage_read(
    group: Group, read: Read, inner: tuple[Axis, ...], name: str, s: Schedule
) -> tuple[Group, Group]:
    tensor, coordinates = read.tensor, []
    sources: list[Size] = list(read.indices)
    for dim in sorted(range(len(sources)), key=lambda dim: -abs(hint(tensor.strides[dim]))):
        own, sources[dim] = _coordinates(read, dim, split_phases=bool(inner))
        coordinates += own
    guards = _guards(group, read)
    pads = [op for op in find(Apply, *group.expressions) if _padding(op, read, guards) is not None]
    fill = (pads and _padding(pads[0], read, guards)) or const(0, tensor.dtype)
    indices = tuple(map(as_expr, sources))
    value = select(within(tensor, indices), Read(tensor, indices), fill)
    copy, copied = _copy(coordinates, inner, value, name, s)
    changes: dict[Expr, Size] = {read: copied}
    for pad in (pad for pad in pads if _padding(pad, read, guards) is fill):
        left = all_of(part for part in conjuncts(pad.args[0]) if part not in guards)
        changes[pad] = select(left, substitute(pad.args[1], {read: copied}), pad.args[2])
    writes = tuple(write.mapped(lambda expr: substitute(expr, changes)) for write in group.writes)
    return copy, replace(group, writes=writes)


def _stage_whole(
    group: Group, read: Read, inner: tuple[Axis, ...], name: str, s: Schedule
) -> tuple[Group, Group]:
    tensor = read.tensor
    axes = tuple(Axis(f"D{dim}", size) for dim, size in enumerate(tensor.shape))
    order = sorted(range(len(axes)), key=lambda dim: -abs(hint(tensor.strides[dim])))
    coordinates = [_Coordinate(axes[dim], read.indices[dim]) for dim in order]
    copy, copied = _copy(coordinates, inner, Read(tensor, axes), name, s)
    writes = (write.mapped(lambda expr: substitute(expr, {read: copied})) for write in group.writes)
    return copy, replace(group, writes=tuple(writes))


@lru_cache(maxsize=64)
def _guards(group: Group, read: Read) -> set[Expr]:
    """The conditions that hold wherever `read` is in bounds.

    Under `//` and `%` of a split axis one bound has several spellings, which agree in each phase.
    """
    covered = (i if _has_margins(read, dim) else as_expr(0) for dim, i in enumerate(read.indices))
    inside = within(read.tensor, tuple(covered))
    divided = (op for op in find(Apply, *read.indices) if op.name in ("floordiv", "mod"))
    axes = {axis for op in divided for axis in op.free}
    phased = {a for a in axes if isinstance(a.extent, int) and a.extent <= _MOST_PHASES}

    @cache
    def cases(free: frozenset[Axis]) -> list[tuple[dict[Axis, int], set[Expr]]]:
        """Only the phases of the dimensions that a condition is about: all would be thousands."""
        own = [*phased & free.union(*(i.free for i in read.indices if i.free & free))]
        phases = itertools.product(*(range(hint(axis.extent)) for axis in own))
        places = (dict(zip(own, phase, strict=True)) for phase in phases)
        return [(place, {TRUE, *conjuncts(substitute(inside, place))}) for place in places]

    selects = (op for op in find(Apply, *group.expressions) if op.name == "select")
    parts = {part for op in (selects if phased else ()) for part in conjuncts(op.args[0])}
    return set(conjuncts(inside)) | {
        part
        for part in parts
        if all(substitute(part, place) in known for place, known in cases(part.free))
    }


def _padding(node: Apply, read: Read, guards: set[Expr]) -> Expr | None:
    """The element that `node` pads `read` with, where it does so."""
    match node:
        case Apply("select", (condition, value, Const(fill))) if guards & set(conjuncts(condition)):
            is_read = value is read or (
                fill == 0 and value.children == (read,) and plain_read(value)
            )
            element = cast(const(fill, read.dtype), read.dtype) if is_read else None
            if isinstance(element, Const) and element.value == fill:
                return element
    return None


def _has_margins(read: Read, dim: int) -> bool:
    """Whether the copy covers every value of this index. One that it does not keeps its guards.

    An index from data has no known range, and that of a product or an xor can be far too wide.
    """
    if not read.indices[dim].is_index:
        return False
    low, high = _ends(Linear.of(read.indices[dim]))
    size = hint(read.tensor.shape[dim])
    return max(-hint(low), hint(high) - size) <= max(4 * size, _LEAST_MARGIN)


def _coordinates(read: Read, dim: int, split_phases: bool) -> tuple[list[_Coordinate], Size]:
    """The copy's dimensions for one of the tensor's, and the tensor's index in terms of them."""
    index, size = read.indices[dim], read.tensor.shape[dim]
    if not _has_margins(read, dim):
        axis = Axis(f"D{dim}", size)
        return [_Coordinate(axis, index)], axis
    form = Linear.of(index)
    elsewhere = frozenset().union(
        *(other.free for at, other in enumerate(read.indices) if at != dim)
    )
    if _is_mixed_radix(form) and elsewhere.isdisjoint(index.free):
        return [
            _Coordinate(term, term) for term, _ in form.ordered() if isinstance(term, Axis)
        ], index
    low, high = _ends(form)
    phases = max(form.terms.values(), default=1) if split_phases else 1
    steps = [
        factor
        for term, factor in form.terms.items()
        if factor == phases and hint(bounds(term)[1]) > 8
    ]
    phases = phases if steps and 1 < phases <= _MOST_PHASES else 1
    window = Axis(f"D{dim}", maximum(ceil_div(high - low + 1, phases), 0))
    coordinates = [_Coordinate(window, as_expr((index - low) // phases))]
    if phases == 1:
        return coordinates, window + low
    phase = Axis(f"phase{dim}", phases)
    coordinates.insert(0, _Coordinate(phase, as_expr((index - low) % phases)))
    return coordinates, window * phases + phase + low


def _is_mixed_radix(form: Linear) -> bool:
    """Whether the terms are axes, and no two of their points meet."""
    terms = form.ordered()
    if not all(isinstance(term, Axis) and factor > 0 for term, factor in terms):
        return False
    pairs = itertools.pairwise(terms)
    return all(outer >= factor * (bounds(term)[1] + 1) for (_, outer), (term, factor) in pairs)


def _ends(form: Linear) -> tuple[Size, Size]:
    low: Size = form.constant
    high: Size = form.constant
    for term, factor in form.terms.items():
        ends: tuple[Size, Size] = (term, term) if not term.free else bounds(term)
        if isinstance(term, Axis):
            ends = 0, term.extent - 1
        low, high = low + ends[factor < 0] * factor, high + ends[factor > 0] * factor
    return low, high


def _stage_value(
    group: Group, side: Expr, inner: tuple[Axis, ...], name: str, s: Schedule
) -> tuple[Group, Group]:
    every = dict.fromkeys([*group.axes, *group.reduced, *(a for f in group.folds for a in f.axes)])
    coordinates = [_Coordinate(axis, axis) for axis in every if axis in side.free]
    copy, copied = _copy(coordinates, inner, cast(side, exact_type(side)), name, s)
    return copy, _reading(group, side, copied)


def _reading(group: Group, side: Expr, copied: Read) -> Group:
    """The group with `copied` in place of an operand."""
    found = None if isinstance(side, Read) else contraction(group)
    changes: dict[Expr, Expr] = {} if found else {side: promote(copied, side.dtype)}
    for product in (each for each in (found.products if found else ()) if side in (each.a, each.b)):
        a, b = (
            promote(copied, side.dtype) if own is side else own for own in (product.a, product.b)
        )
        term = apply("mul", a, b)
        term = apply("mul", term, product.scale) if product.scale else term
        changes[product.fold] = Fold(Combine.SUM, product.fold.axes, term)
    writes = tuple(write.mapped(lambda expr: substitute(expr, changes)) for write in group.writes)
    return replace(group, writes=writes)


def _copy(
    coordinates: list[_Coordinate], inner: tuple[Axis, ...], value: Expr, name: str, s: Schedule
) -> tuple[Group, Read]:
    def rank(coordinate: _Coordinate) -> int:
        return max(
            (at for at, axis in enumerate(inner) if axis in coordinate.index.free), default=-1
        )

    ordered = sorted(coordinates, key=rank)
    axes = tuple(coordinate.axis for coordinate in ordered)
    flat = sum(1 for _ in itertools.takewhile(lambda c: c.index in inner, reversed(ordered)))
    shape = tuple(axis.extent for axis in axes)
    flat = len(shape) if s.has_dense_copies else max(flat, 1)
    narrowest = DType.BFLOAT16 if s.may_copy_parts and value.dtype.bits > 16 else value.dtype
    strides = _aligned_strides(shape, flat, narrowest, s)
    copy = pre_pass(Tensor(name, value.dtype, shape, strides), axes, value)
    return copy, Read(copy.writes[0].tensor, tuple(coordinate.index for coordinate in ordered))


def _aligned_strides(
    shape: tuple[Size, ...], flat: int, dtype: DType, s: Schedule
) -> tuple[Size, ...]:
    """Dense over the last `flat` dimensions, whose runs then start on aligned addresses."""
    strides: list[Size] = []
    stride: Size = 1
    for count, size in enumerate(reversed(shape)):
        if count == flat:
            unit = max(s.run_alignment(hint(stride) * dtype.itemsize) // dtype.itemsize, 1)
            stride = ceil_div(stride, unit) * unit
        strides.append(stride)
        stride = stride * size
    return tuple(reversed(strides))
