"""Pointwise operations as C, over operands that are already text."""

from __future__ import annotations

import re

from einsmith.codegen.cpu.library import HelperLibrary, signed, unsigned
from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from einsmith.ir.expr import Apply, Const, Expr, Sym
from einsmith.ir.linear import bounds
from einsmith.ir.walk import find

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
    "shl": "<<",
    "shr": ">>",
    "floordiv": "/",
    "mod": "%",
}


def _outline(text: str) -> str:
    """`text` with a letter for each pair of brackets."""
    count = 1
    while count:
        text, count = re.subn(r"\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}", "x", text)
    return text


def grouped(text: str, allowed: str = "") -> str:
    """`text` as an operand, in brackets unless it has no operators but those `allowed`."""
    outline = _outline(text)
    plain = not outline.startswith("-") and set(outline.split()[1::2]) <= set(allowed.split())
    return text if plain else f"({text})"


def infix(symbol: str, left: str, right: str) -> str:
    """With no more brackets than a reader needs, and `a + -b` as `a - b`."""
    if symbol == "+" and re.fullmatch(r"-\d+", right):
        symbol, right = "-", right[1:]
    negated = re.fullmatch(r"(.*) \* \(-(\d+)\)", right) if symbol == "+" else None
    if negated and grouped(right, "*") == right:
        symbol, right = "-", negated[1] + f" * {negated[2]}" * (negated[2] != "1")
    tighter = {"+": "* / %", "-": "* / %", "<": "+ - * / %", "<=": "+ - * / %"}.get(symbol, "")
    same = {"+": " + -", "-": " + -", "*": " *", "&": " &"}.get(symbol, "")
    return f"{grouped(left, tighter + same)} {symbol} {grouped(right, tighter)}"


def takes_scalars(node: Apply) -> bool:
    """Whether C broadcasts an operand of this operation by itself."""
    return node.name in ("add", "sub", "mul", "div") and node.dtype.is_float


def operation(library: HelperLibrary, node: Apply, width: int, args: list[str]) -> str:
    name, dtype = node.name.removeprefix("approx_"), node.args[-1].dtype
    match name:
        case "select" if width == 1:
            return f"{grouped(args[0])} ? {grouped(args[1])} : {grouped(args[2])}"
        case "cast":
            return convert(library, args[0], dtype, node.dtype, width)
        case "bitcast" if width > 1:
            return f"({library.type(node.dtype, width)}){grouped(args[0])}"
        case "bitcast":
            members = f"{library.type(dtype)} from; {library.type(node.dtype)} to;"
            return f"(union {{ {members} }}){{{args[0]}}}.to"
        case "not":
            flipped = f"{'!' if dtype is BOOL and width == 1 else '~'}{grouped(args[0])}"
            return flipped if width > 1 or dtype is BOOL else f"({library.type(dtype)}){flipped}"
        case "lt" | "le" | "eq" | "ne":
            # A true lane is -1, which reverses the order of bools.
            left, right = args[::-1] if dtype is BOOL and width > 1 else args
            test = infix(_INFIX[name], left, right)
            if width == 1 or dtype is BOOL or dtype.itemsize == 4:
                return test
            return library.call("as_mask", signed(dtype), width, test)
        case "and" | "or" | "xor":
            return infix(_INFIX[name], *args)
        case "abs" | "neg" if dtype is BOOL:
            return args[0]
        case "sub" if dtype is BOOL:
            return infix("^", *args)
        case "neg" if dtype.is_float:
            return f"-{grouped(args[0])}"
        case "add" | "sub" | "mul" | "div" if dtype.is_float:
            return infix(_INFIX[name], *args)
        case "fma" if dtype.is_integer:
            product = wrapping(library, "*", args[0], args[1], dtype, width)
            return wrapping(library, "+", product, args[2], dtype, width)
        case "neg":
            zero = "0" if width == 1 else f"({library.type(dtype, width)}){{0}}"
            return wrapping(library, "-", zero, args[0], dtype, width)
        case "mul" if width > 1 and dtype is DType.UINT64 and all(map(_is_word, node.args)):
            return library.call("mul_words", dtype, width, *args)
        case "add" | "sub" | "mul" if bounds(node) == dtype.limits and not _is_size(node):
            return wrapping(library, _INFIX[name], args[0], args[1], dtype, width)
        case "add" | "sub" | "mul":
            return infix(_INFIX[name], _full(node, args[0], width), args[1])
        case "floordiv" | "mod" | "shl" | "shr" if dtype.is_integer:
            if plain := _plain(library, node, width, args):
                return plain
    return library.call(name, dtype, width, *args)


