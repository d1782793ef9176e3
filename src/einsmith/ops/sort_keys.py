"""Integer keys whose ascending order is a sort's, and entries that make them distinct."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from einsmith.ir.dtypes import FLOAT32, INT32, INT64, DType
from einsmith.ir.expr import Apply
from einsmith.language.values import Value
from einsmith.ops.array import Array, call, elementwise, full, where

_SIGNED = {16: DType.INT16, 32: INT32, 64: INT64}
_HALF = 16


def sort_keys(x: Array, descending: bool) -> Array:
    """As int32, or int64 for 64 bits. NaN is the greatest number, and the two zeros are equal."""
    x = x.rounded()
    if x.dtype.is_float:
        keys = _float_keys(x.to(FLOAT32) if x.dtype.bits < _HALF else x)
    elif x.dtype.kind == "uint" and x.dtype.bits >= _HALF:
        signed = _SIGNED[x.dtype.bits]
        keys = x.cast(signed) ^ signed.limits[0]
    else:
        keys = x
    keys = keys.cast(INT64 if x.dtype.bits == 64 else INT32)
    return ~keys if descending else keys


def key_bits(dtype: DType) -> int:
    """The width of a signed integer that holds any key of this type."""
    return 32 if dtype.is_float and dtype.bits < _HALF else max(dtype.bits, _HALF)


def _float_keys(x: Array) -> Array:
    signed = _SIGNED[x.dtype.bits]
    bits = elementwise(lambda value: Value(Apply("bitcast", (value.expr,), signed)), x)
    bits, most = bits.cast(INT32) if signed.bits < 32 else bits, signed.limits[1]
    size = bits & most
    return where(call("isnan", x), most, where(bits < 0, -size, size))


@dataclass(frozen=True)
class Entries:
    """Keys with the numbers that break their ties, in one word where both fit, or else in two."""

    words: tuple[Array, ...]

    @staticmethod
    def of(keys: Array, numbers: Array, bits: int, limit: int) -> Entries:
        """For keys of `bits` bits, and numbers below `limit`."""
        if bits == 64:
            return Entries((keys, numbers.cast(INT32).expand(keys.shape)))
        word = INT32 if bits == _HALF and limit < 2**_HALF else INT64
        return Entries((keys.cast(word) << word.bits // 2 | numbers.cast(word),))

    @property
    def numbers(self) -> Array:
        last = self.words[-1]
        return (last if self.is_wide else last & 2 ** (last.dtype.bits // 2) - 1).cast(INT64)

    @property
    def is_wide(self) -> bool:
        return len(self.words) > 1

    def map(self, function: Callable[[Array], Array]) -> Entries:
        return Entries(tuple(map(function, self.words)))

    def __lt__(self, other: Entries) -> Array:
        ours, theirs = self.words, other.words
        is_less = ours[0] < theirs[0]
        return is_less | (ours[0] == theirs[0]) & (ours[1] < theirs[1]) if self.is_wide else is_less


def last_word(word: Array) -> Array:
    """Padding: what follows every entry."""
    return full((), word.dtype.limits[1], word.dtype)
