"""The matrix products of a chunked kernel, in the precision that its program asks for."""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.devices.device import Device
from einsmith.devices.instructions import Instruction, instructions_for
from einsmith.ir.build import apply, cast
from einsmith.ir.dtypes import FLOAT32, DType
from einsmith.ir.expr import Apply, Const, Expr, Read
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.scalars import narrowed
from einsmith.lower.split_floats import PAIRS, PART, PARTS
from einsmith.lower.tile import Assign, Dot, Tile, TileDim
from einsmith.plan.group import Group

Operand = tuple[Expr, ...]
"""Parts that sum to it, the largest first."""

_PARTS_OF = {DType.BFLOAT16: 1, DType.FLOAT16: 2}


def instructions(group: Group, device: Device) -> list[tuple[Instruction, DType]]:
    """Those that are precise enough, the best first, each with its operand type."""
    form, found = group.chunked, list[tuple[Instruction, DType]]()
    assert form is not None
    for each in instructions_for(device):
        is_allowed = (group.tf32 or not each.is_tf32) and (each.is_split or not each.is_on_request)
        if form.narrow and form.narrow in each.operands:
            found.append((each, form.narrow))
        elif form.dtype in each.operands and is_allowed:
            found.append((each, PART if each.is_split else form.dtype))

    def rank(choice: tuple[Instruction, DType]) -> tuple[bool, bool, int]:
        return not choice[0].is_matrix_unit, choice[0].is_split, choice[1].bits

    return sorted(found, key=rank)


def part_count(group: Group, instruction: Instruction, side: Expr | None = None) -> int:
    """The parts of an operand. Two hold 17 bits, which a 16-bit result cannot tell from 24."""
    if not instruction.is_split:
        return 1
    most = 2 if all(write.tensor.dtype.is_narrow_float for write in group.writes) else len(PARTS)
    return _PARTS_OF.get(_rounded_type(side), most) if side else most


def _rounded_type(side: Expr) -> DType:
    """The type whose digits it has. A 16-bit float that is computed has those of float32."""
    match side:
        case Read() | Apply("cast") if side.dtype.is_narrow_float:
            return side.dtype
        case Apply("cast", (inner,)) | Apply("select", (_, inner, Const(0))):
            return _rounded_type(inner)
    return side.dtype.computed


def part_pairs(left: int, right: int, most: int) -> list[tuple[int, int]]:
    """The parts that are multiplied, for operands of so many."""
    return [(a, b) for a, b in PAIRS if a < left and b < right and a + b < most]


@dataclass(frozen=True)
class ChunkProducts:
    builder: KernelBuilder
    instruction: Instruction
    dtype: DType

    def parts(self, side: Expr | None = None) -> int:
        return part_count(self.builder.group, self.instruction, side)

    def operand(self, value: Expr, side: Expr | None = None) -> Operand:
        """From a machine value, which may be that of the form's `side`."""
        if not self.instruction.is_split:
            return (narrowed(value, self.dtype),)
        found = []
        for _ in range(self.parts(side)):
            found.append(narrowed(value, PART))
            value = apply("sub", value, cast(found[-1], FLOAT32))
        return tuple(found)

    def add(self, total: Tile, a: Operand, b: Operand, k: TileDim, fresh: bool = False) -> None:
        """`a` has the first dim of `total`, or else `b` has."""
        builder, (rows, cols) = self.builder, total.dims
        if cols in a[0].free or rows in b[0].free:
            a, b = b, a
        # The matrix unit truncates, so a float32 total is kept outside it.
        is_apart = self.parts() == len(PARTS) and not fresh
        tile = builder.tile("step_sum", total.dims, total.dtype) if is_apart else total
        pairs = [(a[left], b[right]) for left, right in part_pairs(len(a), len(b), self.parts())]
        for at, pair in enumerate(pairs):
            sizes, declares = (rows.extent, cols.extent, k.extent), (fresh or is_apart) and not at
            builder.emit(Dot(tile, *pair, k, self.instruction.name, *sizes, declares))
        if is_apart:
            builder.emit(Assign(total, apply("add", total, tile)))
