"""What a product pays for each element of its operands and of its result, under one mapping."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from einsmith.codegen.access import accesses, stride, weight
from einsmith.codegen.cpu.dots import cache_spread
from einsmith.codegen.cpu.pieces import LONGEST_CUT_RUN, SHORTEST_RUN
from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.cpu.space.model import (
    Axes,
    CpuCostModel,
    is_fixed,
    is_padded,
    size,
    spans,
    walk_of,
)
from einsmith.codegen.cpu.space.sweep import outer_reads
from einsmith.codegen.sizes import round_up
from einsmith.devices.device import Device
from einsmith.ir.build import FALSE, all_of
from einsmith.ir.expr import Apply, Axis, Expr, Read
from einsmith.ir.linear import Linear
from einsmith.ir.walk import find, hint, slope_hint, substitute
from einsmith.lower.loop_bounds import loop_bounds, share_taken
from einsmith.lower.scalars import within
from einsmith.lower.staging import plain_read
from einsmith.plan.algebra import assume, guarded
from einsmith.plan.contraction import oriented
from einsmith.plan.cost import operations, size_in_bytes
from einsmith.plan.group import Group, elements

_MOST_STRETCH = 1.6
_NEAR_ROWS = 64
"""Rows at most so many elements apart are one stream to the prefetcher."""
_MOST_COUNTED = 1024
"""Along a longer axis, the share of the padding is slight."""
_LISTING_CYCLES = 10
"""To find whether a row lies in the padding."""


class UnitCosts(NamedTuple):
    """Cycles for each element of the two operands and of the result; and to start a row."""

    left: float
    right: float
    result: float
    restart: float
    taken: float
    """The share of the terms that the loops' bounds leave."""
    is_far: bool
    """Whether the right operand comes from beyond the cache, a row for each term."""
    is_paged: bool
    """Whether those rows lie in pages of their own, where the prefetcher follows each."""
    inside: float
    """The share of the rows that are not skipped as padding."""
    stretch: float
    """The columns that are computed for each that is stored."""
    spread: int
    """Bytes of cache that each term takes, where the left operand is read down its columns."""


def padded_axes(read: Read) -> frozenset[Axis]:
    return within(read.tensor, read.indices).free


def _share_inside(a: Expr, depth: Axes) -> float | None:
    """Of the rows of a left operand that is padded by whole rows, those that are multiplied."""
    read = plain_read(a)
    if read is None or read.dtype is not a.dtype.computed or not is_padded(read):
        return None
    guards, _ = guarded(a, 0)
    if spans(all_of([*guards, within(read.tensor, read.indices)]), depth):
        return None
    share = math.prod(_share_true(guard) for guard in guards if _is_equation(guard))
    for index, length in zip(read.indices, read.tensor.shape, strict=True):
        form = Linear.of(index)
        axes = [term for term in form.terms if isinstance(term, Axis)]
        if len(axes) == len(form.terms) and size(axes) <= _MOST_COUNTED:
            steps = ([at * form.terms[axis] for at in range(size([axis]))] for axis in axes)
            places = (form.constant + sum(each) for each in itertools.product(*steps))
            share *= sum(0 <= at < hint(length) for at in places) / size(axes)
    return share


def _is_equation(guard: Expr) -> bool:
    return isinstance(guard, Apply) and guard.name == "eq" and guard.is_index


def _share_true(guard: Expr) -> float:
    """Where a dilation leaves phases without taps, their guard fails for all rows alike."""
    axes = [*guard.free]
    if size(axes) > _MOST_COUNTED // 16:
        return 1.0
    places = itertools.product(*(range(size([axis])) for axis in axes))
    values = (substitute(guard, dict(zip(axes, at, strict=True))) for at in places)
    return sum(value is not FALSE for value in values) / size(axes)


def stretch_of(b: Expr, cols: Axes) -> float | None:
    """The range of memory that a direct product reads for each column, if it can be direct."""
    if not isinstance(b, Read) or is_padded(b) or not is_fixed(cols[1:]):
        return None
    reach, offset = 1, b.tensor.offset(b.indices)
    for axis in reversed(cols):
        step = slope_hint(offset, axis)
        if step is None or step < reach or (axis is cols[-1] and step != 1):
            return None
        reach += step * (size([axis]) - 1)
    return reach / size(cols) if reach < _MOST_STRETCH * size(cols) else None


def _spread(a: Expr, depth: Axes) -> int:
    if not isinstance(a, Read) or a.dtype is not a.dtype.computed:
        return 0
    return cache_spread(int(walk_of(a, depth)[0]) * a.dtype.itemsize)


