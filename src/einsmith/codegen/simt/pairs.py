"""64-bit integers for shading languages that lack them: each is a vector of two 32-bit words.

`x` is the low word and `y` the high one, which is also how a tensor or a uniform stores them. The
bitwise operators and a choice work on such a pair as they are, and the rest are the functions here.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import ClassVar

from einsmith.codegen.names import bare
from einsmith.codegen.simt.dialect import UINT32, UINT64, Dialect
from einsmith.ir.dtypes import FLOAT32, INT32, INT64, DType

EMULATED = (INT64, UINT64)
_BITWISE = ("and", "or", "xor")
_BY_SIGN = ("lt", "le", "shr", "div", "rem")
"""The operations that differ between int64 and uint64."""

# No function loops, and only division branches. A pair is shifted by under 64, and a word by under
# 32, so the bits that cross between the words go in two steps.
_FUNCTIONS = """
fn es_pair_from_i32(a: i32) -> vec2<u32> {
  return vec2(u32(a), u32(a >> 31u));
}
fn es_pair_add(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let low = a.x + b.x;
  return vec2(low, a.y + b.y + u32(low < a.x));
}
fn es_pair_sub(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return vec2(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}
fn es_pair_mul(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let a0 = a.x & 0xffffu;
  let a1 = a.x >> 16u;
  let b0 = b.x & 0xffffu;
  let b1 = b.x >> 16u;
  let first = a1 * b0 + ((a0 * b0) >> 16u);
  let second = a0 * b1 + (first & 0xffffu);
  let carry = a1 * b1 + (first >> 16u) + (second >> 16u);
  return vec2(a.x * b.x, carry + a.x * b.y + a.y * b.x);
}
fn es_pair_eq(a: vec2<u32>, b: vec2<u32>) -> bool {
  return (a.x == b.x) & (a.y == b.y);
}
fn es_pair_ne(a: vec2<u32>, b: vec2<u32>) -> bool {
  return (a.x != b.x) | (a.y != b.y);
}
fn es_pair_lt_uint(a: vec2<u32>, b: vec2<u32>) -> bool {
  return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x));
}
fn es_pair_lt_int(a: vec2<u32>, b: vec2<u32>) -> bool {
  return (i32(a.y) < i32(b.y)) | ((a.y == b.y) & (a.x < b.x));
}
fn es_pair_le_uint(a: vec2<u32>, b: vec2<u32>) -> bool {
  return !es_pair_lt_uint(b, a);
}
fn es_pair_le_int(a: vec2<u32>, b: vec2<u32>) -> bool {
  return !es_pair_lt_int(b, a);
}
fn es_pair_shl(a: vec2<u32>, n: u32) -> vec2<u32> {
  let k = n & 31u;
  let low = a.x << k;
  return select(vec2(0u, low), vec2(low, (a.y << k) | ((a.x >> 1u) >> (31u - k))), n < 32u);
}
fn es_pair_shr_uint(a: vec2<u32>, n: u32) -> vec2<u32> {
  let k = n & 31u;
  let high = a.y >> k;
  return select(vec2(high, 0u), vec2((a.x >> k) | ((a.y << 1u) << (31u - k)), high), n < 32u);
}
fn es_pair_shr_int(a: vec2<u32>, n: u32) -> vec2<u32> {
  let fill = u32(i32(a.y) >> 31u);
  return es_pair_shr_uint(a ^ vec2(fill, fill), n) ^ vec2(fill, fill);
}
fn es_pair_negated_if(a: vec2<u32>, negate: bool) -> vec2<u32> {
  return select(a, es_pair_sub(vec2(0u, 0u), a), negate);
}
fn es_pair_abs(a: vec2<u32>) -> vec2<u32> {
  return es_pair_negated_if(a, i32(a.y) < 0);
}
fn es_pair_quotient_digit(top: u32, next: u32, b: u32) -> u32 {
  // (top * 2^16 + next) / b, where top < b and b's high bit is set: a step of Knuth's algorithm D.
  let guess = top / (b >> 16u);
  let needed = guess * (b & 0xffffu);
  let left = ((top - guess * (b >> 16u)) << 16u) | next;
  return guess - select(0u, 1u + u32(b < needed - left), left < needed);
}
fn es_pair_quotient_word(a: vec2<u32>, b: u32) -> u32 {
  // a / b, where a.y < b and b's high bit is set.
  let high = es_pair_quotient_digit(a.y, a.x >> 16u, b);
  let rest = ((a.y << 16u) | (a.x >> 16u)) - high * b;
  return (high << 16u) | es_pair_quotient_digit(rest, a.x & 0xffffu, b);
}
fn es_pair_div_uint(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  if ((a.y | b.y) == 0u) { return vec2(a.x / b.x, 0u); }
  if (b.y == 0u) {
    let n = countLeadingZeros(b.x);
    return vec2(es_pair_quotient_word(es_pair_shl(vec2(a.x, a.y % b.x), n), b.x << n), a.y / b.x);
  }
  // Dividing by b's leading 32 bits gives the quotient, or one more.
  let n = countLeadingZeros(b.y);
  let guess = es_pair_quotient_word(es_pair_shr_uint(a, 1u), es_pair_shl(b, n).y) >> (31u - n);
  let least = guess - u32(guess != 0u);
  let rest: vec2<u32> = es_pair_sub(a, es_pair_mul(vec2(least, 0u), b));
  return vec2(least + u32(es_pair_le_uint(b, rest)), 0u);
}
fn es_pair_div_int(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return es_pair_negated_if(es_pair_div_uint(es_pair_abs(a), es_pair_abs(b)), i32(a.y ^ b.y) < 0);
}
fn es_pair_rem_uint(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return es_pair_sub(a, es_pair_mul(es_pair_div_uint(a, b), b));
}
fn es_pair_rem_int(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return es_pair_sub(a, es_pair_mul(es_pair_div_int(a, b), b));
}
fn es_pair_uint_to_f32(a: vec2<u32>) -> f32 {
  // Rounds to nearest even on the bits, since a shader's own conversion may round either way.
  let n = select(countLeadingZeros(a.y), 32u + countLeadingZeros(a.x | 1u), a.y == 0u);
  let top: vec2<u32> = es_pair_shl(a, n);
  let dropped = (top.y & 0xffu) | u32(top.x != 0u);
  let mantissa = top.y >> 8u;
  let bits = ((189u - n) << 23u) + mantissa + u32(0x80u < dropped + (mantissa & 1u));
  return bitcast<f32>(select(bits, 0u, top.y == 0u));
}
fn es_pair_int_to_f32(a: vec2<u32>) -> f32 {
  return bitcast<f32>(bitcast<u32>(es_pair_uint_to_f32(es_pair_abs(a))) | (a.y & 0x80000000u));
}
fn es_pair_from_f32(a: f32) -> vec2<u32> {
  // Truncates. The language leaves the result open where the integer type cannot hold it.
  let bits = bitcast<u32>(a);
  let exponent = (bits >> 23u) & 0xffu;
  let digits = (bits << 8u) | 0x80000000u;
  let size: vec2<u32> = es_pair_shr_uint(vec2(0u, digits), (190u - exponent) & 63u);
  return es_pair_negated_if(select(size, vec2(0u, 0u), exponent < 127u), i32(bits) < 0);
}
"""
DEFINITIONS = dict(re.findall(r"^fn (\w+)(\(.*?^})", _FUNCTIONS, re.MULTILINE | re.DOTALL))
"""Each function's WGSL after its name, callees first. They keep to what `hlsl.py` translates."""


