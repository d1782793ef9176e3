"""The WGSL dialect, with wgpu's 64-bit types. `wgsl_int64.py` serves devices without them.

Binding 0 holds the grid's size, a zero, and then one field for each argument: a scalar's value, or
the element of its binding at which a tensor starts. `webgpu/driver.py` fills it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from einsmith.codegen.names import bare
from einsmith.codegen.simt.dialect import (
    BITCASTS,
    INDENT,
    UINT32,
    UINT64,
    BufferParameter,
    Dialect,
    HelperFunction,
    Module,
    ScalarParameter,
    register_type,
)
from einsmith.codegen.simt.wgsl_memory import (
    ACCESSES,
    TYPES,
    StorageBinding,
    accessor,
    is_in_vectors,
    is_nan,
    is_plain,
    panel_storage,
)
from einsmith.devices.device import Device
from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from einsmith.ir.expr import Combine

_KEYWORDS = """alias break case const const_assert continue continuing default diagnostic discard
else enable false fn for if let loop override requires return struct switch true var while NULL Self
abstract active alignas alignof as asm asm_fragment async attribute auto await become binding_array
cast catch class co_await co_return co_yield coherent column_major common compile compile_fragment
concept const_cast consteval constexpr constinit crate debugger decltype delete demote
demote_to_helper do dynamic_cast enum explicit export extends extern external fallthrough filter
final finally friend from fxgroup get goto groupshared highp impl implements import inline
instanceof interface layout lowp macro macro_rules match mediump meta mod module move mut mutable
namespace new nil noexcept noinline nointerpolation non_coherent noncoherent noperspective null
nullptr of operator package packoffset partition pass patch pixelfragment precise precision premerge
priv protected pub public readonly ref regardless register reinterpret_cast require resource
restrict self set shared sizeof smooth snorm static static_assert static_cast std subroutine super
target template this thread_local throw trait try type typedef typeid typename typeof union unless
unorm unsafe unsized use using varying virtual volatile wgsl where with writeonly yield
array atomic ptr sampler sampler_comparison f16 i16 u16 bitcast select extractBits function private
storage uniform workgroup read write read_write offset value seen swap low carry shift mask bits"""
"""WGSL's reserved words, and the accessors' local names, which would shadow a tensor's."""
_TAKEN = re.compile(r"(vec\d|mat\dx\d)[fhiu]?|(texture|atomic|ray|acceleration)\w+", re.IGNORECASE)

_SUFFIXES = {INT32: "i", UINT32: "u", INT64: "li", UINT64: "lu", FLOAT32: "f", FLOAT64: "lf"}
_EXACT = ("abs", "floor", "ceil", "trunc", "round", "sqrt")
_DEFINITIONS = {
    "es_as_f32": "(bits: u32) -> f32 { return bitcast<f32>(bits); }",
    "es_as_f64": "(bits: u64) -> f64 { return bitcast<f64>(bits); }",
    **{
        f"es_apart_{real}": f"(a: {real}, b: {real}, c: {real}) -> {real} {{\n"
        f"  return bitcast<{real}>(bitcast<{bits}>(fma(a, b, c)) | {bits}(es_launch.es_zero));\n}}"
        for real, bits in (("f32", "u32"), ("f64", "u64"))
    },
    # lavapipe 22 can miscompile the plain forms of these: two masks, and i64(a) < constant.
    **{
        f"es_signed_{real}": f"(a: {real}, b: {real}) -> {real} {{\n"
        f"  let sign = (bitcast<{bits}>(b) >> {top}u) << {top}u;\n"
        f"  return bitcast<{real}>(bitcast<{bits}>(abs(a)) | sign);\n}}"
        for real, bits, top in (("f32", "u32", 31), ("f64", "u64", 63))
    },
    "es_widened": "(a: i32) -> i64 { return i64(u64(u32(a) ^ 0x80000000u)) - 0x80000000li; }",
    # A GPU's quotient may be 2.5 last places off. One correction makes a whole one exact.
    # The zero hides the division, or the compiler would compute (a + rest) / b.
    "es_quotient": """(a: f32, b: f32) -> f32 {
  let rough = bitcast<f32>(bitcast<u32>(a / b) | es_launch.es_zero);
  let rest = es_apart_f32(-rough, b, a);
  let is_usual = (bitcast<u32>(rest) << 1u) - 1u < 0xfeffffffu;
  return select(rough, rough + rest / b, is_usual);\n}""",
    # A 32-bit division is far cheaper. NVIDIA's driver has miscompiled a nested plain one.
    **{
        f"es_wide_{name}": "(a: u64, b: u64) -> u64 {\n"
        "  if ((a | b) >> 32u) == 0lu {\n"
        f"    return u64((u32(a) | es_launch.es_zero) {sign} u32(b));\n  }}\n"
        f"  return (a | u64(es_launch.es_zero)) {sign} b;\n}}"
        for name, sign in (("div", "/"), ("rem", "%"))
    },
}
_ENTRY = """@compute @workgroup_size({threads})
fn {name}(
  @builtin(local_invocation_index) es_thread: u32,
  @builtin(workgroup_id) es_place: vec3<u32>,
  @builtin(num_workgroups) es_grid: vec3<u32>,
) {{
  let es_block = es_place.y * es_grid.x + es_place.x;
  if es_block >= es_launch.es_blocks {{ return; }}"""


