"""Register-tiled matrix products: operands are staged in shared memory, and multiplied by FMAs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from einsmith.codegen.simt.layout import Layout, Lead, arrange, sorted_dims
from einsmith.codegen.simt.memory import Transfer, fetch
from einsmith.codegen.simt.runs import MemoryAccess
from einsmith.codegen.simt.threads import Threads
from einsmith.ir.build import apply, cast, const, minimum
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Axis, Expr, Size, as_expr
from einsmith.ir.walk import find, substitute
from einsmith.lower.tile import Assign, Dot, If, Load, Loop, Step, Tile, TileDim, operands, steps

_PADDING = 16
"""Padding after each row in shared memory, in bytes, against bank conflicts."""
_USUAL_DEPTH, _DEEPEST = 16, 32
_WRITTEN_STEPS = 4
"""The steps of k in each turn of the innermost loop, where loops are unrolled in the text."""


def panel_bytes(side: int, depth: int, itemsize: int) -> int:
    return depth * (side * itemsize + _PADDING)


@dataclass(frozen=True)
class _Panel:
    """An operand's tile in shared memory: k-major, in the type that it is multiplied in."""

    value: Expr
    side: TileDim
    k: TileDim

    @property
    def size(self) -> int:
        itemsize = self.value.dtype.itemsize
        return panel_bytes(self.side.extent, self.k.extent, itemsize) // itemsize

    @property
    def is_loaded(self) -> bool:
        """Whether it depends on no register tile, so that any thread can compute any element."""
        return not sorted_dims(*find(Tile, self.value))


def _pair(dot: Dot) -> tuple[_Panel, _Panel]:
    (rows, cols), dtype = dot.tile.dims, dot.tile.dtype
    return _Panel(cast(dot.a, dtype), rows, dot.k), _Panel(cast(dot.b, dtype), cols, dot.k)


def _panels(dots: Sequence[Dot]) -> list[_Panel]:
    return list(dict.fromkeys(panel for dot in dots for panel in _pair(dot)))


def _bytes(dots: Sequence[Dot]) -> int:
    return sum(panel.size * panel.value.dtype.itemsize for panel in _panels(dots))


def pipelined(loop: Loop, room: int) -> list[Dot]:
    """The products of a loop that can be double-buffered within `room` bytes, or else none."""
    dots = [step for step in loop.body if isinstance(step, Dot) and not step.fresh]
    is_plain = len(dots) == len(loop.body) and loop.step == 1
    is_plain = is_plain and not find(Tile, *(side for dot in dots for side in (dot.a, dot.b)))
    return dots if is_plain and 2 * _bytes(dots) <= room else []


def room_for(body: tuple[Step, ...], spare: int) -> int:
    """The shared memory for each operand type, since each type has a buffer of its own."""
    return spare // max(len({s.tile.dtype for s in steps(body) if isinstance(s, Dot)}), 1)


def bytes_taken(body: tuple[Step, ...], room: int) -> int:
    """The shared memory of all the products. They reuse one buffer for each type."""
    most: Counter[DType] = Counter()
    for step in steps(body):
        is_loop = isinstance(step, Loop)
        dots = pipelined(step, room) if isinstance(step, Loop) else [step]
        sizes: Counter[DType] = Counter()
        for panel in _panels([dot for dot in dots if isinstance(dot, Dot)]):
            sizes[panel.value.dtype] += panel.size * panel.value.dtype.itemsize * (1 + is_loop)
        most |= sizes
    return most.total()


def in_slices(body: tuple[Step, ...], room: int) -> tuple[Step, ...]:
    """`body` with each deep product as a loop over slices of k that fit `room` bytes.

    An operand that was loaded once into registers is loaded where it is used instead.
    """
    every = list(steps(body))
    sides = {side for step in every if isinstance(step, Dot) for side in (step.a, step.b)}
    assigned = [step for step in every if isinstance(step, Assign)]
    counts = Counter(step.tile for step in assigned)
    read = set(find(Tile, *(e for s in every if not isinstance(s, Dot) for e in operands(s))))
    held = {
        step.tile: step.value
        for step in assigned
        if step.tile in sides - read and counts[step.tile] == 1 and not find(Tile, step.value)
    }

    def sliced(own: tuple[Step, ...]) -> Iterator[Step]:
        for step in own:
            if isinstance(step, Loop) and (dots := pipelined(step, room)):
                is_shallow = all(dot.k.extent <= _DEEPEST for dot in dots)
                yield step if is_shallow else replace(step, body=tuple(sliced(step.body)))
            elif isinstance(step, Loop | If):
                yield replace(step, body=tuple(sliced(step.body)))
            elif isinstance(step, Dot):
                a, b = (substitute(side, held) for side in (step.a, step.b))
                yield from _slices(replace(step, a=a, b=b), room)
            elif not (isinstance(step, Assign) and step.tile in held):
                yield step

    return tuple(sliced(body))


