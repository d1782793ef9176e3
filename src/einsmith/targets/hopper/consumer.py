"""What the warp groups that multiply do with one tile."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import groupby, product, takewhile

from einsmith.ir.expr import Expr, as_expr
from einsmith.ir.linear import bounds
from einsmith.ir.walk import find
from einsmith.lower import tile
from einsmith.lower.tile import Assign, Bind, Dot, Lane, Load, Reduce, Store, Tile
from einsmith.targets.hopper.budget import OTHER_REGISTERS, SLAB, float8_piece
from einsmith.targets.hopper.fragments import Fragments
from einsmith.targets.hopper.instructions import DEPTH_BYTES, Copy, Wgmma
from einsmith.targets.hopper.panels import Operand
from einsmith.targets.hopper.pipeline import Hold, Multiply, Part, Pipeline, Repeat, Ring
from einsmith.targets.hopper.stores import store
from einsmith.targets.hopper.turns import join_shares
from einsmith.targets.hopper.writer import Writer
from einsmith.targets.simt.scalars import held_type

_FLOAT8_RUN = 128
"""Terms that the matrix unit may sum in its own short precision, as in cuBLAS's default."""
_EPILOGUE_REGISTERS = 16


class Consumer:
    def __init__(
        self, pipeline: Pipeline, out: Writer, call: Callable[[Copy | Wgmma], str], registers: int
    ) -> None:
        self.pipeline, self.out, self.call = pipeline, out, call
        self.tiles = Fragments(out, pipeline.rows, pipeline.slabs)
        self._registers = registers
        self._addresses: dict[Ring, str] = {}
        self._takes_turns = pipeline.schedule.alternate and pipeline.consumers > 1

    def ring(self, ring: Ring) -> str:
        return self.out.names.of(ring, f"{ring.name}_ring")

    def tile(self) -> None:
        pipeline, body = self.pipeline, self.pipeline.body
        working = [at for at, part in enumerate(body) if isinstance(part, Multiply | Repeat)]
        opening, end = len(list(takewhile(lambda p: isinstance(p, Bind), body))), working[-1] + 1
        self._parts(body[:opening])
        self._fetch_early(body[end:])
        self._parts(body[opening:end])
        if pipeline.schedule.stream:
            totals = dict.fromkeys(self.tiles.name(dot.tile) for dot in pipeline.dots)
            join_shares(pipeline, self.out, [*totals])
        for fetch in pipeline.held.values():
            self._release(fetch.ring)
        self._parts(body[end:])

    def _fetch_early(self, epilogue: tuple[Part, ...]) -> None:
        """The epilogue's small loads wait in spare registers while the products run."""
        if self.pipeline.is_chain:
            return
        dots = {dot.tile: dot for dot in self.pipeline.dots}.values()
        spare = self._registers - OTHER_REGISTERS - _EPILOGUE_REGISTERS
        spare -= sum(self.pipeline.slabs * dot.tile.lanes[1].extent // 2 for dot in dots)
        spare -= max(self._piece(dot) // 2 * _is_float8(dot) for dot in dots)
        values = [part.value for part in epilogue if isinstance(part, Store)]
        for load in sorted(find(Load, *values), key=self.tiles.registers):
            spare -= self.tiles.registers(load)
            if spare >= 0 and load.tensor not in self.pipeline.kernel.written:
                self.tiles.fetch([load])

    def _parts(self, parts: tuple[Part, ...]) -> None:
        for overlaps, run in groupby(parts, key=self._overlapped_rings):
            if overlaps:
                self._overlapped([part for part in run if isinstance(part, Repeat)])
            else:
                for part in run:
                    self._part(part)

    def _part(self, part: Part) -> None:
        match part:
            case Bind():
                self.out.bind(part)
            case Assign():
                self.tiles.assign(part)
            case Reduce():
                self.tiles.reduce(part)
            case Store():
                store(part, self.pipeline, self.tiles, self.call)
            case Hold(fetch=fetch):
                self._take(fetch.ring)
            case Multiply():
                with self._turn():
                    self._multiply(part)
                self._finish(part)
            case Repeat(body=(Multiply() as only,)) if not self._is_computed(only):
                self._products_alone(part, only)
            case Repeat(loop, body):
                with self.out.counting(loop.axis, loop.start, loop.stop), self.tiles.scope():
                    self._parts(body)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Holds the matrix unit, so that the others' vector work runs under these products."""
        pipeline = self.pipeline
        who, count = ("group", pipeline.groups) if pipeline.is_chain else ("team", pipeline.teams)
        threads = 256 * (1 if pipeline.is_chain else pipeline.groups)
        if self._takes_turns:
            self.out.line(f"es_await_turn({who}, {threads});")
        yield
        if self._takes_turns:
            self.out.line(f"es_give_turn(({who} + 1) % {count}, {threads});")

    def _take(self, ring: Ring) -> None:
        name = self._addresses[ring] = self.out.names.fresh(f"{ring.name}_at")
        self.out.line(f"const unsigned {name} = {self.ring(ring)}.take();")

    def _release_call(self, ring: Ring) -> str:
        return "es_release_both" if ring.is_shared else "es_release"

    def _release(self, ring: Ring) -> None:
        name = self.ring(ring)
        self.out.line(f"{self._release_call(ring)}({name}.empty());", f"{name}.advance();")

    def _pin(self, step: Multiply) -> None:
        for total in dict.fromkeys(dot.tile for dot in step.dots):
            self.out.line(f"es_pin({self.tiles.name(total)});")

    def _is_computed(self, step: Multiply) -> list[Dot]:
        return [dot for dot in step.dots if self.pipeline.operand(dot.a, step.fetch) is None]

    def _packed(self, dot: Dot) -> str:
        return self.out.names.of(("packed", dot.tile), f"{dot.tile.name}_operand")

    def _declare_operands(self, step: Multiply) -> None:
        for dot in self._is_computed(step):
            shape = f"[{2 * self.pipeline.slabs}][{dot.k.extent // 8}]"
            self.out.line(f"unsigned {self._packed(dot)}{shape};")

    def _pack(self, step: Multiply) -> None:
        for dot in self._is_computed(step):
            self.tiles.pack(dot.a, self._packed(dot))

    def _multiply(self, step: Multiply) -> None:
        self._declare_operands(step)
        self._pack(step)
        self._start(step)

    def _start(self, step: Multiply) -> None:
        """Starts the products, as one group to wait for."""
        for dot in step.dots:
            self.tiles.declare(dot.tile)
        self._take(step.fetch.ring)
        if any(map(_is_float8, step.dots)):
            for dot in step.dots:
                with self.out.block():
                    self._promoted(step, dot)
            return
        for dot in step.dots:
            if not dot.fresh:
                self.out.line(f"es_pin({self.tiles.name(dot.tile)});")
        self.out.line("es_begin_products();")
        for dot in step.dots:
            for along in range(0, dot.k.extent, DEPTH_BYTES // dot.a.dtype.itemsize):
                for slab in range(self.pipeline.slabs):
                    rows = [f"{self.tiles.name(dot.tile)}[{2 * slab + at}]" for at in (0, 1)]
                    start = "fresh" if dot.fresh and not along else "add"
                    self._wgmma(step, dot, rows, slab, 0, along, start)
        self.out.line("es_commit_products();")

    def _finish(self, step: Multiply, running: int = 0) -> None:
        self.out.line(f"es_await_products<{running}>();")
        self._pin(step)
        for dot in self._is_computed(step):
            self.out.line(f"es_pin({self._packed(dot)});")
        self._release(step.fetch.ring)

    def _piece(self, dot: Dot) -> int:
        """The columns of one wgmma."""
        columns = dot.tile.lanes[1].extent
        return float8_piece(columns) if _is_float8(dot) else columns

    def _wgmma(
        self,
        step: Multiply,
        dot: Dot,
        rows: list[str],
        slab: int,
        first: int,
        along: int,
        start: str,
    ) -> None:
        a, b = self.pipeline.operand(dot.a, step.fetch), step.fetch.operands[dot.b]
        if a is None:
            words = ((2 * slab + r, along // 8 + pair) for pair in (0, 1) for r in (0, 1))
            left = ", ".join(f"{self._packed(dot)}[{r}][{pair}]" for r, pair in words)
        else:
            ring = self.pipeline.held.get(dot.a, step.fetch).ring
            left = self._address(ring, a, dot.k, along, slab * SLAB)
            if self.pipeline.groups > 1:
                apart = a.place(dot.k, 0, self.pipeline.slabs * SLAB) - a.offset
                left += f" + group * {apart >> 4}"
        instruction = Wgmma(
            dot.a.dtype,
            self._piece(dot),
            None if a is None else a.matrix_bits(dot.k),
            b.matrix_bits(dot.k),
            (a is not None and a.is_turned(dot.k), b.is_turned(dot.k)),
            start,
        )
        right = self._address(step.fetch.ring, b, dot.k, along, first)
        self.out.line(f"{self.call(instruction)}({', '.join(rows)}, {left}, {right});")

    def _address(self, ring: Ring, operand: Operand, depth: Lane, along: int, across: int) -> str:
        return f"{self._addresses[ring]} + {operand.place(depth, along, across) >> 4}"

    def _promoted(self, step: Multiply, dot: Dot) -> None:
        """Short sums on the matrix unit, each added to its total in float32."""
        out, total = self.out, self.tiles.name(dot.tile)
        piece, depth, start = self._piece(dot), dot.k.extent, "fresh"
        out.line(f"float parts[2][{piece // 4}];")
        for slab, first, run in product(
            range(self.pipeline.slabs),
            range(0, dot.tile.lanes[1].extent, piece),
            range(0, depth, _FLOAT8_RUN),
        ):
            out.line("es_begin_products();")
            for along in range(run, min(run + _FLOAT8_RUN, depth), DEPTH_BYTES):
                self._wgmma(step, dot, ["parts[0]", "parts[1]"], slab, first, along, start)
                start = "add"
            out.line("es_commit_products();", "es_await_products<0>();", "es_pin(parts);")
            with out.unrolled(r=2, c=piece // 4):
                sign = "=" if dot.fresh and not run else "+="
                out.line(f"{total}[{2 * slab} + r][{first // 4} + c] {sign} parts[r][c];")
            out.line(f"es_pin({total});")
            start = "reuse"

    def _products_alone(self, part: Repeat, step: Multiply) -> None:
        """A loop in which each step starts before the last one's slot is given back."""
        out, loop, ring = self.out, part.loop, step.fetch.ring
        # Groups that empty the same slots must not keep each other from the matrix unit.
        turn = nullcontext() if self.pipeline.is_chain else self._turn()
        steps = out.counting(loop.axis, *self.pipeline.ends(loop))
        with out.block():
            if any(map(_is_float8, step.dots)):
                with turn, steps:
                    self._start(step)
                    self._release(ring)
                return
            release = f"if (in_use) {self._release_call(ring)}(in_use);"
            out.line("unsigned in_use = 0;")
            with turn, steps:
                self._start(step)
                out.line("es_await_products<1>();", release)
                out.line(f"in_use = {self.ring(ring)}.empty();", f"{self.ring(ring)}.advance();")
            out.line("es_await_products<0>();", release)
            self._pin(step)

    def _overlapped_rings(self, part: Part) -> Ring | None:
        """For a loop from scores through vector work to a second product, that product's ring."""
        match part:
            case Repeat(body=(Multiply() as first, *middle, Multiply() as second)) if (
                all(isinstance(each, Assign | Reduce) for each in middle)
                and all(dot.fresh and not _is_float8(dot) for dot in first.dots)
                and len(self._is_computed(second)) == len(second.dots)
                and not self._is_computed(first)
                and self.pipeline.schedule.delay
            ):
                return second.fetch.ring
        return None

    def _overlapped(self, loops: list[Repeat]) -> None:
        """Delays each second product by a step, so that it runs under the next vector work."""
        out, last = self.out, loops[0].body[-1]
        assert isinstance(last, Multiply)
        with out.block():
            self._declare_operands(last)
            out.line("bool is_owed = false;")
            may_be_first = True
            for part in loops:
                loop, dtype = part.loop, held_type(part.loop.axis)
                start, stop = (out.value(as_expr(end), dtype) for end in (loop.start, loop.stop))
                if may_be_first:
                    start = out.variable("next", dtype, start, mutable=True)
                    with out.block(f"if (!is_owed && {start} < {stop})"):
                        with out.spelling({loop.axis: start}):
                            self._overlapped_step(part, False)
                        out.line(f"{start}++;", "is_owed = true;")
                with out.counting(loop.axis, start, loop.stop):
                    self._overlapped_step(part, True)
                may_be_first &= bounds(loop.stop - loop.start)[0] < 1
            with out.block("if (is_owed)"):
                self._start(last)
                self._finish(last)

    def _overlapped_step(self, part: Repeat, is_owed: bool) -> None:
        first, *middle, second = part.body
        assert isinstance(first, Multiply) and isinstance(second, Multiply)
        totals = {dot.tile for dot in second.dots}
        early = len(list(takewhile(lambda each: totals.isdisjoint(_tiles_of(each)), middle)))
        with self.tiles.scope():
            with self._turn():
                self._start(first)
                if is_owed:
                    self._start(second)
            self._finish(first, running=int(is_owed))
            self._parts(tuple(middle[:early]))
            if is_owed:
                self.out.line(f"{self.ring(second.fetch.ring)}.keep_order();")
                self._finish(second)
            self._parts(tuple(middle[early:]))
            self._pack(second)


def _is_float8(dot: Dot) -> bool:
    return dot.a.dtype.is_float and dot.a.dtype.bits == 8


def _tiles_of(part: Part) -> list[Expr]:
    assert isinstance(part, Assign | Reduce)
    return [part.tile, *find(Tile, *tile.operands(part))]
