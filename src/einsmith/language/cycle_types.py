"""The shapes and types of a recurrence's tensors, which its statements need before they are typed.

Extents spread from the inputs round the cycle. The types are the narrowest that the statements
give back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from einsmith.errors import Error, ProgramError, ShapeError
from einsmith.ir.build import apply
from einsmith.ir.dtypes import BOOL, INT64, DType
from einsmith.ir.expr import Axis, Read, Size, Tensor
from einsmith.ir.walk import hint
from einsmith.language.expressions import NamedAxis, Typer, TypingContext
from einsmith.language.extents import infer_loops
from einsmith.language.ragged_axes import tests_of
from einsmith.language.range_clauses import names_in
from einsmith.language.scope import IndexUse, Scope
from einsmith.language.syntax import Element, Extent, Name, descend
from einsmith.language.values import Value

_Dim = tuple[str, int]
_MOST_ROUNDS = 8
_SOME_STATE = Axis("some state", 2)


def declare_cycle(
    context: TypingContext,
    scopes: Sequence[Scope],
    dims: Mapping[str, int],
    type_of: Callable[[TypingContext, Scope], DType],
) -> list[Scope]:
    """Adds the cycle's tensors to `context`. Gives scopes whose axes take their extents too."""
    sizes = _Sizes(_trial(context), scopes, dims)
    shapes = sizes.solve()
    scopes = [sizes.with_known_uses(scope) for scope in scopes]
    trial = _trial(context)
    try:
        dtypes = _first_types(trial, scopes, shapes, BOOL, type_of)
    except ProgramError:
        dtypes = _first_types(trial, scopes, shapes, INT64, type_of)
    for _ in range(_MOST_ROUNDS):
        tensors = {name: Tensor.dense(name, dtypes[name], shapes[name]) for name in dims}
        trial.tensors |= tensors
        found = {_name(scope): type_of(_trial(trial), scope) for scope in scopes}
        if found == dtypes:
            context.tensors |= tensors
            _require_one_length(context, scopes, dims)
            return scopes
        dtypes = found
    target = scopes[0].assignment.target
    message = f"the type of `{target.tensor}` changes from step to step"
    raise context.source.error(target.span, message, "Settle it with `.cast`.")


def _name(scope: Scope) -> str:
    return scope.assignment.target.tensor


def _trial(context: TypingContext) -> TypingContext:
    """A copy whose tensors, and whose limits on scalar arguments, do not count."""
    trial = replace(context, tensors=dict(context.tensors))
    trial.inputs = context.inputs
    return trial


@dataclass
class _Sizes:
    context: TypingContext
    scopes: Sequence[Scope]
    steps: Mapping[str, int]
    known: dict[_Dim, Size] = field(default_factory=dict)

    def solve(self) -> dict[str, tuple[Size, ...]]:
        for target in (scope.assignment.target for scope in self.scopes):
            for dim, index in enumerate(target.indices):
                if not isinstance(index, Name):
                    self._learn((target.tensor, dim), 1)
        # In the order of the language's rules: a definition's own axes, a reader's, and bounds.
        while self._spread(False, False) or self._spread(True, False) or self._spread(False, True):
            pass
        for target in (scope.assignment.target for scope in self.scopes):
            for dim, index in enumerate(target.indices):
                if (target.tensor, dim) not in self.known and isinstance(index, Name):
                    advice = f"Give it one, as in `where {index.name} in 8`."
                    message = f"the axis `{index.name}` has no extent"
                    raise self.context.source.error(index.span, message, advice)
        return {name: self._shape(name) for name in self.steps}

    def _shape(self, name: str) -> tuple[Size, ...]:
        return tuple(self.known.get((name, dim), 1) for dim in range(self._ranks[name]))

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {_name(scope): len(scope.assignment.target.indices) for scope in self.scopes}

    def _spread(self, from_readers: bool, from_bounds: bool) -> bool:
        """Whether another dimension has got its size."""
        count = len(self.known)
        for scope in self.scopes:
            loops = self._loops(self.with_known_uses(scope), from_bounds)
            for name, use in self._uses(scope):
                is_own = use.element is scope.assignment.target
                if name in loops and (is_own or (from_readers and name not in scope.clauses)):
                    self._learn((use.element.tensor, use.dim), loops[name].axis.extent)
        lengths = [self.known[step] for step in self.steps.items() if step in self.known]
        for step in self.steps.items() if lengths else ():
            self._learn(step, lengths[0])
        return len(self.known) > count

    def _learn(self, dim: _Dim, size: Size) -> None:
        self.known.setdefault(dim, size)
        self.context.tensors[dim[0]] = Tensor.dense(dim[0], INT64, self._shape(dim[0]))

    def _loops(self, scope: Scope, from_bounds: bool) -> Mapping[str, NamedAxis]:
        """The axes whose extents follow from what is known so far."""
        names = set(scope.lone) - set(scope.clauses)
        for _ in scope.clauses:
            for name, clause in scope.clauses.items():
                measured = {n.axis for n in descend(*clause.limits) if isinstance(n, Extent)}
                if (names_in(*clause.limits) | measured) & set(scope.axes) <= names:
                    names.add(name)
        for name in (name for name, uses in scope.limiting.items() if uses and from_bounds):
            own = [
                use
                for use in scope.limiting[name]
                if names_in(use.index) & set(scope.axes) <= {name, *names}
            ]
            with suppress(Error):
                return infer_loops(self.context, _narrowed(scope, {name, *names}, {name: own}))
        return infer_loops(self.context, _narrowed(scope, names, {}))

    def _uses(self, scope: Scope) -> Iterator[tuple[str, IndexUse]]:
        """The indices of the cycle's tensors that are an axis alone, the left side's first."""
        assignment = scope.assignment
        for node in descend(assignment.target, assignment.value):
            if isinstance(node, Element) and node.tensor in self.steps:
                for dim, index in enumerate(node.indices):
                    if isinstance(index, Name) and index.name in scope.axes:
                        yield index.name, IndexUse(node, dim, guarded=True)

    def with_known_uses(self, scope: Scope) -> Scope:
        lone = {name: list(uses) for name, uses in scope.lone.items()}
        for name, use in self._uses(scope):
            if (use.element.tensor, use.dim) in self.known:
                lone.setdefault(name, []).append(use)
        limiting = {name: uses for name, uses in scope.limiting.items() if name not in lone}
        return replace(scope, lone=lone, limiting=limiting)


