"""A thread's terms of a packed left operand, read from a slot of shared memory."""

from __future__ import annotations

from einsmith.codegen.hopper.fragments import Fragments
from einsmith.codegen.hopper.unpack import pack_terms
from einsmith.ir.expr import Expr, Tensor, as_expr
from einsmith.ir.linear import known_factor
from einsmith.ir.walk import find
from einsmith.lower.tile import Load


class SlotTerms:
    """Some terms of each of a thread's rows. It starts their reads of shared memory.

    `widths` has the tensors that stand for boxes in the slot, with the bytes in a panel's row.
    """

    def __init__(
        self, tiles: Fragments, terms: list[Expr], slot: str, widths: dict[Tensor, int]
    ) -> None:
        self.tiles, self.terms, out = tiles, terms, tiles.out
        self._words: dict[Load, tuple[str, int]] = {}
        name, reads = out.names.fresh("packed"), list[tuple[Load, int]]()
        loads = [load for load in find(Load, *terms) if load.tensor in widths]
        for load in (each for each in loads if each not in self._words):
            word, after = (
                f"{name}[r][{len(reads)}]",
                load.rebuilt((as_expr(load.offset + 1), load.mask)),
            )
            self._words[load] = word, 0
            is_pair = load.dtype.bits == 8 and known_factor(load.offset) % 2 == 0
            if is_pair := is_pair and after in loads:
                self._words[loads[loads.index(after)]] = word, 8
            reads.append((load, load.dtype.bits << is_pair))
        out.line(f"unsigned {name}[{2 * tiles.slabs}][{len(reads)}];")
        with tiles.each({tiles.rows}, tiles.rows):
            for at, (load, bits) in enumerate(reads):
                kind = {8: "unsigned char", 16: "unsigned short", 32: "unsigned"}[bits]
                offset = out.index(load.offset * load.dtype.itemsize)
                address = f"{slot} + es_swizzled<{widths[load.tensor]}>({offset})"
                out.line(f"{name}[r][{at}] = *(const {kind}*)({address});")

    def pack(self, target: str) -> None:
        """Fills `target[r]` with each row's terms, two to a word."""
        with self.tiles.each({self.tiles.rows}, *self.terms):
            pack_terms(self.tiles.out, self.terms, self._words, {}, f"{target}[r]")
