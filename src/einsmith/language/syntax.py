"""The syntax tree. Every node knows its place in the text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from einsmith.language.source import Span

IN_RANGE = "in range"
"""The `Call` for the condition `index in range(start, stop)`."""
FIRST = "first_of"
"""The `Call` that gives the first of two values, for a function that ignores an argument."""


@dataclass(frozen=True, eq=False)
class Node:
    span: Span

    @property
    def children(self) -> tuple[Node, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Number(Node):
    value: int | float


@dataclass(frozen=True, eq=False)
class Name(Node):
    name: str


@dataclass(frozen=True, eq=False)
class Element(Node):
    """`tensor[indices]`, with `padding` outside the tensor."""

    tensor: str
    indices: tuple[Node, ...]
    padding: Node | None = None

    @property
    def children(self) -> tuple[Node, ...]:
        return (*self.indices, self.padding) if self.padding else self.indices


@dataclass(frozen=True, eq=False)
class ShapeOf(Node):
    """`tensor.shape[dim]`."""

    tensor: str
    dim: int


@dataclass(frozen=True, eq=False)
class Extent(Node):
    """`axis.val()`."""

    axis: str


@dataclass(frozen=True, eq=False)
class Call(Node):
    """A function, or a unary operator or power under its symbol."""

    function: str
    args: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.args


@dataclass(frozen=True, eq=False)
class OperatorChain(Node):
    """Operands with operators of one precedence between them. Being flat, it may be long."""

    operands: tuple[Node, ...]
    operators: tuple[str, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Choice(Node):
    """`chosen if condition else otherwise`, or `chosen.when(condition, otherwise)`."""

    condition: Node
    chosen: Node
    otherwise: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return self.condition, self.chosen, self.otherwise


@dataclass(frozen=True, eq=False)
class Skip(Node):
    """What a statement's outermost choice has for `otherwise`, where nothing is to be stored."""


@dataclass(frozen=True, eq=False)
class StringLiteral(Node):
    """A string."""

    text: str


@dataclass(frozen=True, eq=False)
class TypeOf(Node):
    """`tensor.dtype`."""

    tensor: str


@dataclass(frozen=True, eq=False)
class Cast(Node):
    value: Node
    dtype: StringLiteral | TypeOf

    @property
    def children(self) -> tuple[Node, ...]:
        return self.value, self.dtype


@dataclass(frozen=True, eq=False)
class Items(Node):
    """A list in square brackets."""

    items: tuple[Node, ...]


@dataclass(frozen=True)
class Clause:
    """`axis in extent`, or `axis in range(...)` with one to three `limits`."""

    axis: Name
    limits: tuple[Node, ...]


@dataclass(frozen=True)
class Assignment:
    target: Element
    operator: str
    operator_span: Span
    value: Node
    clauses: tuple[Clause, ...]

    @property
    def is_scatter(self) -> bool:
        return self.operator.endswith(".")

    @property
    def limits(self) -> tuple[Node, ...]:
        return tuple(limit for clause in self.clauses for limit in clause.limits)


def descend(*roots: Node) -> Iterator[Node]:
    """Every node, parents first."""
    stack = list(reversed(roots))
    while stack:
        node = stack.pop()
        yield node
        stack.extend(reversed(node.children))


def rewritten(root: Node, rule: Callable[[Node], Node]) -> Node:
    """Applies `rule` to each node, after its children."""
    done: dict[Node, Node] = {}

    def updated(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(updated, part))
        return done.get(part, part) if isinstance(part, Node) else part

    for node in reversed(list(descend(root))):
        if any(done[child] is not child for child in node.children):
            parts = {name: updated(part) for name, part in vars(node).items()}
            done[node] = rule(replace(node, **parts))
        else:
            done[node] = rule(node)
    return done[root]


def with_nodes(assignment: Assignment, rule: Callable[[Node], Node]) -> Assignment:
    """Applies `rule` to each node of a statement's sides and limits, after its children."""
    target = rewritten(assignment.target, rule)
    assert isinstance(target, Element), target
    clauses = tuple(
        replace(clause, limits=tuple(rewritten(limit, rule) for limit in clause.limits))
        for clause in assignment.clauses
    )
    value = rewritten(assignment.value, rule)
    return replace(assignment, target=target, value=value, clauses=clauses)


def bare_names(assignments: Iterable[Assignment]) -> set[str]:
    """Those of axes, scalar arguments and constants."""
    roots = (
        root
        for each in assignments
        for root in (each.target, each.value, *each.limits, *(c.axis for c in each.clauses))
    )
    return {node.name for node in descend(*roots) if isinstance(node, Name)}
