"""The few values that a thread reads in each step, such as scales. It loads them a step early."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from einsmith.codegen.hopper.fragments import Fragments
from einsmith.codegen.simt.scalars import held_type
from einsmith.ir.expr import Axis, Expr, Size, as_expr
from einsmith.ir.walk import find, substitute
from einsmith.lower.tile import Load, Tile, dims_of

_FEW_REGISTERS = 8


class StepLoads:
    """For those loads of `values` that take few registers."""

    def __init__(self, tiles: Fragments, values: Iterable[Expr]) -> None:
        self.tiles, self.out = tiles, tiles.out
        self._loads = [x for x in find(Load, *values) if tiles.registers(x) <= _FEW_REGISTERS]
        self._current: dict[Load, Tile] = {}

    @contextmanager
    def steps(self, axis: Axis, *ends: Size | str) -> Iterator[None]:
        """The loop over the steps, each of which starts the next one's loads."""
        out = self.out
        if not self._loads:
            with out.counting(axis, *ends):
                yield
            return
        start, stop = (
            end if isinstance(end, str) else out.value(as_expr(end), held_type(axis))
            for end in ends
        )
        ahead = {load: self._declared(load, "next") for load in self._loads}
        self._load(ahead, axis, start, stop)
        with out.counting(axis, start, stop), self.tiles.scope():
            self._current = {load: self._declared(load, "now") for load in ahead}
            for load, values in ahead.items():
                self._assign(self._current[load], values)
            self._load(ahead, axis, f"({out.spellings[axis]} + 1)", stop)
            yield

    def loaded(self, value: Expr) -> Expr:
        """`value`, with the registers of this step in place of those loads."""
        return substitute(value, self._current)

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
