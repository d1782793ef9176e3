"""Small integers become floats with no conversion instruction, of which a GPU has few.

A field is masked into a mantissa where it lies, under the exponent that makes its last bit 1.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from einsmith.ir.dtypes import FLOAT32, DType
from einsmith.ir.expr import Apply, Const, Expr

_MANTISSA = 23
_WIDEST, _LARGEST_BIAS = 8, 1024
_HALVES = {DType.BFLOAT16: (0x4300, 128), DType.FLOAT16: (0x6400, 1024)}
"""The code and the value of the least number whose last bit is 1."""
_BOTH = 0x10001


@dataclass(frozen=True)
class Field:
    """`width` bits from bit `shift` of the register `word`, plus `bias`."""

    word: str
    shift: int
    width: int
    is_signed: bool
    bias: int = 0

    @property
    def limits(self) -> tuple[int, int]:
        least = -(1 << self.width - 1) if self.is_signed else 0
        return least + self.bias, least + (1 << self.width) - 1 + self.bias

    def as_float(self) -> str:
        word, shift = self.word, self.shift
        if shift + self.width > _MANTISSA:
            moved = min(shift, 16)
            word, shift = f"{word} >> {moved}", shift - moved
        sign = self.is_signed << self.width - 1
        one = (127 + _MANTISSA - shift) << _MANTISSA
        mask = (1 << self.width) - 1
        bits = f"es_bits({word}, {mask << shift:#x}, {one | sign << shift:#x})"
        return f"(__uint_as_float({bits}) - {2 ** (_MANTISSA - shift) + sign - self.bias}.0f)"


@dataclass(frozen=True)
class FieldPair:
    """Two 16-bit terms at once: a field and the one 16 bits above it, times a scale, plus a shift.

    Each instruction rounds only its exact result, so the terms are those that float32 would give.
    """

    low: Field
    dtype: DType
    factors: tuple[Expr, ...]
    """Any scale, and then any shift, in `dtype`."""

    @staticmethod
    def of(first: Expr, second: Expr, words: Mapping[Expr, Field]) -> FieldPair | None:
        low, high = (_scaled_field(each, words) for each in (first, second))
        if low is None or high != (replace(low[0], shift=low[0].shift + 16), low[1]):
            return None
        field, (_, unit) = low[0], _HALVES[first.dtype]
        fits = 1 << field.width <= unit and abs(field.bias) <= unit // 2
        is_byte = field.is_signed and field.width == 8 and not field.bias
        return FieldPair(field, first.dtype, low[1]) if fits or is_byte else None

    def text(self, factors: Sequence[str]) -> str:
        """Given the texts of `factors`."""
        field, (one, unit) = self.low, _HALVES[self.dtype]
        word, sign = f"{field.word} >> {field.shift}", field.is_signed << field.width - 1

        def masked(mask: int, base: int) -> str:
            return f"es_bits({word}, {mask * _BOTH:#x}, {base * _BOTH:#x})"

        if 1 << field.width > unit:
            # A mantissa of seven bits has no room for the sign, which doubles the other term.
            terms = masked(unit - 1, one), masked(sign, one)
        else:
            offset = int(np.array(unit + sign - field.bias, self.dtype.numpy).view(np.uint16))
            terms = masked((1 << field.width) - 1, one | sign), f"{offset * _BOTH:#x}"
        text = f"es_sub_{self.dtype}({', '.join(terms)})"
        operands = [text, *(f"{each} * {_BOTH:#x}u" for each in factors)]
        name = ("", "mul", "fma")[len(factors)]
        return f"es_{name}_{self.dtype}({', '.join(operands)})" if factors else text


def _scaled_field(term: Expr, words: Mapping[Expr, Field]) -> tuple[Field, tuple[Expr, ...]] | None:
    """A 16-bit term's field, with the 16-bit values that scale and shift it."""
    if not (isinstance(term, Apply) and term.name == "cast" and term.dtype in _HALVES):
        return None
    value = term.args[0]
    is_scaled = isinstance(value, Apply) and value.name in ("mul", "fma")
    args = value.children if is_scaled else (value,)
    for at in range(min(len(args), 2)):
        rest = (*args[:at], *args[at + 1 :])
        narrow = tuple(
            each.args[0] for each in rest if isinstance(each, Apply) and each.name == "cast"
        )
        are_narrow = [each.dtype for each in narrow] == [term.dtype] * len(rest)
        if are_narrow and (field := float_field(args[at], words)):
            return field, narrow
    return None


def float_field(node: Expr, words: Mapping[Expr, Field]) -> Field | None:
    """The small field whose value the float32 `node` has. `words` has those of the loads."""
    found = _field(node, words) if node.dtype is FLOAT32 else None
    return found if found and found.width <= _WIDEST and abs(found.bias) < _LARGEST_BIAS else None


def _field(node: Expr, words: Mapping[Expr, Field]) -> Field | None:
    if node in words:
        return words[node]
    if not isinstance(node, Apply) or (found := _field(node.args[0], words)) is None:
        return None
    match node:
        case Apply("cast"):
            pass
        case Apply("add" | "sub" as name, (_, Const(number))) if float(number).is_integer():
            found = replace(found, bias=found.bias + int(number if name == "add" else -number))
        case Apply("shr", (_, Const(int(by)))) if not found.bias and 0 <= by < found.width:
            found = replace(found, shift=found.shift + by, width=found.width - by)
        case Apply("and", (_, Const(int(mask)))) if not found.bias and mask > 0:
            if mask & (mask + 1) or (found.is_signed and mask.bit_length() > found.width):
                return None
            found = replace(found, width=min(mask.bit_length(), found.width), is_signed=False)
        case Apply("xor", (_, Const(int(sign)))) if sign == 1 << found.width - 1:
            if found.is_signed or found.bias:
                return None
            found = replace(found, is_signed=True, bias=sign)  # as in `(nibble ^ 8) - 8`
        case _:
            return None
    least, most = found.limits
    if node.dtype.is_integer:
        low, high = node.dtype.limits
    else:
        low, high = (-(2**_MANTISSA), 2**_MANTISSA) if node.dtype is FLOAT32 else (0, -1)
    return found if low <= least and most <= high else None
