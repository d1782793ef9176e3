"""Typed statements back to text, which types to the same values again."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from einsmith.errors import ProgramError
from einsmith.ir.build import FALSE, conjuncts
from einsmith.ir.dtypes import BOOL, FLOAT32, INT64, DType
from einsmith.ir.expr import Apply, Axis, Combine, Const, Expr, Param, Read, Sym, as_expr
from einsmith.ir.operations import MEMBERSHIPS
from einsmith.ir.program import Statement
from einsmith.ir.ragged import AxisRange, GuardedTerm, conditions_of, is_ragged, ranges_in
from einsmith.ir.recurrences import Recurrence, members, sections
from einsmith.ir.walk import hint, walk
from einsmith.language.source import MAX_CHARACTERS, fresh_name
from einsmith.language.values import category

_LOOSE, _SUM, _PRODUCT, _UNARY, _ATOM = range(5)
_INFIX = {
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
    "floordiv": ("//", _PRODUCT),
    "mod": ("%", _PRODUCT),
} | {
    name: (symbol, _LOOSE)
    for name, symbol in zip(
        ("lt", "le", "eq", "ne", "and", "or", "xor", "shl", "shr"),
        ("<", "<=", "==", "!=", "&", "|", "^", "<<", ">>"),
        strict=True,
    )
}
_OPERATORS = {
    None: "=",
    Combine.SUM: "+=",
    Combine.PRODUCT: "*=",
    Combine.MAX: ">=",
    Combine.MIN: "<=",
    Combine.ARGMAX: "argmax=",
    Combine.ARGMIN: "argmin=",
    Combine.TOP: "top=",
    Combine.ARGTOP: "argtop=",
}


@dataclass(frozen=True)
class _Piece:
    text: str
    level: int
    dtype: DType
    """The type that the text has, which an implicit conversion may yet widen."""
    weak: bool = False

    def at(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"

    def cast(self, dtype: DType) -> _Piece:
        if self.weak:
            return _Piece(f"const({self.text}, '{dtype}')", _ATOM, dtype)
        return _Piece(f"{self.at(_ATOM)}.cast('{dtype}')", _ATOM, dtype)


@dataclass
class TextPrinter:
    """The text is right for the sizes that the symbols hint at."""

    taken: set[str]
    """The names that no axis may have."""
    dimensions: Mapping[Sym, tuple[str, int]]
    scalars: Mapping[Sym, tuple[str, bool]] = field(default_factory=dict)
    """The scalar argument that each other symbol is the magnitude of, and if that is negative."""
    mentioned: dict[str, None] = field(default_factory=dict)
    """The tensors and scalar arguments printed so far."""

    def program(self, statements: Sequence[Statement]) -> str:
        lines: list[str] = []
        for section in sections(statements):
            cycle = section if isinstance(section, Recurrence) else None
            lines += (self.statement(each, cycle) for each in members(section))
        return "\n".join(lines)

    def statement(self, statement: Statement, cycle: Recurrence | None = None) -> str:
        """A member of a `cycle` names the extents and types that only the cycle would give it."""
        taken = set(self.taken)
        axes = (*statement.axes, *statement.reduced)
        pieces: dict[Expr, _Piece] = {
            axis: _Piece(fresh_name(axis.name, taken), _ATOM, INT64, weak=True) for axis in axes
        }
        indices = statement.axes if statement.indices is None else statement.indices
        target = self._piece(Read(statement.tensor, indices), pieces).text
        for read in _untyped_reads(statement, cycle) if cycle else ():
            pieces[read] = self._piece(read, pieces).cast(read.dtype)
        ranges, statement = _without_clauses(statement)
        value = self._piece(statement.value, pieces)
        if value.dtype is not statement.value.dtype:
            value = value.cast(statement.value.dtype)
        suffix = "." if statement.is_scatter else "!" if statement.combine else ""
        clauses = [
            f"{pieces[axis].text} in {self._piece(as_expr(axis.extent), pieces).text}"
            for axis in axes
            if _lone_sizes(statement, axis, ()) != {hint(axis.extent)}
            or (cycle and not _lone_sizes(statement, axis, cycle.dim_of))
            or ranges
        ]
        for each in ranges:
            start, stop = (self._piece(end, pieces).text for end in (each.start, each.stop))
            clauses.append(f"{pieces[each.axis].text} in range({start}, {stop})")
        where = " where " + ", ".join(clauses) if clauses else ""
        return f"{target} {_OPERATORS[statement.combine]}{suffix} {value.text}{where}"

    def _piece(self, root: Expr, pieces: dict[Expr, _Piece]) -> _Piece:
        for node in walk(root, stop=pieces.__contains__):
            if node not in pieces:
                pieces[node] = self._node(node, pieces)
                if len(pieces[node].text) > MAX_CHARACTERS:
                    raise ProgramError("an expression is too large to write out")
        return pieces[root]

    def _node(self, node: Expr, pieces: Mapping[Expr, _Piece]) -> _Piece:
        match node:
            case Const(value, dtype):
                weak_type = FLOAT32 if dtype.is_float else BOOL if dtype is BOOL else INT64
                text = repr(value)
                return _Piece(text, _UNARY if text[0] == "-" else _ATOM, weak_type, weak=True)
            case Sym() if node in self.scalars:
                name, is_negative = self.scalars[node]
                self.mentioned[name] = None
                return _Piece(f"(-{name})" if is_negative else name, _ATOM, INT64, weak=True)
            case Sym():
                name, dim = self.dimensions[node]
                self.mentioned[name] = None
                return _Piece(f"{name}.shape[{dim}]", _ATOM, INT64, weak=True)
            case Param(name, dtype):
                self.mentioned[name] = None
                return _Piece(name, _ATOM, FLOAT32 if dtype.is_float else dtype, weak=True)
            case Read(tensor, indices):
                self.mentioned[tensor.name] = None
                inside = ", ".join(pieces[index].text for index in indices)
                return _Piece(f"{tensor.name}[{inside}]", _ATOM, tensor.dtype)
        assert isinstance(node, Apply), node
        return _operation(node, pieces)


def _without_clauses(statement: Statement) -> tuple[list[AxisRange], Statement]:
    """The ranges that only a `where` can say, and the statement without them.

    They are a scatter's, and those on an output axis that must not overlap. Outside those the
    text gives 0, and the statement its identity, but nothing reads such an element.
    """
    if statement.is_scatter:
        return ranges_in(conditions_of(statement.guard, FALSE)[0]), statement
    if not is_ragged(statement):
        return [], statement
    guarded, kept = GuardedTerm.of(statement), set(statement.axes)
    cuts = (r for r in guarded.ranges if r.is_sole and r.axis in kept and r.axis is r.test.args[0])
    if (cut := next((each for each in cuts if not each.owners <= kept), None)) is None:
        return [], statement
    ranges = cut.with_outer(guarded.ranges)
    statement = guarded.within(ranges).into(statement)
    is_lone = set(statement.reduced) <= {axis for each in ranges for axis in each.owners}
    return ranges, replace(statement, combine=None) if is_lone else statement


def _operation(node: Apply, pieces: Mapping[Expr, _Piece]) -> _Piece:
    name, args = node.name, [pieces[arg] for arg in node.args]
    if name == "promote":
        return args[0]
    if name in MEMBERSHIPS:
        return _Piece(f"{args[0].at(_SUM)} in range({args[1].text}, {args[2].text})", _LOOSE, BOOL)
    if name == "cast":
        return _settled(args, node.args[0].dtype)[0].cast(node.dtype)
    if name == "select":
        chosen, otherwise = _settled(args[1:], node.dtype)
        tests = [pieces[test].text for test in conjuncts(node.args[0])]
        condition = tests[0] if len(tests) == 1 else f"[{', '.join(tests)}]"
        first = f"({chosen.text})" if chosen.text[0].isdigit() else chosen.at(_ATOM)
        text = f"{first}.when({condition}, {otherwise.text})"
        return _Piece(text, _ATOM, node.dtype, chosen.weak and otherwise.weak)
    args = _settled(args, node.args[0].dtype)
    weak = name != "uniform" and all(arg.weak for arg in args)
    if name in ("neg", "not"):
        return _Piece(("-" if name == "neg" else "~") + args[0].at(_ATOM), _UNARY, node.dtype, weak)
    if name not in _INFIX:
        return _Piece(f"{name}({', '.join(arg.text for arg in args)})", _ATOM, node.dtype, weak)
    symbol, level = _INFIX[name]
    last = node.args[1]
    match name, node.args:
        case "add", (Apply("mul", (_, Const(int(factor)))), _) if factor < 0 and node.is_index:
            args, last = args[::-1], node.args[0]
    left, right = args[0].at(max(level, _SUM)), args[1].at(level + 1)
    match name, last:
        case "add", Const(int(value)) if value < 0 and node.dtype is INT64:
            symbol, right = "-", str(-value)
        case "add", Apply("mul", (term, Const(int(factor)))) if factor < 0 and node.is_index:
            symbol, right = "-", pieces[term].at(_PRODUCT) + f" * {-factor}" * (factor != -1)
    return _Piece(f"{left} {symbol} {right}", level, node.dtype, weak)


def _settled(operands: list[_Piece], dtype: DType) -> list[_Piece]:
    """The operands, with casts where promotion alone would not bring them to `dtype`."""
    strong = any(each.dtype is dtype and not each.weak for each in operands)
    settled = []
    for each in operands:
        is_absorbed = strong and each.weak and category(each.dtype) <= category(dtype)
        settled.append(each if each.dtype is dtype or is_absorbed else each.cast(dtype))
    return settled


def _untyped_reads(statement: Statement, cycle: Recurrence) -> list[Read]:
    """Its reads of earlier steps, but for floats whose type an input of the statement has."""
    own = [read for read in statement.reads if read.tensor.name in cycle.dim_of]
    given = {read.dtype for read in statement.reads if read not in own and read.dtype.is_float}
    earlier = (read for read in own if cycle.lag(statement, read))
    return [r for r in earlier if r.dtype not in given and not r.dtype.is_narrow_float]


def _lone_sizes(statement: Statement, axis: Axis, skipped: Collection[str]) -> set[int]:
    reads: Iterable[Read] = (read for read in statement.reads if read.tensor.name not in skipped)
    if statement.indices is not None:
        reads = (*reads, Read(statement.tensor, statement.indices))
    return {
        hint(size)
        for read in reads
        for index, size in zip(read.indices, read.tensor.shape, strict=True)
        if index is axis
    }
