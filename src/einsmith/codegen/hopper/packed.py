"""A left operand that is computed from packed weights: TMA copies the words as they are.

(q[N, K // 2] >> K % 2 * 4 & 15) * scale[N, K // 128]   ->   a box of q, 32 terms at a time
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from einsmith.codegen.access import is_aligned, main_read, weight
from einsmith.codegen.hopper.panels import Operand, unfit
from einsmith.errors import ProgramError
from einsmith.ir.build import TRUE, all_of, conjuncts, const, select
from einsmith.ir.expr import Axis, Expr, Read, Size, Tensor, as_expr
from einsmith.ir.linear import Linear, bounds
from einsmith.ir.walk import find, hint, substitute
from einsmith.lower.scalars import within
from einsmith.lower.span import digits
from einsmith.lower.tile import Dot, Load, TileDim, dims_of
from einsmith.plan.group import points

CHUNK = 32
"""The terms of a row that four threads unpack between two waits for the matrix unit."""
QUAD = Axis("quad", 4)
"""Which of those four a thread is."""
_LEAST_BYTES = 0.25
_MOST_LOADS = 8
"""Of a row's values outside the boxes, in one step."""


def packed_bytes(side: Expr) -> float:
    """What each element of a product's side takes in memory, if that is a byte or less; else 0."""
    read = main_read(side)
    if read is None or not all(i.is_index for each in find(Read, side) for i in each.indices):
        return 0
    size = weight(read) / points(side.free)
    return size if _LEAST_BYTES <= size <= 1 and is_aligned(read.tensor) else 0


def scale_loads(side: Expr) -> float:
    """How many other values it reads for each element, such as the scales of groups."""
    others = (read for read in find(Read, side) if read is not main_read(side))
    return sum(points(read.free) for read in others) / points(side.free)


@dataclass(frozen=True)
class Footprint:
    """The box of a tensor that a tile's load reads from, as lines of words."""

    box: Load
    places: dict[Expr, Size]
    """The line and the word that the load reads, at each point of its tile."""

    @staticmethod
    def of(load: Load) -> Footprint | None:
        tensor, forms = load.tensor, [Linear.of(index) for index in load.indices]
        moves = [Linear({t: n for t, n in form.terms.items() if dims_of(t)}) for form in forms]
        ends = [bounds(move.expr()) for move in moves]
        live = [at for at, (_, high) in enumerate(ends) if high > 0]
        if len(live) < 2 or any(low < 0 for low, _ in ends):
            return None
        outer, *inner = sorted(live, key=lambda at: -hint(tensor.strides[at]))
        sides = [ends[at][1] + 1 for at in inner]
        line, word = TileDim("line", ends[outer][1] + 1), TileDim("word", math.prod(sides))
        steps = dict(zip((outer, *inner), (line, *digits(word, [*sides])), strict=True))
        corner = ((form - move).expr() for form, move in zip(forms, moves, strict=True))
        indices = tuple(as_expr(start + steps.get(at, 0)) for at, start in enumerate(corner))
        flat: Size = 0
        for at, side in zip(inner, sides, strict=True):
            flat = flat * side + moves[at].expr()
        box = Load(tensor, indices, within(tensor, indices), const(0, tensor.dtype))
        try:
            is_copied = Operand.of(box, 0).descriptor is not None
        except ProgramError:
            return None
        return Footprint(box, {line: moves[outer].expr(), word: flat}) if is_copied else None


@dataclass(frozen=True)
class PackedOperand:
    dot: Dot
    footprints: dict[Load, Footprint]

    @staticmethod
    def of(dot: Dot) -> PackedOperand:
        loads = find(Load, dot.a)
        is_plain = all(x.offset.is_index and x.mask.is_index and x.dtype.bits <= 32 for x in loads)
        if dot.a.dtype.bits != 16 or dot.k.extent % CHUNK or dot.scale or not is_plain:
            raise unfit(f"it unpacks 16-bit operands from boxes, {CHUNK} terms at a time")
        found = {load: Footprint.of(load) for load in loads if len(dims_of(load)) == 2}
        packed = PackedOperand(dot, {load: each for load, each in found.items() if each})
        if not packed.footprints or len(packed.others()) > _MOST_LOADS:
            raise unfit("TMA cannot load a computed operand's words as boxes")
        return packed

    def others(self) -> list[Load]:
        """What a thread's terms read outside the boxes."""
        loads = [load for load in find(Load, self.dot.a) if load not in self.footprints]
        chunks = range(0, self.dot.k.extent, CHUNK)
        return find(Load, *(t for load in loads for at in chunks for t in self.terms(load, at)))

    def terms(self, value: Expr, start: int) -> list[Expr]:
        """`value` at a thread's terms of one chunk: a pair in every eight."""
        places = (start + eight + at for eight in range(0, CHUNK, 8) for at in (0, 1))
        return [substitute(value, {self.dot.k: QUAD * 2 + place}) for place in places]

    def from_slot(self, operands: dict[Expr, Operand]) -> tuple[Expr, dict[Tensor, int]]:
        """The operand as it reads TMA's copies, and the width of each copy's panels.

        A copy is a flat tensor that starts where the slot does, and is not yet swizzled.
        """
        copies: dict[Expr, Size] = {}
        widths: dict[Tensor, int] = {}
        for load, footprint in self.footprints.items():
            operand, dtype = operands[footprint.box], load.dtype
            end = (operand.offset + operand.bytes) // dtype.itemsize
            tensor = Tensor.dense(f"copy at {operand.offset}", dtype, (end,))
            place = substitute(as_expr(operand.element_offset // dtype.itemsize), footprint.places)
            copy, widths[tensor] = Load(tensor, (place,), TRUE, const(0, dtype)), operand.width
            # Outside the tensor TMA has written zeros.
            inside = conjuncts(within(load.tensor, load.indices)) if load.other.value == 0 else []
            rest = all_of(part for part in conjuncts(load.mask) if part not in inside)
            copies[load] = select(rest, copy, load.other)
        return substitute(self.dot.a, copies), widths
