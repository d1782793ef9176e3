"""A thread's run of an operand's terms: read in wide pieces, unpacked, and rounded in pairs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import repeat

from einsmith.codegen.hopper.fields import Field, FieldPair, float_field
from einsmith.codegen.hopper.writer import Writer
from einsmith.codegen.simt.dialect import register_type
from einsmith.ir.build import TRUE
from einsmith.ir.dtypes import FLOAT32, DType
from einsmith.ir.expr import Apply, Axis, Expr, as_expr
from einsmith.ir.linear import Linear, known_factor
from einsmith.ir.walk import find, substitute, walk
from einsmith.lower.tile import Load, Tile


class TermRun:
    """The terms of each of a thread's `lines`, and the registers that their reads fill."""

    def __init__(self, out: Writer, terms: Sequence[Expr], lines: int, is_streamed: bool) -> None:
        self.out, self.terms, self.is_streamed = out, terms, is_streamed
        self.size = lines * self.registers(terms)
        self._pieces: dict[str, list[Load]] = {}
        for piece in _pieces(terms):
            name, first = out.names.fresh(f"{piece[0].tensor.name}_run"), piece[0]
            self._pieces[name] = piece
            if len(piece) > 1:
                out.line(f"unsigned {name}[{lines}][{len(piece) * first.dtype.itemsize // 4}];")
            else:
                out.line(out.cuda.array(name, register_type(first.dtype), lines))

    @staticmethod
    def registers(terms: Sequence[Expr]) -> int:
        """How many one line's reads fill."""
        return sum(-(-len(piece) * piece[0].dtype.itemsize // 4) for piece in _pieces(terms))

    @staticmethod
    def widest_read(terms: Sequence[Expr]) -> int:
        """In bytes."""
        return max((len(piece) * piece[0].dtype.itemsize for piece in _pieces(terms)), default=0)

    @staticmethod
    def is_paired(terms: Sequence[Expr]) -> bool:
        """Whether each two neighbours are unpacked by one set of instructions."""
        fields = _fields({str(at): piece for at, piece in enumerate(_pieces(terms))})
        return all(map(FieldPair.of, terms[::2], terms[1::2], repeat(fields)))

    def read(self, line: str, wanted: str = "") -> None:
        out = self.out
        for name, (first, *more) in self._pieces.items():
            if more:
                conditions = [wanted, "" if first.mask is TRUE else out.value(first.mask)]
                address = f"{out.buffer(first.tensor).name} + {out.index(first.offset)}"
                is_streamed = self.is_streamed and first.tensor not in out.kernel.local
                function = "es_stream" if is_streamed else "es_read"
                ok = " && ".join(filter(None, conditions)) or "true"
                out.line(f"{function}({name}[{line}], {address}, {ok});")
            else:
                out.line(f"if ({wanted}) " * bool(wanted) + f"{name}[{line}] = {out.value(first)};")

    def pack(self, line: str, target: str) -> None:
        """Fills the array `target` with the terms, two to a word."""
        out = self.out
        texts: dict[Expr, str] = {}

        def named(node: Expr, text: str) -> Expr:
            texts[variable := Tile(f"term {len(texts)}", (), node.dtype)] = text
            return variable

        pieces = {f"{name}[{line}]": piece for name, piece in self._pieces.items()}
        fields, loaded = _fields(pieces), dict[Expr, Expr]()
        for words, piece in pieces.items():
            for at, load in enumerate(piece):
                text = self._element(words, at, load.dtype) if piece[1:] else words
                loaded[load] = named(load, text)
        for node in walk(*self.terms) if fields else ():
            if field := float_field(node, fields):
                loaded[node] = named(node, field.as_float())
        with out.spelling(texts):
            for at, terms in enumerate(zip(self.terms[::2], self.terms[1::2], strict=True)):
                if fields and (both := FieldPair.of(*terms, fields)):
                    word = both.text(
                        out.texts(*(substitute(each, loaded) for each in both.factors))
                    )
                else:
                    word = self._rounded([substitute(term, loaded) for term in terms])
                out.line(f"{target}[{at}] = {word};")

    def _rounded(self, pair: Sequence[Expr]) -> str:
        if not all(map(_is_rounding, pair)):
            return "{} | {} << 16".format(*self.out.texts(*pair))
        low, high = self.out.texts(*(term.children[0] for term in pair))
        return f"es_pack_{pair[0].dtype}({low}, {high})"

    def _element(self, words: str, at: int, dtype: DType) -> str:
        cuda, (word, shift) = self.out.cuda, divmod(at * dtype.bits, 32)
        text = f"{words}[{word}]"
        if dtype.bits == 32:
            return text if dtype is DType.UINT32 else cuda.bitcast(text, DType.UINT32, dtype)
        text = f"({text} >> {shift})" if shift else text
        return cuda.convert(f"({cuda.element(dtype)}){text}", dtype, register_type(dtype))


def _is_rounding(term: Expr) -> bool:
    return isinstance(term, Apply) and term.name == "cast" and term.args[0].dtype is FLOAT32


def _fields(pieces: Mapping[str, list[Load]]) -> dict[Expr, Field]:
    """Where each integer lies in the registers that its piece is read into."""
    found: dict[Expr, Field] = {}
    for words, piece in pieces.items():
        dtype = piece[0].dtype
        for at, load in enumerate(piece if dtype.is_integer and dtype.bits <= 32 else ()):
            word, shift = divmod(at * dtype.bits, 32)
            text = f"{words}[{word}]" if piece[1:] else f"(unsigned){words}"
            found[load] = Field(text, shift, dtype.bits, dtype.kind == "int")
    return found


def _pieces(terms: Sequence[Expr]) -> list[list[Load]]:
    """The loads, as few reads as alignment and masks allow. One inside another's index is left."""
    neighbours: dict[object, dict[int, Load]] = defaultdict(dict)
    common = {*walk(terms[0])} & {*walk(terms[-1])}
    for load in find(Load, *terms):
        # Data may pick a whole run, as an expert's number does.
        data = tuple(each for each in (*load.indices, load.mask) if not each.is_index)
        if common.issuperset(data):
            form = Linear.of(_offset_within(load))
            key = load.tensor, load.mask, load.other, data, Linear(form.terms).expr()
            neighbours[key][form.constant] = load
    pieces = []
    for loads in neighbours.values():
        while loads:
            start = min(loads)
            count = _longest(loads[start], [start + at in loads for at in range(16)])
            pieces.append([loads.pop(start + at) for at in range(count)])
    return pieces


def _offset_within(load: Load) -> Expr:
    """Its offset, with an axis of unknown value for each index that comes from data."""
    pairs = enumerate(zip(load.indices, load.tensor.shape, strict=True))
    indices = (index if index.is_index else Axis(f"data {dim}", n) for dim, (index, n) in pairs)
    return as_expr(load.tensor.offset(tuple(indices)))


def _longest(first: Load, are_wanted: list[bool]) -> int:
    itemsize = first.dtype.itemsize
    aligned = min(first.tensor.alignment, 16), known_factor(_offset_within(first)) * itemsize
    counts = (size // itemsize for size in (16, 8, 4) if not any(each % size for each in aligned))
    is_plain = first.other.value == 0 and first.dtype is not DType.BOOL and itemsize <= 4
    return next((count for count in counts if is_plain and all(are_wanted[:count])), 1)
