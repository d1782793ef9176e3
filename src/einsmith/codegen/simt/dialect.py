"""The syntax of one language for per-thread code. The methods give C's; a dialect fills the tables.

A value is held in a register type: bool, or 32 or 64 bits. A smaller integer is held widened, and a
narrow float as its bits in a uint32. Only buffers have other types. Every expression that a method
takes or returns is a name, a call, a member or in brackets.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from einsmith.codegen.names import bare
from einsmith.codegen.source import Argument
from einsmith.errors import TargetError
from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from einsmith.ir.expr import Combine

UINT32, UINT64 = DType.UINT32, DType.UINT64
BITCASTS = {FLOAT32: UINT32, UINT32: FLOAT32, FLOAT64: UINT64, UINT64: FLOAT64}
"""What a dialect's `bitcast` of each type gives."""
INDENT = "  "

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "shl": "<<", "shr": ">>"}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_LOGIC = {"and": "&&", "or": "||", "xor": "!="}
_LOOSER = dict.fromkeys(("add", "sub"), ("+-*", "*")) | dict.fromkeys(("lt", "le"), ("+-*", "+-*"))
"""The operators that need no brackets on the left and on the right of an operation."""


def register_type(dtype: DType) -> DType:
    if dtype is BOOL or dtype.bits >= 32:
        return dtype
    return UINT32 if dtype.is_float else INT32


def unsigned(dtype: DType) -> DType:
    return UINT64 if dtype.bits == 64 else UINT32


def _unbracketed(text: str, operators: str) -> str:
    """Drops the brackets around `text`, if its top-level operators are all among `operators`."""
    outermost, count = bare(text), 1
    while count:
        outermost, count = re.subn(r"\([^()]*\)|\[[^\[\]]*\]", "_", outermost)
    return bare(text) if set(outermost.split()[1::2]) <= set(operators) else text


@dataclass(frozen=True)
class BufferParameter:
    """An array in global or shared memory. The error flag is a buffer of one int32."""

    name: str
    dtype: DType
    space: str = "global"
    """global, or shared by a block's threads. A shared buffer has a register type, never bool."""
    written: bool = False
    atomic: bool = False
    """Whether some access to it goes through `Dialect.atomic`."""
    size: int = 0
    """The elements of a shared buffer."""
    is_panel: bool = False
    """Whether it is shared, and holds the operands of products."""


@dataclass(frozen=True)
class ScalarParameter:
    """An argument passed by value, in the type of `arguments.scalar_type`."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class HelperFunction:
    """A helper function. Its lines are indented, and end in a `return`."""

    name: str
    parameters: tuple[ScalarParameter, ...]
    result: DType
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Module:
    """The parts of a kernel's source file."""

    name: str
    parameters: Mapping[Argument, BufferParameter | ScalarParameter]
    """In the order of `Source.arguments`."""
    shared: tuple[BufferParameter, ...]
    threads: int
    lines: tuple[str, ...]
    helpers: tuple[HelperFunction, ...]
    """In dependency order: callees first."""
    residents: int = 1
    """The target occupancy, in blocks per multiprocessor."""


