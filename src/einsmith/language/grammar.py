"""Tokens to syntax trees, with Python's precedence."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from einsmith.errors import Error
from einsmith.language.ellipsis import ELLIPSIS, check_ellipsis, expanded, is_ellipsis
from einsmith.language.inlining import Definitions, check_hygiene
from einsmith.language.lexer import KEYWORDS, Token, tokenize
from einsmith.language.methods import function_call, method_call
from einsmith.language.source import MAX_NESTING, TOO_DEEP, ProgramText, Span
from einsmith.language.syntax import (
    IN_RANGE,
    Assignment,
    Call,
    Choice,
    Clause,
    Element,
    Items,
    Name,
    Node,
    Number,
    OperatorChain,
    ShapeOf,
    StringLiteral,
)

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
ASSIGNMENTS = (
    *("=", "+=!", "*=!", ">=!", "<=!", "&=!", "|=!", "argmax=!", "argmin=!"),
    *("top=!", "argtop=!", "=.", "+=.", ">=.", "<=."),
)

_LEVELS = (
    *(("if",), ("or",), ("and",), ("not",), COMPARISONS, ("|",), ("^",), ("&",), ("<<", ">>")),
    *(("+", "-"), ("*", "/", "//", "%"), ("~",), ("**",)),
)
_LEVEL = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols}
_INFIX = {symbol: level for symbol, level in _LEVEL.items() if symbol not in ("not", "~")}
_MEANT = {"max=!": ">=!", "min=!": "<=!", "sum=!": "+=!", "=!": "+=!", "==": "="}
_MEANT |= {"topk=!": "top=!", "argtopk=!": "argtop=!", "argsort=!": "argtop=!"}
_ADVICE = {
    ":": "There are no slices: index with an axis, as in `x[I + 1]`.",
    "@": "Write a matrix product as `c[M, N] +=! a[M, K] * b[K, N]`.",
    "!": "Write `not` to negate a condition.",
    "=": "Write `==` to compare, and end each statement with `;` or a line end.",
    "&": "Write `and` for a logical and.",
    "|": "Write `or` for a logical or.",
    "[": "Only a tensor's name takes indices. Give the expression a statement of its own.",
    "...": "It stands only for whole indices, as in `x[..., K]` and `uniform(seed, ...)`.",
}
_DEFINITION = "A function looks like `def swish(v, beta) = v * sigmoid(beta * v)`."


def read_statements(
    source: ProgramText, listed: Collection[str] = (), ranks: Mapping[str, int] | None = None
) -> list[Assignment]:
    """With functions inlined. The inputs' `ranks` turn each `...` into axes."""
    parser = Parser(source, tokenize(source))
    assignments = parser.statements()
    for assignment in assignments if parser.definitions.ready else ():
        check_hygiene(source, assignment, listed)
    for assignment in assignments if parser.has_ellipsis else ():
        check_ellipsis(source, assignment)
    return assignments if ranks is None else expanded(source, assignments, ranks)


