"""The parts of a skinny kernel, and where each lies in shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from einsmith.codegen.hopper.skinny.schedule import SkinnySchedule
from einsmith.errors import ProgramError
from einsmith.ir.build import TRUE
from einsmith.ir.expr import Expr, Tensor
from einsmith.lower import tile
from einsmith.lower.tile import Assign, Bind, Dot, If, Kernel, Loop, Step, Store
from einsmith.plan.cost import size_in_bytes

MOST_RUN = 64
"""The terms that one thread takes in a step."""
MOST_POINTS = 4096
"""Of the part of a tile whose sums one warp holds."""
USUAL_REGISTERS = 128
"""With so many for each thread, 16 warps fill a multiprocessor."""
OTHER_REGISTERS = 20
"""Those that a thread needs beside its operands and its sums."""
_MOST_STAGES = 8


@dataclass(frozen=True)
class SkinnyProduct:
    """The steps of a contraction, by what they do. Its blocks are those where `condition` holds."""

    condition: Expr
    binds: list[Bind]
    loop: Loop | None
    dots: list[Dot]
    stores: list[Store]
    epilogues: list[If]

    @staticmethod
    def of(body: tuple[Step, ...], condition: Expr = TRUE) -> SkinnyProduct:
        epilogues = [step for step in body if isinstance(step, If)]
        steps = list(tile.steps(tuple(step for step in body if not isinstance(step, If))))
        dots = [step for step in steps if isinstance(step, Dot)]
        loops = [step for step in steps if isinstance(step, Loop)]
        stores = [step for step in steps if isinstance(step, Store)]
        is_plain = all(isinstance(step, Bind | Assign | Dot | Loop | Store) for step in steps)
        is_plain &= len(loops) < 2 and not any(each.combine or each.shared for each in stores)
        is_plain &= sum(isinstance(step, Assign) for step in steps) == len(dots)
        types = {side.dtype for dot in dots for side in (dot.a, dot.b)}
        if not is_plain or [dtype.bits for dtype in types] != [16]:
            raise ProgramError("the skinny emitter takes 16-bit products with plain stores")
        binds = [step for step in steps if isinstance(step, Bind)]
        return SkinnyProduct(condition, binds, next(iter(loops), None), dots, stores, epilogues)

    @property
    def columns(self) -> int:
        """Those of the tile that may be used."""
        used = self.dots[0].cols
        return used if isinstance(used, int) else self.dots[0].tile.dims[1].extent


class SkinnyParts:
    """A plain kernel has one product, and no phases. See `lower/bundles.py` for the others."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.schedule = kernel, SkinnySchedule.of(kernel.schedule)
        s = self.schedule
        is_small = s.run <= MOST_RUN and 16 * s.slabs * s.n <= MOST_POINTS
        if s.skeleton != "contract" or s.resident or s.unroll > 1 or s.stages > _MOST_STAGES:
            raise ProgramError("the skinny emitter takes products, with a block for each tile")
        if not is_small:
            raise ProgramError(
                f"the skinny emitter takes small tiles, 16 to {4 * MOST_RUN} terms deep a warp"
            )
        self.prologues: list[If] = []
        self.checks: list[If] = []
        self.products = [] if s.bundled else [SkinnyProduct.of(kernel.body)]
        for phase in (step for step in kernel.body if s.bundled and isinstance(step, If)):
            if any(isinstance(step, Dot) for step in tile.steps(phase.body)):
                self.products.append(SkinnyProduct.of(phase.body, phase.condition))
            else:
                (self.checks if self.products else self.prologues).append(phase)

    def sum_floats(self, product: SkinnyProduct) -> int:
        """One warp's or one block's sums. Columns are padded, against bank conflicts."""
        return len(product.dots) * product.columns * (self.schedule.m + 4)

    @cached_property
    def offsets(self) -> dict[Tensor | None, int]:
        """Of each local tensor, and under None of the sums: the warps', then the cluster's."""
        found: dict[Tensor | None, int] = {}
        offset = 0
        for tensor in self.kernel.local:
            found[tensor] = offset
            offset += -(-size_in_bytes(tensor) // 16) * 16
        return found | {None: offset}

    @property
    def shared_bytes(self) -> int:
        s = self.schedule
        copies = s.depth_warps + s.cluster * (s.cluster > 1)
        return self.offsets[None] + 4 * copies * max(map(self.sum_floats, self.products))
