"""Works out the small part of Python that `COMPUTE_V1` is written in. Python never runs it.

Values are plain numbers, strings, lists, tuples and dicts. Nothing can name an attribute, so no
other object is within reach.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from einsmith.errors import ProgramError

MAX_CHARACTERS = 200_000
MAX_DEPTH = 200
MAX_INTEGER_BITS = 128
MAX_WORK = 4_000_000
"""Characters that may be made or looked at. A number or a list's item counts as `_ITEM` of them."""

_ITEM = 40
_ENTRY = "einstein_v2"
_SEQUENCES = (str, list, tuple)
_OPERATORS: Mapping[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    function.__name__: function for function in (abs, float, int, len, max, min, str)
}
_CONVERSIONS: Mapping[int, Callable[[Any], str]] = {ord("r"): repr, ord("s"): str, ord("a"): ascii}
_WIDE_FIELD = re.compile(r"%(?:\([^()]*\))?[-+ #0]*(?:\d{3}|\d*\.\d{3}|\d*\.?\*)|%\([^()]*\(")
_NAMES = {
    "an import": (ast.Import, ast.ImportFrom),
    "a loop": (ast.For, ast.While, ast.AsyncFor),
    "a comprehension": (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
    "a function definition": (ast.FunctionDef, ast.AsyncFunctionDef),
    "a class definition": (ast.ClassDef,),
    "an assignment expression": (ast.NamedExpr,),
    "unpacking with * here": (ast.Starred,),
    "a set": (ast.Set,),
}


def interpret(text: str) -> tuple[list[Any], dict[str, Any]]:
    """The positional and keyword arguments of the `einstein_v2(...)` that `text` ends in."""
    if len(text) > MAX_CHARACTERS:
        raise ProgramError(f"COMPUTE_V1 may have at most {MAX_CHARACTERS:,} characters")
    try:
        statements = ast.parse(text).body
    except SyntaxError as error:
        place = f" at line {error.lineno}, column {error.offset}" if error.lineno else ""
        raise ProgramError(f"COMPUTE_V1 has a syntax error{place}: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise ProgramError(f"COMPUTE_V1 may be nested at most {MAX_DEPTH} deep") from None
    except ValueError:
        raise ProgramError("COMPUTE_V1 holds a character that is not text") from None
    machine = _Machine()
    for statement in statements:
        match statement:
            case ast.Expr(ast.Call(ast.Name(name)) as call) if name == _ENTRY:
                if statement is not statements[-1]:
                    machine.run(statements[statements.index(statement) + 1])
                    break
                return machine.arguments(call)
        machine.run(statement)
    raise ProgramError(f"COMPUTE_V1 must end in its only call of {_ENTRY}(exprss, input_dict)")


def _refusal(node: ast.AST) -> ProgramError:
    what = next((name for name, kinds in _NAMES.items() if isinstance(node, kinds)), None)
    match node:
        case ast.Attribute(_, name):
            what = f"the attribute `.{name[:40]}`"
        case ast.Call(ast.Name(name)):
            what = f"a call of `{name[:40]}`" + " before the end" * (name == _ENTRY)
        case ast.Call(ast.Attribute(ast.Call() as inner) | inner):
            return _refusal(inner)
        case ast.Constant(value):
            what = f"a value of type {type(value).__name__}"
    return ProgramError(
        f"COMPUTE_V1 cannot hold {what or f'`{type(node).__name__.lower()}`'}: it is interpreted,"
        f" and takes assignments, arithmetic, f-strings and a last call of {_ENTRY}"
    )


@dataclass
class _Machine:
    variables: dict[str, Any] = field(default_factory=dict)
    work: int = 0
    depth: int = 0

    def run(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, node):
                value = self.value(node)
                for target in targets:
                    self._assign(target, value)
            case ast.AugAssign(ast.Name() as target, symbol, node):
                self._assign(target, self.value(ast.BinOp(target, symbol, node)))
            case ast.Expr(node):
                self.value(node)
            case _:
                raise _refusal(statement)

    def arguments(self, call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        keys = [None if each.arg is None else ast.Constant(each.arg) for each in call.keywords]
        named = self.value(ast.Dict(list(keys), [each.value for each in call.keywords]))
        return self.value(ast.List(call.args, ast.Load())), named

    def value(self, node: ast.expr) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ProgramError(f"COMPUTE_V1 may be nested at most {MAX_DEPTH} deep")
        try:
            result = self._value(node)
        except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError) as error:
            cause = f"{type(error).__name__}: {str(error)[:100]}"
            raise ProgramError(f"COMPUTE_V1 cannot be worked out: {cause}") from None
        self.depth -= 1
        if isinstance(result, complex):
            raise ProgramError("COMPUTE_V1 makes a complex number")
        if isinstance(result, int):
            _require_bits(result.bit_length())
        self._weigh(result)
        return result

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(None | int() | float() | str() as value):
                return value
            case ast.Name(name):
                if name not in self.variables:
                    raise ProgramError(f"COMPUTE_V1 uses `{name[:40]}`, which it never sets")
                return self.variables[name]
            case ast.List(items):
                return list(self._items(items))
            case ast.Tuple(items):
                return tuple(self._items(items))
            case ast.Dict(keys, values):
                entries: dict[Any, Any] = {}
                for key, item in zip(keys, values, strict=True):
                    entries |= (
                        self.value(item) if key is None else {self.value(key): self.value(item)}
                    )
                return entries
            case ast.UnaryOp(symbol, operand):
                return _operation(symbol)(self.value(operand))
            case ast.BinOp(left, symbol, right):
                return self._binary(symbol, self.value(left), self.value(right))
            case ast.BoolOp(symbol, operands):
                for operand in operands:
                    if bool(result := self.value(operand)) == isinstance(symbol, ast.Or):
                        break
                return result
            case ast.Compare(first, symbols, rest):
                sides = [self.value(side) for side in (first, *rest)]
                return all(map(operator.call, map(_operation, symbols), sides, sides[1:]))
            case ast.IfExp(test, chosen, otherwise):
                return self.value(chosen if self.value(test) else otherwise)
            case ast.Subscript(whole, ast.Slice(start, stop, step)):
                limits = (part and self.value(part) for part in (start, stop, step))
                return self.value(whole)[slice(*limits)]
            case ast.Subscript(whole, index):
                return self.value(whole)[self.value(index)]
            case ast.JoinedStr(parts):
                return "".join(self._items(parts))
            case ast.FormattedValue(inner, conversion, layout):
                spec, shown = self.value(layout) if layout else "", self.value(inner)
                _require_narrow(re.search(r"\d{3}", spec))
                return format(_CONVERSIONS[conversion](shown) if conversion > 0 else shown, spec)
            case ast.Call(ast.Name(name), args, []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*self._items(args))
        raise _refusal(node)

    def _items(self, nodes: list[ast.expr]) -> Iterator[Any]:
        for node in nodes:
            if isinstance(node, ast.Starred):
                yield from self.value(node.value)
            else:
                yield self.value(node)

    def _binary(self, symbol: ast.operator, left: Any, right: Any) -> Any:
        """Whatever can be much larger than its operands is measured before it is made."""
        match symbol, left, right:
            case ast.Pow(), int(), int() if abs(left) > 1:
                _require_bits((left.bit_length() - 1) * right)
            case ast.LShift(), int(), int() if left:
                _require_bits(right)
            case ast.Mult(), str() | list() | tuple(), int():
                self._weigh(left, times=right)
            case ast.Mult(), int(), str() | list() | tuple():
                self._weigh(right, times=left)
            case ast.Mod(), str(), _:
                _require_narrow(_WIDE_FIELD.search(left))
                self._weigh(right, times=left.count("%("))
        return _operation(symbol)(left, right)

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.variables[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                if not isinstance(value, _SEQUENCES) or len(value) != len(parts):
                    count = len(value) if isinstance(value, _SEQUENCES) else 1
                    raise ProgramError(f"COMPUTE_V1 gives {count} value(s) to {len(parts)} names")
                for part, item in zip(parts, value, strict=True):
                    self._assign(part, item)
            case ast.Subscript():
                raise ProgramError("COMPUTE_V1 cannot assign to an item: build the whole value")
            case _:
                raise _refusal(target)

    def _weigh(self, value: Any, times: int = 1) -> None:
        """Counts a value as work. A list that stands in it twice counts twice, as when printed."""
        pending = [value] if times > 0 else []
        while pending:
            part = pending.pop()
            self.work += times * (max(len(part), 1) if isinstance(part, str) else _ITEM)
            if self.work > MAX_WORK:
                raise ProgramError("COMPUTE_V1 takes too much work: its values are too large")
            if isinstance(part, list | tuple | dict):
                pending += [*part, *part.values()] if isinstance(part, dict) else part


def _operation(symbol: ast.AST) -> Callable[..., Any]:
    if type(symbol) not in _OPERATORS:
        raise _refusal(symbol)
    return _OPERATORS[type(symbol)]


def _require_bits(count: int) -> None:
    if count > MAX_INTEGER_BITS:
        raise ProgramError(
            f"COMPUTE_V1 makes an integer that is too large: it has over {MAX_INTEGER_BITS} bits"
        )


def _require_narrow(wide_field: object) -> None:
    if wide_field:
        raise ProgramError("COMPUTE_V1 may format a value to a width or precision of at most 99")
