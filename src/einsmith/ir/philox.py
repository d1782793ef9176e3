"""Random bits as integer arithmetic: Philox 4x32-10 (Salmon et al., SC 2011)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeVar

from einsmith.ir.build import apply, cast, const
from einsmith.ir.dtypes import FLOAT32, INT32, DType
from einsmith.ir.expr import Expr
from einsmith.ir.terms import Term, where

WORD, PAIR = DType.UINT32, DType.UINT64
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10
_DIGITS = 24


class Bits(Protocol):
    """A `Term`, or an array of the operator library."""

    def to(self, dtype: DType) -> Self: ...
    def __add__(self, other: Any, /) -> Self: ...
    def __mul__(self, other: Any, /) -> Self: ...
    def __and__(self, other: Any, /) -> Self: ...
    def __xor__(self, other: Any, /) -> Self: ...
    def __rshift__(self, other: Any, /) -> Self: ...


B = TypeVar("B", bound=Bits)


def philox(seed: B, block: B, stream: B, held: DType = WORD) -> list[B]:
    """Four words. The arguments are of 64 bits; the last two are the counter's halves.

    Between rounds a word is `held` in 32 bits, or in the low half of 64. That spares a CPU's
    vectors their conversions.
    """

    def halves(x: B) -> tuple[B, B]:
        return x.to(held), (x.to(PAIR) >> 32).to(held)

    def widened(word: B) -> B:
        return word.to(PAIR) if held is WORD else word & 2**32 - 1

    keys, words = halves(seed), [*halves(block), *halves(stream)]
    for turn in range(_ROUNDS):
        first, second = (
            key + step * turn % 2**32 for key, step in zip(keys, _KEY_STEPS, strict=True)
        )
        low0, high0 = halves(widened(words[0]) * _MULTIPLIERS[0])
        low2, high2 = halves(widened(words[2]) * _MULTIPLIERS[1])
        words = [high2 ^ words[1] ^ first, low2, high0 ^ words[3] ^ second, low0]
    return [word.to(WORD) for word in words]


def uniform(arguments: Sequence[Expr], held: DType = WORD) -> Expr:
    """The operation `uniform` of int64 `arguments`. Users keep seeds, so its bits never change.

    The first is the key and the last two are the counter. Any between them change the key, two
    for each block, which a loop over the last two does not repeat. Four neighbours along the last
    take the four words of one block, so a thread that has all four computes it once.
    """
    *leading, last = arguments
    zero = Term(const(0, PAIR))
    key, *between = [Term(cast(each, PAIR)) for each in leading] or [zero]
    stream = between.pop() if between else zero
    between += [zero + 2**63] * (len(between) % 2)
    for first, second in zip(between[::2], between[1::2], strict=True):
        low, high, _, _ = philox(key, first, second, held)
        key = high.to(PAIR) << 32 | low.to(PAIR)
    # The two bits that the division frees keep apart the calls with 1, 2 and more arguments.
    block = Term(cast(apply("floordiv", last, 4), PAIR)) + (min(len(leading), 2) << 62)
    words, place = philox(key, block, stream, held), Term(apply("mod", last, 4))
    is_even = Term(apply("mod", last, 2)).equals(0)
    word = where(place < 2, where(is_even, *words[:2]), where(is_even, *words[2:]))
    return ((word >> (32 - _DIGITS)).to(INT32).to(FLOAT32) * 2.0**-_DIGITS).expr
