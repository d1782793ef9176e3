"""The forms that Antares and AutoRT have beyond ours, read into our syntax trees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from einsmith.language.functions import FUNCTIONS
from einsmith.language.grammar import Parser
from einsmith.language.lexer import Token, tokenize
from einsmith.language.methods import function_call, junction, method_call, named_type
from einsmith.language.source import ProgramText, Span
from einsmith.language.syntax import (
    Call,
    Cast,
    Choice,
    Element,
    Extent,
    Items,
    Name,
    Node,
    Number,
    OperatorChain,
    ShapeOf,
    Skip,
    StringLiteral,
    TypeOf,
    descend,
    rewritten,
)

_KEYWORDS: Mapping[str, Sequence[str]] = {
    "when": ("conditions", "other", "merge_op"),
    "call": ("func_name", "others", "output_dtype"),
    "cast": ("output_dtype",),
    "to": ("output_dtype",),
    "val": ("dim",),
    "size": ("dim",),
    "const": ("other", "output_dtype"),
    "alter": ("other", "output_dtype"),
}
TYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32"}
_C_NAMES = {"fabs": "abs", "fmax": "max", "fmin": "min", "rint": "round", "nearbyint": "round"}
_BITWISE = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_OF_ONE_VALUE = ("rfloor", "rceil", "remainder", "bitwise_not")
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "/": 1, "//": 1}


@dataclass(frozen=True, eq=False)
class TypeOfValue(Node):
    """`(expression).dtype()`. `sample` has that type, and reads nothing."""

    sample: Node


class AntaresParser(Parser):
    def __init__(self, source: ProgramText, is_autort: bool) -> None:
        super().__init__(source, tokenize(source, lines_end=is_autort))
        self.is_autort = is_autort
        self.indexed = {name.text for name, mark in pairwise(self.tokens) if mark.kind == "["}

    def spelled(self, assignment: str) -> str:
        if assignment == "=!":
            return "="
        is_bare = assignment in ("+=", "*=", ">=", "<=", "&=", "|=")
        return assignment + "!" if is_bare else assignment

    def limits(self) -> tuple[Node, ...]:
        if self.next.kind == "name" and self.tokens[self.position + 1].kind == ":":
            self.position += 2  # A size's name that no input has bound leaves its sample.
        return super().limits()

    def indices(self) -> tuple[Node, ...]:
        span = self.next.span
        return tuple(map(_without_neutrals, super().indices())) or (Number(span, 0),)

    def chain(self, span: Span, operands: tuple[Node, ...], operators: tuple[str, ...]) -> Node:
        if operators[0] in ("&", "|") and not self.is_autort:
            operators = ("and" if operators[0] == "&" else "or",) * len(operators)
        return OperatorChain(span, operands, operators)

    def atom(self) -> Node:
        token = self.next
        if token.text == "strs" and self.tokens[self.position + 1].kind == ".":
            self.position += 2
            name = self.expect("name", "a name", "Write, for example, `strs.exp`.")
            return StringLiteral(self.since(token.span[0]), name.text)
        if self.accept("("):
            items = self.items(")")
            is_tuple = len(items) != 1 or self.tokens[self.position - 2].kind == ","
            return Items(self.since(token.span[0]), items) if is_tuple else items[0]
        return super().atom()

    def function(self, name: Token) -> Node:
        args = self.arguments(name)
        span = self.since(name.span[0])
        match name.text, args:
            case "const", (value,):
                return Call(span, "const", (value,))
            case "const", (value, dtype):
                return self.cast(span, value, dtype)
            case "alter", (StringLiteral() as size,):
                return Call(span, "const", (self.sample(size),))
            case "alter", (StringLiteral() as size, dtype):
                return self.cast(span, self.sample(size), dtype)
            case "f_op", (StringLiteral() as function, first, *rest):
                return self.call(span, function, (first, *rest))
            case (("const" | "alter" | "f_op"), _):
                advice = "Write it as in const(1), alter(`n:8`) or f_op(`max`, a, b)."
                raise self.source.error(span, f"`{name.text}` is not used like this", advice)
        return self.call(span, StringLiteral(name.span, name.text), args)

    def method(self, start: int, value: Node, name: Token) -> Node:
        args = self.arguments(name) if self.accept("(") else None
        span = self.since(start)
        match name.text, value, args:
            case "when", _, (conditions, otherwise, StringLiteral(_, "all" | "any" as merge)):
                merged = junction(conditions, "and" if merge == "all" else "or")
                return Choice(span, merged, value, otherwise)
            case "when", _, (conditions,) if self.is_autort:
                return Choice(span, junction(conditions, "and"), value, Skip(name.span))
            case "call", _, (StringLiteral() as function, *rest) if len(rest) <= 2:
                others = [each for node in rest[:1] for each in _members(node)]
                result = self.call(span, function, (value, *others))
                return self.cast(span, result, rest[1]) if len(rest) == 2 else result
            case (("cast" | "to"), _, (dtype,)):
                return self.cast(span, value, dtype)
            case (("val" | "size"), Name(_, tensor), (Number(_, int(dim)),)):
                return ShapeOf(span, tensor, dim)
            case (("val" | "size"), Name(_, tensor), (Call(_, "-", (Number(_, int(dim)),)),)):
                return ShapeOf(span, tensor, -dim)
            case "dtype", _, None | ():
                return self.type_of(span, value)
            case (("up_cast" | "unsigned_cast"), _, ()):
                return Call(span, name.text, (value,))
            case "like", Element(), (constant,):
                return Call(span, "like", (value, constant))
            case "alter", Call(_, "const") | Cast(), (StringLiteral(),):
                return value
        return method_call(self.source, span, value, name, args)

    def arguments(self, callee: Token) -> tuple[Node, ...]:
        """Those of a call, after its `(`, with each keyword's value in its place."""
        names, given = _KEYWORDS.get(callee.text, ()), dict[int, Node]()
        while not self.accept(")"):
            place, first = len(given), self.next
            if first.kind == "name" and self.tokens[self.position + 1].kind == "=":
                self.position += 2
                keyword = "output_dtype" if first.text == "dtype" else first.text
                if keyword not in names:
                    message = f"`{callee.text}` has no argument `{first.text}`"
                    raise self.source.error(first.span, message, "Pass its arguments by position.")
                place = names.index(keyword)
            if place in given:
                raise self.source.error(first.span, "this argument is given twice", "Remove one.")
            given[place] = self.expression()
            self.separator(")")
        given = {place: node for place, node in given.items() if not _is_none(node)}
        # An empty list stands for what is left out, and only `.call` takes one.
        absent = Items(callee.span, ())
        return tuple(given.get(place, absent) for place in range(max(given, default=-1) + 1))

    def call(self, span: Span, function: StringLiteral, args: tuple[Node, ...]) -> Node:
        name = function.text
        if name.endswith("f") and name not in FUNCTIONS and name[:-1] in (*FUNCTIONS, *_C_NAMES):
            name = name[:-1]
        if name in _BITWISE and len(args) == 2:
            return Call(span, _BITWISE[name], args)
        if name in _OF_ONE_VALUE and len(args) == 1:
            return Call(span, name, args)
        return function_call(self.source, span, _C_NAMES.get(name, name), function.span, args)

    def cast(self, span: Span, value: Node, dtype: Node) -> Node:
        if isinstance(dtype, TypeOfValue):
            return Call(span, "cast_like", (value, dtype.sample))
        if isinstance(dtype, StringLiteral) and dtype.text in TYPE_ALIASES:
            dtype = StringLiteral(dtype.span, TYPE_ALIASES[dtype.text])
        return Cast(span, value, named_type(self.source, dtype))

    def type_of(self, span: Span, value: Node) -> Node:
        match value:
            case Element(_, tensor) | Name(_, tensor) if not self.is_axis(tensor):
                return TypeOf(span, tensor)

        def unread(node: Node) -> Node:
            zero = Number(node.span, 0)
            if isinstance(node, Element):
                return Cast(node.span, zero, TypeOf(node.span, node.tensor))
            is_index = isinstance(node, Name) and self.is_axis(node.name)
            is_size = isinstance(node, Extent | ShapeOf)
            return Call(node.span, "const", (zero,)) if is_index or is_size else node

        return TypeOfValue(span, rewritten(value, unread))

    def is_axis(self, name: str) -> bool:
        return name[0].isupper() and name not in self.indexed

    def sample(self, size: StringLiteral) -> Number:
        """The value in `name:value`."""
        name, _, value = size.text.partition(":")
        value = value.strip()
        if not (name.strip() and value.isascii() and value.replace(".", "", 1).isdigit()):
            advice = "Write a name and its sample, as in alter(`n:8`)."
            raise self.source.error(size.span, "this is not a named value", advice)
        return Number(size.span, self.number(Token("number", value, size.span)))


def _members(node: Node) -> tuple[Node, ...]:
    return node.items if isinstance(node, Items) else (node,)


def _is_none(node: Node) -> bool:
    return isinstance(node, Name) and node.name == "None"


def _without_neutrals(index: Node) -> Node:
    """Generators write `-0 + N * 1`, which Antares takes for a lone use of `N`."""
    if not isinstance(index, OperatorChain) or index.operators[0] not in _NEUTRAL:
        return index
    if sum(1 for _ in descend(index)) > 16:
        return index
    first = "+" if index.operators[0] in ("+", "-") else "*"
    terms = zip((first, *index.operators), index.operands, strict=True)
    kept = [(sign, term) for sign, term in terms if not _is_integer(term, _NEUTRAL.get(sign))]
    inner = _without_neutrals(kept[0][1]) if len(kept) == 1 and kept[0][0] == first else None
    return inner if isinstance(inner, Name) else index


def _is_integer(node: Node, wanted: int | None) -> bool:
    match node:
        case Number(_, int(value)):
            return value == wanted
        case Call(_, "-", (Number(_, int(value)),)):
            return -value == wanted
    return False