@dataclass(frozen=True)
class Dialect:
    language: str
    types: Mapping[DType, str]
    """The register types that the device has. A program that needs another is refused."""
    functions: Mapping[tuple[str, DType], str]
    """Templates over `{0}`, `{1}` ..., by operation and the operands' register type.

    The floats need abs, floor, ceil, trunc, round, sqrt and fma. Any other operation that is absent
    gets a portable helper, as do `encode_TYPE` (of float32) and `decode_TYPE` (of uint32) for the
    narrow floats. `bitcast` keeps the width, and goes between a float and its unsigned integer.
    """
    keywords: frozenset[str]
    thread: str
    """The thread's index in its block, as a uint32."""
    block: str
    """The block's index in the grid, as a uint32 or a uint64."""
    barrier: str
    """The statement for a block-wide barrier, which also orders shared memory."""
    shuffle: str = ""
    """A butterfly shuffle: the uint32 `{0}` from the lane whose index is ours xor the int32
    `{1}`."""
    unroll: str = "#pragma unroll"
    """The pragma that unrolls a loop, if the language has one."""
    run_bytes: int = 0
    """The widest vector access, in bytes. With 0, `load_run` and `store_run` are never called."""
    suffixes: Mapping[DType, str] = field(default_factory=dict)
    """What ends a literal of each type."""
    emulates_int64: bool = False
    """If so, every offset is computed as an int32, so a buffer must have under 2^31 elements."""
    eager_logic: bool = False
    """Whether to join conditions on data by `&` and `|`, where `&&` and `||` become branches."""
    panel_run_bytes: int = 0
    """`run_bytes` for a product's panels, where only those have vectors."""
    writes_out: bool = False
    """Whether loops over registers are unrolled in the text, for want of a pragma."""
    has_signed_remainder: bool = True
    """Whether `%` takes negative operands. HLSL and Vulkan leave that undefined."""

    @property
    def product_run_bytes(self) -> int:
        return self.panel_run_bytes or self.run_bytes

    # Names and expressions

    def is_reserved(self, name: str) -> bool:
        """Whether a variable may not have this name. Helpers' names start with `es_`."""
        return name in self._words or name.startswith("es_")

    @cached_property
    def _words(self) -> frozenset[str]:
        texts = [*self.types.values(), *self.functions.values(), self.thread, self.block]
        return self.keywords | set(
            re.findall(r"(?<![\w.])[A-Za-z_]\w*", " ".join([*texts, self.barrier]))
        )

    def type_name(self, dtype: DType) -> str:
        if dtype not in self.types:
            raise TargetError(f"this {self.language} device has no {dtype}, which the kernel needs")
        return self.types[dtype]

    def literal(self, value: bool | int | float, dtype: DType) -> str:
        self.type_name(dtype)
        if dtype is BOOL:
            return "true" if value else "false"
        if dtype.is_float and not math.isfinite(value):
            bits = int(np.array(value, dtype.numpy).view(unsigned(dtype).numpy))
            return self.bitcast(self.literal(bits, unsigned(dtype)), unsigned(dtype), dtype)
        if dtype in (INT32, INT64) and value == dtype.limits[0]:
            return f"({self.literal(value + 1, dtype)} - 1)"
        if dtype.is_float:
            text = str(np.float32(value)) if dtype is FLOAT32 else repr(float(value))
        else:
            text = hex(int(value)) if dtype.kind == "uint" and value > 2**16 else str(value)
        text += self.suffixes.get(dtype, "")
        return f"({text})" if text.startswith("-") else text

    def convert(self, text: str, source: DType, dtype: DType) -> str:
        """A value conversion: integers wrap, and floats truncate. `dtype` is never bool."""
        return f"(({self.type_name(dtype)}){text})"

    def bitcast(self, text: str, source: DType, dtype: DType) -> str:
        if not (source.is_float or dtype.is_float):
            return self.convert(text, source, dtype)
        self.type_name(dtype if dtype.is_float else source)
        bits = unsigned(dtype)
        if source.is_float:
            text = self.functions["bitcast", source].format(bare(text))
            return text if dtype is bits else self.convert(text, bits, dtype)
        text = text if source is bits else self.convert(text, source, bits)
        return self.functions["bitcast", bits].format(bare(text))

    def infix(self, name: str, left: str, right: str, dtype: DType) -> str:
        """A binary operator. Integer `div` and `rem` truncate. The caller rules out division by
        zero, and shifts of the type's width or more."""
        if name == "rem" and dtype.kind == "int" and not self.has_signed_remainder:
            whole = self.infix("mul", self.infix("div", left, right, dtype), right, dtype)
            return self.infix("sub", left, whole, dtype)
        if name in _LOOSER:
            left, right = map(_unbracketed, (left, right), _LOOSER[name])
        return f"({left} {(_LOGIC if dtype is BOOL else {}).get(name) or _INFIX[name]} {right})"

    def wrapping(self, name: str, left: str, right: str, dtype: DType) -> str:
        """An `add`, `sub`, `mul` or `shl` of signed integers that may overflow."""
        bits = unsigned(dtype)
        left, right = (self.convert(text, dtype, bits) for text in (left, right))
        return self.convert(self.infix(name, left, right, bits), bits, dtype)

    def select(self, condition: str, chosen: str, otherwise: str) -> str:
        """A conditional expression. `chosen` may be a load that is out of bounds if not chosen."""
        return f"({condition} ? {chosen} : {otherwise})"

    # Statements. The printer adds the braces of a block, and `if`, `while`, `=` and `return`.

    def declare(self, name: str, dtype: DType, value: str, mutable: bool = False) -> str:
        return f"{'' if mutable else 'const '}{self.type_name(dtype)} {name} = {bare(value)};"

    def array(self, name: str, dtype: DType, size: int) -> str:
        """Declares a thread-private array, to be indexed by an int32."""
        return f"{self.type_name(dtype)} {name}[{size}];"

    def unroll_by(self, count: int) -> str:
        """The pragma before a loop of the kernel's own."""
        return f"{self.unroll} {count}"

    def loop(self, name: str, dtype: DType, start: str, stop: str, step: int) -> str:
        first = self.declare(name, dtype, start, mutable=True)
        return f"for ({first} {name} < {stop}; {name}{'++' if step == 1 else f' += {step}'})"

    # Memory. An offset counts elements, and is an int32 or an int64.

    def load(self, buffer: BufferParameter, offset: str) -> str:
        """One element, in its register type."""
        raise NotImplementedError

    def store(self, buffer: BufferParameter, offset: str, value: str) -> list[str]:
        """Stores one element. Other threads may be writing its neighbours."""
        raise NotImplementedError

    def atomic(
        self, buffer: BufferParameter, offset: str, value: str, combine: Combine | None
    ) -> list[str]:
        """An atomic update of 32 or 64 bits: a sum, or a max or min that propagates NaN. With no
        `combine` it is a racing store, of any type. The lines get a block of their own."""
        raise NotImplementedError

    def load_run(
        self, buffer: BufferParameter, offset: str, count: int, name: str, mask: str
    ) -> tuple[list[str], list[str]]:
        """An aligned vector load of `count` elements into a new variable `name`. Returns its lines,
        and an expression for each element. Where `mask` is false the elements are zero."""
        raise NotImplementedError

    def store_run(self, buffer: BufferParameter, offset: str, values: Sequence[str]) -> list[str]:
        raise NotImplementedError

    def store_pairs(self, buffer: BufferParameter, offset: str, values: Sequence[str]) -> list[str]:
        """As `store_run`, for a dialect whose `functions` pack two 16-bit floats in a word."""
        raise NotImplementedError

    def module(self, module: Module) -> str:
        """The whole source text."""
        raise NotImplementedError