def _narrowed(scope: Scope, names: set[str], limiting: Mapping[str, list[IndexUse]]) -> Scope:
    return replace(
        scope,
        axes={name: node for name, node in scope.axes.items() if name in names},
        clauses={name: clause for name, clause in scope.clauses.items() if name in names},
        lone={name: uses for name, uses in scope.lone.items() if name in names},
        limiting=limiting,
    )


@dataclass
class _UntypedContext(TypingContext):
    """Its `untyped` tensors read as a weak value, which takes the type of whatever it meets."""

    untyped: set[str] = field(default_factory=set)
    stand_in: DType = BOOL

    def typer(self, loops: Mapping[str, NamedAxis]) -> Typer:
        return _UntypedTyper(self, loops)


class _UntypedTyper(Typer):
    context: _UntypedContext

    def _element(self, node: Element) -> Value:
        if node.tensor not in self.context.untyped:
            return super()._element(node)
        if self.is_in_index:
            return Value(Read(Tensor.dense(node.tensor, INT64, ()), ()))
        is_set = apply("eq", _SOME_STATE, 1)
        value = Value(is_set if self.context.stand_in is BOOL else _SOME_STATE, weak=True)
        return self._choose(is_set, value, self.value(node.padding)) if node.padding else value


def _first_types(
    context: TypingContext,
    scopes: Sequence[Scope],
    shapes: Mapping[str, tuple[Size, ...]],
    stand_in: DType,
    type_of: Callable[[TypingContext, Scope], DType],
) -> dict[str, DType]:
    """What the statements give from the inputs' types alone."""
    parts = {each.name: getattr(context, each.name) for each in fields(context)}
    trial = _UntypedContext(**parts, untyped=set(shapes), stand_in=stand_in)
    own = {name: Tensor.dense(name, INT64, shape) for name, shape in shapes.items()}
    trial.tensors, trial.inputs = context.tensors | own, context.inputs
    dtypes: dict[str, DType] = {}
    count = len(shapes) + 1
    while len(trial.untyped) < count:
        count = len(trial.untyped)
        for scope in (scope for scope in scopes if _name(scope) in trial.untyped):
            name, typer = _name(scope), trial.typer(infer_loops(trial, scope))
            typer.conditions += tests_of(typer.loops, scope, set(typer.loops))
            is_weak = typer.stored(scope.assignment.value).weak
            dtypes[name] = type_of(_trial(trial), scope)
            trial.tensors[name] = Tensor.dense(name, dtypes[name], shapes[name])
            trial.untyped -= set() if is_weak else {name}
    return dtypes


def _require_one_length(
    context: TypingContext, scopes: Sequence[Scope], dims: Mapping[str, int]
) -> None:
    first, *others = (scope.assignment.target for scope in scopes)
    length = context.size(first.tensor, dims[first.tensor])
    for target in others:
        own = context.size(target.tensor, dims[target.tensor])
        if not context.assumptions.equate(length, own):
            message = (
                f"`{target.tensor}` takes {hint(own)} steps, but `{first.tensor}` {hint(length)}"
            )
            advice = "All of a recurrence's statements take the same number of steps."
            raise context.source.error(target.span, message, advice, ShapeError)
