"""`RNN`, `GRU` and `LSTM`: one product for all the steps' inputs, and then a recurrence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from einsmith.ir.expr import Tensor
from einsmith.ir.program import Statement
from einsmith.onnx.context import NodeContext
from einsmith.onnx.converters import activations as functions
from einsmith.onnx.registry import converts, operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, axes_of, call, define, full, require, where
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.windows import summed
from einsmith.ops.types import widened
from einsmith.ops.views import narrow

Activation = tuple[str, float, float]
_Formula = Callable[[Builder, Array, float, float], Array]
_ACTIVATIONS: Mapping[str, tuple[tuple[float, ...], _Formula]] = {
    "relu": ((), lambda b, x, p, q: call("relu", x)),
    "tanh": ((), lambda b, x, p, q: call("tanh", x)),
    "sigmoid": ((), lambda b, x, p, q: call("sigmoid", x)),
    "affine": ((1, 0), lambda b, x, p, q: x * p + q),
    "leakyrelu": ((0.01,), lambda b, x, p, q: functions.leaky_relu.function(b, x, alpha=p)),
    "thresholdedrelu": ((1,), lambda b, x, p, q: where(x > p, x, 0)),
    "scaledtanh": ((1, 1), lambda b, x, p, q: call("tanh", x * q) * p),
    "hardsigmoid": ((0.2, 0.5), lambda b, x, p, q: call("clamp", x * p + q, 0, 1)),
    "elu": ((1,), lambda b, x, p, q: functions.elu.function(b, x, alpha=p)),
    "softsign": ((), lambda b, x, p, q: functions.softsign.function(b, x)),
    "softplus": ((), lambda b, x, p, q: functions.softplus.function(b, x)),
}
"""With the defaults of the parameters that each takes."""
_CELLS = {
    "RNN": (1, ["tanh"]),
    "GRU": (3, ["sigmoid", "tanh"]),
    "LSTM": (4, ["sigmoid", "tanh", "tanh"]),
}
"""The number of gates, and the usual activations."""


@dataclass(frozen=True)
class RecurrentCell:
    kind: str
    activations: tuple[Activation, ...]
    clip: float | None
    is_reversed: bool
    has_option: bool
    """`linear_before_reset` or `input_forget`."""

    def activate(self, b: Builder, at: int, x: Array, clips: bool = True) -> Array:
        name, p, q = self.activations[at]
        x = call("clamp", x, -self.clip, self.clip) if clips and self.clip is not None else x
        return _ACTIVATIONS[name][1](b, x, p, q)


class _State:
    """A tensor (step, batch, unit) that is read, one step earlier, before it is defined."""

    def __init__(self, b: Builder, like: Array, first: Array | None, is_reversed: bool) -> None:
        self._b, self._tensor = b, Tensor.dense(b.name("state"), like.dtype, like.shape)
        self.values, steps = Array.of(self._tensor), like.shape[0]
        start = full(like.shape[1:], 0, like.dtype) if first is None else widened(first)

        def earlier(t: Array, *at: Array) -> Array:
            is_later, before = (t < steps - 1, t + 1) if is_reversed else (t > 0, t - 1)
            return where(is_later, self.values[before, *at], start[at])

        self.before = define(like.shape, earlier)

    def assign(self, new: Array, is_running: Array | None) -> None:
        axes = axes_of(new.shape)
        value = new if is_running is None else where(is_running, new, self.before)
        self._b.statements.append(Statement(self._tensor, axes, value.at(axes).expr))


@operator
def recurrence(
    b: Builder,
    cell: RecurrentCell,
    inputs: Array,
    weights: Array,
    bias: Array | None,
    lengths: Array | None,
    *given: Array | None,
) -> tuple[Array, ...]:
    """Each state at every step. `inputs` is (step, batch, gates and units), with its own bias."""
    first_h, first_c, peepholes = given
    units, activate = weights.shape[1], partial(cell.activate, b)

    def gate(x: Array, at: int) -> Array:
        return widened(narrow(x, -1, at * units, units))

    def product(h: Array, at: int) -> Array:
        own = widened(narrow(weights, 0, at * units, units))
        total = summed(b, h.shape, [units], lambda t, n, j, k: h[t, n, k] * own[j, k])
        return total if bias is None else total + gate(bias, at)

    h = _State(b, gate(inputs, 0), first_h, cell.is_reversed)
    running = None if lengths is None else define(h.before.shape, lambda t, n, _: t < lengths[n])

    def sums(at: int) -> Array:
        return gate(inputs, at) + product(h.before, at)

    if cell.kind == "RNN":
        h.assign(activate(0, sums(0)), running)
        return (h.values,)
    if cell.kind == "GRU":
        keep, reset = activate(0, sums(0)), activate(0, sums(1))
        if cell.has_option:
            own = reset * product(h.before, 2)
        else:
            own = product(b.stored(reset * h.before), 2)
        h.assign((1 - keep) * activate(1, gate(inputs, 2) + own) + keep * h.before, running)
        return (h.values,)
    c = _State(b, h.before, first_c, cell.is_reversed)

    def opened(at: int, memory: Array) -> Array:
        return activate(
            0, sums(at) if peepholes is None else sums(at) + gate(peepholes, at) * memory
        )

    taken = opened(0, c.before)
    kept = 1 - taken if cell.has_option else opened(2, c.before)
    c.assign(kept * c.before + taken * activate(1, sums(3)), running)
    h.assign(opened(1, c.values) * activate(2, c.values, clips=False), running)
    return h.values, c.values


@operator
def before_ends(b: Builder, x: Array, lengths: Array, is_last: bool) -> Array:
    """0 after a sequence's end; or, of a last state, for a sequence that is empty."""
    return define(x.shape, lambda t, n, j: where((0 if is_last else t) < lengths[n], x[t, n, j], 0))


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each takes from the lists only the parameters that it has."""
    lists, found = (iter(alphas), iter(betas)), []
    for name in map(str.lower, names):
        require(name in _ACTIVATIONS, f"the activation {name[:40]!r} is not supported")
        p, q, *_ = *map(next, lists, _ACTIVATIONS[name][0]), 0.0, 0.0
        found.append((name, p, q))
    return found


def _layer(
    kind: str,
    c: NodeContext,
    x: OnnxTensor,
    w: OnnxTensor,
    r: OnnxTensor,
    bias: OnnxTensor | None = None,
    lengths: OnnxTensor | None = None,
    first_h: OnnxTensor | None = None,
    first_c: OnnxTensor | None = None,
    peepholes: OnnxTensor | None = None,
    *,
    direction: str,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
) -> Any:
    require(x.ndim == r.ndim == 3, "its input and its weights are not of rank 3")
    if layout:
        x, first_h, first_c = (each and c.move(each, 0, 1) for each in (x, first_h, first_c))  # type: ignore[assignment]
    (gates, usual), sides = _CELLS[kind], 1 + (direction == "bidirectional")
    (steps, batch, width), units = x.shape, hidden_size or c.fixed(r.shape[2])
    rows, state = gates * units, (sides, batch, units)
    for name, given, shape in (
        ("W", w, (sides, rows, width)),
        ("R", r, (sides, rows, units)),
        ("B", bias, (sides, 2 * rows)),
        ("sequence_lens", lengths, (batch,)),
        ("initial_h", first_h, state),
        ("initial_c", first_c, state),
        ("P", peepholes, (sides, 3 * units)),
    ):
        require(not given or c.same_shape(given.shape, shape), f"{name} is not of shape {shape}")
    require(c.holds("lt", 0, steps), "its sequence has no steps")
    chosen = _activations(activations or usual * sides, activation_alpha, activation_beta)
    require(len(chosen) >= len(usual) * sides, "it has too few activations")
    results = []
    for side in range(sides):
        own_w, own_r, own_bias, *rest = (
            each and c.select(each, 0, side) for each in (w, r, bias, first_h, first_c, peepholes)
        )
        assert own_w is not None
        outer, inner = (own_bias and c.narrow(own_bias, 0, at, rows) for at in (0, rows))
        operands = x, c.move(own_w, 0, 1)
        inputs = c.call("addmm", outer, *operands) if outer else c.call("mm", *operands)
        is_reversed = bool(side) or direction == "reverse"
        own = tuple(chosen[side * len(usual) : (side + 1) * len(usual)])
        cell = RecurrentCell(
            kind, own, clip, is_reversed, bool(input_forget or linear_before_reset)
        )
        states = c.call(recurrence, cell, inputs, own_r, inner, lengths, *rest)
        found = [states[0], *(c.narrow(s, 0, 0 if is_reversed else steps - 1, 1) for s in states)]
        if lengths:
            found = [c.call(before_ends, s, lengths, at > 0) for at, s in enumerate(found)]
        results.append([c.unsqueeze(found[0], 1), *found[1:]])
    y, *lasts = (
        c.concatenate(parts, int(at == 0)) for at, parts in enumerate(zip(*results, strict=True))
    )
    outputs = [c.move(y, 2, 0), *(c.move(s, 1, 0) for s in lasts)] if layout else [y, *lasts]
    return [s if s.dtype is x.dtype else c.call("_to_copy", s, x.dtype) for s in outputs]


for _kind in _CELLS:
    converts(_kind, direction=("forward", "reverse", "bidirectional"), layout=(0, 1))(
        partial(_layer, _kind)
    )
