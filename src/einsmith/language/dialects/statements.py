"""Antares's statements as ours: each tensor is made once, and every scatter is marked."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from einsmith.language.dialects.grammar import AntaresParser, TypeOfValue
from einsmith.language.source import ProgramText, fresh_name
from einsmith.language.syntax import (
    Assignment,
    Cast,
    Choice,
    Element,
    Extent,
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

_NAMING = Element | ShapeOf | TypeOf
_AS_SCATTER = {"=": "=.", "+=!": "+=.", ">=!": ">=.", "<=!": "<=."}


def desugar(
    source: ProgramText, is_autort: bool, declared: Collection[str] | None
) -> tuple[list[Assignment], dict[str, str]]:
    """The statements, and the name that the last definition of each tensor now has."""
    parser = AntaresParser(source, is_autort)
    written = [_tidied(source, each) for each in parser.statements()]
    if is_autort:
        written = list(_with_scatters(source, written, declared))
    taken = {token.text for token in parser.tokens} | set(declared or ())
    renamed, latest = _unshadowed(written, taken)
    return [part for each in renamed for part in _in_int8(each, taken)], latest


def _tidied(source: ProgramText, assignment: Assignment) -> Assignment:
    """With one condition for skipping the store, and no clause that a plain `=` does not use."""
    value = assignment.value
    while _skips(value) and isinstance(value, Choice) and _skips(inner := value.chosen):
        assert isinstance(inner, Choice)
        both = OperatorChain(value.span, (value.condition, inner.condition), ("and",))
        value = replace(inner, condition=both)
    allowed = value.otherwise if isinstance(value, Choice) else None
    nodes = list(descend(assignment.target, value, *assignment.limits))
    for node in nodes:
        if isinstance(node, TypeOfValue):
            raise source.error(node.span, "a type is not a value", "It belongs in `.cast(...)`.")
        if isinstance(node, Skip) and node is not allowed:
            message = "a `.when` with one argument skips the store, so it must come last"
            raise source.error(node.span, message, "Give it the other value: `.when(c, 0)`.")
    clauses = assignment.clauses
    if assignment.operator == "=":
        used = {node.name for node in nodes if isinstance(node, Name)}
        measured = {node.axis for node in nodes if isinstance(node, Extent)}
        clauses = tuple(clause for clause in clauses if clause.axis.name in used | measured)
    return replace(assignment, value=value, clauses=clauses)


def _skips(node: Node) -> bool:
    return isinstance(node, Choice) and isinstance(node.otherwise, Skip)


def _with_scatters(
    source: ProgramText, assignments: list[Assignment], declared: Collection[str] | None
) -> Iterator[Assignment]:
    """AutoRT updates an input with a plain `=`. Undeclared, an input is what is read unmade."""
    inputs, made = set(declared or ()), set[str]()
    for assignment in assignments:
        target, operator = assignment.target, assignment.operator
        is_computed = not all(map(_is_plain, target.indices))
        if declared is None:
            read = (node.tensor for node in descend(assignment.value) if isinstance(node, _NAMING))
            inputs |= set(read) - made
            inputs |= {target.tensor} - made if is_computed or assignment.is_scatter else set()
        if is_computed or (operator == "=" and target.tensor in inputs):
            assignment = replace(assignment, operator=_AS_SCATTER.get(operator, operator))
        elif target.tensor in inputs and not assignment.is_scatter:
            message = f"`{target.tensor}` is an input, which a reduction cannot replace"
            advice = "Give the result a new name, or add into the input with `+=.`."
            raise source.error(assignment.operator_span, message, advice)
        made.add(target.tensor)
        yield assignment


def _is_plain(index: Node) -> bool:
    return isinstance(index, Name) or (isinstance(index, Number) and index.value == 0)


def _unshadowed(
    assignments: list[Assignment], taken: set[str]
) -> tuple[list[Assignment], dict[str, str]]:
    """An input keeps its name, and so does the last definition of any other tensor."""
    last = {each.target.tensor: each for each in assignments if not each.is_scatter}
    current: dict[str, str] = {}
    inputs: set[str] = set()

    def renamed(node: Node) -> Node:
        if not isinstance(node, _NAMING):
            return node
        if node.tensor not in current:
            inputs.add(node.tensor)
        name = current.get(node.tensor, node.tensor)
        return node if name == node.tensor else replace(node, tensor=name)

    result = []
    for number, assignment in enumerate(assignments, 1):
        value = rewritten(assignment.value, renamed)
        clauses = tuple(
            replace(clause, limits=tuple(rewritten(limit, renamed) for limit in clause.limits))
            for clause in assignment.clauses
        )
        name = assignment.target.tensor
        if not assignment.is_scatter:
            keeps_name = last[name] is assignment and name not in inputs
            current[name] = name if keeps_name else fresh_name(f"{name}_{number}", taken)
        target = rewritten(assignment.target, renamed)
        assert isinstance(target, Element)
        result.append(replace(assignment, target=target, value=value, clauses=clauses))
    return result, current


def _in_int8(assignment: Assignment, taken: set[str]) -> Iterator[Assignment]:
    """All and any give bool here, and a truth is an int8 there."""
    if assignment.operator not in ("&=!", "|=!"):
        yield assignment
        return
    target = assignment.target
    truths = replace(target, tensor=fresh_name(f"{target.tensor}_bool", taken))
    yield replace(assignment, target=truths)
    value = Cast(target.span, truths, StringLiteral(target.span, "int8"))
    yield Assignment(target, "=", assignment.operator_span, value, ())
