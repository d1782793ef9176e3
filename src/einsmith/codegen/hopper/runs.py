"""A thread's run of an operand's terms: read in wide pieces, unpacked, and rounded in pairs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from einsmith.codegen.hopper.writer import Writer
from einsmith.codegen.simt.dialect import register_type
from einsmith.ir.build import TRUE
from einsmith.ir.dtypes import FLOAT32, DType
from einsmith.ir.expr import Apply, Const, Expr
from einsmith.ir.linear import Linear, known_factor
from einsmith.ir.walk import find, rewrite, substitute
from einsmith.lower.tile import Load, Tile

_MANTISSA = 23


class TermRun:
    """The terms of each of a thread's `lines`, and the registers that their reads fill."""

    def __init__(self, out: Writer, terms: Sequence[Expr], lines: int, is_streamed: bool) -> None:
        self.out, self.terms, self.is_streamed = out, terms, is_streamed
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

    def read(self, line: str, wanted: str = "") -> None:
        out = self.out
        for name, (first, *more) in self._pieces.items():
            if more:
                conditions = [wanted, "" if first.mask is TRUE else out.value(first.mask)]
                address = f"{out.buffer(first.tensor).name} + {out.index(first.offset)}"
                function = "es_stream" if self.is_streamed else "es_read"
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

        def unpacked(node: Expr) -> Expr | None:
            text = _field(node, texts)
            return named(node, text) if text else None

        loaded: dict[Expr, Expr] = {}
        for name, piece in self._pieces.items():
            for at, load in enumerate(piece):
                words = f"{name}[{line}]"
                loaded[load] = named(
                    load, self._element(words, at, load.dtype) if piece[1:] else words
                )
        terms = [rewrite(substitute(term, loaded), unpacked) for term in self.terms]
        with out.spelling(texts):
            for at in range(0, len(terms), 2):
                pair = terms[at : at + 2]
                if all(map(_is_rounding, pair)):
                    low, high = out.texts(*(term.children[0] for term in pair))
                    out.line(f"{target}[{at // 2}] = es_pack_{pair[0].dtype}({low}, {high});")
                else:
                    out.line("{}[{}] = {} | {} << 16;".format(target, at // 2, *out.texts(*pair)))

    def _element(self, words: str, at: int, dtype: DType) -> str:
        cuda, (word, shift) = self.out.cuda, divmod(at * dtype.bits, 32)
        text = f"{words}[{word}]"
        if dtype.bits == 32:
            return text if dtype is DType.UINT32 else cuda.bitcast(text, DType.UINT32, dtype)
        text = f"({text} >> {shift})" if shift else text
        return cuda.convert(f"({cuda.element(dtype)}){text}", dtype, register_type(dtype))


def _is_rounding(term: Expr) -> bool:
    return isinstance(term, Apply) and term.name == "cast" and term.args[0].dtype is FLOAT32


def _pieces(terms: Sequence[Expr]) -> list[list[Load]]:
    """The loads, as few reads as alignment and masks allow. One inside another's index is left."""
    neighbours: dict[object, dict[int, Load]] = defaultdict(dict)
    for load in find(Load, *terms):
        if load.offset.is_index and load.mask.is_index:
            form = Linear.of(load.offset)
            key = load.tensor, load.mask, load.other, Linear(form.terms).expr()
            neighbours[key][form.constant] = load
    pieces = []
    for loads in neighbours.values():
        while loads:
            start = min(loads)
            count = _longest(loads[start], [start + at in loads for at in range(16)])
            pieces.append([loads.pop(start + at) for at in range(count)])
    return pieces


def _longest(first: Load, are_wanted: list[bool]) -> int:
    itemsize = first.dtype.itemsize
    aligned = min(first.tensor.alignment, 16), known_factor(first.offset) * itemsize
    counts = (size // itemsize for size in (16, 8, 4) if not any(each % size for each in aligned))
    is_plain = first.other.value == 0 and first.dtype is not DType.BOOL and itemsize <= 4
    return next((count for count in counts if is_plain and all(are_wanted[:count])), 1)


def _field(node: Expr, texts: dict[Expr, str]) -> str | None:
    """A bit field plus a constant as a float32, with no shift and no conversion.

    The field is left where it lies in a mantissa, under the exponent that makes its last bit 1.
    """
    if not (isinstance(node, Apply) and node.name == "cast" and node.dtype is FLOAT32):
        return None
    value, bias, shift = node.args[0], 0, 0
    match value:
        case Apply("add" | "sub" as name, (inner, Const(int(number)))) if value.dtype.kind == "int":
            value, bias = inner, number if name == "add" else -number
    match value:
        case Apply("and", (word, Const(int(mask)))) if 0 < mask < 256 and abs(bias) < 64:
            match word:
                case Apply("shr", (whole, Const(int(distance)))):
                    word, shift = whole, distance
            is_inside = shift >= 0 and shift + mask.bit_length() <= min(word.dtype.bits, 32)
            if word in texts and is_inside and mask + bias <= value.dtype.limits[1]:
                text = f"(unsigned){texts[word]}"
                if shift >= 16:
                    text, shift = f"{text} >> 16", shift - 16
                one = (127 + _MANTISSA - shift) << _MANTISSA
                field = f"es_field({text}, {mask << shift:#x}, {one:#x})"
                return f"({field} - {2 ** (_MANTISSA - shift) - bias}.0f)"
    return None
