"""Parsing and name resolution: all that can be known before the arguments are."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

from einsmith.errors import ProgramError
from einsmith.language.cycles import ordering
from einsmith.language.ellipsis import ELLIPSIS, has_ellipsis
from einsmith.language.grammar import read_statements
from einsmith.language.range_clauses import offset_tensors
from einsmith.language.scope import Scope, scope_of
from einsmith.language.source import (
    MAX_AXES,
    MAX_CHARACTERS,
    MAX_NESTING,
    TOO_DEEP,
    ProgramText,
    nearest,
)
from einsmith.language.syntax import (
    Assignment,
    Cast,
    Element,
    Extent,
    Items,
    Name,
    Node,
    ShapeOf,
    StringLiteral,
    TypeOf,
    descend,
)

_OWN_DIALECT = "einsmith"
DIALECTS = (_OWN_DIALECT, "antares", "autort")
CONSTANTS: Mapping[str, bool | float] = {
    "inf": math.inf,
    "nan": math.nan,
    "pi": math.pi,
    "True": True,
    "False": False,
}


@dataclass(frozen=True, eq=False)
class Parsed:
    text: str
    statements: tuple[Scope, ...]
    arguments: tuple[str, ...]
    """The input tensors and scalar arguments, in positional order."""
    scalars: tuple[str, ...]
    sizes: tuple[str, ...]
    """The scalar arguments that decide an extent. A program is typed for their values."""
    outputs: tuple[str, ...]
    updated: tuple[str, ...]
    """The inputs that scatters write."""
    ranks: Mapping[str, int | None]
    """For each tensor, its number of indices; None under `...`, or where no element is used."""
    dialect: str = _OWN_DIALECT
    listed: tuple[str, ...] | None = None
    """`inputs` as it was given. `arguments` in its place might turn an axis into a scalar."""
    cycles: tuple[Mapping[str, int], ...] = ()
    """For each recurrence, its tensors, each with the dimension that the steps run along."""

    @property
    def is_antares(self) -> bool:
        """Whether it has Antares's types and arithmetic, which AutoRT shares."""
        return self.dialect != _OWN_DIALECT

    def for_ranks(self, ranks: Mapping[str, int]) -> Parsed:
        """With axes in place of each `...`, for input tensors of these ranks."""
        if not any(ELLIPSIS in scope.axes for scope in self.statements):
            return self
        return _for_ranks(self, tuple(ranks.items()))


@lru_cache(maxsize=256)
def _for_ranks(parsed: Parsed, ranks: tuple[tuple[str, int], ...]) -> Parsed:
    return parse(parsed.text, parsed.listed, parsed.outputs, input_ranks=dict(ranks))


