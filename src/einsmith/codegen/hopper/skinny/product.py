"""A skinny product's loop: a ring of registers for each operand, which loads fill steps ahead.

Any order of a step's terms gives the same sum, so each thread takes whole pieces of 16 bytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from einsmith.codegen.hopper.runs import TermRun
from einsmith.codegen.hopper.skinny.parts import OTHER_REGISTERS, SkinnyProduct
from einsmith.codegen.hopper.skinny.schedule import SkinnySchedule
from einsmith.codegen.hopper.writer import Writer
from einsmith.codegen.simt.scalars import held_type
from einsmith.ir.expr import Axis, Expr, Size, ceil_div
from einsmith.ir.walk import find, substitute
from einsmith.lower.tile import Load

OWN_NAMES = (
    *("memory", "parts", "warp", "line", "lane", "slice", "top", "rank", "first", "last", "turn"),
    *("settled", "sums", "left", "right", "total", "g", "t", "h", "c", "j", "e", "w"),
)
_PIECES = (8, 16, 32)
"""The terms in 16 bytes, at 16, 8 and 4 bits."""
_MOST_WRITTEN_OUT = 16
_GAPS = (2, 4, 8)
"""Those in 16 bits, at 8, 4 and 2 bits."""


def _interleaved(count: int, gap: int) -> Sequence[int]:
    """As 0, 2, 1, 3, 4, 6, 5, 7 for a gap of 2."""
    starts = range(0, count, 2 * gap)
    return [start + at + far for start in starts for at in range(gap) for far in (0, gap)]


class ProductWriter:
    def __init__(self, s: SkinnySchedule, product: SkinnyProduct, out: Writer) -> None:
        self.s, self.product, self.out = s, product, out
        self.rows, self.columns = product.dots[0].tile.dims
        self.slice, self.lane = Axis("slice", s.depth_warps), Axis("lane", 4)
        out.spellings |= {self.slice: "slice", self.lane: "lane"}
        self._declare_steps()
        lefts = dict.fromkeys(dot.a for dot in product.dots)
        rights = dict.fromkeys(dot.b for dot in product.dots)
        self.is_transposed = self._lies_along_rows(next(iter(lefts)))
        order = self._order(next(iter(lefts)))
        loaded = {load.tensor for load in find(Load, *rights)}
        self.reads_right_ahead = not loaded <= set(out.kernel.local)
        right_lines = s.n // 8 * (s.stages if self.reads_right_ahead else 1)
        self.lefts = {a: self._left_run(a, order) for a in lefts}
        self.rights = {
            b: TermRun(out, self._terms(b, order), right_lines, is_streamed=False) for b in rights
        }
        out.line(f"float sums[{len(product.dots)}][{s.slabs}][{s.n // 8}][4] = {{}};")
        rings = (each.size for each in (*self.lefts.values(), *self.rights.values()))
        self.registers = OTHER_REGISTERS + sum(rings) + len(product.dots) * s.slabs * s.n // 2

    def _declare_steps(self) -> None:
        """This block's run of steps, from `first` up to `last`."""
        out, loop, blocks = self.out, self.product.loop, self.s.cluster
        ends = (loop.start, loop.stop) if loop else (0, 1)
        self.steps = ceil_div(ends[1] - ends[0], blocks)
        start, stop, each = map(out.index, (*ends, self.steps))
        self.counter = kind = out.cuda.type_name(held_type(loop.axis)) if loop else "int"
        if blocks == 1:
            out.line(f"const {kind} first = {start}, last = {stop};")
            return
        last = f"first + {each}"
        if self.steps * blocks != ends[1] - ends[0]:
            last = f"{last} < {stop} ? {last} : {stop}"
        out.line(f"const {kind} first = {start} + rank * {each}, last = {last};")

    def _lies_along_rows(self, left: Expr) -> bool:
        """Then a thread takes neighbouring rows, and reads each term of all of them at once."""
        along_depth = self._terms(left, (self.lane * 4 + at for at in range(4)))
        along_rows = self._neighbouring_rows(self._terms(left, [self.lane]))
        return TermRun.widest_read(along_rows) > max(TermRun.widest_read(along_depth), 2)

    def _neighbouring_rows(self, terms: Sequence[Expr]) -> list[Expr]:
        count, groups = 2 * self.s.slabs, Axis("rows", 8 * self.s.row_warps)
        self.out.spellings[groups] = f"(top / {count} + line)"
        rows = (groups * count + at for at in range(count))
        return [substitute(term, {self.rows: row}) for row in rows for term in terms]

    def _left_run(self, left: Expr, order: Sequence[Size]) -> TermRun:
        s, terms = self.s, self._terms(left, order)
        if self.is_transposed:
            return TermRun(self.out, self._neighbouring_rows(terms), s.stages, is_streamed=True)
        return TermRun(self.out, terms, 2 * s.slabs * s.stages, is_streamed=True)

    def row(self, half: str) -> str:
        """The tile's row that a thread holds in that half of slab `t`."""
        if self.is_transposed:
            return f"(top + line * {2 * self.s.slabs} + t * 2 + {half})"
        return f"(top + t * 16 + {half} * 8 + line)"

    def _order(self, left: Expr) -> list[Size]:
        """The places of a thread's terms in a step.

        The four lanes of a row take pieces in turn, so that each of their reads is contiguous.
        Within a piece, the terms that are unpacked together are neighbours.
        """
        run = self.s.run
        for piece in (*(n for n in _PIECES if run % n == 0 and n < run), run):
            first = self.slice * (4 * run) + self.lane * piece
            places = [first + at for at in range(piece)]
            terms = self._terms(left, places)
            if TermRun.widest_read(terms) == 16:
                break
        orders = (_interleaved(piece, gap) for gap in _GAPS if piece % (2 * gap) == 0)
        paired = (each for each in orders if TermRun.is_paired([terms[at] for at in each]))
        within = next(paired, range(piece))
        return [places[at] + start for start in range(0, 4 * run, 4 * piece) for at in within]

    def _terms(self, side: Expr, places: Iterable[Size]) -> list[Expr]:
        return [substitute(side, {self.product.dots[0].k: place}) for place in places]

    @contextmanager
    def _at(self, step: str) -> Iterator[str]:
        """Gives the condition that this block takes that step."""
        loop = self.product.loop
        with self.out.block(), self.out.spelling({loop.axis: f"({step})"} if loop else {}):
            yield f"{step} < last"

    @contextmanager
    def _each_row(self) -> Iterator[tuple[str, str]]:
        """Gives its place in the ring, and among the rows of a step."""
        if self.is_transposed:
            yield "g", "0"
            return
        with self.out.unrolled(t=self.s.slabs, h=2), self.out.spelling({self.rows: self.row("h")}):
            yield f"(g * {self.s.slabs} + t) * 2 + h", "t * 2 + h"

    @contextmanager
    def _each_column(self) -> Iterator[str]:
        count = self.s.n // 8
        with self.out.unrolled(c=count), self.out.spelling({self.columns: "(c * 8 + line)"}):
            yield f"g * {count} + c" if self.reads_right_ahead else "c"

    def _read_left(self, step: str) -> None:
        with self._at(step) as wanted, self._each_row() as (place, _):
            for run in self.lefts.values():
                run.read(place, wanted)

    def _read_right(self, step: str) -> None:
        with self._at(step) as wanted, self._each_column() as place:
            for run in self.rights.values():
                run.read(place, wanted)

    def read_first_lefts(self) -> None:
        with self.out.unrolled(g=self.s.stages):
            self._read_left("first + g")

    def read_first_rights(self) -> None:
        if self.reads_right_ahead:
            with self.out.unrolled(g=self.s.stages):
                self._read_right("first + g")

    def run(self) -> None:
        out, stages = self.out, self.s.stages
        # Round a loop the assembler waits for all loads at once. Written out, it tells them apart.
        is_short = isinstance(self.steps, int) and self.steps <= _MOST_WRITTEN_OUT
        out.line("#pragma unroll" if is_short else "#pragma unroll 1")
        heading = f"for ({self.counter} turn = 0; turn < {out.index(self.steps)}; turn += {stages})"
        with (
            out.block(heading),
            out.unrolled(g=stages),
            self._at("first + turn + g") as wanted,
            out.block(f"if ({wanted})"),
        ):
            self._step(f"first + turn + g + {stages}")

    def _step(self, later: str) -> None:
        """As soon as an operand's registers are unpacked, the reads of a later step refill them."""
        out, s, words = self.out, self.s, self.s.run // 2
        if not self.reads_right_ahead:
            self._read_right("first + turn + g")
        out.line(f"unsigned right[{len(self.rights)}][{s.n // 8}][{words}];")
        with self._each_column() as place:
            for at, run in enumerate(self.rights.values()):
                run.pack(place, f"right[{at}][c]")
        out.line(f"unsigned left[{len(self.lefts)}][{2 * s.slabs * words}];")
        with self._each_row() as (place, row):
            for at, run in enumerate(self.lefts.values()):
                run.pack(place, f"(left[{at}] + ({row}) * {words})")
        with out.unrolled(t=s.slabs, j=words // 2, c=s.n // 8):
            for at, dot in enumerate(self.product.dots):
                a = f"left[{[*self.lefts].index(dot.a)}] + t * {2 * words} + 2 * j"
                b = f"right[{[*self.rights].index(dot.b)}][c] + 2 * j"
                out.line(f"es_mma(sums[{at}][t][c], {a}, {a} + {words}, {b});")
        self._read_left(later)
        if self.reads_right_ahead:
            self._read_right(later)
