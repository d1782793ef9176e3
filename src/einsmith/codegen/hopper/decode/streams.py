"""A step's keys or values on their way from memory to a warp's registers."""

from __future__ import annotations

from einsmith.codegen.hopper.decode.operands import RUN, Runs
from einsmith.codegen.hopper.decode.parts import PIECE, DecodeParts
from einsmith.codegen.hopper.writer import Writer
from einsmith.codegen.simt.scalars import held_type
from einsmith.ir.expr import Expr
from einsmith.ir.walk import walk
from einsmith.lower.tile import Load

_LINE = 128


class Stream:
    """A thread has a run `[c][piece]` for each of its keys. Each read covers whole cache lines.

    `pair` is which two of each eight keys are the thread's, and `run` which run of each piece.
    """

    def __init__(self, out: Writer, parts: DecodeParts, runs: Runs, pair: str, run: str) -> None:
        self.out, self.runs, self.key = out, runs, parts.second.k
        self.pieces = -(-runs.along.extent // PIECE)
        self._places: dict[Expr, str] = {
            self.key: f"(c / 2 * 8 + {pair} * 2 + c % 2)",
            runs.along: f"(piece * {PIECE} + {run} * {RUN})",
        }
        self._name = out.names.fresh(f"{runs.load.tensor.name}_runs")
        inner = walk(*runs.load.children, stop=lambda node: isinstance(node, Load))
        self._lookups = {
            node: out.names.fresh(f"{node.tensor.name}_ahead")
            for node in inner
            if isinstance(node, Load) and parts.loop.axis in node.free
        }

    def declare(self) -> None:
        out, count = self.out, self.key.extent // 4
        out.line(f"unsigned {self._name}[{count}][{self.pieces}][{self.runs.words}];")
        for load, name in self._lookups.items():
            out.line(out.cuda.array(name, held_type(load), count))

    def look_up(self) -> None:
        """Loads what its addresses come from, such as pages, a step before they are needed.

        Loads return in order, so one that followed the reads would wait for them all.
        """
        out = self.out
        for load, name in self._lookups.items():
            with out.unrolled(c=self.key.extent // 4), out.spelling(self._places):
                out.assign(f"{name}[c]", out.index(load))

    def read(self) -> None:
        out, along = self.out, self.runs.along
        known: dict[Expr, str] = {load: f"{name}[c]" for load, name in self._lookups.items()}
        is_inside = f" && {self._places[along]} < {along.extent}" * (along.extent < PIECE)
        places = self._places | known
        with out.unrolled(c=self.key.extent // 4, piece=self.pieces), out.spelling(places):
            self.runs.read(out, f"{self._name}[c][piece]", "wanted" + is_inside)

    def unpack(self, words: str) -> None:
        """Fills `words` with the terms of the run `[c][piece]`."""
        with self.out.spelling(self._places):
            self.runs.unpack(self.out, f"{self._name}[c][piece]", words)

    def prefetch(self) -> None:
        """Has the second-level cache fetch each of a step's lines."""
        out, runs, keys = self.out, self.runs, self.key.extent
        terms = min(_LINE // runs.load.dtype.itemsize, runs.along.extent)
        lines = runs.along.extent // terms
        key, along = f"((lane + 32 * t) / {lines})", f"(lane % {lines} * {terms})"
        with (
            out.unrolled(t=-(-keys * lines // 32)),
            out.spelling({self.key: key, runs.along: along}),
            out.block(f"if (wanted && {key} < {keys})"),
        ):
            address, mask = runs.address(out), out.value(runs.load.mask)
            out.line(f"if ({mask}) es_prefetch_line({address});")
