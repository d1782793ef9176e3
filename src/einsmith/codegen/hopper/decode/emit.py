"""Each warp runs a chain's loop on keys of its own, with both operands straight from memory.

A product sums its terms in any order, and its columns may lie in any order until they are stored.
So a thread reads 16 bytes at a time, and takes whichever terms and columns those are.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from einsmith.codegen.hopper.decode.fragments import WarpFragments
from einsmith.codegen.hopper.decode.merge import StateMerger
from einsmith.codegen.hopper.decode.operands import RUN, Runs, pack_terms
from einsmith.codegen.hopper.decode.parts import PIECE, DecodeParts
from einsmith.codegen.hopper.decode.streams import OperandStream
from einsmith.codegen.hopper.writer import Writer, header
from einsmith.codegen.simt.dialect import BufferParameter
from einsmith.codegen.simt.scalars import held_type
from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.ir.expr import Tensor
from einsmith.ir.walk import find
from einsmith.lower.tile import (
    Assign,
    Bind,
    Kernel,
    Load,
    Reduce,
    Step,
    dims_of,
    expressions,
)

_OWN_NAMES = """memory warp lane row column rank part at r c t j u pair both parts term piece query
    weights words sums wanted coming stop own start"""


def emit(kernel: Kernel, device: Device) -> Source:
    parts, out = DecodeParts.of(kernel), _SpeculatingWriter(kernel, device, _OWN_NAMES.split())
    s = parts.schedule
    out.restrict = ""  # or a load might be moved before the wait for the launch that fills it
    _DecodeWarp(parts, out).write()
    blocks = kernel.block.extent * s.cluster
    return out.source([header("decode")], s.warps, blocks, parts.shared_bytes)


class _SpeculatingWriter(Writer):
    is_speculating = False
    """Whether what is loaded may be stale, and so must leave no trace in a cache."""

    def buffer(self, tensor: Tensor) -> BufferParameter:
        found = super().buffer(tensor)
        cast = f"(const volatile {self.cuda.element(tensor.dtype)}*)"
        return replace(found, name=f"({cast}{found.name})") if self.is_speculating else found


class _DecodeWarp:
    def __init__(self, parts: DecodeParts, out: _SpeculatingWriter) -> None:
        self.parts, self.out, self.s, self.loop = parts, out, parts.schedule, parts.loop
        self.tiles = WarpFragments(out, parts)
        self.keys = OperandStream(out, parts, parts.keys, "lane / 8", "lane % 8")
        self.values = OperandStream(out, parts, parts.values, "lane % 4", "lane / 4")
        self.step = out.names.of(self.loop.axis, self.loop.axis.name)

    def write(self) -> None:
        out, s, parts, loop, step = self.out, self.s, self.parts, self.loop, self.step
        merger = StateMerger(parts, self.tiles)
        out.line(
            "extern __shared__ __align__(16) float memory[];",
            "const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;",
            f"const int row = lane / 4, column = lane % 4 * 2, rank = blockIdx.x % {s.cluster};",
        )
        out.spellings[parts.merges[0].sharer] = f"(rank * {s.warps} + warp)"
        out.bind_block(f"blockIdx.x / {s.cluster}")
        merger.open()
        if s.overlap:
            out.line('asm volatile("griddepcontrol.launch_dependents;");')
            if s.early:
                self._prefetch()
            out.line('asm volatile("griddepcontrol.wait;" ::: "memory");')
        self._steps(parts.opening)
        self._hoist_loads()
        self._bound_loop()
        for stream in (self.keys, self.values):
            stream.declare()
            with self._coming(0):
                stream.look_up()
        self._read(0, self.keys, self.values)
        out.line("#pragma unroll 1")
        heading = f"for (; {step} < stop; {step} += {loop.step})"
        with out.block(heading), out.spelling({loop.axis: step}), self.tiles.scope():
            self.tiles.fetch(self._score_loads())
            self._steps(loop.body)
        self._steps(parts.closing)
        merger.finish()

    def _steps(self, steps: Sequence[Step]) -> None:
        """As soon as a product has used its operand's registers, the next step's reads start."""
        for step in steps:
            if step is self.parts.query:
                self._read_query()
            elif isinstance(step, Bind):
                self.out.bind(step)
            elif isinstance(step, Assign):
                self.tiles.assign(step)
            elif isinstance(step, Reduce):
                self.tiles.reduce(step)
            elif step is self.parts.score:
                self._score()
                self._read(1, self.keys)
            else:
                self._second()
                self._read(1, self.values)

    def _hoist_loads(self) -> None:
        """Such as a length. Loads return in order, so in the loop it would wait for the keys."""
        out = self.out
        for load in find(Load, *expressions(self.loop.body)):
            if not dims_of(load) and self.loop.axis not in load.free:
                out.spellings[load] = out.variable("held", held_type(load), out.index(load))

    def _score_loads(self) -> list[Load]:
        """Such as a bias. They start before the next step's keys, so as not to wait for those."""
        steps = (step for step in self.loop.body if isinstance(step, Assign))
        return find(Load, *(step.value for step in steps))

    def _bound_loop(self) -> None:
        first, stop = map(self.out.index, (self.loop.start, self.loop.stop))
        self.out.line(f"auto {self.step} = {first};", f"const auto stop = {stop};")

    @contextmanager
    def _coming(self, turns: int) -> Iterator[None]:
        """Spells the loop's axis as it will be after some turns. Past the end, none is `wanted`."""
        out, step = self.out, f"{self.step} + {turns * self.loop.step}"
        with out.block():
            out.line(f"const bool wanted = {step} < stop;")
            out.line(f"const auto coming = wanted ? {step} : 0;")
            with out.spelling({self.loop.axis: "coming"}):
                yield

    def _read(self, turns: int, *streams: OperandStream) -> None:
        with self._coming(turns):
            for stream in streams:
                stream.read()
        with self._coming(turns + 1):
            for stream in streams:
                stream.look_up()

    def _prefetch(self) -> None:
        """The second-level cache is coherent, so it may fetch what is still being written.

        The loop's bounds may be stale or unset too. Each load has its mask, so that is safe.
        """
        out = self.out
        out.is_speculating = True
        with out.block(), out.spelling({}):
            self._steps([step for step in self.parts.opening if isinstance(step, Bind)])
            self._bound_loop()
            with self._coming(0):
                self.keys.prefetch()
                self.values.prefetch()
        out.is_speculating = False

    def _read_query(self) -> None:
        """A thread has the same run of each half of a piece."""
        out, value, depth = self.out, self.parts.query.value, self.parts.score.k
        halves, pieces = self.tiles.halves, self.keys.pieces
        row, along = "(row + 8 * r)", f"(piece * {PIECE} + j * {PIECE // 2} + lane % 4 * {RUN})"
        out.line(f"unsigned query[{halves}][{pieces}][2][4] = {{}};")
        with (
            out.unrolled(r=halves, piece=pieces, j=2),
            out.spelling({self.tiles.rows: row, depth: along}),
            out.block(f"if ({along} < {depth.extent})" if depth.extent < PIECE else ""),
        ):
            if runs := Runs.of(value, depth):
                out.line(f"unsigned words[{runs.words}];")
                runs.read(out, "words", f"{row} < {self.parts.rows}")
                runs.unpack(out, "words", "query[r][piece][j]")
            else:
                pack_terms(out, value, depth, "query[r][piece][j]")

    def _score(self) -> None:
        """Each half of a key's piece is a column of its own, and each half of a query's a row.

        A score is the sum of the two elements whose halves match.
        """
        out, dot, halves = self.out, self.parts.score, self.tiles.halves
        self.tiles.declare(dot.tile)
        with out.unrolled(c=self.s.k // 4):
            out.line(f"float sums[{halves}][4] = {{}};", "unsigned words[4];")
            with out.unrolled(piece=self.keys.pieces):
                self.keys.unpack("words")
                left = [f"query[r][piece][{h}][2 * j + {at}]" for at in (0, 1) for h in (0, 1)]
                with out.unrolled(r=halves, j=2):
                    self._multiply("sums[r]", *left, "words[2 * j]", "words[2 * j + 1]")
            with out.unrolled(r=halves):
                out.line(f"{self.tiles.name(dot.tile)}[r][c] = sums[r][0] + sums[r][3];")

    def _second(self) -> None:
        """Transposed, so that the rows take the instruction's short side."""
        out, dot, halves = self.out, self.parts.second, self.tiles.halves
        out.line(f"unsigned weights[{halves}][{self.s.k // 8}];")
        self.tiles.pack({"weights": dot.a})
        with out.unrolled(u=self.s.k // 16, piece=self.values.pieces):
            out.line("unsigned words[4][4];")
            with out.unrolled(c=("4 * u", 4)):
                self.values.unpack("words[c % 4]")
            with out.unrolled(t=RUN // 2, r=halves):
                left = (
                    f"es_pair<{half}>(words[{key}][t], words[{key + 1}][t])"
                    for key in (0, 2)
                    for half in (0, 1)
                )
                sums = f"{self.tiles.name(dot.tile)}[r] + piece * {2 * RUN} + 4 * t"
                self._multiply(sums, *left, "weights[r][2 * u]", "weights[r][2 * u + 1]")

    def _multiply(self, sums: str, *operands: str) -> None:
        self.out.line(f"es_mma_{self.parts.score.a.dtype}({sums}, {', '.join(operands)});")