class Parser:
    """A dialect overrides the steps in which it differs."""

    def __init__(self, source: ProgramText, tokens: list[Token]) -> None:
        self.source = source
        self.tokens = tokens
        self.position = 0
        self.nesting = 0
        self.has_ellipsis = False
        self.is_own_dialect = type(self) is Parser
        starts = filter(self.starts_definition, range(len(tokens)))
        self.definitions = Definitions(source, {tokens[at + 1].text for at in starts})

    @property
    def next(self) -> Token:
        return self.tokens[self.position]

    def take(self) -> Token:
        self.position += 1
        return self.tokens[self.position - 1]

    def accept(self, kind: str) -> bool:
        found = self.next.kind == kind
        self.position += found
        return found

    def expect(self, kind: str, wanted: str, advice: str) -> Token:
        if self.next.kind != kind:
            raise self.unexpected(wanted, advice)
        return self.take()

    def unexpected(self, wanted: str, advice: str) -> Error:
        token = self.next
        found = f"`{self.source.quote(token.span)}`"
        if token.kind == "end":
            found = "the end of the statement"
        if wanted != "`[`":
            advice = _ADVICE.get(token.kind, advice)
        message = f"expected {wanted}, but found {found}"
        return self.source.error(token.span, message, advice)

    def since(self, start: int) -> Span:
        return start, self.tokens[self.position - 1].span[1]

    def statements(self) -> list[Assignment]:
        statements: list[Assignment] = []
        while self.position < len(self.tokens):
            if self.starts_definition(self.position):
                self.definition()
            else:
                statements.append(self.statement())
        if self.definitions.ready and not statements:
            advice = "Add a statement that calls one, such as `y[I] = f(x[I])`."
            raise self.source.error(self.tokens[0].span, "the program has only functions", advice)
        return statements

    def starts_definition(self, at: int) -> bool:
        """`def` is no reserved word: `def[I] = ...` assigns a tensor."""
        tokens = self.tokens
        is_first = tokens[at].text == "def" and (at == 0 or tokens[at - 1].kind == "end")
        return is_first and self.is_own_dialect and tokens[at + 1].kind in ("name", *KEYWORDS)

    def definition(self) -> None:
        self.take()
        name = self.required("name", "a function's name")
        self.required("(", "`(`")
        parameters = []
        while not self.accept(")"):
            parameters.append(self.required("name", "a parameter's name"))
            if self.next.kind != ")":
                self.required(",", "`,` or `)`")
        self.required("=", "`=`")
        self.definitions.begin(name, parameters)
        self.definitions.finish(parameters, self.expression())
        self.required("end", "an operator or the end of the function")

    def required(self, kind: str, wanted: str) -> Token:
        """A token of a definition, where the advice for expressions would mislead."""
        if self.next.kind != kind:
            raise self.source.error(self.next.span, f"expected {wanted}", _DEFINITION)
        return self.take()

    def statement(self) -> Assignment:
        advice = "A statement looks like `y[I] = x[I] + 1`."
        if self.next.kind in KEYWORDS:
            advice = f"`{self.next.text}` is a reserved word, and cannot start a statement."
        elif self.next.kind in _INFIX:
            advice = "To continue a statement, put the operator at the end of the line before."
        name = self.expect("name", "a tensor to assign", advice)
        advice = f"Write `{name.text}[I, J]`, or `{name.text}[]` for a single value."
        self.expect("[", "`[`", advice)
        indices = self.indices()
        target = Element(self.since(name.span[0]), name.text, indices)
        operator, span = self.assignment()
        value = self.expression()
        clauses: list[Clause] = []
        while self.accept("where") or (clauses and self.accept(",")):
            clauses.append(self.clause())
        advice = "Put an operator between two values, and `;` between two statements."
        self.expect("end", "an operator or the end of the statement", advice)
        return Assignment(target, operator, span, value, tuple(clauses))

    def assignment(self) -> tuple[str, Span]:
        start = self.next.span[0]
        advice = "Use one of " + " ".join(f"`{each}`" for each in ASSIGNMENTS) + "."
        written = self.take().text if self.next.kind == "name" else ""
        if not self.next.kind.endswith("="):
            self.position -= bool(written)
            raise self.unexpected("an assignment", advice)
        written += self.take().text
        if self.next.kind in ("!", "."):
            written += self.take().text
        if self.spelled(written) in ASSIGNMENTS:
            return self.spelled(written), self.since(start)
        meant = _MEANT.get(written, written + "!")
        advice = f"Did you mean `{meant}`?" if meant in ASSIGNMENTS else advice
        raise self.source.error(self.since(start), f"`{written}` is not an assignment", advice)

    def spelled(self, assignment: str) -> str:
        return "+=!" if assignment == "+=" else assignment

    def clause(self) -> Clause:
        advice = "Write `where I in 8, J in range(1, 8)`."
        name = self.expect("name", "an axis", advice)
        if not self.accept("in"):
            raise self.source.error(self.next.span, f"expected `in` after `{name.text}`", advice)
        return Clause(Name(name.span, name.text), self.limits())

    def limits(self) -> tuple[Node, ...]:
        if self.next.text != "range" or self.tokens[self.position + 1].kind != "(":
            return (self.expression(),)
        start = self.take().span[0]
        self.take()
        limits = self.items(")")
        if not 1 <= len(limits) <= 3:
            advice = "Write `range(stop)`, `range(start, stop)` or `range(start, stop, step)`."
            raise self.source.error(self.since(start), "`range` takes 1 to 3 arguments", advice)
        return limits

    def indices(self) -> tuple[Node, ...]:
        return self.items("]", takes_ellipsis=self.is_own_dialect)

    def ellipsis(self, earlier: list[Node], closer: str) -> Name:
        span = self.take().span
        if any(map(is_ellipsis, earlier)):
            message = "`...` may stand only once in a list of indices"
            raise self.source.error(span, message, "Name the other axes.")
        if self.next.kind not in (closer, ","):
            raise self.source.error(
                self.next.span, f"expected `,` or `{closer}`", _ADVICE[ELLIPSIS]
            )
        self.has_ellipsis = True
        return Name(span, ELLIPSIS)

    def items(self, closer: str, takes_ellipsis: bool = False) -> tuple[Node, ...]:
        items: list[Node] = []
        while not self.accept(closer):
            is_dots = takes_ellipsis and self.next.kind == ELLIPSIS
            items.append(self.ellipsis(items, closer) if is_dots else self.expression())
            self.separator(closer)
        return tuple(items)

    def separator(self, closer: str) -> None:
        if self.next.kind != closer:
            self.expect(",", f"`,` or `{closer}`", "Put an operator or a comma between values.")

    def expression(self, least: int = 0) -> Node:
        """An expression whose operators are all of level `least` or tighter."""
        self.nesting += 1
        if self.nesting > MAX_NESTING:
            raise self.source.error(self.next.span, *TOO_DEEP)
        start = self.next.span[0]
        node = self.operand(least)
        while (level := self.level()) >= least:
            if self.accept("in"):
                node = self.membership(node, start)
            elif self.accept("if"):
                condition = self.expression(level + 1)
                self.expect("else", "`else`", "Write `a if condition else b`.")
                otherwise = self.expression()
                node = Choice(self.since(start), condition, node, otherwise)
            elif self.accept("**"):
                exponent = self.expression(_LEVEL["~"])
                node = Call(self.since(start), "**", (node, exponent))
            else:
                operands, operators = [node], []
                while _INFIX.get(self.next.kind) == level:
                    operators.append(self.take().kind)
                    operands.append(self.expression(level + 1))
                node = self.chain(self.since(start), tuple(operands), tuple(operators))
        self.nesting -= 1
        return node

    def level(self) -> int:
        """That of the next token, if it is an operator between two values."""
        if self.next.kind == "in" and self.is_own_dialect:
            words = [token.text for token in self.tokens[self.position + 1 : self.position + 3]]
            return _LEVEL["<"] if words == ["range", "("] else -1
        return _INFIX.get(self.next.kind, -1)

    def membership(self, index: Node, start: int) -> Node:
        limits = self.limits()
        if len(limits) > 2:
            advice = "Test the step with `%`."
            raise self.source.error(limits[2].span, "a range in a condition has no step", advice)
        ends = limits if len(limits) == 2 else (Number(index.span, 0), *limits)
        return Call(self.since(start), IN_RANGE, (index, *ends))

    def chain(self, span: Span, operands: tuple[Node, ...], operators: tuple[str, ...]) -> Node:
        return OperatorChain(span, operands, operators)

    def operand(self, least: int) -> Node:
        token, start = self.next, self.next.span[0]
        if token.kind in ("+", "-", "~") or (token.kind == "not" and least <= _LEVEL["not"]):
            self.take()
            value = self.expression(_LEVEL["not" if token.kind == "not" else "~"])
            return Call(self.since(start), token.kind, (value,))
        node = self.atom()
        calls = 0
        while self.accept("."):
            if (calls := calls + 1) > MAX_NESTING:
                raise self.source.error(self.next.span, *TOO_DEEP)
            name = self.expect("name", "a method", "Write, for example, `.cast('float32')`.")
            if name.text == "shape":
                node = self.dimension(node, start)
            else:
                node = self.method(start, node, name)
        return node

    def method(self, start: int, value: Node, name: Token) -> Node:
        args = self.items(")") if self.accept("(") else None
        return method_call(self.source, self.since(start), value, name, args, self.definitions)

    def function(self, name: Token) -> Node:
        args = self.items(
            ")", name.text == "uniform" and name.text not in self.definitions.declared
        )
        span = self.since(name.span[0])
        return function_call(self.source, span, name.text, name.span, args, self.definitions)

    def atom(self) -> Node:
        token, start = self.next, self.next.span[0]
        if self.accept("number"):
            return Number(token.span, self.number(token))
        if self.accept("string"):
            return StringLiteral(token.span, token.text[1:-1])
        if self.accept("("):
            node = self.expression()
            self.expect(")", "`)`", "Put an operator between values. A list takes `[` and `]`.")
            return node
        if self.accept("["):
            items = self.items("]")
            return Items(self.since(start), items)
        if token.kind == "where" and self.tokens[self.position + 1].kind == "(":
            message = "`where` gives extents, and is not a function"
            raise self.source.error(token.span, message, "Write `a if condition else b`.")
        advice = "A value is a number, a name, a read such as `x[I]`, or a function's result."
        self.expect("name", "a value", advice)
        if self.accept("["):
            indices = self.indices()
            return Element(self.since(start), token.text, indices)
        return self.function(token) if self.accept("(") else Name(token.span, token.text)

    def dimension(self, tensor: Node, start: int) -> ShapeOf:
        advice = "Write `x.shape[0]`: a tensor's name, then a dimension's number."
        if not isinstance(tensor, Name):
            raise self.source.error(tensor.span, "only a tensor has a `.shape`", advice)
        self.expect("[", "`[`", advice)
        sign = -1 if self.accept("-") else 1
        token = self.expect("number", "a dimension's number", advice)
        dim = self.number(token)
        if not isinstance(dim, int):
            raise self.source.error(token.span, "a dimension's number must be an integer", advice)
        self.expect("]", "`]`", advice)
        return ShapeOf(self.since(start), tensor.name, sign * dim)

    def number(self, token: Token) -> int | float:
        text = token.text.lower()
        has_base = text.startswith(("0x", "0b", "0o"))
        if not has_base and ("." in text or "e" in text):
            return float(text)
        try:
            value = int(text, 0 if has_base else 10)
        except ValueError:
            value = None
        if value is None or value >= 2**64:
            message = "this is not an integer of at most 64 bits"
            raise self.source.error(
                token.span, message, "Write a larger number as a float: `1e20`."
            )
        return value