class OperandModel(CpuCostModel):
    def __init__(self, group: Group, device: Device) -> None:
        super().__init__(group, device)
        self._unit_costs: dict[object, UnitCosts] = {}

    def sides(self, group: Group, schedule: CpuSchedule) -> tuple[Expr, Expr, float]:
        """The operands, less the guards that end a loop, and the share of terms that is left."""
        rows, cols, depth = self.axes(schedule)
        found = oriented(group, rows)
        assert found is not None
        ends = loop_bounds(
            group, (each for each in group.reduced if each not in depth), rows + cols
        )
        holding, product = [each.guard for each in ends], found.products[0]
        return assume(product.a, holding), assume(product.b, holding), share_taken(ends)

    def costs(self, group: Group, schedule: CpuSchedule) -> UnitCosts:
        key = group, schedule.rows, schedule.cols, schedule.depth, schedule.direct
        if key not in self._unit_costs:
            rows, cols, depth = self.axes(schedule)
            a, b, taken = self.sides(group, schedule)
            largest = max((size_in_bytes(read.tensor) for read in find(Read, a)), default=0)
            right, result = self._packing(b, cols, depth), self._result(group, rows, cols)
            stretch = stretch_of(b, cols) if schedule.direct else None
            if stretch and isinstance(b, Read):
                right = self._reading(b, rows, depth)
                result += self.access_cycles(b, cols, rows) / self.width
            inside = _share_inside(a, depth) if schedule.instruction == "fma" else None
            is_apart = any(walk_of(read, rows)[0] > _NEAR_ROWS for read in find(Read, a))
            restart = 3.0 + 30 * (largest > 2 * self.device.cache_bytes and is_apart and not inside)
            self._unit_costs[key] = UnitCosts(
                left=self._left(a, rows, depth, is_listed=bool(inside)),
                inside=inside or 1,
                is_far=self._is_far_by_rows(b, cols, depth),
                is_paged=isinstance(b, Read) and walk_of(b, depth)[0] * b.dtype.itemsize >= 2048,
                right=right,
                result=result,
                restart=restart + _LISTING_CYCLES * bool(inside),
                taken=taken,
                stretch=stretch or 1,
                spread=_spread(plain_read(a) or a if inside else a, depth),
            )
        return self._unit_costs[key]

    def _left(self, a: Expr, rows: Axes, depth: Axes, is_listed: bool) -> float:
        """The micro-kernel reads a plain operand where it lies, and any other from a copy."""
        read = plain_read(a)
        is_plain = is_listed or (read is not None and read is a and not is_padded(read))
        if read is None or not is_plain or read.dtype is not read.dtype.computed:
            return min(self._copy(a, depth, rows), self._copy(a, rows, depth))
        (step, length), across = walk_of(read, depth), walk_of(read, rows)[0]
        if is_listed and step != 1:  # a strip's rows then lie in several lines for each term
            return 0.4
        reading = 0.05 if step == 1 else 0.1 * max(across, 1) if across <= 2 else 2
        reading += 0.4 * (length < 8 and 1 < across < self.width)  # its lines are mostly unused
        return reading + 0.6 / min(length, 64) + 2 * self._is_far_by_rows(read, rows, depth)

    def _is_far_by_rows(self, side: Expr, dim: Axes, depth: Axes) -> bool:
        """Whether a matrix comes from beyond the cache, with each term in a run along `dim`."""
        read = plain_read(side)
        if read is None or size(read.free) > elements(read.tensor):
            return False
        is_far = weight(read) > 2 * self.device.cache_bytes
        return is_far and walk_of(read, dim)[0] == 1 and walk_of(read, depth)[0] > _NEAR_ROWS

    def _result(self, group: Group, rows: Axes, cols: Axes) -> float:
        values, result = [write.value for write in group.writes], accesses(group)[0]
        dims = (cols, rows)
        down, along = (self.access_cycles(result, *own, store=True) for own in ((rows, cols), dims))
        if 0 < walk_of(result, rows)[0] < walk_of(result, cols)[0] or down < self.width < along:
            dims = (rows, cols)
        out = self.access_cycles(result, *dims, store=True)
        if dims[0] is rows:
            pitch = walk_of(result, cols)[0] * result.dtype.itemsize
            is_aliased = pitch % 2048 == 0
            # A strip's lines then share a few sets of the nearest cache, and overflow them.
            out += 8 * (pitch % 1024 == 0 and size(cols) > 32)
            out += 5 * round_up(size(cols), self.width) / size(cols)
            out += (3 + 20 * is_aliased) * (weight(result) > self.device.cache_bytes)
        out += sum(self.access_cycles(r, *dims) for r in outer_reads(*values))
        out += operations(*values) / 2 + 1
        return out / self.width

    def _reading(self, b: Read, rows: Axes, depth: Axes) -> float:
        """For each element of a direct operand. Without taps, every strip of rows waits for it."""
        is_far = size_in_bytes(b.tensor) > self.device.cache_bytes
        has_taps = min(stride(b, axis) for axis in depth) < self.width
        waiting = 0 if has_taps else size(rows) / 6
        return (6 * is_far * has_taps * elements(b.tensor) / size(b.free) + waiting) / self.width

    def _packing(self, side: Expr, cols: Axes, depth: Axes) -> float:
        """For each element of the right operand. Short runs are copied piece by piece."""
        reads = find(Read, side)
        walks = [walk_of(read, cols) for read in reads]
        length = min((length for _, length in walks), default=math.inf)
        is_cut = SHORTEST_RUN <= length < LONGEST_CUT_RUN and is_fixed(cols[1:])
        if not is_cut or not all(0 < step <= 4 for step, _ in walks):
            return self._copy(side, cols, depth)
        each: float = sum(2 * step for step, _ in walks) + 5 * sum(map(is_padded, reads))
        far = 2 * any(weight(read) > self.device.cache_bytes for read in reads)
        each += 1 + (operations(side) - len(reads)) / 2
        return (self.pieces(length) * each + far + 1) / self.width

    def _copy(self, side: Expr, dim: Axes, across: Axes) -> float:
        """For each element of an operand that is packed in vectors along `dim`."""
        reads = find(Read, side)
        masking = 1 if len(dim) == 1 and size(dim) >= 8 * self.width else 11
        loads = sum(self.access_cycles(r, dim, across) + masking * is_padded(r) for r in reads)
        far = 2 * any(weight(read) > self.device.cache_bytes for read in reads)
        # Each run along the dim starts with divisions, if the other dim is flattened.
        loads += 2 * any(walk_of(read, across)[1] < size(across) for read in reads)
        return (loads + far + 3.5 + (operations(side) - len(reads)) / 2) / self.width
