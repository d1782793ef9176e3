"""A step's keys or values on their way from memory to a warp's registers."""

from __future__ import annotations

from einsmith.codegen.hopper.decode.operands import RUN, Runs
from einsmith.codegen.hopper.decode.parts import PIECE, DecodeParts
from einsmith.codegen.hopper.writer import Writer
from einsmith.codegen.simt.scalars import held_type
from einsmith.ir.build import all_of, conjuncts
from einsmith.ir.expr import Expr
from einsmith.ir.walk import substitute, walk
from einsmith.lower.tile import Load

_LINE = 128
_MASKED = "(1LL << 62)"


class OperandStream:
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
        self._own_key = f"(lane % {self.key.extent})"
        self._name = out.names.fresh(f"{runs.load.tensor.name}_runs")
        inner = walk(*runs.load.children, stop=lambda node: isinstance(node, Load))
        self._lookups: dict[Expr, str] = {
            node: out.names.fresh(f"{node.tensor.name}_ahead")
            for node in inner
            if isinstance(node, Load) and parts.loop.axis in node.free
        }

    def declare(self) -> None:
        out, count = self.out, self.key.extent // 4
        out.line(f"unsigned {self._name}[{count}][{self.pieces}][{self.runs.words}];")
        for load, name in self._lookups.items():
            out.line(f"{out.cuda.type_name(held_type(load))} {name};")

    def look_up(self) -> None:
        """Loads what its addresses come from, such as pages, a step before they are needed.

        Loads return in order, so one that followed the reads would wait for them all.
        """
        out = self.out
        for load, name in self._lookups.items():
            with out.spelling({self.key: self._own_key}):
                out.assign(name, out.index(load))

    def read(self) -> None:
        out, along = self.out, self.runs.along
        words, wanted = f"{self._name}[c][piece]", "wanted"
        wanted += f" && {self._places[along]} < {along.extent}" * (along.extent < PIECE)
        if self._lookups:
            self._gather(words, wanted)
            return
        with out.unrolled(c=self.key.extent // 4, piece=self.pieces), out.spelling(self._places):
            self.runs.read(out, words, wanted)

    def _gather(self, words: str, wanted: str) -> None:
        """Such an address takes long to work out. So each lane does one key's, for the warp."""
        out, load, along = self.out, self.runs.load, self.runs.along
        of_run = [each for each in conjuncts(load.mask) if along in each.free]
        of_key = all_of(each for each in conjuncts(load.mask) if each not in of_run)
        known: dict[Expr, str] = {self.key: self._own_key, **self._lookups}
        with out.block():
            with out.spelling(known):
                start = out.value(substitute(load.offset, {along: 0}))
                out.line(f"const long long own = {out.value(of_key)} ? {start} : {_MASKED};")
            with out.unrolled(c=self.key.extent // 4):
                key = self._places[self.key]
                out.line(f"const long long start = __shfl_sync(~0u, own, {key});")
                with out.unrolled(piece=self.pieces), out.spelling(self._places):
                    address = f"{out.buffer(load.tensor).name} + start + {self._places[along]}"
                    mask = f"{wanted} && start != {_MASKED} && {out.value(all_of(of_run))}"
                    out.line(f"es_read_once({words}, {address}, {mask});")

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