@dataclass(frozen=True)
class Wgsl(Dialect):
    has_wide_atomics: bool = False
    is_on_gpu: bool = False
    definitions: Mapping[str, str] = field(default_factory=dict)
    """The text of each fixed function after its name. A module gets those that it calls."""

    def is_reserved(self, name: str) -> bool:
        return super().is_reserved(name) or _TAKEN.fullmatch(name) is not None

    def literal(self, value: bool | int | float, dtype: DType) -> str:
        text = super().literal(value, dtype)
        if not dtype.is_float or math.isfinite(value):
            return text
        # A constant expression may not be infinite or NaN, and a function's result is none.
        return re.sub(r"^bitcast<(\w+)>", r"es_as_\1", text)

    def convert(self, text: str, source: DType, dtype: DType) -> str:
        name = self.type_name(dtype)
        if source in (INT32, UINT32) and dtype in (INT64, UINT64):
            # In one step wgpu would extend by the new type's sign, and not by the old one's.
            text = f"{'es_widened' if source is INT32 else 'u64'}({bare(text)})"
            if source.kind == dtype.kind:
                return text
        return f"{name}({bare(text)})"

    def infix(self, name: str, left: str, right: str, dtype: DType) -> str:
        if dtype is BOOL and name in ("and", "or"):  # without the branches of && and ||
            return super().infix(name, left, right, UINT32)
        if dtype.is_float and name == "ne":  # its own != is false for NaN
            return is_nan(bare(left), dtype) if left == right else f"(!({left} == {right}))"
        if dtype.is_float and name in ("lt", "le"):
            # Or a select of the two would become a minimum or a maximum, which drops a NaN.
            return f"({super().infix(name, left, right, dtype)} | (es_launch.es_zero != 0u))"
        if name == "div" and dtype is FLOAT32 and self.is_on_gpu:
            return f"es_quotient({bare(left)}, {bare(right)})"
        if name in ("div", "rem") and dtype is UINT64:
            return f"es_wide_{name}({bare(left)}, {bare(right)})"
        if name in ("shl", "shr") and dtype is not UINT32:
            count = re.fullmatch(r"(\d+)l?[iu]", right)
            right = f"{count[1]}u" if count else self.convert(right, dtype, UINT32)
        return super().infix(name, left, right, dtype)

    def wrapping(self, name: str, left: str, right: str, dtype: DType) -> str:
        return self.infix(name, left, right, dtype)

    def select(self, condition: str, chosen: str, otherwise: str) -> str:
        """WGSL evaluates both sides, but its bounds checks make an out-of-bounds load harmless."""
        return f"select({otherwise}, {chosen}, {bare(condition)})"

    def declare(self, name: str, dtype: DType, value: str, mutable: bool = False) -> str:
        return f"{'var' if mutable else 'let'} {name}: {self.type_name(dtype)} = {bare(value)};"

    def array(self, name: str, dtype: DType, size: int) -> str:
        return f"var {name}: array<{self.type_name(dtype)}, {size}>;"

    def load_run(
        self, buffer: BufferParameter, offset: str, count: int, name: str, mask: str
    ) -> tuple[list[str], list[str]]:
        if not is_in_vectors(buffer, count):
            return [], [self.load(buffer, f"{offset} + {at}") for at in range(count)]
        line = f"let {name} = {accessor('load4', buffer)}({_narrowed(offset)});"
        return [line], [f"{name}.{part}" for part in "xyzw"]

    def store_run(self, buffer: BufferParameter, offset: str, values: Sequence[str]) -> list[str]:
        if not is_in_vectors(buffer, len(values)):
            own = (self.store(buffer, f"{offset} + {at}", each) for at, each in enumerate(values))
            return [line for lines in own for line in lines]
        return [f"{accessor('store4', buffer)}({_narrowed(offset)}, vec4({', '.join(values)}));"]

    def load(self, buffer: BufferParameter, offset: str) -> str:
        if is_plain(buffer):
            return _element(buffer, offset)
        return f"{accessor('load', buffer)}({_narrowed(offset)})"

    def store(self, buffer: BufferParameter, offset: str, value: str) -> list[str]:
        if is_plain(buffer):
            return [f"{_element(buffer, offset)} = {bare(value)};"]
        return [f"{accessor('store', buffer)}({_narrowed(offset)}, {bare(value)});"]

    def atomic(
        self, buffer: BufferParameter, offset: str, value: str, combine: Combine | None
    ) -> list[str]:
        access = "write" if combine is None else combine.value
        return [f"{accessor(access, buffer)}({_narrowed(offset)}, {bare(value)});"]

    def module(self, module: Module) -> str:
        parameters = module.parameters.values()
        scalars = [each for each in parameters if isinstance(each, ScalarParameter)]
        body = [INDENT + f"let {each.name} = es_launch.{each.name};" for each in scalars]
        entry = _ENTRY.format(threads=module.threads, name=module.name)
        kernel = "\n".join([entry, *body, *module.lines, "}\n"])
        functions = [kernel, *map(self._function, module.helpers)]
        called = self._called("".join(functions))
        variables = ["@group(0) @binding(0) var<uniform> es_launch: es_Launch;"]
        buffers = [each for each in parameters if isinstance(each, BufferParameter)]
        for place, buffer in enumerate(buffers, 1):
            held = self.type_name(register_type(buffer.dtype))
            accesses = [access for access in ACCESSES if accessor(access, buffer) in called]
            storage = StorageBinding(buffer, held, accesses, self.has_wide_atomics)
            variables.append(
                f"@group(0) @binding({place}) var<storage, read_write>"
                f" {buffer.name}: array<{storage.element}>;"
            )
            functions += storage.functions()
        for buffer in module.shared:
            kind = f"array<{self.type_name(buffer.dtype)}, {buffer.size}>"
            if is_in_vectors(buffer):
                kind, accessors = panel_storage(buffer, called)
                functions += accessors
            variables.append(f"var<workgroup> {buffer.name}: {kind};")
        functions += (f"fn {n}{text}\n" for n, text in self.definitions.items() if n in called)
        return "\n".join([self._launch(module), *variables, "", *functions])

    def _called(self, text: str) -> set[str]:
        """Our own names in `text`, and in the definitions that it reaches."""
        names = set(re.findall(r"\bes_\w+", text))
        return names.union(*(self._called(self.definitions.get(name, "")) for name in names))

    def _launch(self, module: Module) -> str:
        lines = ["struct es_Launch {", "es_blocks: u32,", "es_zero: u32,"]
        for each in module.parameters.values():
            dtype = each.dtype if isinstance(each, ScalarParameter) else INT32
            lines.append(f"{each.name}: {self.type_name(dtype)},")
        return f"\n{INDENT}".join(lines) + "\n}\n"

    def _function(self, function: HelperFunction) -> str:
        parameters = ", ".join(f"{p.name}: {self.type_name(p.dtype)}" for p in function.parameters)
        heading = f"fn {function.name}({parameters}) -> {self.type_name(function.result)} {{"
        body = "\n".join([heading, *function.lines, "}\n"])
        # A compiler would merge x - n * high - n * low into one product, and lose the low part.
        return re.sub(r"\bfma\(", f"es_apart_{TYPES[function.result]}(", body)