@dataclass(frozen=True)
class PairedIntegers(Dialect):
    """It goes before the dialect's own class among the bases."""

    pair: ClassVar[str]
    """What makes a pair from its words."""

    def literal(self, value: bool | int | float, dtype: DType) -> str:
        if dtype not in EMULATED:
            return super().literal(value, dtype)
        high, low = divmod(int(value) % 2**64, 2**32)
        return f"{self.pair}({self.literal(low, UINT32)}, {self.literal(high, UINT32)})"

    def convert(self, text: str, source: DType, dtype: DType) -> str:
        self.type_name(dtype)
        if source in EMULATED:
            if dtype is FLOAT32:
                return f"es_pair_{source.kind}_to_f32({bare(text)})"
            if dtype in EMULATED:
                return text
            return f"{text}.x" if dtype is UINT32 else super().convert(f"{text}.x", UINT32, dtype)
        if dtype not in EMULATED:
            return super().convert(text, source, dtype)
        if source in (INT32, FLOAT32):
            return f"es_pair_from_{'i32' if source is INT32 else 'f32'}({bare(text)})"
        low = bare(text) if source is UINT32 else self.convert(text, source, UINT32)
        return f"{self.pair}({low}, 0u)"

    def infix(self, name: str, left: str, right: str, dtype: DType) -> str:
        if dtype not in EMULATED or name in _BITWISE:
            return super().infix(name, left, right, dtype)
        if name == "mul" and right == self.literal(-1, dtype):  # how indices are subtracted
            name, left, right = "sub", self.literal(0, dtype), left
        if name in ("shl", "shr"):
            count = re.fullmatch(rf"{self.pair}\((\d+u), 0u\)", right)
            right = count[1] if count else self.convert(right, dtype, UINT32)
        title = f"{name}_{dtype.kind}" if name in _BY_SIGN else name
        return f"es_pair_{title}({bare(left)}, {bare(right)})"

    def loop(self, name: str, dtype: DType, start: str, stop: str, step: int) -> str:
        if dtype not in EMULATED:
            return super().loop(name, dtype, start, stop, step)
        first = self.declare(name, dtype, start, mutable=True)
        following = self.infix("add", name, self.literal(step, dtype), dtype)
        return f"for ({first} {self.infix('lt', name, stop, dtype)}; {name} = {following})"