def parse(
    text: str,
    inputs: Iterable[str] | None = None,
    outputs: Iterable[str] | None = None,
    dialect: str = _OWN_DIALECT,
    input_ranks: Mapping[str, int] | None = None,
) -> Parsed:
    if not isinstance(dialect, str) or dialect not in DIALECTS:
        advice = nearest(str(dialect), DIALECTS, f"Choose from {', '.join(DIALECTS)}.")
        raise ProgramError(f"there is no dialect {dialect!r}. {advice}")
    if not isinstance(text, str):
        raise ProgramError(f"a program is text, not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise ProgramError(f"a program may have at most {MAX_CHARACTERS:,} characters")
    source = ProgramText(text)
    listed, wanted = _names("inputs", inputs), _names("outputs", outputs)
    is_antares = dialect != _OWN_DIALECT
    if is_antares:
        from einsmith.language.dialects.statements import desugar

        assignments, latest = desugar(source, dialect == "autort", listed)
        wanted = wanted and _names("outputs", [latest.get(name, name) for name in wanted])
    else:
        assignments = read_statements(source, listed or (), input_ranks)
    if not assignments:
        advice = "Write a statement such as `y[I] = x[I] + 1`."
        raise source.error((0, 0), "the program is empty", advice)
    for assignment in assignments:
        _check_form(source, assignment)
    scope_for = partial(scope_of, source, listed=listed or (), offsets=offset_tensors(assignments))
    scopes = [scope_for(each, is_antares=is_antares) for each in assignments]
    ranks = _ranks(source, assignments)
    order = ordering(source, assignments)
    cycle_of = {name: cycle for cycle in order.cycles for name in cycle}
    for at, each in enumerate(assignments):
        if each.target.tensor in cycle_of and not each.is_scatter:
            scopes[at] = scope_for(each, unsized=cycle_of[each.target.tensor])
    defined = {each.target.tensor for each in assignments if not each.is_scatter}
    mentions = (each for scope in scopes for each in _mentions(source, scope, ranks, listed or ()))
    found = dict.fromkeys(name for _, name in sorted(mentions) if name not in defined)
    if is_antares:
        # Antares lets a program declare inputs that it does not use.
        unused = [name for name in listed or () if name not in found and name not in defined]
        ranks |= dict.fromkeys(unused)
        found = dict.fromkeys(sorted([*found, *unused]))
    arguments = _arguments(listed, tuple(found), ranks, defined)
    scalars = tuple(name for name in arguments if name not in ranks)
    deciding = {name for scope in scopes for name in scope.deciding_names()}
    written = dict.fromkeys(each.target.tensor for each in assignments)
    if wanted is not None:
        _check_outputs(wanted, written)
    return Parsed(
        text,
        tuple(scopes[at] for at in order.places),
        arguments,
        scalars,
        sizes=tuple(name for name in scalars if name in deciding),
        outputs=wanted or (assignments[-1].target.tensor,),
        updated=tuple(name for name in written if name not in defined),
        ranks=ranks,
        dialect=dialect,
        listed=listed,
        cycles=order.cycles,
    )


def _names(option: str, names: Iterable[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    if not isinstance(names, Iterable) or isinstance(names, set | frozenset):
        raise ProgramError(f"`{option}` must be a list of names, not {type(names).__name__}")
    unique: dict[str, None] = {}
    for name in names:
        if not isinstance(name, str):
            raise ProgramError(f"`{option}` must hold names, not {type(name).__name__}")
        if name in unique:
            raise ProgramError(f"`{option}` lists `{name}` twice")
        unique[name] = None
    return tuple(unique)


def _check_outputs(wanted: tuple[str, ...], written: Collection[str]) -> None:
    if not wanted:
        raise ProgramError("`outputs` is empty. Leave it out to get the last statement's tensor.")
    for name in wanted:
        if name not in written:
            advice = nearest(name, written, f"It assigns {', '.join(written)}.")
            raise ProgramError(f"`outputs` lists `{name}`, which is never assigned. {advice}")


def _nodes(assignment: Assignment) -> Iterator[Node]:
    return descend(assignment.target, assignment.value, *assignment.limits)


def _check_form(source: ProgramText, assignment: Assignment) -> None:
    """Refuses deep trees, and strings, lists and types where a value belongs."""
    stack = [(node, 1) for node in (assignment.target, assignment.value, *assignment.limits)]
    while stack:
        node, depth = stack.pop()
        if depth > MAX_NESTING:
            raise source.error(node.span, *TOO_DEEP)
        if isinstance(node, StringLiteral | TypeOf):
            advice = "It belongs in `.cast(...)`, `const(...)` or `.call(...)`."
            raise source.error(node.span, "a string or a type is not a value", advice)
        if isinstance(node, Items):
            advice = "A list holds the conditions of a `.when`. Group with round brackets."
            raise source.error(node.span, "a list is not a value", advice)
        children = (node.value,) if isinstance(node, Cast) else node.children
        stack.extend((child, depth + 1) for child in children)


def _ranks(source: ProgramText, assignments: list[Assignment]) -> dict[str, int | None]:
    ranks: dict[str, int | None] = {}
    for node in (node for assignment in assignments for node in _nodes(assignment)):
        if isinstance(node, ShapeOf | TypeOf) or (isinstance(node, Element) and has_ellipsis(node)):
            ranks.setdefault(node.tensor, None)
        elif isinstance(node, Element):
            rank, earlier = len(node.indices), ranks.get(node.tensor)
            if earlier not in (None, rank):
                message = f"`{node.tensor}` has rank {rank} here, but rank {earlier} before"
                raise source.error(node.span, message, "Give it one index for each dimension.")
            if rank > MAX_AXES:
                message = f"a tensor may have at most {MAX_AXES} dimensions"
                raise source.error(node.span, message, "Merge some of them.")
            ranks[node.tensor] = rank
    return ranks


def _mentions(
    source: ProgramText, scope: Scope, tensors: Mapping[str, object], listed: tuple[str, ...]
) -> Iterator[tuple[int, str]]:
    """The tensors and scalar arguments of a statement, each with its place in the text."""
    for node in sorted(_nodes(scope.assignment), key=lambda node: node.span[0]):
        match node:
            case Element(_, name) | ShapeOf(_, name) | TypeOf(_, name):
                yield node.span[0], name
            case Extent(span, name) if name not in scope.axes:
                advice = f"Axes are local to a statement. Write `x.shape[0]`, not `{name}.val()`."
                raise source.error(span, f"`{name}` is not an axis of this statement", advice)
            case Name(span, name) if name not in scope.axes:
                if name in CONSTANTS and (name not in listed or name in tensors):
                    continue
                if name in tensors:
                    advice = f"Write `{name}[I]` with its indices, or `{name}[]` if it has none."
                    raise source.error(span, f"`{name}` is a tensor, and needs indices", advice)
                yield span[0], name


def _arguments(
    listed: tuple[str, ...] | None,
    found: tuple[str, ...],
    tensors: Mapping[str, object],
    defined: set[str],
) -> tuple[str, ...]:
    if listed is None:
        return found
    for name in listed:
        if name not in found:
            reason = "assigns" if name in defined else "never uses"
            advice = nearest(name, found, f"Its arguments are: {', '.join(found) or 'none'}.")
            raise ProgramError(f"`inputs` lists `{name}`, which the program {reason}. {advice}")
    unlisted = tuple(name for name in found if name not in listed)
    for name in unlisted:
        if name in tensors:
            raise ProgramError(f"the program reads `{name}`, which `inputs` lacks. Add it there.")
    return listed + unlisted
