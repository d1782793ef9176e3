"""Visiting and rewriting expression graphs, each shared node once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from einsmith.ir.build import apply, cast, promote
from einsmith.ir.expr import Apply, Axis, Const, Expr, Fold, Param, Read, Size, Sym, as_expr
from einsmith.ir.linear import slope

Node = TypeVar("Node", bound=Expr)

_QUICK: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "max": max,
    "min": min,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "and": operator.and_,
}
"""What most sizes are made of. A growing cache has them evaluated at each step."""


def walk(*roots: Expr, stop: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Every node, children first. A node that `stop` accepts is given without its children."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if stop is None or not stop(node):
                for child in reversed(node.children):
                    if child not in seen:
                        stack.append((child, False))


def find(kind: type[Node], *roots: Expr) -> list[Node]:
    """Every node of a class, children first."""
    return [node for node in _holders(kind, roots) if isinstance(node, kind)]


def _holders(kind: type[Expr], roots: Sequence[Expr]) -> list[Expr]:
    """In the order of `walk`, the nodes that are of a class or hold one that is."""
    bit, seen = kind.bit, set[Expr]()
    found: list[Expr] = []
    stack = [(root, False) for root in reversed(roots) if root.kinds & bit]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            found.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            for child in reversed(node.children):
                if child.kinds & bit and child not in seen:
                    stack.append((child, False))
    return found


def with_children(node: Expr, children: Iterable[Expr]) -> Expr:
    """`node` over other children, simplified afresh."""
    new = tuple(children)
    if new == node.children:
        return node
    match node:
        case Apply("cast"):
            return cast(new[0], node.dtype)
        case Apply("promote"):
            return promote(new[0], node.dtype)
        case Apply("bitcast"):
            return Apply("bitcast", new, node.dtype)
        case Apply(name):
            return apply(name, *new)
        case Read(tensor, _, checked):
            return Read(tensor, new, checked)
        case Fold(combine, axes):
            return Fold(combine, axes, new[0])
    return node.rebuilt(new)


def rewrite(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Applies `rule` to each node after its children; None keeps the node."""
    return rewrite_each(Expr, root, rule)


def rewrite_each(kind: type[Node], root: Expr, rule: Callable[[Node], Expr | None]) -> Expr:
    """As `rewrite`, for the nodes of one class. It skips the parts that hold none."""
    done: dict[Expr, Expr] = {}
    for node in _holders(kind, [root]):
        rebuilt = with_children(node, [done.get(child, child) for child in node.children])
        done[node] = (rule(rebuilt) if isinstance(rebuilt, kind) else None) or rebuilt
    return done.get(root, root)


def substitute(root: Expr, values: Mapping[Node, Size]) -> Expr:
    """Replaces whole nodes, all at once. No key may be an axis that a fold in `root` binds."""
    done: dict[Expr, Expr] = {node: as_expr(value) for node, value in values.items()}
    if all(key is value for key, value in done.items()):
        return root
    kinds = 0
    for key in values:
        kinds |= type(key).bit
    axes = frozenset(values) if kinds == Axis.bit else None

    def is_settled(node: Expr) -> bool:
        """Whether it is a key, or holds none."""
        return node in values or (axes.isdisjoint(node.free) if axes else not node.kinds & kinds)

    for node in walk(root, stop=is_settled):
        if not is_settled(node):
            done[node] = with_children(node, [done.get(child, child) for child in node.children])
    return done.get(root, root)


def evaluate_size(size: Size, values: Mapping[str, int] | None = None) -> int:
    """The value of an expression of symbols, at `values` or else at their hints."""
    if isinstance(size, int):
        return size
    given: dict[Expr, int] = {
        s: s.hint if values is None else values[s.name] for s in find(Sym, size)
    }
    given |= {param: values[param.name] for param in find(Param, size)} if values else {}
    result = substitute(size, given)
    assert isinstance(result, Const), result
    return int(result.value)


def value_of(size: Size, values: Mapping[str, int]) -> int:
    """As `evaluate_size`, but quick enough for a new shape on every call."""
    match size:
        case int():
            return size
        case Sym(name) | Param(name):
            return values[name]
        case Const(value):
            return int(value)
        case Apply(name, (left, right)) if name in _QUICK:
            return _QUICK[name](value_of(left, values), value_of(right, values))
    return evaluate_size(size, values)


def hint(size: Size) -> int:
    """The value that schedules are chosen for."""
    return evaluate_size(size)


def slope_hint(index: Size, axis: Axis) -> int | None:
    """The hint of `index`'s step along `axis`; None where any axis or any data changes that."""
    step = slope(index, axis)
    if isinstance(step, Expr):
        return hint(step) if step.is_index and not step.free else None
    return step
