"""What CUDA C, HIP and OpenCL C share: pointers, vectors, atomics and the layout of a file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from einsmith.codegen.names import bare
from einsmith.codegen.simt.dialect import (
    INDENT,
    UINT32,
    BufferParameter,
    Dialect,
    HelperFunction,
    Module,
    ScalarParameter,
    register_type,
    unsigned,
)
from einsmith.ir.dtypes import BOOL, DType
from einsmith.ir.expr import Combine

KEYWORDS = frozenset(
    re.findall(
        r"\w+",
        """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl
        concept const const_cast consteval constexpr constinit continue co_await co_return co_yield
        decltype default delete do double dynamic_cast else enum explicit export extern false float
        for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
        operator or or_eq private protected public register reinterpret_cast requires restrict
        return short signed sizeof static static_assert static_cast struct switch template this
        thread_local throw true try typedef typeid typename typeof union unsigned using virtual
        void volatile while xor xor_eq assert errno linux unix main offsetof stdin stdout stderr
        global local constant generic kernel uniform pipe complex imaginary read_only write_only
        read_write vec_step warpSize blockDim gridDim""",
    )
)
# Vector types, and what a compiler's own headers may define as a macro, a type or a function.
_TAKEN = re.compile(
    r"(u?(char|short|int|long|longlong)|float|double|half|bool|quad|dim)\d*(x\d+)?"
    r"|[A-Z][A-Z0-9]*_[A-Z][A-Z0-9_]*|NAN|NULL|INFINITY|MAXFLOAT|EOF|SPIR|i\d86"
    r"|M_[12]_(SQRT)?PI(_[FH])?|LLVM_\w*"
    r"|(cl|as|get|convert|atomic|atom|native|make|memory)_\w*|(cuda|hip|atomic)[A-Z]\w*"
    r"|(size|ptrdiff|u?intptr|wchar|event|sampler|queue|image\w*)_t"
)
_PARTS = "xyzw"


def named(
    names: Iterable[str], dtype: DType, prefix: str = "", suffix: str = ""
) -> dict[tuple[str, DType], str]:
    """Entries for `Dialect.functions` that call C's math library, keyed by the IR's names."""
    spelling = {"abs": "fabs", "round": "rint"}
    counts = dict.fromkeys(("atan2", "fmod", "hypot", "copysign", "pow"), 2) | {"fma": 3}
    return {
        (name, dtype): f"{prefix}{spelling.get(name, name)}{suffix}"
        f"({', '.join(f'{{{at}}}' for at in range(counts.get(name, 1)))})"
        for name in names
    }


@dataclass(frozen=True)
class CDialect(Dialect):
    vectors: Mapping[DType, str] = field(default_factory=dict)
    """The base names of the vector types, such as `float` for `float4`."""
    vector: str = "{type}{{{parts}}}"
    atomics: Mapping[tuple[str, DType], str] = field(default_factory=dict)
    """Atomics on the pointer `{0}`: add, max, min or write of `{1}`. The unsigned types also have
    swap, a compare-and-swap of `{2}` for `{1}`, from which any missing atomic is built."""
    spaces: Mapping[str, str] = field(default_factory=dict)
    """The qualifier of each address space."""
    pointer: str = "{type}* __restrict__ {name}"
    """The template of a buffer's kernel parameters."""
    opening: str = ""
    """A first statement for each buffer, which forms the pointer `{name}` from its parameters."""
    heading: str = ""
    """The kernel's qualifiers and return type, given `{threads}` and CUDA's launch `{bounds}`."""
    helper: str = ""
    """The qualifiers of a helper function."""
    shared: str = ""
    """The declaration of an array in shared memory, given `{type}`, `{name}` and `{size}`."""
    preamble: str = ""
    needs: Mapping[str, str] = field(default_factory=dict)
    """Extra lines for the preamble, each keyed by the text whose use requires it."""
    definitions: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """The signature and body of each function that the templates call, by name."""

    def is_reserved(self, name: str) -> bool:
        return super().is_reserved(name) or _TAKEN.fullmatch(name) is not None

    def element(self, dtype: DType) -> str:
        """The type of a buffer's elements."""
        if dtype.bits >= 32:
            return self.type_name(dtype)
        sign = "signed" if dtype.kind == "int" else "unsigned"
        return f"{sign} {'short' if dtype.bits == 16 else 'char'}"

    def _pointer(self, buffer: BufferParameter, offset: str, to: str, qualifier: str = "") -> str:
        return f"({self.spaces.get(buffer.space, '')}{qualifier}{to}*)({buffer.name} + {offset})"

    def load(self, buffer: BufferParameter, offset: str) -> str:
        text, dtype = f"{buffer.name}[{bare(offset)}]", buffer.dtype
        if dtype is BOOL:
            return f"({text} != 0)"
        return text if dtype.bits >= 32 else self.convert(text, dtype, register_type(dtype))

    def store(self, buffer: BufferParameter, offset: str, value: str) -> list[str]:
        return [f"{buffer.name}[{bare(offset)}] = {bare(value)};"]

    def _run_type(self, dtype: DType, count: int) -> tuple[str, list[str]]:
        """The type of a vector access, and its fields. Elements under 32 bits are packed in
        words."""
        if dtype.bits >= 32:
            return f"{self.vectors[dtype]}{count}", [f".{part}" for part in _PARTS[:count]]
        words = count * dtype.bits // 32
        if words > 1:
            return self._run_type(UINT32, words)
        return self.element(UINT32 if words else DType.UINT16), [""]

    def load_run(
        self, buffer: BufferParameter, offset: str, count: int, name: str, mask: str
    ) -> tuple[list[str], list[str]]:
        dtype = buffer.dtype
        kind, fields = self._run_type(dtype, count)
        text = f"*{self._pointer(buffer, offset, kind, 'const ')}"
        if mask:
            zeros = self.vector.format(type=kind, parts=", ".join("0" * len(fields)))
            text = f"{mask} ? {text} : {zeros if len(fields) > 1 else 0}"
        line = f"const {kind} {name} = {text};"
        words = [name + part for part in fields]
        if dtype.bits >= 32:
            return [line], words
        texts = []
        for at in range(count):
            word, shift = divmod(at * dtype.bits, 32)
            text = f"({words[word]} >> {shift})" if shift else words[word]
            text = f"(({self.element(dtype)}){text})"
            texts.append(f"({text} != 0)" if dtype is BOOL else text)
        return [line], texts

    def store_run(self, buffer: BufferParameter, offset: str, values: Sequence[str]) -> list[str]:
        return self._store_vector(buffer, offset, values, len(values))

    def store_pairs(self, buffer: BufferParameter, offset: str, values: Sequence[str]) -> list[str]:
        return self._store_vector(buffer, offset, values, 2 * len(values))

    def _store_vector(
        self, buffer: BufferParameter, offset: str, values: Sequence[str], count: int
    ) -> list[str]:
        dtype = buffer.dtype
        kind, fields = self._run_type(dtype, count)
        if dtype.bits < 32 and len(values) == count:
            each = len(values) // len(fields)
            values = [
                self._word(dtype, values[at : at + each]) for at in range(0, len(values), each)
            ]
        parts = ", ".join(map(bare, values))
        text = self.vector.format(type=kind, parts=parts) if len(fields) > 1 else parts
        return [f"*{self._pointer(buffer, offset, kind)} = {text};"]

    def _word(self, dtype: DType, values: Sequence[str]) -> str:
        held, parts = register_type(dtype), []
        for at, text in enumerate(values):
            text = text if held is UINT32 else self.convert(text, held, UINT32)
            text = f"({text} & {2**dtype.bits - 1:#x})" if dtype.kind == "int" else text
            parts.append(f"{text} << {at * dtype.bits}" if at else text)
        return " | ".join(parts)

    def atomic(
        self, buffer: BufferParameter, offset: str, value: str, combine: Combine | None
    ) -> list[str]:
        dtype, name = buffer.dtype, "write" if combine is None else combine.value
        if template := self.atomics.get((name, dtype)):
            return [template.format(f"{buffer.name} + {offset}", bare(value)) + ";"]
        if combine is None:
            return self.store(buffer, offset, value)
        bits = unsigned(dtype)
        word, swap = self.type_name(bits), self.atomics["swap", bits]
        if combine is not Combine.SUM:
            ahead = f"es_old {'>' if combine is Combine.MAX else '<'} es_term"
            merged = self.select(f"({ahead} || es_old != es_old)", "es_old", "es_term")
        else:
            spell = self.wrapping if dtype.kind == "int" else self.infix
            merged = spell("add", "es_old", "es_term", dtype)
        old, new, address = "es_guess", merged, self._pointer(buffer, offset, word)
        if dtype is not bits:
            old, new = self.bitcast(old, bits, dtype), self.bitcast(new, dtype, bits)
        # The first guess is not a plain load, which would race with other threads' updates.
        return [
            self.declare("es_term", dtype, value),
            f"{word} es_guess, es_seen = 0;",
            "do {",
            f"{INDENT}es_guess = es_seen;",
            f"{INDENT}{self.declare('es_old', dtype, old)}",
            f"{INDENT}es_seen = {swap.format(address, 'es_guess', new)};",
            "} while (es_seen != es_guess);",
        ]

    def shared_array(self, buffer: BufferParameter) -> str:
        kind = self.element(buffer.dtype)
        return self.shared.format(type=kind, name=buffer.name, size=buffer.size)

    def parameter(self, parameter: BufferParameter | ScalarParameter) -> str:
        if isinstance(parameter, ScalarParameter):
            return f"{self.type_name(parameter.dtype)} {parameter.name}"
        return self._about(parameter, self.pointer)

    def _about(self, buffer: BufferParameter, template: str) -> str:
        kind = ("" if buffer.written else "const ") + self.element(buffer.dtype)
        return template.format(type=kind, name=buffer.name)

    def helper_texts(self, helpers: Iterable[HelperFunction], user: str) -> tuple[str, str]:
        """The declarations and the definitions of `helpers`, and of the dialect's own functions
        that they or the text `user` call."""
        bodies = {}
        for each in helpers:
            parameters = ", ".join(map(self.parameter, each.parameters))
            signature = f"{self.type_name(each.result)} {each.name}({parameters})"
            bodies[signature] = "\n".join(each.lines)
        called = set(re.findall(r"\bes_\w+", " ".join([user, *bodies.values()])))
        own = {}
        for name, (signature, body) in reversed(list(self.definitions.items())):
            if name in called:
                called.update(re.findall(r"\bes_\w+", body))
                own[signature] = INDENT + body.replace("\n", f"\n{INDENT}")
        bodies = own | bodies
        return (
            "".join(f"{self.helper} {signature};\n" for signature in bodies),
            "".join(f"\n{self.helper} {head} {{\n{body}\n}}\n" for head, body in bodies.items()),
        )

    def module(self, module: Module) -> str:
        """Helpers are defined after the kernel, whose body is then the first in the text."""
        shared = [INDENT + self.shared_array(each) for each in module.shared]
        buffers = (each for each in module.parameters.values() if isinstance(each, BufferParameter))
        shared += (INDENT + self._about(each, self.opening) for each in buffers if self.opening)
        bounds = f"{module.threads}, {module.residents}".removesuffix(", 1")
        heading = self.heading.format(threads=module.threads, bounds=bounds)
        parameters = ", ".join(map(self.parameter, module.parameters.values()))
        kernel = "\n".join(
            [f"{heading} {module.name}({parameters}) {{", *shared, *module.lines, "}\n"]
        )
        declarations, definitions = self.helper_texts(module.helpers, kernel)
        needed = "".join(f"{line}\n" for word, line in self.needs.items() if word in kernel)
        return "\n".join(filter(None, [self.preamble + needed, declarations, kernel])) + definitions
