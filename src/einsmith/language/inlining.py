"""A program's own functions, which are inlined as they are parsed.

def swish(v, beta) = v * sigmoid(beta * v)
y[I] = swish(x[I], 2)                        ->   y[I] = x[I] * sigmoid(2 * x[I])

So later stages see no calls. Each node that came from a body has an `InlinedSpan`, which keeps its
names apart from the caller's, and lets an error show both places.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from einsmith.language.lexer import Token
from einsmith.language.source import MAX_INLINED, InlinedSpan, ProgramText, Span
from einsmith.language.syntax import (
    FIRST,
    Assignment,
    Call,
    Cast,
    Element,
    Extent,
    Name,
    Node,
    ShapeOf,
    TypeOf,
    descend,
    rewritten,
)

_RESERVED = ("const", "range")


@dataclass(frozen=True)
class Definition:
    parameters: tuple[str, ...]
    body: Node
    size: int
    uses: Mapping[str, int]
    """How often the body names each parameter."""


@dataclass
class Definitions:
    source: ProgramText
    declared: Collection[str] = ()
    """Every function that the text defines, further down too."""
    ready: dict[str, Definition] = field(default_factory=dict)
    current: str = ""
    """The function whose body is being parsed."""
    added: int = 0

    def begin(self, name: Token, parameters: Sequence[Token]) -> None:
        if name.text in self.ready or name.text in _RESERVED:
            reason = "is defined twice" if name.text in self.ready else "cannot be redefined"
            raise self.source.error(name.span, f"`{name.text}` {reason}", "Choose another name.")
        seen = set()
        for parameter in parameters:
            if parameter.text in seen:
                message = f"`{name.text}` has two parameters named `{parameter.text}`"
                raise self.source.error(parameter.span, message, "Rename one of them.")
            seen.add(parameter.text)
        self.current = name.text

    def finish(self, parameters: Sequence[Token], body: Node) -> None:
        names = dict.fromkeys(parameter.text for parameter in parameters)
        nodes = list(descend(body))
        own = [node for node in nodes if not isinstance(node.span, InlinedSpan)]
        for node in own:
            if isinstance(node, Element | ShapeOf) and node.tensor in names:
                message = f"the parameter `{node.tensor}` is one value, not a tensor"
                advice = f"Index the tensor in the call, as in `{self.current}(x[I])`."
                raise self.source.error(node.span, message, advice)
        uses = Counter(node.name for node in own if isinstance(node, Name))
        uses.update(node.axis for node in own if isinstance(node, Extent))
        self.ready[self.current] = Definition(tuple(names), body, len(nodes), uses)
        self.current = ""

    def inlined(self, span: Span, name: str, name_span: Span, args: tuple[Node, ...]) -> Node:
        definition = self._callable(span, name, name_span, len(args))
        given = dict(zip(definition.parameters, args, strict=True))
        self._count(span, definition, given)

        def rule(node: Node) -> Node:
            if not isinstance(node.span, InlinedSpan):
                match node:
                    case Name(_, parameter) if parameter in given:
                        return given[parameter]
                    case Extent(_, parameter) | TypeOf(_, parameter) if parameter in given:
                        return self._property(node, parameter, given[parameter])
            return replace(node, span=InlinedSpan(node.span, name, span))

        body = rewritten(definition.body, rule)
        # An argument that the body ignores still names tensors, and gives axes their extents.
        for parameter, arg in given.items():
            if not definition.uses[parameter]:
                body = Call(span, FIRST, (body, arg))
        return body

    def _callable(self, span: Span, name: str, name_span: Span, count: int) -> Definition:
        if name == self.current:
            advice = "A function cannot be recursive. If it wraps a built-in one, rename it."
            raise self.source.error(name_span, f"`{name}` calls itself", advice)
        if name not in self.ready:
            advice = "Move its `def` above this line. Functions cannot call each other in a cycle."
            raise self.source.error(name_span, f"`{name}` is used before it is defined", advice)
        definition = self.ready[name]
        wanted = len(definition.parameters)
        if count != wanted:
            message = f"`{name}` takes {wanted} argument{'s' * (wanted != 1)}, not {count}"
            advice = f"Write `{name}({', '.join(definition.parameters)})`."
            raise self.source.error(span, message, advice)
        return definition

    def _count(self, span: Span, definition: Definition, given: Mapping[str, Node]) -> None:
        """Before anything is built, since nested calls grow exponentially."""
        self.added += definition.size
        for parameter, arg in given.items():
            if (uses := definition.uses[parameter]) > 1:
                self.added += (uses - 1) * sum(1 for _ in descend(arg))
        if self.added > MAX_INLINED:
            message = (
                f"written out, functions may add at most {MAX_INLINED:,} values and operations"
            )
            advice = "Give the inner call a statement of its own."
            raise self.source.error(span, message, advice)

    def _property(self, node: Node, parameter: str, arg: Node) -> Node:
        match node, arg:
            case Extent(), Name(span, axis):
                return Extent(span, axis)
            case TypeOf(), Element(span, tensor):
                return TypeOf(span, tensor)
            case TypeOf(), Cast(_, _, dtype):
                return dtype
        use, needed = ("val()", "an axis") if isinstance(node, Extent) else ("dtype", "a read")
        message = f"the function takes `{parameter}.{use}`, so this argument must be {needed}"
        raise self.source.error(arg.span, message, "Pass what the function needs as an argument.")


def check_hygiene(source: ProgramText, assignment: Assignment, listed: Collection[str]) -> None:
    """A function's own names are never axes. `listed` holds names that are known to be scalars."""
    nodes = list(descend(assignment.target, assignment.value, *assignment.limits))
    indices = [index for node in nodes if isinstance(node, Element) for index in node.indices]
    mentions = (*descend(assignment.target), *indices, *(each.axis for each in assignment.clauses))
    axes = {node.name for node in mentions if isinstance(node, Name)} - set(listed)
    for node in nodes:
        match node:
            case Name(InlinedSpan() as span, name) | Extent(InlinedSpan() as span, name):
                if name in axes or isinstance(node, Extent):
                    message = f"a function sees no axes, and `{name}` is not one of its parameters"
                    advice = "Pass it as an argument. If it is a scalar, list it in `inputs`."
                    raise source.error(span, message, advice)