def _is_word(value: Expr) -> bool:
    return bounds(value)[1] < 2**32


def _is_size(node: Apply) -> bool:
    """Arithmetic on run-time sizes reads better plain. Should it overflow, -fwrapv defines it."""
    return node.is_index and bool(find(Sym, node))


def wrapping(library: HelperLibrary, symbol: str, a: str, b: str, dtype: DType, width: int) -> str:
    """Signed overflow is undefined in C, and small scalars would be promoted to a signed type."""
    modular = library.type(unsigned(dtype) if width > 1 or dtype.bits > 32 else DType.UINT32, width)
    result = f"({modular}){grouped(a)} {symbol} ({modular}){grouped(b)}"
    return f"({library.type(dtype, width)})({result})"


def _full(node: Apply, left: str, width: int) -> str:
    """The left operand in its whole type: C makes a literal, or a choice between two, an int."""
    operand = node.args[0]
    if width > 1 or node.dtype.bits < 64 or max(map(abs, bounds(node))) < 2**31:
        return left
    small = isinstance(operand, Const | Apply) and max(map(abs, bounds(operand))) < 2**32
    return f"({node.dtype.label}_t){grouped(left)}" if small else left


def _plain(library: HelperLibrary, node: Apply, width: int, args: list[str]) -> str | None:
    """C's own operator, where the operands' ranges make it right."""
    (least, _), (low, high) = bounds(node.args[0]), bounds(node.args[1])
    name, dtype, left = node.name, node.dtype, args[0]
    if (
        width == 1
        and dtype.bits == 64
        and name != "mod"
        and isinstance(node.args[0], Const | Apply)
    ):
        left = f"({dtype.label}_t){grouped(left)}" if name in ("shl", "shr") else left
    if name in ("shl", "shr"):
        if low < 0 or high >= dtype.bits:
            return None
        if name == "shl":
            return wrapping(library, "<<", left, args[1], dtype, width)
        return infix(">>", left, args[1])
    if low < 1:
        return None
    if low == high and low.bit_count() == 1:
        if name == "mod":
            return infix("&", left, str(low - 1))
        return infix(">>", left, str(low.bit_length() - 1))
    return infix(_INFIX[name], left, args[1]) if least >= 0 else None


def convert(library: HelperLibrary, text: str, source: DType, target: DType, width: int) -> str:
    def through(*steps: DType) -> str:
        result, current = text, source
        for step in steps:
            result, current = convert(library, result, current, step, width), step
        return result

    if source is target:
        return text
    if source.is_narrow_float:
        decoded = library.call("decode", source, width, text)
        return convert(library, decoded, FLOAT32, target, width)
    if target.is_narrow_float:
        if source is not FLOAT32 and source.bits >= 32:
            text, source = library.call("to_odd", FLOAT64, width, through(FLOAT64)), FLOAT64
        return library.call("encode", target, width, through(FLOAT32))
    if target is BOOL:
        test = infix("!=", text, "0")
        if width == 1 or source.itemsize == 4:
            return test
        if source.itemsize < 4:
            return infix("!=", through(INT32), "0")
        return library.call("as_mask", INT64, width, test)
    if source.is_float and target.is_integer and (target.bits < 32 or target is DType.UINT32):
        return through(INT32 if target.bits < 32 else INT64, target)
    if width == 1:
        return f"({library.type(target)}){grouped(text)}"
    if source is BOOL:
        return convert(library, f"-{grouped(text)}", INT32, target, width)
    if source.bits < 32 <= target.bits:
        return convert(library, library.call("widen", source, width, text), INT32, target, width)
    if source.bits == target.bits and source.is_integer and target.is_integer:
        return f"({library.type(target, width)}){grouped(text)}"
    return f"__builtin_convertvector({text}, {library.type(target, width)})"
