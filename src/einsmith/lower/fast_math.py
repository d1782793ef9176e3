"""Cheaper formulas for functions and activations, as accurate as the result's type needs.

tanh(softplus(x))   ->   n / (n + 2), where n = e * (e + 2) and e = exp(x)

Each keeps its relative accuracy in the tails, and the function's values at infinities and NaN.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from einsmith.devices.device import Device
from einsmith.ir.dtypes import FLOAT32, FLOAT64
from einsmith.ir.expr import Apply, Const, Expr
from einsmith.ir.terms import Term, call, horner, where
from einsmith.lower.powers import small_power
from einsmith.plan.algebra import unpinned

_LOG1P_NARROW = (1.0, -0.497774478, 0.309224661, -0.161362879, 0.04310617)
_LOG1P = (
    *(1.0, -0.49999648, 0.333213226, -0.248571632, 0.191536531),
    *(-0.13753798, 0.0792044802, -0.0300657559, 0.00536481466),
)
"""Minimax fits of log1p(t) / t from 0 to 1, good to 7e-5 and 4e-8."""
_NORMAL_TAIL = (-1.0, -1.14935913, -0.464520606, -0.0476165844, 0.00557746874, -0.000290229298)
"""log2 of the normal distribution's share above a. The share is good to 2e-4 up to 4, and to
2e-3 until it leaves float16's range. The fit goes on falling from there."""
_HALF_ERFC = (
    *(-1.0, -1.62236204, -0.935536976, -0.132499293),
    *(0.023985082, -0.00270881369, 0.00016890415, -4.40417525e-06),
)
"""log2 of erfc(a) / 2. That is good to 4e-4 up to 3, and to 2e-3 until it leaves bfloat16's range.
The fit goes on falling from there."""
_SCALED_ERFC = (
    *(0.141039133, 0.141269669, 0.12087138, 0.104392126, -0.0214043502),
    *(0.152111799, -0.256222665, 0.148966178, -0.0310233589),
)
"""exp(a * a) * erfc(a) / (2 * t) in t = 2 / (2 + a), good to 2e-7 until erfc leaves float32."""
_SEAMLESS = 17
"""Above this, softplus is its operand in float32, and its tanh is 1."""
_EXP_OVERFLOWS = 88.72284
_NEAR_ZERO = 2.0**-7
"""Below this, two terms of a series are better than the hardware's exp2 and log2 near 1."""
_LN_2 = math.log(2)


def cheaper(node: Apply, lowered: Mapping[Expr, Expr], device: Device) -> Expr | None:
    """`node` in the tile IR, if it has a cheaper formula. `lowered` has everything under it."""
    if not node.dtype.is_float:
        return None
    formulas = _Formulas(lowered, node.dtype.is_narrow_float, device)
    found = formulas.constant_power(node)
    if node.dtype is FLOAT64:
        return None if found is None else found.expr
    found = found or formulas.activation(node)
    if found is None and formulas.is_nvidia:
        found = formulas.on_special_function_unit(node)
    return None if found is None else found.expr


def _operands(node: Expr, name: str) -> tuple[Expr, ...]:
    node = unpinned(node)
    return tuple(map(unpinned, node.args)) if isinstance(node, Apply) and node.name == name else ()


def _is_widened(node: Expr) -> bool:
    return any(each.dtype.is_narrow_float for each in _operands(node, "cast"))


def _scaled(node: Expr) -> tuple[float, Expr]:
    """`node` as a constant times the rest."""
    match _operands(node, "mul"), _operands(node, "div"):
        case (((Const(factor), rest) | (rest, Const(factor))), _):
            return factor, rest
        case _, (rest, Const(divisor)) if divisor:
            return 1 / divisor, rest
    return 1.0, unpinned(node)


def _softplus_operand(node: Expr) -> Expr | None:
    """`x`, for `log1p(exp(x))` that gives way to `x` where the two are equal."""
    match _operands(node, "select"):
        case Apply("lt", (Const(limit), tested)), x, curve if _SEAMLESS <= limit < _EXP_OVERFLOWS:
            (power,) = _operands(curve, "log1p") or (curve,)
            is_tested = x is unpinned(tested) or (x,) == _operands(tested, "cast")
            is_tested = is_tested and tested.dtype in (x.dtype, FLOAT32)
            if is_tested and power is not curve and _operands(power, "exp") == (x,):
                return x
    return None


