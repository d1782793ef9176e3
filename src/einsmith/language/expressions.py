"""Syntax to typed IR, with every read proved in bounds or marked for a check."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from einsmith.errors import ShapeError
from einsmith.ir.build import FALSE, TRUE, all_of, apply, cast, in_range, promote, select
from einsmith.ir.dtypes import BOOL, DTYPES, INT32, INT64, DType
from einsmith.ir.expr import Apply, Axis, Const, Expr, Read, Size, Tensor, as_expr
from einsmith.ir.ragged import member
from einsmith.ir.walk import hint
from einsmith.language.bounds import Inside, Outside, check_index
from einsmith.language.functions import chain, compare, shallow
from einsmith.language.grammar import COMPARISONS
from einsmith.language.integers import Integers, in_64_bits, summed
from einsmith.language.parse import CONSTANTS
from einsmith.language.sizes import Assumptions
from einsmith.language.source import ProgramText, UnlocatedError
from einsmith.language.syntax import (
    FIRST,
    IN_RANGE,
    Call,
    Cast,
    Choice,
    Element,
    Extent,
    Name,
    Node,
    Number,
    OperatorChain,
    ShapeOf,
    StringLiteral,
    TypeOf,
)
from einsmith.language.values import Value, converted, literal

JUMPS = frozenset(
    {"isinf", "isfinite", "sign", "floor", "ceil", "trunc", "round", "not"}
    | {"//", "%", "fmod", "remainder"}
)
"""The discontinuous functions, apart from comparisons."""


@dataclass
class TypingContext:
    """What the statements of a program share while it is typed."""

    source: ProgramText
    tensors: dict[str, Tensor]
    scalars: Mapping[str, Value]
    assumptions: Assumptions = field(default_factory=Assumptions)
    is_antares: bool = False

    def __post_init__(self) -> None:
        self.inputs = frozenset(self.tensors)

    @cached_property
    def integers(self) -> Integers:
        return Integers(self.assumptions)

    def shape(self, tensor: str) -> tuple[Size, ...]:
        """As the program indexes it. Antares has no rank 0, and takes such a tensor for [1]."""
        shape = self.tensors[tensor].shape
        return (1,) if self.is_antares and not shape else shape

    def size(self, tensor: str, dim: int) -> Size:
        return self.assumptions.resolve(self.shape(tensor)[dim])

    def typer(self, loops: Mapping[str, NamedAxis]) -> Typer:
        if not self.is_antares:
            return Typer(self, loops)
        from einsmith.language.dialects.typer import AntaresTyper

        return AntaresTyper(self, loops)


@dataclass(frozen=True)
class NamedAxis:
    """An axis as the program names it."""

    axis: Axis
    value: Expr
    """What its name stands for: the axis itself, or the members of a range."""
    member: Expr = TRUE
    """Whether an output's element is written."""
    count: Expr | None = None
    """The number of its members, where that varies."""


