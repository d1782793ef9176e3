"""The chain rule within one expression. The derivatives are written in the language itself."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache

from einsmith.ir.build import TRUE, apply, cast, const, select
from einsmith.ir.dtypes import FLOAT32, DType
from einsmith.ir.expr import Apply, Axis, Const, Expr, Read
from einsmith.ir.walk import walk
from einsmith.language.expressions import Typer, TypingContext
from einsmith.language.grammar import read_statements
from einsmith.language.source import ProgramText
from einsmith.language.syntax import Node
from einsmith.language.values import Value

Path = tuple[Expr, ...]
"""The conditions under which a node counts, the outermost first."""


@dataclass(frozen=True)
class Contribution:
    """What each point of `axes` adds to the gradient of the element that `read` takes."""

    read: Read
    axes: tuple[Axis, ...]
    path: Path
    term: Expr


_DERIVATIVES: dict[str, tuple[str, ...]] = {
    # For y = f(a, b), whose gradient is g: the gradient of each operand.
    "add": ("g", "g"),
    "sub": ("g", "-g"),
    "mul": ("g * b", "g * a"),
    "div": ("g / b", "-g * (y / b)"),
    "neg": ("-g",),
    "abs": ("g * sign(a)",),
    "cast": ("g",),
    "promote": ("g",),
    "max": ("g / 2 if a == b else 0 if a < b else g", "g / 2 if a == b else 0 if b < a else g"),
    "min": ("g / 2 if a == b else 0 if a > b else g", "g / 2 if a == b else 0 if b > a else g"),
    "pow": ("0 if b == 0 else g * b * a ** (b - 1)", "0 if a == 0 and b >= 0 else g * y * log(a)"),
    "mod": ("g", "-g * (a // b)"),
    "fmod": ("g", "-g * trunc(a / b)"),
    "atan2": ("g * b / (a * a + b * b)", "-g * a / (a * a + b * b)"),
    "hypot": ("g * a / y", "g * b / y"),
    "copysign": ("g * sign(a) * copysign(1, b)",),
    "exp": ("g * y",),
    "exp2": ("g * y * log(2)",),
    "expm1": ("g * exp(a)",),
    "log": ("g / a",),
    "log2": ("g / (a * log(2))",),
    "log10": ("g / (a * log(10))",),
    "log1p": ("g / (1 + a)",),
    "sqrt": ("g / (2 * y)",),
    "rsqrt": ("g * (-0.5 * y ** 3)",),
    "sigmoid": ("g * (y * (1 - y))",),
    "sin": ("g * cos(a)",),
    "cos": ("-g * sin(a)",),
    "tan": ("g * (1 + y * y)",),
    "asin": ("g * rsqrt(1 - a * a)",),
    "acos": ("-g * rsqrt(1 - a * a)",),
    "atan": ("g / (1 + a * a)",),
    "sinh": ("g * cosh(a)",),
    "cosh": ("g * sinh(a)",),
    "tanh": ("g * (1 - y * y)",),
    "asinh": ("g * rsqrt(a * a + 1)",),
    "acosh": ("g * rsqrt(a * a - 1)",),
    "atanh": ("g / (1 - a * a)",),
    "erf": ("g * (2 / sqrt(pi) * exp(-a * a))",),
    "erfc": ("g * (-2 / sqrt(pi) * exp(-a * a))",),
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "floordiv", "uniform"), ()),
}
_AGAINST_A_CONSTANT = {
    # As with relu, the gradient at the kink is zero.
    "max": ("0 if a <= b else g", "0 if b <= a else g"),
    "min": ("0 if a >= b else g", "0 if b >= a else g"),
}
_TAME = frozenset({"add", "sub", "neg", "abs", "cast", "promote", "select", "max", "min"})


@cache
def _parsed(text: str) -> tuple[ProgramText, Node]:
    source = ProgramText(f"_[] = {text}")
    return source, read_statements(source)[0].value


def formula(text: str, **operands: Expr) -> Expr:
    """An expression of the language over `operands`, with float8 ones widened."""
    source, node = _parsed(text)
    values = {name: Value(widened(operand)) for name, operand in operands.items()}
    return Typer(TypingContext(source, {}, values), {}).value(node).expr


def widened(value: Expr) -> Expr:
    return cast(value, FLOAT32) if value.dtype.is_float and value.dtype.bits == 8 else value


def as_type(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype is dtype else cast(value, dtype)


def under(path: Path, value: Expr) -> Expr:
    """`value` where the conditions hold, and 0 elsewhere."""
    for condition in reversed(path):
        value = condition if value is TRUE else select(condition, value, const(0, value.dtype))
    return value


def total(terms: list[Expr]) -> Expr:
    if len(terms) == 1:
        return terms[0]
    half = (len(terms) + 1) // 2
    return formula("a + b", a=total(terms[:half]), b=total(terms[half:]))


def _operands(node: Expr) -> tuple[Expr, ...]:
    """Those that a gradient can flow to."""
    if not isinstance(node, Apply) or not node.dtype.is_float:
        return ()
    return node.args[1:] if node.name == "select" else node.args[: len(_DERIVATIVES[node.name])]


def varying(root: Expr, tensors: Collection[str]) -> dict[Expr, None]:
    """The nodes that have a derivative with respect to one of `tensors`, children first."""
    found: dict[Expr, None] = {}
    for node in walk(root):
        is_source = isinstance(node, Read) and node.tensor.name in tensors
        if is_source or any(operand in found for operand in _operands(node)):
            found[node] = None
    return found


def has_finite_derivatives(root: Expr, tensors: Collection[str]) -> bool:
    """Whether the derivatives with respect to `tensors` are finite whatever the data."""
    return all(
        node.name in _TAME or (node.name in ("mul", "div") and _is_scaled(node))
        for node in varying(root, tensors)
        if isinstance(node, Apply)
    )


def _is_scaled(node: Apply) -> bool:
    scales = node.args if node.name == "mul" else node.args[1:]
    return any(isinstance(scale, Const) and 0 < abs(scale.value) < math.inf for scale in scales)


def read_gradients(
    root: Expr, gradient: Expr, path: Path, tensors: Collection[str]
) -> Iterator[tuple[Read, Path, Expr]]:
    """The gradient of each read of `tensors`, which is safe to evaluate only under its path."""
    nodes = varying(root, tensors)
    pending: dict[Expr, dict[Path, list[Expr]]] = {root: {path: [gradient]}}
    for node in reversed(nodes):
        for conditions, terms in pending.pop(node, {}).items():
            if isinstance(node, Read):
                yield node, conditions, total(terms)
                continue
            assert isinstance(node, Apply)
            for at, operand in enumerate(_operands(node)):
                if operand not in nodes:
                    continue
                under, term = conditions, total(terms)
                if node.name == "select":
                    under = (*conditions, apply("not", node.args[0]) if at else node.args[0])
                else:
                    rule = _rules(node)[at]
                    term = formula(rule, g=term, y=node, a=node.args[0], b=node.args[-1])
                pending.setdefault(operand, {}).setdefault(under, []).append(term)


def _rules(node: Apply) -> tuple[str, ...]:
    match node:
        case Apply("pow", (_, Const(exponent))) if exponent:
            return (f"g * b * a ** {exponent - 1!r}",)  # a constant power is cheaper
    has_constant = any(isinstance(arg, Const) for arg in node.args)
    return (has_constant and _AGAINST_A_CONSTANT.get(node.name)) or _DERIVATIVES[node.name]
