"""Storage buffers in WGSL, which has no type under 32 bits, and atomics only on atomic types.

A tensor that cannot be a plain array is accessed through small functions, generated here.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from einsmith.codegen.simt.dialect import UINT32, UINT64, BufferParameter, register_type, unsigned
from einsmith.errors import TargetError
from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType

TYPES = {BOOL: "bool", INT32: "i32", UINT32: "u32", INT64: "i64", UINT64: "u64"}
TYPES |= {FLOAT32: "f32", FLOAT64: "f64"}
PAIR = "vec2<u32>"
"""A 64-bit integer in standard WGSL, as its low and high words."""

ACCESSES = ("load", "store", "write", "add", "max", "min")
"""`write` is a store that may race with others to the same element."""

_SWAP = """var seen = atomicLoad(&{word});
loop {{
  let swap = atomicCompareExchangeWeak(&{word}, seen, {merged});
  if swap.exchanged {{ break; }}
  seen = swap.old_value;
}}"""
_ADD_IN_HALVES = """let low = {low};
let carry = u32(atomicAdd(&{name}[2 * es_at], low) > ~low);
atomicAdd(&{name}[2 * es_at + 1], {high} + carry);"""


def is_plain(buffer: BufferParameter) -> bool:
    return buffer.dtype.bits >= 32 and not buffer.atomic and not is_in_vectors(buffer)


def is_in_vectors(buffer: BufferParameter, count: int = 4) -> bool:
    return buffer.is_panel and buffer.dtype is FLOAT32 and count == 4


def panel_storage(buffer: BufferParameter, called: Collection[str]) -> tuple[str, list[str]]:
    """The type of a product's panels, and their accessors.

    It is an array of vectors only if all stores are whole: one to a component may write them all.
    """
    name = buffer.name
    if accessor("store", buffer) in called:
        kind, one = f"array<f32, {buffer.size}>", f"{name}[offset]"
        places = [f"{name}[offset + {at}]" for at in range(4)]
        four = f"vec4({', '.join(places)})"
        stores = " ".join(f"{place} = value[{at}];" for at, place in enumerate(places))
    else:
        kind, four = f"array<vec4<f32>, {-(-buffer.size // 4)}>", f"{name}[offset >> 2u]"
        one, stores = f"{four}[offset & 3]", f"{four} = value;"
    texts = {
        "load": f") -> f32 {{\n  return {one};",
        "load4": f") -> vec4<f32> {{\n  return {four};",
        "store": f", value: f32) {{\n  {one} = value;",
        "store4": f", value: vec4<f32>) {{\n  {stores}",
    }
    named = ((accessor(access, buffer), text) for access, text in texts.items())
    return kind, [f"fn {each}(offset: i32{text}\n}}\n" for each, text in named if each in called]


def accessor(access: str, buffer: BufferParameter) -> str:
    return f"es_{access}_in_{buffer.name}"


@dataclass(frozen=True)
class StorageBinding:
    """A tensor's storage buffer, and the accessor functions that a kernel needs for it."""

    buffer: BufferParameter
    held: str
    """The type of an element in a register."""
    accesses: Collection[str]
    has_wide_atomics: bool

    @property
    def element(self) -> str:
        """The type of the array's elements."""
        dtype = self.buffer.dtype
        if self._is_packed or self._is_halved:
            return "atomic<u32>" if self.buffer.written else "u32"
        if self._is_atomic:
            return f"atomic<{TYPES[unsigned(dtype) if dtype.is_float else dtype]}>"
        return self.held

    def functions(self) -> list[str]:
        held, texts = self.held, []
        for access in self.accesses:
            body = self._body(access)
            lines = [f"let es_at = es_launch.{self.buffer.name} + offset;", *body.splitlines()]
            ending = f") -> {held}" if access == "load" else f", value: {held})"
            heading = f"fn {accessor(access, self.buffer)}(offset: i32{ending} {{"
            texts.append("\n  ".join([heading, *lines]) + "\n}\n")
        return texts

    @property
    def _is_packed(self) -> bool:
        return self.buffer.dtype.bits < 32

    @property
    def _is_atomic(self) -> bool:
        return self.buffer.atomic and (self.buffer.dtype.bits == 32 or self.has_wide_atomics)

    @property
    def _is_halved(self) -> bool:
        """Whether a 64-bit integer is accessed as two atomic words, for want of a wider atomic."""
        if self.held == PAIR:
            return self.buffer.atomic
        is_summed = self.buffer.dtype.is_integer and "add" in self.accesses
        return is_summed and not self._is_atomic and set(self.accesses) <= {"add", "load"}

    def _body(self, access: str) -> str:
        if self._is_packed:
            return self._packed(access)
        if self._is_halved and access not in ("max", "min"):
            return self._halved(access)
        return self._whole(access)

    def _packed(self, access: str) -> str:
        dtype = self.buffer.dtype
        word = f"{self.buffer.name}[u32(es_at) / {32 // dtype.bits}u]"
        shift = f"let shift = u32(es_at) % {32 // dtype.bits}u * {dtype.bits}u;\n"
        if access == "load":
            word = f"atomicLoad(&{word})" if self.buffer.written else word
            return f"{shift}return {_unpacked(word, dtype)};"
        masks = f"let mask = {2**dtype.bits - 1:#x}u << shift;\n"
        masks += "let bits = (u32(value) << shift) & mask;\n"
        if access == "store":
            return f"{shift}{masks}atomicAnd(&{word}, ~mask | bits);\natomicOr(&{word}, bits);"
        return shift + masks + _SWAP.format(word=word, merged="(seen & ~mask) | bits")

    def _halved(self, access: str) -> str:
        name, is_pair = self.buffer.name, self.held == PAIR
        words = [f"&{name}[2 * es_at{step}]" for step in ("", " + 1")]
        if access == "load":
            low, high = (f"atomicLoad({word})" for word in words)
            joined = f"{low}, {high}" if is_pair else f"u64({low}) | (u64({high}) << 32u)"
            return f"return {self.held}({joined});"
        low, high = ("value.x", "value.y") if is_pair else ("u32(value)", "u32(value >> 32u)")
        if access == "add":
            return _ADD_IN_HALVES.format(name=name, low=low, high=high)
        # No value is torn: the planner lets integer writes meet only where they are equal.
        return f"atomicStore({words[0]}, {low});\natomicStore({words[1]}, {high});"

    def _whole(self, access: str) -> str:
        dtype, held, word = self.buffer.dtype, self.held, f"{self.buffer.name}[es_at]"
        if not self._is_atomic:
            if access in ("add", "max", "min"):
                raise TargetError(f"a scatter into {dtype} needs atomics that this device lacks")
            return f"return {word};" if access == "load" else f"{word} = value;"
        into, back = ("", "")
        if dtype.is_float:
            into, back = f"bitcast<{TYPES[unsigned(dtype)]}>", f"bitcast<{held}>"
        if access == "load":
            return f"return {back}(atomicLoad(&{word}));"
        if access in ("store", "write"):
            return f"atomicStore(&{word}, {into}(value));"
        if not dtype.is_float:
            return f"atomic{access.title()}(&{word}, value);"
        old = f"{back}(seen)"
        if access == "add":
            return _SWAP.format(word=word, merged=f"{into}({old} + value)")
        keeps = f"({old} {'>' if access == 'max' else '<'} value) | {is_nan(old, dtype)}"
        return _SWAP.format(word=word, merged=f"select({into}(value), seen, {keeps})")


def is_nan(text: str, dtype: DType) -> str:
    """Tests the bits, since a WGSL compiler may assume that no float is NaN."""
    if dtype is FLOAT32:
        return f"((bitcast<u32>({text}) << 1u) > 0xff000000u)"
    return f"((bitcast<u64>({text}) << 1u) > 0xffe0000000000000lu)"


def _unpacked(word: str, dtype: DType) -> str:
    if dtype.kind == "int":
        return f"extractBits(i32({word}), shift, {dtype.bits}u)"
    bits = f"extractBits({word}, shift, {dtype.bits}u)"
    return bits if dtype.is_float else f"{TYPES[register_type(dtype)]}({bits})"
