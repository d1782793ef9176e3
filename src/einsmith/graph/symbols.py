"""A graph's sizes as the IR's, and back, with the guards that a build of the graph rests on."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from einsmith.errors import ProgramError
from einsmith.graph.sizes import Dim, Values, expanded
from einsmith.ir.build import apply
from einsmith.ir.dtypes import FLOAT64
from einsmith.ir.expr import Apply, Const, Expr, Size, Sym, as_expr, as_size, ceil_div, product
from einsmith.ir.walk import find, hint
from einsmith.runtime.formulas import FUNCTIONS

_FOLDED = {"Max": "max", "Min": "min", "And": "and", "Or": "or"}
_PAIRED = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floordiv"),
    **dict.fromkeys(("Mod", "PythonMod"), "mod"),
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
}
"""By the names of SymPy's classes, and of those that PyTorch adds."""
_MIRRORED = {"StrictGreaterThan": "lt", "GreaterThan": "le"}
_FLOATING = {"FloatPow": "pow", "IntTrueDiv": "div", "FloatTrueDiv": "div", "ceiling": "ceil"}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod", "abs")
}


def new_symbol(name: str) -> Any:
    import sympy

    return sympy.Symbol(name, integer=True, positive=True)


class SizeTable:
    """Each SymPy symbol is the IR's symbol of the same name."""

    def __init__(self, hints: Values) -> None:
        self.hints = hints
        self.guards: dict[Expr, None] = {}
        """Conditions that held at the hints, and that some decision was taken by."""
        self._symbols = {symbol.name: symbol for symbol in hints}
        self._sizes: dict[Dim, Size] = {s: Sym(s.name, value) for s, value in hints.items()}
        self._dims: dict[Expr, Dim] = {}

    def size(self, dim: Dim) -> Size:
        """Of an integer or a condition."""
        if isinstance(dim, int):
            return dim
        if dim not in self._sizes:
            self._sizes[dim] = as_size(self._size(dim))
        return self._sizes[dim]

    def dim(self, size: Size) -> Dim:
        if isinstance(size, int):
            return size
        if size not in self._dims:
            self._dims[size] = expanded(self._dim(size))
        return self._dims[size]

    def holds(self, condition: Size) -> bool:
        """Its value at the hints, which is guarded from now on."""
        answer = bool(hint(condition))
        if isinstance(condition, Expr) and find(Sym, condition):
            self.guards[condition if answer else apply("not", condition)] = None
        return answer

    def fixed(self, dim: Dim) -> Any:
        """Its value at the hints, where each of its symbols is guarded to stay."""
        if isinstance(dim, int):
            return dim
        import sympy

        for symbol in sorted(dim.free_symbols, key=str):
            self.holds(apply("eq", self.size(symbol), self.hints[symbol]))
        value = dim.xreplace({each: sympy.Integer(self.hints[each]) for each in dim.free_symbols})
        return int(value) if value.is_Integer else value

    def formula(self, expr: Any) -> Expr:
        """A float that follows from sizes, as `runtime.formulas` has it."""
        if not expr.free_symbols:
            return Const(float(expr), FLOAT64)
        if expr.is_integer:
            return Apply("cast", (as_expr(self.size(expanded(expr))),), FLOAT64)
        kind = type(expr).__name__.removeprefix("OpaqueUnaryFn_")
        if kind in ("ToFloat", "Identity"):
            return self.formula(expr.args[0])
        if (name := _FLOATING.get(kind, kind.lower())) not in FUNCTIONS:
            return Const(float(self.fixed(expr)), FLOAT64)
        first, *others = map(self.formula, expr.args)
        if not others:
            return Apply(name, (first,), FLOAT64)
        return reduce(lambda left, right: Apply(name, (left, right), FLOAT64), others, first)

    def _size(self, dim: Any) -> Size:
        kind, args = type(dim).__name__, dim.args
        if dim.is_Integer:
            return int(dim)
        if kind in ("BooleanTrue", "BooleanFalse"):
            return int(bool(dim))
        if dim.is_Add and all(each.is_integer for each in args):
            return sum(map(self.size, dim.as_ordered_terms()))
        if dim.is_Mul and all(each.is_integer for each in args):
            return product([*map(self.size, dim.as_ordered_factors())])
        if dim.is_Pow and dim.exp.is_Integer and dim.exp >= 0:
            return product([self.size(dim.base)] * int(dim.exp))
        if kind in _FOLDED:
            return reduce(lambda a, b: apply(_FOLDED[kind], a, b), map(self.size, args))
        if kind in _PAIRED and all(each.is_integer for each in args):
            return apply(_PAIRED[kind], *map(self.size, args))
        if kind in _MIRRORED and all(each.is_integer for each in args):
            return apply(_MIRRORED[kind], *map(self.size, args[::-1]))
        if kind in ("Not", "Abs"):
            return apply(kind.lower(), self.size(args[0]))
        is_rounded = kind in ("floor", "ceiling")
        if is_rounded or (dim.is_integer and (dim.is_Add or dim.is_Mul)):
            parts = (args[0] if is_rounded else dim).together().as_numer_denom()
            if all(each.is_integer for each in parts) and parts[1] != 1:
                top, bottom = (self.size(expanded(each)) for each in parts)
                return ceil_div(top, bottom) if kind == "ceiling" else top // bottom
        value = self.fixed(dim)  # as for a size that is worked out in floats
        return value if isinstance(value, int) else int(bool(value) if dim.is_Boolean else value)

    def _dim(self, size: Expr) -> Dim:
        import sympy

        match size:
            case Const(value):
                return int(value)
            case Sym(name):
                return self._symbols[name]
            case Apply("select", (condition, chosen, otherwise)):
                return self.dim(chosen if self.holds(condition) else otherwise)
            case Apply("min" | "max", args):
                return (sympy.Min if size.name == "min" else sympy.Max)(*map(self.dim, args))
            case Apply(name, args) if name in _ARITHMETIC:
                return _ARITHMETIC[name](*map(self.dim, args))
        if not size.is_index:
            raise ProgramError("the shape of a result depends on data")
        for symbol in find(Sym, size):
            self.holds(apply("eq", symbol, symbol.hint))
        return hint(size)
