"""A package's names, text and sizes in C. None of the user's text can become code."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from einsmith.codegen.names import Names
from einsmith.errors import ProgramError, TargetError
from einsmith.export.package import Package
from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType
from einsmith.ir.expr import Apply, Const, Expr, Param, Size, Sym, Tensor
from einsmith.runtime.launch_plan import LaunchPlan
from einsmith.runtime.layout import end_of
from einsmith.runtime.temporaries import temporaries

_RESERVED = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum errno explicit export extern false
    float for friend goto i386 if inline int linux long math_errhandling mutable namespace new
    noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast
    stderr stdin stdout struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unix unsigned using virtual void volatile while xor xor_eq
    BUFSIZ EOF INFINITY MAXFLOAT NAN NFDBITS NULL WCONTINUED WEXITED WNOHANG WNOWAIT WSTOPPED
    WUNTRACED WIN32 WIN64 WINNT environ
"""
_LIKE_A_MACRO = re.compile(r"[A-Z]{2}[A-Z0-9]*_|M_[A-Z0-9]|[LP]_[a-z]{6}|(bit|signature|es)_|.*_t$")
_INFIX = {
    "add": "+",
    "sub": "-",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_CALLED = ("mul", "floordiv", "mod", "min", "max", "shl", "shr", "pow")
_SCALAR_TYPES = {"bool": "bool", "int": "int64_t", "float": "double"}


def check_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise ProgramError(
            f"an export's name is a letter and up to 63 more letters, digits or underscores,"
            f" not {name!r}"
        )
    if re.fullmatch(r"example|es|es_.*", name.lower()):
        raise ProgramError(f"the name {name!r} is one that the export uses itself; choose another")
    return name


class Spelling:
    """For one of the package's plans, and by default for its most general."""

    def __init__(self, package: Package, plan: LaunchPlan | None = None) -> None:
        self.package, self.plan = package, plan or package.plan
        self.name = package.name
        self._fields, self._symbols = Names(_RESERVED.split()), Names(_RESERVED.split())
        hints = {symbol.name: symbol.hint for symbol in self.plan.symbols}
        self.temporaries = temporaries(self.plan, hints)
        """The parts of the workspace, in the order of `es_starts`."""
        names = (*package.arguments, *package.outputs)
        for name in sorted(names, key=lambda name: Names(()).fresh(name) != name):
            self.field(name)  # a name that C can take as it is comes first, and so keeps itself

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.plan.arguments

    @cached_property
    def fresh(self) -> list[Tensor]:
        """The outputs whose layout follows from the other arguments."""
        supplied = {tensor.name for tensor in self.package.signature.tensors}
        return [tensor for tensor in self.tensors if tensor.name not in supplied]

    @property
    def scalars(self) -> dict[str, str]:
        """The C type of each scalar that is passed at run time."""
        kinds = self.package.signature.scalars
        return {name: _SCALAR_TYPES[kind] for name, kind in kinds if isinstance(kind, str)}

    def field(self, name: str) -> str:
        """An argument's field in the structure that a caller fills."""
        return self._fields.of(name, _unlike_a_macro(name))

    def symbol(self, symbol: Sym) -> str:
        return self._symbols.of(symbol.name, _unlike_a_macro(symbol.name))

    def size(self, size: Size, holder: str = "size->") -> str:
        """An int64 expression over the fields of `holder`."""
        match size:
            case int():
                return str(size)
            case Const(value):
                return str(int(value))
            case Sym():
                return holder + self.symbol(size)
            case Param() if size in self.plan.formulas:
                return self._formula(self.plan.formulas[size])
            case Param(name):
                return f"arguments->{self.field(name)}"
            case Apply(name, args) if not size.dtype.is_float:
                return _operation(name, [self.size(arg, holder) for arg in args], size.dtype)
        raise TargetError(f"export cannot write the size {size} in C")

    def _formula(self, formula: Expr) -> str:
        match formula:
            case Const(value):
                return literal(float(value))
            case Apply("cast", (size,)):
                return f"(double)({self.size(size)})"
        assert isinstance(formula, Apply)
        args = [*map(self._formula, formula.args)]
        if sign := {"add": "+", "mul": "*", "div": "/"}.get(formula.name):
            return f"({args[0]} {sign} {args[1]})"
        return (
            f"__builtin_{'f' * (formula.name in ('min', 'max'))}{formula.name}({', '.join(args)})"
        )

    def sizes(self, sizes: Iterable[Size]) -> str:
        listed = ", ".join(map(self.size, sizes))
        return f"(const int64_t[]){{{listed}}}" if listed else "NULL"

    def kernel_stem(self, position: int) -> str:
        source, _ = self.package.kernels[position]
        return f"kernels/{position}_{Names(()).fresh(source.name)}"

    def constant_stem(self, number: int) -> str:
        return f"constants/{number}_{Names(()).fresh(self.plan.buffers[number].tensor.name)}"

    def kernel_symbol(self, position: int) -> str:
        return f"{self.name}_kernel_{position}"


def element_type(dtype: DType) -> str:
    """A narrow float is held as its bits."""
    if dtype.is_narrow_float:
        return f"uint{dtype.bits}_t"
    return {BOOL: "bool", FLOAT32: "float", FLOAT64: "double"}.get(dtype, f"{dtype.label}_t")


def literal(value: bool | int | float) -> str:
    """Exactly this number."""
    if not isinstance(value, float):
        return f"({value + 1} - 1)" if value == -(2**63) else str(int(value))
    if math.isfinite(value):
        return value.hex()
    return '__builtin_nan("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inf()"


def readable(size: Size) -> str:
    """A size as messages and comments show it."""
    match size:
        case Sym(name):
            return name
        case Apply(name, args):
            parts = [readable(arg) for arg in args]
            if sign := {**_INFIX, "mul": "*", "floordiv": "//", "mod": "%"}.get(name):
                nested = [isinstance(arg, Apply) and arg.name not in (name, "mul") for arg in args]
                nested[-1] |= isinstance(args[-1], Apply) and name in ("sub", "floordiv", "mod")
                wrapped = (f"({p})" if n else p for p, n in zip(parts, nested, strict=True))
                return f" {sign} ".join(wrapped)
            return f"{name}({', '.join(parts)})"
    return str(size.value if isinstance(size, Const) else size)


def listed(tensors: Iterable[Tensor]) -> str:
    return ", ".join(f"{t.name}={t.dtype}[{','.join(map(readable, t.shape))}]" for t in tensors)


def summed(tensors: Sequence[Tensor]) -> str:
    """Of tensors of fixed sizes."""
    return f"{sum(end_of(tensor, {}) for tensor in tensors):,} bytes in {len(tensors)} tensor(s)"


def string(text: str) -> str:
    plain = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(plain)}"'


def comment(text: str, indent: str = "") -> str:
    lines = []
    for line in text.splitlines():
        line = "".join(each if each.isprintable() and each != "\\" else " " for each in line)
        lines.append(re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line))
    body = "\n".join(f"{indent} * {line}".rstrip() for line in lines)
    return f"{indent}/*{body[len(indent) + 2 :]} */"


def _unlike_a_macro(name: str) -> str:
    plain = Names(()).fresh(name)
    return f"v_{plain[:32]}_v" if _LIKE_A_MACRO.match(plain) else plain


def _operation(name: str, args: list[str], dtype: DType) -> str:
    if name in _INFIX:
        return f"({args[0]} {_INFIX[name]} {args[1]})"
    if name in _CALLED:
        return f"es_{name}({', '.join(args)})"
    match name:
        case "select":
            return f"({args[0]} ? {args[1]} : {args[2]})"
        case "neg":
            return f"(-({args[0]}))"
        case "abs":
            return f"es_max({args[0]}, -({args[0]}))"
        case "not":
            return f"({'!' if dtype is BOOL else '~'}({args[0]}))"
        case "cast":
            return f"(int64_t)({element_type(dtype)})({args[0]})"
    raise TargetError(f"export cannot write a size that uses {name} in C")
