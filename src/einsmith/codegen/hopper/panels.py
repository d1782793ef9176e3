"""How a tile lies in shared memory: as panels, each a box that TMA swizzles."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from einsmith.codegen.gpu.tma_tiles import TmaTile, ragged_box_for
from einsmith.codegen.source import Descriptor
from einsmith.errors import ProgramError
from einsmith.ir.expr import Expr, Size, as_expr
from einsmith.lower.span import digits
from einsmith.lower.tile import Load, TileDim, dims_of

WIDTHS = (128, 64, 32)
"""The bytes in a panel's row that the matrix unit can read."""
_MODES = {128: 1, 64: 2, 32: 3}


def unfit(reason: str) -> ProgramError:
    return ProgramError(f"the config does not fit Hopper's pipeline: {reason}")


def _sides(box: TmaTile) -> tuple[list[int], list[int]]:
    """The box's sides under its outer dim, and under its inner one."""
    block = list(box.descriptor.block)
    cut = max(at for at in range(len(block)) if math.prod(block[at:]) == box.dims[1].extent)
    return block[:cut], block[cut:]


def piece(box: TmaTile, rows: int, columns: int) -> Descriptor | None:
    """The descriptor for a part of the box, where such parts tile it."""
    block: list[int] = []
    for sides, left in zip(_sides(box), (rows, columns), strict=True):
        own: list[int] = []
        for side in reversed(sides):
            if max(side, left) % min(side, left):
                return None
            own.insert(0, min(side, left))
            left //= own[0]
        block += own
    return replace(box.descriptor, block=tuple(block))


def corner(box: TmaTile, row: Size, column: Size) -> list[Expr]:
    """Where the part at a place in the tile starts in the tensor, innermost dimension first."""
    outer, inner = _sides(box)
    places = [*digits(row, [*outer]), *digits(column, [*inner])]
    moves = zip(box.corner, places, box.descriptor.steps or [1] * len(places), strict=True)
    return [as_expr(start + place * step) for start, place, step in moves][::-1]


@dataclass(frozen=True)
class Operand:
    """A loaded tile. Its contiguous dim is cut into panels, which lie one after another."""

    box: TmaTile
    width: int
    """Bytes in a panel's row."""
    offset: int
    """Its place in a ring's slot."""
    sharers: int = 1
    """The blocks that need it. Each copies its share of the rows to all."""

    @staticmethod
    def of(load: Load, offset: int) -> Operand:
        is_zero_outside = load.other.value == 0
        box = ragged_box_for(load.tensor, load.indices, load.mask, dims_of(load), skips=True)
        run = box.descriptor.block[-1] * load.dtype.itemsize if box and is_zero_outside else 1
        width = next((width for width in WIDTHS if run % width == 0), None)
        if box is None or width is None:
            raise unfit(f"TMA cannot load {load.tensor.name} as boxes")
        return Operand(box, width, offset)

    @property
    def itemsize(self) -> int:
        return self.box.descriptor.tensor.dtype.itemsize

    @property
    def rows(self) -> int:
        return self.box.dims[0].extent

    @property
    def columns(self) -> int:
        """Elements in a panel's row."""
        return self.width // self.itemsize

    @property
    def panels(self) -> int:
        return self.box.dims[1].extent // self.columns

    @property
    def bytes(self) -> int:
        return self.panels * self.rows * self.width

    @property
    def descriptor(self) -> Descriptor | None:
        share = self.rows // self.sharers
        return None if share % 8 else piece(self.box, share, self.columns)

    def is_transposed(self, depth: TileDim) -> bool:
        """Whether it is contiguous along a product's rows or columns, and not its depth."""
        return self.box.dims[0] is depth

    def place(self, depth: TileDim, along: int, across: int) -> int:
        """The bytes from the slot's start to a term `along` the depth, of line `across`."""
        row, column = (along, across) if self.is_transposed(depth) else (across, along)
        panel, inside = divmod(column, self.columns)
        return self.offset + (panel * self.rows + row) * self.width + inside * self.itemsize

    @property
    def element_offset(self) -> Size:
        """The bytes from the slot's start to the element at the tile's dims, before swizzling."""
        row, column = self.box.dims
        line = column // self.columns * self.rows + row
        return self.offset + line * self.width + column % self.columns * self.itemsize

    def matrix_bits(self, depth: TileDim) -> int:
        """All of wgmma's matrix descriptor but the address."""
        to_next_panel = self.rows * self.width if self.is_transposed(depth) else 16
        return _MODES[self.width] << 62 | (8 * self.width >> 4) << 32 | (to_next_panel >> 4) << 16