def _slices(dot: Dot, room: int) -> Iterator[Step]:
    if dot.fresh:
        yield Assign(dot.tile, const(0, dot.tile.dtype))
    dot, whole = replace(dot, fresh=False), dot.k.extent
    depth = min(whole, _USUAL_DEPTH)
    if find(Tile, dot.a, dot.b) or (depth == whole and _bytes([dot]) <= room):
        yield dot
        return
    while depth > 2 and 2 * _bytes([dot]) * depth // whole > room:
        depth //= 2
    dim, turn = TileDim(f"{dot.k.name} slice", depth), Axis(f"{dot.k.name} turn", whole // depth)
    a, b = (substitute(side, {dot.k: turn * depth + dim}) for side in (dot.a, dot.b))
    yield Loop(turn, 0, turn.extent, (replace(dot, a=a, b=b, k=dim),))


class FmaProducts:
    """Prints `dots`, with `copies` buffers in shared memory for each operand."""

    def __init__(self, out: Threads, dots: Sequence[Dot], home: Layout, copies: int = 1) -> None:
        self.out, self.dots, self.home = out, dots, home
        self._starts: dict[_Panel, int] = {}
        self._sizes: Counter[DType] = Counter()
        for panel in _panels(dots):
            self._starts[panel] = self._sizes[panel.value.dtype]
            self._sizes[panel.value.dtype] += panel.size
        self._buffers = {
            dtype: out.scratch("panels", dtype, size * copies, is_panel=True)
            for dtype, size in self._sizes.items()
        }
        self._layouts = {panel: self._layout(panel) for panel in self._starts}

    def _layout(self, panel: _Panel) -> Layout:
        if not panel.is_loaded:
            return self.home
        accesses = [MemoryAccess.of(load) for load in find(Load, panel.value)]
        dialect = self.out.dialect
        arranged = partial(arrange, (panel.k, panel.side), accesses, run_bytes=dialect.run_bytes)
        if not (run := dialect.panel_run_bytes // panel.value.dtype.itemsize):
            return arranged(self.out.count)
        # Its loads are single, so its runs can suit the stores to the panel. A small panel leaves
        # some threads idle, since one narrow store would make all the reads narrow.
        threads = min(self.out.count, max(panel.k.extent * panel.side.extent // run, 1))
        layout = arranged(threads)
        layout = arranged(threads, lead=Lead(run)) if layout[panel.side].stride == 1 else layout
        side = layout[panel.side]
        return layout | {panel.side: replace(side, run=math.gcd(run, side.count))}

    def _place(self, panel: _Panel, copy: Size, k: Size, layout: Layout) -> Transfer:
        dtype = panel.value.dtype
        row = copy * self._sizes[dtype] + self._starts[panel] + k * (panel.size // panel.k.extent)
        access = MemoryAccess(as_expr(row + panel.side), dtype.itemsize, _PADDING)
        return Transfer(self.out, self._buffers[dtype], access, layout)

    def _fetch(self, values: dict[Axis, Size]) -> dict[_Panel, Expr]:
        found = {panel: substitute(panel.value, values) for panel in self._starts}
        for panel, value in found.items():
            fetch(self.out, self._layouts[panel], value)
        return found

    def _share(self, values: dict[_Panel, Expr], copy: Size) -> None:
        for panel, value in values.items():
            place = self._place(panel, copy, panel.k, self._layouts[panel])
            place.write(value, (panel.k, panel.side))
        self.out.line(self.out.dialect.barrier)

    def _multiply(self, copy: Size) -> None:
        out, home = self.out, self.home
        for k in dict.fromkeys(dot.k for dot in self.dots):
            dots = [dot for dot in self.dots if dot.k is k]
            totals = [out.variable_for(dot.tile, home) for dot in dots]
            with out.unrolled(k.extent, _WRITTEN_STEPS) as step:
                parts = {
                    panel: self._place(panel, copy, step, home).read(
                        f"{panel.side.name} part", const(0, panel.value.dtype)
                    )
                    for panel in _panels(dots)
                }
                for dot, total in zip(dots, totals, strict=True):
                    with out.over(dot.tile.dims, home) as at:
                        a, b = (parts[panel][at] for panel in _pair(dot))
                        out.set(total[at], _plus_term(total[at], a, b, dot.power))

    def once(self) -> None:
        self._share(self._fetch({}), 0)
        self._multiply(0)
        self.out.line(self.out.dialect.barrier)

    def looped(self, loop: Loop) -> None:
        """A double-buffered main loop. Each iteration prefetches the next operands into registers,
        multiplies, and then stores them, so one barrier is enough. The last reloads its own."""
        out, axis = self.out, loop.axis
        first, ahead = (Axis(f"{axis.name} {word}", axis.extent) for word in ("first", "next"))
        with out.when(apply("lt", loop.start, loop.stop), always=True):
            start = loop.start if isinstance(loop.start, int) else out.bind(first, loop.start)
            self._share(self._fetch({axis: start}), start % 2)
            with out.looping(axis, loop.start, loop.stop):
                values = self._fetch({axis: out.bind(ahead, minimum(axis + 1, loop.stop - 1))})
                self._multiply(axis % 2)
                self._share(values, 1 - axis % 2)


def _plus_term(total: Expr, a: Expr, b: Expr, power: int) -> Expr:
    if power:
        a = b = apply("sub", a, b)
    if power == 1:
        return apply("add", total, apply("abs", a))
    if total.dtype.is_float:
        return apply("fma", a, b, total)
    return apply("add", total, apply("mul", a, b))
