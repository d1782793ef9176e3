"""The ops that AutoRT ships for Llama. Their meaning is inferred from its samples' calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from einsmith.api.op import Op, op
from einsmith.errors import ShapeError

_RMSNORM = "y[N] = (x[N] * rsqrt(squares[0] * share + 1e-5) * weight[N]).cast('{0}')"
_ROTARY = """
    def turned(own, other, angle) = own * cos(angle) + other * sin(angle)
    y[H, D] = turned(
        x[H, D // x.shape[2] % 2, D % x.shape[2]].cast('float32'),
        x[H, 1 - D // x.shape[2] % 2, D % x.shape[2]] * (-1 if D < x.shape[2] else 1),
        frequency[D].cast('float32') * position
    ).cast('{0}')
"""
_ROTATE = """
    angle[N] = frequency[0, N // 2].cast('float32') * position where N in x.shape[0]
    y[N] = (x[N] * cos(angle[N]) + x[N ^ 1] * (N % 2 * 2 - 1) * sin(angle[N])).cast('{0}')
"""
_ATTENTION = """
    score[H, S] +=! q[H, M].cast('float32') * k[S, H, M] * scale[0]
    top[H] >=! score[H, S]
    total[H] +=! exp(score[H, S] - top[H])
    mixed[H, M] +=! exp(score[H, S] - top[H]) / total[H] * v[S, H, M]
    y[H, M] = mixed[H, M].cast('{0}')
"""


@cache
def _op(text: str, dtype: str, inputs: str) -> Op:
    return op(text.format(dtype), inputs=inputs.split())


def _scalar(extra: Sequence[Any], meaning: str) -> float:
    if len(extra) != 1:
        raise ShapeError(f"this op takes extra=[{meaning}]")
    return float(extra[0])


def _rmsnorm(dtype: str, x: Any, squares: Any, weight: Any, *, extra: Sequence[Any] = ()) -> Any:
    share = _scalar(extra, "1 / the number of elements")
    return _op(_RMSNORM, dtype, "x squares weight")(x, squares.reshape(-1), weight, share)


def _rotary(dtype: str, x: Any, frequency: Any, out: Any, *, extra: Sequence[Any] = ()) -> Any:
    """Turns each element of a head's first half with the same one of its second."""
    return _op(_ROTARY, dtype, "x frequency")(x, frequency, _scalar(extra, "position"), out=out)


def _rotate(dtype: str, frequency: Any, x: Any, out: Any, *, extra: Sequence[Any] = ()) -> Any:
    """Turns neighbouring pairs."""
    return _op(_ROTATE, dtype, "frequency x")(frequency, x, _scalar(extra, "position"), out=out)


def _attention(dtype: str, q: Any, k: Any, v: Any, scale: Any) -> Any:
    return _op(_ATTENTION, dtype, "q k v scale")(q, k, v, scale)


_FUNCTIONS: tuple[Callable[..., Any], ...] = (_rmsnorm, _rotary, _rotate, _attention)
BUILT_IN: dict[str, Callable[..., Any]] = {
    f"{function.__name__[1:]}_f{bits}": partial(function, f"float{bits}")
    for function in _FUNCTIONS
    for bits in (16, 32)
}
