"""Programs that together reach every skeleton, every kind of access and every operation."""

from __future__ import annotations

from einsmith.conformance.trial import Case
from einsmith.ir.operations import BINARY_MATH, UNARY_MATH


def _each(values: list[str], tensors: str) -> Case:
    """One row of the result for each value, so that one kernel checks them all."""
    text = " else ".join(f"({value}) if R == {row}" for row, value in enumerate(values[:-1]))
    return Case(f"y[R, I] = {text} else ({values[-1]}) where R in {len(values)}", tensors)


def _mathematics(dtype: str) -> Case:
    calls = [f"{name}(a[I] * b[I])" for name in sorted(UNARY_MATH)]
    calls += [f"{name}(a[I], b[I])" for name in sorted(BINARY_MATH - {"div"})]
    others = ["a[I] / b[I]", "a[I] // b[I]", "a[I] % b[I]", "abs(a[I]) ** b[I]"]
    others += ["max(log(a[I]), b[I])", "min(a[I], log(b[I]))"]
    return _each(calls + others, f"a={dtype}[70] b={dtype}[70]")


def _integers(dtype: str) -> Case:
    values = [f"a[I] {sign} b[I]" for sign in ("+", "-", "*", "//", "%", "&", "|", "^")]
    values += ["a[I] << (b[I] & 63)", "a[I] >> (b[I] & 63)", "a[I] // (b[I] & 1)", "~a[I]"]
    return _each([*values, "max(a[I], b[I])", "a[I] ** 3"], f"a={dtype}[70] b={dtype}[70]")


PRODUCT = Case(
    "p[M, N] +=! a[M, K] * b[K, N]; y[M, N] = max(p[M, N] + c[N], 0)",
    "a=float32[70,90] b=float32[90,130] c=float32[130]",
)

SCHEDULED = {
    "transpose": Case("y[J, I] = x[I, J] * alpha", "x=float32[70,130]", scalars={"alpha": 0.3}),
    "softmax": Case(
        "top[I] >=! x[I, K]; z[I] +=! exp(x[I, K] - top[I])\n"
        "y[I, K] = exp(x[I, K] - top[I]) / z[I]",
        "x=float16[9,700]",
    ),
    "columns": Case("y[J] +=! x[I, J]", "x=float32[900,37]"),
    "scan": Case("y[B, I] +=! x[B, K] if K <= I else 0 where I in 600", "x=float32[3,600]"),
    "product": PRODUCT,
    "attention": Case(
        "s[H, I, J] +=! q[H, I, D] * k[H, J, D]; top[H, I] >=! s[H, I, J]\n"
        "p[H, I, J] = exp(s[H, I, J] - top[H, I]); z[H, I] +=! p[H, I, J]\n"
        "y[H, I, E] +=! p[H, I, J] / z[H, I] * v[H, J, E]",
        "q=float32[2,40,16] k=float32[2,50,16] v=float32[2,50,16]",
    ),
}
"""Those whose candidates are examined too."""

PROGRAMS = SCHEDULED | {
    "convolution": Case(
        "y[N, F, H, W] +=! x[N, C, H + R - 1, W + S - 1].pad(0) * w[F, C, R, S]"
        " where H in 9, W in 9",
        "x=bfloat16[2,12,9,9] w=bfloat16[20,12,3,3]",
    ),
    "extremes": Case(
        "first[I] argmax=! x[I, K]; least[I] <=! x[I, K]; any[I] |=! x[I, K] == 0",
        "x=int16[5,300]<200",
        outputs="first least any",
    ),
    "total": Case("y[] +=! x[I]", "x=int32[50000]"),
    "int8 product": Case("y[M, N] +=! a[M, K] * b[N, K]", "a=int8[33,70] b=int8[20,70]"),
    "gather": Case("y[I, J] = x[ids[I], J]", "x=float16[11,7] ids=int64[40]<11"),
    "scatters": Case(
        "sums[ids[I], J] +=. x[I, J]; tops[ids[I], J] >=. x[I, J]; counts[ids[I]] +=. n[I]",
        "sums=float32[6,5] tops=float32[6,5] counts=int64[6]<9 x=float32[90,5] n=int64[90]"
        " ids=int32[90]<6",
    ),
    "byte scatter": Case("y[ids[I]] =. ids[I].cast(int8)", "y=int8[9] ids=int32[200]<7"),
    "scalars": Case(
        "y[I] = x[I] + (n if flag else I)", "x=int64[9]<99", scalars={"n": 2**40, "flag": True}
    ),
    "empty": Case("y[I] +=! x[I, K]", "x=float32[3,0]"),
    **{f"{dtype} math": _mathematics(dtype) for dtype in ("float32", "float64")},
    **{f"{dtype} math": _integers(dtype) for dtype in ("int8", "uint32", "int64")},
}
