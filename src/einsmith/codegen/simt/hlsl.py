"""The HLSL dialect, for compute shaders of Shader Model 5.0 and later.

Its bindings are numbered as WGSL's are: constants at `b0`, and each tensor a raw buffer from `u1`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from einsmith.codegen.names import bare
from einsmith.codegen.simt.c_family import KEYWORDS
from einsmith.codegen.simt.dialect import (
    INDENT,
    UINT32,
    BufferParameter,
    Dialect,
    HelperFunction,
    Module,
    ScalarParameter,
    register_type,
)
from einsmith.codegen.simt.pairs import DEFINITIONS, EMULATED, PairedIntegers
from einsmith.codegen.simt.wgsl_memory import ACCESSES, accessor
from einsmith.errors import TargetError
from einsmith.ir.dtypes import BOOL, FLOAT32, INT32, DType
from einsmith.ir.expr import Combine

_TYPES = {BOOL: "bool", INT32: "int", UINT32: "uint", FLOAT32: "float"}
_TYPES |= dict.fromkeys(EMULATED, "uint2")
_KEYWORDS = """in out inout cbuffer tbuffer groupshared precise shared sample sampler texture vector
matrix point line lineadj triangle triangleadj linear centroid nointerpolation noperspective discard
pass technique string compile interface packoffset row_major column_major snorm unorm dword indices
vertices primitives payload globallycoherent center stateblock pixelfragment vertexfragment asfloat
asuint asint all any clip cross distance dot length lerp lit mul noise normalize rcp reflect sign
step transpose frac exp log log2 pow sin cos tan ldexp frexp modf clamp saturate dst printf abort
value offset word seen old shift mask bits"""
_TAKEN = re.compile(
    r"(u?int|float|double|half|bool|dword|min\d+\w+?)\d*(_t\d?)?(x\d)?"
    r"|(RW|Append|Consume|Interlocked|Texture|Sampler|Wave|Quad|Ray|SV_|Group)\w*|\w*(Buffer|Stream)"
)
_ENTRY = """[numthreads({threads}, 1, 1)]
void {name}(uint es_thread : SV_GroupIndex, uint3 es_place : SV_GroupID) {{
  // A grid of over 65,535 groups has several rows, of equal length.
  const uint es_rows = (es_blocks + 65534u) / 65535u;
  const uint es_block = es_place.y * ((es_blocks + es_rows - 1u) / es_rows) + es_place.x;
  if (es_block >= es_blocks) return;"""
_DEFINITIONS = {
    "es_is_nan": "bool es_is_nan(float a) { return (asuint(a) << 1) > 0xff000000u; }",
    "es_leading_zeros": "uint es_leading_zeros(uint a) { return 31u - firstbithigh(a); }",
    "es_pick": "uint es_pick(uint a, uint b, bool c) { return c ? b : a; }\n"
    "uint2 es_pick(uint2 a, uint2 b, bool c) { return c ? b : a; }",
    # A compiler would merge x - n * high - n * low into one product, and lose the low part.
    "es_apart": "float es_apart(float a, float b, float c) {\n"
    "  return asfloat(asuint(mad(a, b, c)) | es_zero);\n}",
}
_FROM_WGSL = (
    (r"vec2(<u32>)?", "uint2"),
    (r"bitcast<(\w+)>", r"as \1"),
    *((rf"\b{old}\b", new) for old, new in (("u32", "uint"), ("i32", "int"), ("f32", "float"))),
    (r"\bas (\w+)\(", r"as\1("),
    (r"\b(\w+): (\w+)(?=[,)]| =)", r"\2 \1"),
    (r"\blet (\w+) =", r"let uint \1 ="),
    (r"\blet\b", "const"),
    (r"\bselect\b", "es_pick"),
    ("countLeadingZeros", "es_leading_zeros"),
)
_SWAP = """uint seen = {name}.Load(word), old;
[allow_uav_condition] do {{
  old = seen;
  {name}.InterlockedCompareExchange(word, old, {merged}, seen);
}} while (seen != old);"""


@dataclass(frozen=True)
class _WordHlsl(Dialect):
    """HLSL on the types of up to 32 bits."""

    def is_reserved(self, name: str) -> bool:
        return super().is_reserved(name) or _TAKEN.fullmatch(name) is not None

    def infix(self, name: str, left: str, right: str, dtype: DType) -> str:
        if dtype.is_float and name == "ne":  # a compiler may assume that no value is NaN
            return f"es_is_nan({bare(left)})" if left == right else f"(!({left} == {right}))"
        return super().infix(name, left, right, dtype)

    def unroll_by(self, count: int) -> str:
        return "[loop]"

    def load(self, buffer: BufferParameter, offset: str) -> str:
        if buffer.space == "shared":
            return f"{buffer.name}[{bare(offset)}]"
        return f"{accessor('load', buffer)}((int){offset})"

    def store(self, buffer: BufferParameter, offset: str, value: str) -> list[str]:
        if buffer.space == "shared":
            return [f"{buffer.name}[{bare(offset)}] = {bare(value)};"]
        return [f"{accessor('store', buffer)}((int){offset}, {bare(value)});"]

    def atomic(
        self, buffer: BufferParameter, offset: str, value: str, combine: Combine | None
    ) -> list[str]:
        access = "write" if combine is None else combine.value
        return [f"{accessor(access, buffer)}((int){offset}, {bare(value)});"]

    def module(self, module: Module) -> str:
        parameters = [*module.parameters.values()]
        entry = _ENTRY.format(threads=module.threads, name=module.name)
        functions = [*map(self._function, module.helpers), "\n".join([entry, *module.lines, "}\n"])]
        called = set(re.findall(r"\bes_\w+", "".join(functions)))
        fields = ["uint es_blocks;", "uint es_zero;"]
        variables, accessors = list[str](), list[str]()
        words = len(fields)
        for each in parameters:
            if isinstance(each, ScalarParameter):
                # A pair starts at a multiple of 8 bytes, as in WGSL.
                words += (is_padded := each.dtype in EMULATED and words % 2 == 1)
                fields += [f"uint es_padding_{words};"] * is_padded
                words += each.dtype.itemsize // 4
                fields.append(f"{self.type_name(each.dtype)} {each.name};")
                continue
            words += 1
            fields.append(f"int es_start_of_{each.name};")
            place = len(variables) + 1
            variables.append(f"RWByteAddressBuffer {each.name} : register(u{place});")
            accessors += self._accessors(each, called)
        for each in module.shared:
            variables.append(f"groupshared {self.type_name(each.dtype)} {each.name}[{each.size}];")
        constants = f"\n{INDENT}".join(["cbuffer es_launch : register(b0) {", *fields]) + "\n};"
        text = "\n".join([*accessors, *functions])
        for name, definition in reversed((_DEFINITIONS | _pair_functions()).items()):
            text = f"{definition}\n\n{text}" if f"{name}(" in text else text
        return "\n".join([constants, *variables, "", text])

    def _function(self, function: HelperFunction) -> str:
        parameters = ", ".join(f"{self.type_name(p.dtype)} {p.name}" for p in function.parameters)
        heading = f"{self.type_name(function.result)} {function.name}({parameters}) {{"
        return re.sub(r"\bmad\(", "es_apart(", "\n".join([heading, *function.lines, "}\n"]))

    def _accessors(self, buffer: BufferParameter, called: set[str]) -> Iterator[str]:
        held, size = self.type_name(register_type(buffer.dtype)), buffer.dtype.itemsize
        start = f"const uint es_at = (uint)(es_start_of_{buffer.name} + offset) * {size}u;"
        for access in (access for access in ACCESSES if accessor(access, buffer) in called):
            result, more = (held, "") if access == "load" else ("void", f", {held} value")
            heading = f"{result} {accessor(access, buffer)}(int offset{more}) {{"
            body = _packed if size < 4 else _word if size == 4 else _two_words
            lines = [heading, start, *body(buffer, access, held).splitlines()]
            yield f"\n{INDENT}".join(lines) + "\n}\n"


@dataclass(frozen=True)
class Hlsl(PairedIntegers, _WordHlsl):
    pair = "uint2"


@cache
def _pair_functions() -> dict[str, str]:
    found = {}
    for name, text in DEFINITIONS.items():
        for pattern, replacement in _FROM_WGSL:
            text = re.sub(pattern, replacement, text)
        found[name] = re.sub(r"(.*) -> (\w+)", rf"\2 {name}\1", text, count=1)
    return found


def _packed(buffer: BufferParameter, access: str, held: str) -> str:
    """A raw buffer is accessed in words, which other threads may be writing the rest of."""
    name, bits = buffer.name, buffer.dtype.bits
    start = "const uint word = es_at & ~3u, shift = (es_at & 3u) * 8u;\n"
    if access == "load":
        kind = "int" if buffer.dtype.kind == "int" else "uint"
        top = f"({kind})({name}.Load(word) << ({32 - bits}u - shift))"
        return f"{start}return ({held})({top} >> {32 - bits});"
    start += (
        f"const uint mask = {2**bits - 1:#x}u << shift, bits = ((uint)value << shift) & mask;\n"
    )
    if access == "write":
        return start + _SWAP.format(name=name, merged="(old & ~mask) | bits")
    merges = (
        f"{name}.InterlockedAnd(word, ~mask | bits, old);\n{name}.InterlockedOr(word, bits, old);"
    )
    return f"{start}uint old;\n{merges}"


def _word(buffer: BufferParameter, access: str, held: str) -> str:
    name = buffer.name
    if access == "load":
        return f"return as{held}({name}.Load(es_at));"
    if access in ("store", "write"):
        return f"{name}.Store(es_at, asuint(value));"
    if access == "add" and held != "float":
        return f"uint old;\n{name}.InterlockedAdd(es_at, asuint(value), old);"
    old = f"as{held}(old)"
    keeps = f"{old} {'>' if access == 'max' else '<'} value" + f" || es_is_nan({old})" * (
        held == "float"
    )
    merged = f"asuint({old} + value)" if access == "add" else f"({keeps}) ? old : asuint(value)"
    return "const uint word = es_at;\n" + _SWAP.format(name=name, merged=merged)


def _two_words(buffer: BufferParameter, access: str, held: str) -> str:
    """The planner lets integer writes meet only where they are equal, so none is torn."""
    name = buffer.name
    if access == "load":
        return f"return {name}.Load2(es_at);"
    if access in ("store", "write"):
        return f"{name}.Store2(es_at, value);"
    if access != "add":
        raise TargetError(f"a scatter into {buffer.dtype} needs atomics that this device lacks")
    return (
        f"uint old;\n{name}.InterlockedAdd(es_at, value.x, old);\n"
        f"{name}.InterlockedAdd(es_at + 4u, value.y + (old > ~value.x ? 1u : 0u), old);"
    )


def hlsl() -> Hlsl:
    """HLSL's exp, log and sin are too inaccurate to use."""
    exact = ("abs", "floor", "ceil", "trunc", "round", "sqrt")
    return Hlsl(
        language="hlsl",
        types=_TYPES,
        functions={(name, FLOAT32): f"{name}({{0}})" for name in exact}
        | {("fma", FLOAT32): "mad({0}, {1}, {2})"}
        | {(n, dtype): f"{n}({{0}}, {{1}})" for n in ("max", "min") for dtype in (INT32, UINT32)}
        | {(f"approx_{name}", FLOAT32): f"{name}({{0}})" for name in ("exp", "exp2")}
        | {("bitcast", FLOAT32): "asuint({0})", ("bitcast", UINT32): "asfloat({0})"},
        keywords=KEYWORDS | set(_KEYWORDS.split()),
        thread="es_thread",
        block="es_block",
        barrier="GroupMemoryBarrierWithGroupSync();",
        unroll="[unroll]",
        emulates_int64=True,
        has_signed_remainder=False,
        suffixes={UINT32: "u", FLOAT32: "f"},
    )
