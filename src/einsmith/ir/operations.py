"""The pointwise operations. Operands share one type, which is the result's unless noted.

Integers wrap. A narrow float is computed in float32 and rounded only by `cast` and by a store.
"""

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
"""Give bool."""

MEMBERSHIPS = ("member", "sole_member", "owner")
"""`start <= index < stop` of `(index, start, stop)`, which `ir.ragged` makes a loop of. The second
promises that no index is in two of the ranges, and the third that most ranges have one member."""

UNARY_MATH = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sigmoid"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"}
    | {"asinh", "acosh", "atanh", "erf", "erfc", "floor", "ceil", "trunc", "round"}
)
"""Floats. `round` sends ties to even."""

BINARY_MATH = frozenset({"div", "atan2", "fmod", "hypot", "copysign"})
"""Floats."""

_CHEAP = frozenset({"floor", "ceil", "trunc", "round", "copysign"})
COSTLY = (UNARY_MATH | BINARY_MATH | {"pow", "uniform"}) - _CHEAP
"""Worth keeping a result of, rather than computing it twice."""

# The others:
#   add, sub, mul, neg, abs, pow, max, min, floordiv, mod
#                            on integers and floats. floordiv and mod floor, and give 0 for an
#                            integer divisor of 0. max and min pass NaN on. A negative integer
#                            power is 0, except of 1 and -1.
#   and, or, xor, not, shl, shr
#                            on integers, and bool but for the shifts. A count outside the type's
#                            width shifts every bit out.
#   cast, promote, bitcast   give the node's own type. cast rounds to nearest even, or truncates to
#                            an integer; promote widens, and need not round to a narrow float.
#   select(condition, a, b)  guards the reads in a and b.
#   uniform(a, ...)          is a float32 in [0, 1), a hash of int64 operands: see `ir.philox`.
#   pin(x)                   is x, rounded on its own: no FMA reaches through it.
#   range_of(t, ...)         is t, with a promise about ranges of rows: see `ir.data_ranges`.
#   weight(s, top, c)        is exp(c * (s - top)), in a plan only: see `plan.rescale`.
#   fma(a, b, c)             is a * b + c. Lowering alone makes it, and targets fuse nothing else,
#                            so that a recomputed value has the same bits everywhere.
