"""The scales of a product's short sums. A thread loads its few a step before it needs them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from einsmith.codegen.hopper.fragments import Fragments
from einsmith.codegen.simt.scalars import held_type
from einsmith.ir.expr import Axis, Expr, Size, as_expr
from einsmith.ir.walk import find, substitute
from einsmith.lower.tile import Dot, Load, Tile, TileDim, dims_of

_FEW_REGISTERS = 8


class BlockScales:
    """`widths` gives the columns of each product's short sums."""

    def __init__(self, tiles: Fragments, widths: Mapping[Dot, int]) -> None:
        self.tiles, self.out = tiles, tiles.out
        self._pieces = {
            (dot, first): substitute(dot.scale, {dot.tile.dims[1]: TileDim("piece", width) + first})
            for dot, width in widths.items()
            if dot.scale
            for first in range(0, dot.tile.dims[1].extent, width)
        }
        self._current: dict[Load, Tile] = {}

    @contextmanager
    def steps(self, axis: Axis, *ends: Size | str) -> Iterator[None]:
        """The loop over the steps, each of which starts the next one's loads."""
        out, tiles = self.out, self.tiles
        loads = [x for x in find(Load, *self._pieces.values()) if self._is_small(x)]
        if not loads:
            with out.counting(axis, *ends):
                yield
            return
        start, stop = (
            end if isinstance(end, str) else out.value(as_expr(end), held_type(axis))
            for end in ends
        )
        ahead = {load: self._declared(load, "next") for load in loads}
        self._load(ahead, axis, start, stop)
        with out.counting(axis, start, stop), tiles.scope():
            self._current = {load: self._declared(load, "now") for load in loads}
            for load in loads:
                self._assign(self._current[load], ahead[load])
            self._load(ahead, axis, f"({out.spellings[axis]} + 1)", stop)
            yield

    def fetch(self, dot: Dot, first: int) -> Expr | None:
        """The scale of the columns from `first` on, with any loads that it still needs started."""
        if not dot.scale:
            return None
        scale = substitute(self._pieces[dot, first], self._current)
        self.tiles.fetch(find(Load, scale))
        return scale

    def _is_small(self, load: Load) -> bool:
        return self.tiles.registers(load) <= _FEW_REGISTERS

    def _declared(self, load: Load, role: str) -> Tile:
        name = self.out.names.fresh(f"{load.tensor.name} {role}")
        values = Tile(name, tuple(dims_of(load)), load.dtype)
        self.tiles.declare(values)
        return values

    def _assign(self, values: Tile, source: Expr) -> None:
        with self.tiles.each(set(values.dims), values, source):
            self.out.assign(self.out.spellings[values], self.out.value(source))

    def _load(self, into: Mapping[Load, Tile], axis: Axis, step: str, stop: str) -> None:
        with self.out.block(f"if ({step} < {stop})"), self.out.spelling({axis: step}):
            for load, values in into.items():
                self._assign(values, load)