@dataclass
class Typer:
    context: TypingContext
    loops: Mapping[str, NamedAxis]
    conditions: list[Expr] = field(default_factory=list)
    fragile_reads: int = 0
    """How many reads so far are safe only under their conditions."""
    is_in_index: bool = False

    def value(self, node: Node) -> Value:
        try:
            value = shallow(self._value(node))
            return in_64_bits(value) if self.is_in_index else value
        except UnlocatedError as mistake:
            source = self.context.source
            raise source.error(node.span, mistake.message, mistake.suggestion) from None

    def stored(self, node: Node) -> Value:
        """The value of a statement's whole right side."""
        return self.value(node)

    def term(self, node: Node, assignment: str) -> Expr:
        """The right side in the type that `assignment` folds it in."""
        value = self.stored(node)
        if assignment in ("&=!", "|=!"):
            return self.truth(value)
        if assignment.startswith("arg"):
            return promote(value.expr, INT32) if value.dtype is BOOL else self.rounded(value).expr
        if assignment == "top=!":
            return self.rounded(value).expr
        return self._accumulated(value, assignment)

    def _accumulated(self, value: Value, assignment: str) -> Expr:
        if assignment == "+=!":
            return summed(value)
        return (in_64_bits(value) if assignment == "*=!" else value).expr

    def rounded(self, value: Value) -> Value:
        """As it would be stored, which is what a test must see. Fused, a narrow float is wider."""
        if value.weak or not value.dtype.is_narrow_float or self._is_rounded(value.expr):
            return value
        return converted(value, value.dtype)

    def _is_rounded(self, value: Expr) -> bool:
        match value:
            case Read(tensor):
                return tensor.name in self.context.inputs
            case Apply("select", (_, *branches)) | Apply("abs" | "neg", [*branches]):
                return all(map(self._is_rounded, branches))
            case Const():
                return cast(value, value.dtype) is value
        return isinstance(value, Apply) and value.name == "cast"

    def truth(self, value: Value) -> Expr:
        return self.rounded(value).truth

    @contextmanager
    def indexing(self, is_in_index: bool) -> Iterator[None]:
        outer, self.is_in_index = self.is_in_index, is_in_index
        yield
        self.is_in_index = outer

    def integer(self, node: Node, role: str) -> Expr:
        with self.indexing(True):
            value = self.value(node)
        if not value.dtype.is_integer:
            advice = "Divide with `//`, or convert with `.cast('int64')`."
            message = f"{role} must be an integer, not {value.dtype}"
            raise self.context.source.error(node.span, message, advice)
        return cast(value.expr, INT64)

    def indices(self, element: Element) -> tuple[Expr, ...]:
        return tuple([self.integer(index, "an index") for index in element.indices])

    def needs_check(self, element: Element, indices: tuple[Expr, ...], verb: str) -> bool:
        """Whether the indices must be tested at run time. Raises if they are surely outside."""
        context, checked = self.context, False
        axes = [loop.axis for loop in self.loops.values()]
        for dim, index in enumerate(indices):
            size = context.size(element.tensor, dim)
            if in_range(index, size) is TRUE:
                continue
            self.fragile_reads += 1
            match check_index(index, size, self.conditions, axes):
                case Inside(assumed):
                    for condition in assumed:
                        context.assumptions.assume(condition)
                case Outside(low, high):
                    reach = f"at {low}" if low == high else f"from {low} to {high}"
                    message = (
                        f"`{element.tensor}` is {verb} out of bounds: dimension {dim} has size "
                        f"{hint(size)}, and is indexed {reach}"
                    )
                    advice = "Negative indices do not wrap. " if low < 0 else ""
                    advice += "Narrow the axes with `where`"
                    advice += ", or guard the read with `.pad` or `.when`." * (verb == "read")
                    span = element.indices[dim].span
                    raise context.source.error(span, message, advice, ShapeError)
                case None:
                    checked = True
        return checked

    @contextmanager
    def _under(self, condition: Expr) -> Iterator[None]:
        self.conditions.append(condition)
        yield
        self.conditions.pop()

    def _value(self, node: Node) -> Value:
        context = self.context
        match node:
            case Number(_, number):
                return literal(number)
            case Name(_, name) if name in self.loops:
                return Value(self.loops[name].value, weak=True)
            case Name(_, name):
                return context.scalars.get(name) or literal(CONSTANTS[name])
            case Extent(_, name):
                extent = context.assumptions.resolve(self.loops[name].axis.extent)
                return Value(self.loops[name].count or as_expr(extent), weak=True)
            case ShapeOf(span, name, dim):
                rank = len(context.shape(name))
                if not -rank <= dim < rank:
                    message = f"`{name}` has rank {rank}, and so no dimension {dim}"
                    raise context.source.error(span, message, "Count from 0.", ShapeError)
                return Value(as_expr(context.size(name, dim)), weak=True)
            case Element():
                return self._element(node)
            case Call(_, "uniform", args):
                role = "an argument of `uniform`"
                return Value(apply("uniform", *[self.integer(arg, role) for arg in args]))
            case Call(_, function, args) if function == IN_RANGE:
                role = "an operand of `in range`"
                index, start, stop = (self.integer(arg, role) for arg in args)
                return Value(member(index, start, stop))
            case Call(_, function, (used, ignored)) if function == FIRST:
                self.value(ignored)
                return self.value(used)
            case Call(_, function, args):
                return self._call(function, *[self.value(arg) for arg in args])
            case Cast(_, operand, StringLiteral(_, label)):
                return self._converted(self.value(operand), DTYPES[label])
            case Cast(_, operand, TypeOf(_, name)):
                return self._converted(self.value(operand), context.tensors[name].dtype)
            case Choice(_, test, chosen, otherwise):
                condition = self.truth(self.value(test))
                with self._under(condition):
                    first = self.value(chosen)
                with self._under(apply("not", condition)):
                    return self._choose(condition, first, self.value(otherwise))
        assert isinstance(node, OperatorChain), node
        if node.operators[0] in ("and", "or", *COMPARISONS):
            return self._logic(node)
        return chain([self.value(each) for each in node.operands], node.operators, self._call)

    def _call(self, name: str, *args: Value) -> Value:
        operands = map(self.rounded, args) if name in JUMPS else args
        return self.context.integers.call(name, *operands)

    def _converted(self, value: Value, dtype: DType) -> Value:
        return converted(value if dtype.is_float else self.rounded(value), dtype)

    def _element(self, node: Element) -> Value:
        tensor, indices = self.context.tensors[node.tensor], self.indices(node)
        own = indices[: len(tensor.shape)]
        if node.padding is None:
            return Value(Read(tensor, own, self.needs_check(node, indices, "read") and bool(own)))
        sizes = (self.context.size(node.tensor, dim) for dim in range(len(indices)))
        inside = all_of(map(in_range, indices, sizes))
        with self._under(apply("not", inside)):
            return self._choose(inside, Value(Read(tensor, own)), self.value(node.padding))

    def _choose(self, condition: Expr, chosen: Value, otherwise: Value) -> Value:
        return self.context.integers.choose(condition, chosen, otherwise)

    def _compare(self, symbol: str, left: Value, right: Value) -> Value:
        return compare(symbol, left, right)

    def _logic(self, node: OperatorChain) -> Value:
        """A chain of `and`, of `or` or of comparisons. Each test guards the reads to its right."""
        is_or, compares = node.operators[0] == "or", node.operators[0] in COMPARISONS
        previous = self.rounded(self.value(node.operands[0]))
        tests, weak = [] if compares else [previous.truth], previous.weak
        outer, test = len(self.conditions), previous.truth
        for symbol, operand in zip(node.operators, node.operands[1:], strict=True):
            if tests:
                self.conditions.append(apply("not", test) if is_or else test)
            fragile = self.fragile_reads
            value = self.rounded(self.value(operand))
            test = (self._compare(symbol, previous, value) if compares else value).truth
            if tests and self.fragile_reads > fragile:
                earlier = _joined(tests, is_or)
                tests = [select(earlier, TRUE, test) if is_or else select(earlier, test, FALSE)]
            else:
                tests.append(test)
            previous, weak = value, weak and value.weak
        del self.conditions[outer:]
        return Value(_joined(tests, is_or), weak)


def _joined(tests: list[Expr], is_or: bool) -> Expr:
    if not is_or:
        return all_of(tests)
    if len(tests) == 1:
        return tests[0]
    half = len(tests) // 2
    return apply("or", _joined(tests[:half], is_or), _joined(tests[half:], is_or))