class _Formulas:
    def __init__(self, lowered: Mapping[Expr, Expr], is_narrow: bool, device: Device) -> None:
        self._lowered, self._is_narrow = lowered, is_narrow
        self.is_nvidia = device.target != "cpu" and bool({"mma", "ptx80"} & {*device.features})

    def _term(self, node: Expr) -> Term:
        return Term(self._lowered[node])

    def _exp(self, x: Term) -> Term:
        return call("approx_exp" if self._is_narrow else "exp", x)

    def constant_power(self, node: Apply) -> Term | None:
        match _operands(node, "pow") if node.name == "pow" else ():
            case base, Const(exponent):
                return small_power(self._term(base), exponent, self._is_narrow, self.is_nvidia)
        return None

    def activation(self, node: Apply) -> Term | None:
        """The formulas that pay on every target."""
        first, last = unpinned(node.args[0]), unpinned(node.args[-1])
        match node.name:
            case "select" if x := _softplus_operand(node):
                return self._softplus(self._term(x))
            case "tanh" if x := _softplus_operand(first):
                return self._tanh_of_softplus(self._term(x))
            case "log1p" if exponents := _operands(first, "exp"):
                return self._log1p_of_exp(first, *exponents)
            case "add" if self._is_narrow:
                return self._distribution(first, last) or self._distribution(last, first)
            case "mul" if isinstance(last, Const) and last.value == 0.5:
                return self._half_erfc(*found) if (found := _operands(first, "erfc")) else None
        return None

    def _half_erfc(self, operand: Expr) -> Term | None:
        """As in `normcdf` and `gelu`, whose scaling has rounded the operand already."""
        slope, rest = _scaled(operand)
        if abs(slope) == 1 or not 2**-8 < abs(slope) < 2**8:
            return None
        x, fit = self._term(rest), (c * abs(slope) ** n for n, c in enumerate(_HALF_ERFC))
        if self._is_narrow:
            tail = call("approx_exp2", horner(abs(x), fit))
        else:
            t = 1 / call("fma", abs(x), abs(slope) / 2, 1)
            tail = horner(t, _SCALED_ERFC) * t * call("exp", x * x * -(slope * slope))
        return where(x > 0 if slope > 0 else x < 0, tail, 1 - tail)

    def _log1p_of_fraction(self, t: Term) -> tuple[Term, Term]:
        """Two factors of log1p(t), for t from 0 to 1."""
        return t, horner(t, _LOG1P_NARROW if self._is_narrow else _LOG1P)

    def _softplus(self, x: Term) -> Term:
        return call("fma", *self._log1p_of_fraction(self._exp(-abs(x))), call("max", x, 0))

    def _log1p_of_exp(self, power: Expr, exponent: Expr) -> Term:
        if any(_operands(size, "abs") for size in _operands(exponent, "neg")):
            return call("mul", *self._log1p_of_fraction(self._term(power)))
        x = self._term(exponent)
        curve = self._softplus(x)
        return curve if self._is_narrow else where(x >= _EXP_OVERFLOWS, math.inf, curve)

    def _tanh_of_softplus(self, x: Term) -> Term:
        power = self._exp(call("min", x, _SEAMLESS))
        n = power * (power + 2)
        return n * call("approx_inverse", n + 2) if self.is_nvidia else n / (n + 2)

    def _distribution(self, constant: Expr, curve: Expr) -> Term | None:
        """`c + c * erf(u)` or `c + c * tanh(u)`, as in GELU, without cancelling where u < 0."""
        height, function = _scaled(curve)
        if not isinstance(constant, Const) or constant.value != height:
            return None
        if operands := _operands(function, "tanh"):
            share = call("approx_sigmoid", self._term(*operands) * 2)
        elif operands := _operands(function, "erf"):
            slope, rest = _scaled(*operands)
            slope, rest = (slope, rest) if 2**-8 < slope < 2**8 else (1.0, operands[0])
            x, step = self._term(rest), slope * math.sqrt(2)
            fit = (c * step**power for power, c in enumerate(_NORMAL_TAIL))
            tail = call("approx_exp2", horner(abs(x), fit))
            share = where(x < 0, tail, 1 - tail)
        else:
            return None
        return share if height == 0.5 else share * (2 * height)

    def on_special_function_unit(self, node: Apply) -> Term | None:
        """The formulas for an NVIDIA GPU, whose exp2, log2 and reciprocal lose under three bits."""
        x = self._term(node.args[-1])
        match node.name:
            case "exp" if any(map(_is_widened, _operands(node.args[0], "sub")[:1])):
                return call("approx_exp", x)  # a softmax's weight, with 16 bits of input
            case "sigmoid" if not self._is_narrow:
                return call("approx_div", 1, 1 + call("exp", -x))
            case _ if not self._is_narrow:
                return None
            case "sqrt" | "log2":
                return call(f"approx_{node.name}", x)
            case "log" | "log10":
                return call("approx_log2", x) * (_LN_2 if node.name == "log" else math.log10(2))
            case "log1p":
                far = call("approx_log2", 1 + x) * _LN_2
                return where(abs(x) < _NEAR_ZERO, x * horner(x, (1, -0.5)), far)
            case "expm1":
                return where(abs(x) < _NEAR_ZERO, x * horner(x, (1, 0.5)), self._exp(x) - 1)
            case "pow":
                return _power(self._term(node.args[0]), x)
        return None


def _power(x: Term, y: Term) -> Term:
    """C's `pow`. Constant operands settle most of its special cases at compile time."""
    size = call("approx_exp2", y * call("approx_log2", abs(x)))
    size = where(y.equals(0) | abs(x).equals(1), 1, size)
    is_whole = call("floor", y).equals(y)
    is_odd = is_whole & call("floor", y * 0.5).differs(y * 0.5)
    is_complex = ~is_whole & (x < 0) & (x > -math.inf)
    return where(is_complex, math.nan, where(is_odd, call("copysign", size, x), size))


def by_constant(dividend: Expr, divisor: float, is_approx: bool, device: Device) -> Expr | None:
    """A float32 quotient as a product. A GPU's own division branches, and is slowest for zeros.

    One step of Newton's method on the exact remainder rounds it correctly (Markstein), unless
    that remainder is subnormal.
    """
    if not 2**-20 <= abs(divisor) <= 2**100:
        return None
    x, size = Term(dividend), abs(divisor)
    if is_approx or math.frexp(size)[0] == 0.5:
        return (x * (1 / divisor)).expr
    if device.target != "cuda":  # a CPU divides in vectors, and a shader's FMA may round twice
        return None
    x = x if divisor > 0 else -x  # with a positive divisor, these steps keep a zero's sign
    guess = x * (1 / size)
    excess = call("fma", guess, size, -x)
    return where(abs(guess) < math.inf, call("fma", excess, -1 / size, guess), guess).expr
