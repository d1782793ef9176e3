"""What each written call means, as syntax: `.when`, `.pad`, `.cast`, functions and the rest."""

from __future__ import annotations

from einsmith.ir.dtypes import DTYPES
from einsmith.language.ellipsis import is_ellipsis
from einsmith.language.functions import FUNCTIONS
from einsmith.language.inlining import Definitions
from einsmith.language.lexer import Token
from einsmith.language.source import MAX_AXES, ProgramText, Span, nearest
from einsmith.language.syntax import (
    Call,
    Cast,
    Choice,
    Element,
    Extent,
    Items,
    Name,
    Node,
    Number,
    OperatorChain,
    StringLiteral,
    TypeOf,
)

_USAGE = {
    "when": "a.when(condition, b)",
    "pad": "x[I - 1].pad(0)",
    "cast": "x[I].cast('float32')",
    "call": "x[I].call('exp')",
    "val": "I.val()",
    "dtype": "x.dtype",
    "shape": "x.shape[0]",
}
_REDUCTIONS = {
    "sum": "+=!",
    "mean": "+=!",
    "prod": "*=!",
    "all": "&=!",
    "any": "|=!",
    "amax": ">=!",
    "amin": "<=!",
    "argmax": "argmax=!",
    "argmin": "argmin=!",
}
_TYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "int": "int64"}
_TYPE_ALIASES |= {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_TYPE_ALIASES |= {"f16": "float16", "f32": "float32", "f64": "float64", "long": "int64"}
_SYNONYMS = {
    "maximum": "max",
    "minimum": "min",
    "fmax": "max",
    "fmin": "min",
    "clip": "clamp",
    "power": "pow",
    "ln": "log",
    "fabs": "abs",
    "absolute": "abs",
    "sgn": "sign",
    "logistic": "sigmoid",
    "expit": "sigmoid",
    "swish": "silu",
    "ndtr": "normcdf",
    "mod": "remainder",
    "rint": "round",
    "rand": "uniform",
    "random": "uniform",
    "gelu_erf": "gelu",
    "gelu_new": "gelu_tanh",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
"""What other libraries call our functions."""
_ABSENT = frozenset(
    {"elu", "selu", "celu", "glu", "geglu", "reglu", "relu6", "rrelu", "sinc", "sinpi", "cospi"}
    | {
        "erfinv",
        "erfcx",
        "erfi",
        "exp10",
        "expi",
        "logit",
        "logb",
        "softmax",
        "softmin",
        "softsign",
    }
    | {"cot", "coth", "norm", "normal", "signbit", "tanhshrink", "isneginf", "isposinf", "minmax"}
)
"""Well-known functions that only look like a slip for one of ours."""


def method_call(
    source: ProgramText,
    span: Span,
    value: Node,
    name: Token,
    args: tuple[Node, ...] | None,
    own: Definitions | None = None,
) -> Node:
    """`value.name(args)`, or `value.name` where `args` is None."""
    match name.text, value, args:
        case "when", _, (condition, otherwise):
            return Choice(span, junction(condition, "and"), value, otherwise)
        case "pad", Element(_, tensor, indices, None), (padding,):
            return Element(span, tensor, indices, padding)
        case "cast", _, (dtype,):
            return Cast(span, value, named_type(source, dtype))
        case "call", _, (StringLiteral(place, function), *rest):
            if len(rest) == 1 and isinstance(rest[0], Items):
                rest = list(rest[0].items)
            return function_call(source, span, function, place, (value, *rest), own)
        case "val", Name(_, axis), ():
            return Extent(span, axis)
        case "dtype", Name(_, tensor) | Element(_, tensor), None | ():
            return TypeOf(span, tensor)
    if name.text in _USAGE:
        message = f"`.{name.text}` is not used like this"
        raise source.error(name.span, message, f"Write it as in `{_USAGE[name.text]}`.")
    advice = nearest(name.text, _USAGE, f"The methods are {', '.join(_USAGE)}.")
    if name.text in FUNCTIONS or (own and name.text in own.declared):
        advice = f"Write `{name.text}(...)`."
    elif name.text in ("to", "astype", "type", *_TYPE_ALIASES):
        advice = f"Write it as in `{_USAGE['cast']}`."
    raise source.error(name.span, f"there is no method `{name.text}`", advice)


def function_call(
    source: ProgramText,
    span: Span,
    name: str,
    name_span: Span,
    args: tuple[Node, ...],
    own: Definitions | None = None,
) -> Node:
    """The program's `own` functions come before the built-in ones."""
    if own and name in own.declared:
        return own.inlined(span, name, name_span, args)
    if name == "const":
        if len(args) != 2:
            advice = "Write it as in `const(1, 'float16')`."
            raise source.error(span, "`const` takes a value and a type", advice)
        return Cast(span, args[0], named_type(source, args[1]))
    if name == "uniform" and own:
        if not 1 <= (count := sum(not is_ellipsis(arg) for arg in args)) <= MAX_AXES:
            message = f"`uniform` takes 1 to {MAX_AXES} integers, not {count}"
            raise source.error(span, message, "Write `uniform(seed, I, J)`.")
        return Call(span, name, args)
    if name not in FUNCTIONS:
        raise source.error(name_span, f"there is no function `{name}`", _instead(name, own))
    arity = FUNCTIONS[name].arity
    if len(args) != arity if arity else len(args) < 2:
        wanted = "1 argument" if arity == 1 else f"{arity or '2 or more'} arguments"
        advice = f"Write `{name}({', '.join('abc'[: arity or 2])})`."
        if not arity:
            advice += " To reduce over an axis, use the statement `>=!` or `<=!`."
        raise source.error(span, f"`{name}` takes {wanted}, not {len(args)}", advice)
    return Call(span, name, args)


def _instead(name: str, own: Definitions | None) -> str:
    """Advice for a call of an unknown function."""
    if name in _REDUCTIONS:
        return f"A reduction is a statement: `y[I] {_REDUCTIONS[name]} x[I, K]`."
    if name == "range":
        return "A range stands only after `in`: `where I in range(1, 8)`."
    advice = f"To read a tensor, write `{name}[I]`."
    if own:
        advice = f"Define it above this line, as in `def {name}(v) = v * v`. {advice}"
    known = [*FUNCTIONS, *(("uniform", *own.declared) if own else ())]
    return advice if name in _ABSENT else nearest(_SYNONYMS.get(name, name), known, advice)


def junction(condition: Node, operator: str) -> Node:
    """A condition, or a list of them joined by `and` or by `or`."""
    if not isinstance(condition, Items):
        return condition
    if len(condition.items) < 2:
        return (
            condition.items[0]
            if condition.items
            else Number(condition.span, int(operator == "and"))
        )
    return OperatorChain(condition.span, condition.items, (operator,) * (len(condition.items) - 1))


def named_type(source: ProgramText, node: Node) -> StringLiteral | TypeOf:
    match node:
        case TypeOf():
            return node
        case StringLiteral(span, label) | Name(span, label):
            if label in DTYPES:
                return StringLiteral(span, label)
            if label.startswith(("complex", "cfloat", "cdouble", "chalf")):
                advice = "Keep the real and imaginary parts in tensors of a float type."
                raise source.error(span, f"complex types such as `{label}` are refused", advice)
            listing = f"The types are {', '.join(DTYPES)}."
            advice = nearest(_TYPE_ALIASES.get(label, label), DTYPES, listing)
            raise source.error(span, f"there is no type `{label}`", advice)
    raise source.error(node.span, "expected a type", "Write `'float32'`, or `x.dtype`.")
