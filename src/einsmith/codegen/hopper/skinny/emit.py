"""A block's warps share the depth of one tile, and add their sums through shared memory.

Any order of a step's terms gives the same sum, so each thread takes one contiguous run of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from einsmith.codegen.hopper.instructions import PTX_TYPES
from einsmith.codegen.hopper.runs import TermRun
from einsmith.codegen.hopper.skinny.schedule import SkinnySchedule
from einsmith.codegen.hopper.writer import Writer, header
from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.ir.build import TRUE
from einsmith.ir.expr import Axis, Expr
from einsmith.ir.walk import substitute
from einsmith.lower import tile
from einsmith.lower.tile import Assign, Bind, Dot, Kernel, Loop, Store, TileDim

MOST_RUN = 64
"""The terms that one thread takes in a step."""
MOST_POINTS = 4096
"""Of a tile, whose sums every warp holds whole."""
_OWN_NAMES = "warp line run sums parts left right t h c j e w total"
_MMA = """\
ES_INLINE void es_mma(float* sums, unsigned* upper, unsigned* lower, unsigned* b) {{
  asm("mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
      " {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(b[0]), "r"(b[1]));
}}"""


@dataclass(frozen=True)
class SkinnyParts:
    """The steps of a contraction's kernel, by what they do."""

    binds: list[Bind]
    loop: Loop | None
    dots: list[Dot]
    stores: list[Store]
    shared_bytes: int

    @staticmethod
    def of(kernel: Kernel) -> SkinnyParts:
        s, steps = SkinnySchedule.of(kernel.schedule), list(tile.steps(kernel.body))
        dots = [step for step in steps if isinstance(step, Dot)]
        loops = [step for step in steps if isinstance(step, Loop)]
        stores = [step for step in steps if isinstance(step, Store)]
        is_plain = all(isinstance(step, Bind | Assign | Dot | Loop | Store) for step in steps)
        is_plain &= len(loops) < 2 and not any(each.combine or each.shared for each in stores)
        types = {side.dtype for dot in dots for side in (dot.a, dot.b)}
        is_half = [dtype.bits for dtype in types] == [16]
        if s.skeleton != "contract" or s.resident or not is_plain or not is_half:
            raise ProgramError("the skinny emitter takes 16-bit products with plain stores")
        is_small = s.k <= 4 * MOST_RUN * s.warps and s.m * s.n <= MOST_POINTS
        if s.k % (16 * s.warps) or s.unroll > 1 or not is_small:
            raise ProgramError(
                f"the skinny emitter takes small tiles, 16 to {4 * MOST_RUN} terms deep a warp"
            )
        return SkinnyParts(
            [step for step in steps if isinstance(step, Bind)],
            next(iter(loops), None),
            dots,
            stores,
            4 * len(dots) * s.warps * s.m * (s.n + 1),
        )


def emit(kernel: Kernel, device: Device) -> Source:
    parts, out = SkinnyParts.of(kernel), Writer(kernel, device, _OWN_NAMES.split())
    _SkinnyBlock(kernel, parts, out).write()
    helpers = [header("runs"), _MMA.format(kind=PTX_TYPES[parts.dots[0].a.dtype])]
    return out.source(
        helpers, SkinnySchedule.of(kernel.schedule).warps, kernel.block.extent, parts.shared_bytes
    )


class _SkinnyBlock:
    def __init__(self, kernel: Kernel, parts: SkinnyParts, out: Writer) -> None:
        self.kernel, self.parts, self.out, self.s = (
            kernel,
            parts,
            out,
            SkinnySchedule.of(kernel.schedule),
        )
        self.rows, self.columns = parts.dots[0].tile.dims
        self.depth = parts.dots[0].k
        self.length = self.s.k // (4 * self.s.warps)
        self.run = Axis("run", 4 * self.s.warps)
        lefts, rights = (
            dict.fromkeys(sides) for sides in zip(*((d.a, d.b) for d in parts.dots), strict=True)
        )
        self.lefts = {
            a: TermRun(out, self._terms(a), self.s.m // 8, is_streamed=True) for a in lefts
        }
        self.rights = {
            b: TermRun(out, self._terms(b), self.s.n // 8, is_streamed=False) for b in rights
        }

    def write(self) -> None:
        out, s, loop = self.out, self.s, self.parts.loop
        out.line(
            "extern __shared__ float parts[];",
            "const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4;",
            "const int run = warp * 4 + threadIdx.x % 4;",
            f"float sums[{len(self.parts.dots)}][{s.m // 16}][{s.n // 8}][4] = {{}};",
        )
        out.spellings[self.run] = "run"
        out.bind_block("blockIdx.x")
        for step in self.parts.binds:
            out.bind(step)
        if s.overlap:
            out.line('asm volatile("griddepcontrol.wait;" ::: "memory");')
            out.line('asm volatile("griddepcontrol.launch_dependents;");')
        first: dict[Expr, str] = {loop.axis: out.index(loop.start)} if loop else {}
        wanted = f"{out.index(loop.start)} < {out.index(loop.stop)}" if loop else ""
        with out.spelling(first):
            with out.unrolled(t=s.m // 16):
                self._read_left(wanted)
            if s.stages > 1:
                self._read_right(wanted)
        with out.counting(loop.axis, loop.start, loop.stop) if loop else nullcontext():
            self._step(loop)
        self._finish()

    def _terms(self, side: Expr) -> list[Expr]:
        first = self.run * self.length
        return [substitute(side, {self.depth: first + at}) for at in range(self.length)]

    @contextmanager
    def _each_row(self) -> Iterator[None]:
        with self.out.unrolled(h=2), self.out.spelling({self.rows: "(t * 16 + h * 8 + line)"}):
            yield

    @contextmanager
    def _each_column(self) -> Iterator[None]:
        with (
            self.out.unrolled(c=self.s.n // 8),
            self.out.spelling({self.columns: "(c * 8 + line)"}),
        ):
            yield

    def _read_left(self, wanted: str) -> None:
        with self._each_row():
            for run in self.lefts.values():
                run.read("2 * t + h", wanted)

    def _read_right(self, wanted: str) -> None:
        with self._each_column():
            for run in self.rights.values():
                run.read("c", wanted)

    def _read_ahead(self, loop: Loop | None, read: Callable[[str], None]) -> None:
        if loop is not None:
            later = f"({self.out.index(loop.axis)} + 1)"
            with self.out.block(), self.out.spelling({loop.axis: later}):
                read(f"{later} < {self.out.index(loop.stop)}")

    def _step(self, loop: Loop | None) -> None:
        """As soon as an operand's registers are unpacked, the next step's reads start."""
        out, s, words = self.out, self.s, self.length // 2
        if s.stages == 1:
            self._read_right("")
        out.line(f"unsigned right[{len(self.rights)}][{s.n // 8}][{words}];")
        with self._each_column():
            for at, run in enumerate(self.rights.values()):
                run.pack("c", f"right[{at}][c]")
        if s.stages > 1:
            self._read_ahead(loop, self._read_right)
        with out.unrolled(t=s.m // 16):
            out.line(f"unsigned left[{len(self.lefts)}][2][{words}];")
            with self._each_row():
                for at, run in enumerate(self.lefts.values()):
                    run.pack("2 * t + h", f"left[{at}][h]")
            self._read_ahead(loop, self._read_left)
            with out.unrolled(j=words // 2, c=s.n // 8):
                for at, dot in enumerate(self.parts.dots):
                    a = f"left[{[*self.lefts].index(dot.a)}]"
                    b = f"right[{[*self.rights].index(dot.b)}][c]"
                    out.line(
                        f"es_mma(sums[{at}][t][c], {a}[0] + 2 * j, {a}[1] + 2 * j, {b} + 2 * j);"
                    )

    def _finish(self) -> None:
        out, s, dots = self.out, self.s, self.parts.dots

        def part(product: int, warp: str, row: str, column: str) -> str:
            return f"parts[(({product * s.warps} + {warp}) * {s.m} + {row}) * {s.n + 1} + {column}]"

        with out.unrolled(t=s.m // 16, c=s.n // 8, j=4):
            for at in range(len(dots)):
                place = part(at, "warp", "t * 16 + j / 2 * 8 + line", "c * 8 + run % 4 * 2 + j % 2")
                out.line(f"{place} = sums[{at}][t][c][j];")
        out.line("__syncthreads();")
        inner: TileDim = self.parts.stores[0].dims[-1] if self.parts.stores else self.rows
        outer = self.columns if inner is self.rows else self.rows
        texts: dict[Expr, str] = {inner: f"(e % {inner.extent})", outer: f"(e / {inner.extent})"}
        texts |= {dot.tile: f"total[{at}]" for at, dot in enumerate(dots)}
        with out.block(f"for (int e = threadIdx.x; e < {s.m * s.n}; e += {32 * s.warps})"):
            out.line(f"float total[{len(dots)}] = {{}};")
            with out.unrolled(w=s.warps):
                for at in range(len(dots)):
                    out.line(
                        f"total[{at}] += {part(at, 'w', texts[self.rows], texts[self.columns])};"
                    )
            with out.spelling(texts):
                for step in self.parts.stores:
                    self._store(step)

    def _store(self, step: Store) -> None:
        out = self.out
        value, buffer = out.value(step.value, step.tensor.dtype), out.buffer(step.tensor)
        guard = "" if step.mask is TRUE else f"if ({out.value(step.mask)}) "
        out.line(*(guard + line for line in out.cuda.store(buffer, out.index(step.offset), value)))