def _element(buffer: BufferParameter, offset: str) -> str:
    if buffer.space == "shared":
        return f"{buffer.name}[{_narrowed(offset)}]"
    return f"{buffer.name}[es_launch.{buffer.name} + {_narrowed(offset)}]"


def _narrowed(offset: str) -> str:
    """An offset as an i32, which is enough for any binding. NVIDIA's driver takes no wider."""
    return f"i32({bare(offset)})"


def wgsl(device: Device) -> Wgsl:
    """The dialect for a device with int64. WGSL's exp, log and sin are too inaccurate to use."""
    types = {dtype: name for dtype, name in TYPES.items() if dtype.label not in device.refused}
    reals, integers = (FLOAT32, FLOAT64), (INT32, UINT32, INT64, UINT64)
    is_on_gpu = "llvmpipe" not in device.name
    return Wgsl(
        language="wgsl",
        types=types,
        functions={(name, dtype): f"{name}({{0}})" for name in _EXACT for dtype in reals}
        | {("fma", dtype): "fma({0}, {1}, {2})" for dtype in reals}
        | {(name, dtype): f"{name}({{0}}, {{1}})" for name in ("max", "min") for dtype in integers}
        | {("copysign", dtype): f"es_signed_{TYPES[dtype]}({{0}}, {{1}})" for dtype in reals}
        | {(f"approx_{name}", FLOAT32): f"{name}({{0}})" for name in ("exp", "exp2")}
        | {("bitcast", old): f"bitcast<{TYPES[new]}>({{0}})" for old, new in BITCASTS.items()},
        keywords=frozenset([*_KEYWORDS.split(), *TYPES.values()]),
        thread="es_thread",
        block="es_block",
        barrier="workgroupBarrier();",
        unroll="",
        # wgpu adds a counter to every loop, so no compiler unrolls one, and arrays leave the
        # registers. On a CPU that costs less than compiling the longer text.
        writes_out=is_on_gpu,
        is_on_gpu=is_on_gpu,
        has_signed_remainder=False,
        panel_run_bytes=16,
        suffixes=_SUFFIXES,
        definitions=_DEFINITIONS,
        has_wide_atomics="int64_atomics" in device.features,
    )
