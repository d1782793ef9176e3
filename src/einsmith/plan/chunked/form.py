"""One kernel of the chunked form: a state that gains an outer product at each step, and its read.

state[T, K, V] = gate[T] * state[T - 1, K, V] + weight[T] * key[T, K] * value[T, V]
read[T, V] +=! query[T, K] * state[T, K, V]
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from einsmith.ir.build import apply, const, select
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Apply, Axis, Const, Expr, Size, ceil_div
from einsmith.ir.walk import substitute

ENTRY_STEPS = 64
"""The steps between the states that are stored for a gate's gradient."""


@dataclass(frozen=True)
class ChunkedForm:
    """Its expressions have the type that it computes in. Any other axis in them is a batch."""

    time: Axis
    depth: Axis
    """K, which a block holds whole."""
    width: Axis
    """V, which blocks share out."""
    is_reversed: bool
    gate: Expr
    """It is 1 at the first step. Where a condition makes it 0, the state is dropped even if that is
    not finite."""
    weight: Expr
    key: Expr
    value: Expr
    initial: Expr
    query: Expr | None = None
    narrow: DType | None = None
    """The 16-bit type that the products' operands may be rounded to."""
    copies: tuple[Axis, ...] = ()
    """The axes of its batch over which the program sums these states, as grouped heads do."""
    opposite: ChunkedForm | None = None
    """A state that runs backwards. The read is then its inner product with this one a step earlier,
    and each `initial` reads the stored entry states."""

    @property
    def dtype(self) -> DType:
        return self.gate.dtype

    @property
    def has_decays(self) -> bool:
        return any(each is not const(1, self.dtype) for each in (self.gate, self.weight))

    @property
    def entries(self) -> Axis:
        """Over the runs of `ENTRY_STEPS` steps, in the order of `time`."""
        return Axis(f"{self.time.name} run", ceil_div(self.time.extent, ENTRY_STEPS))

    def _result(self, name: str, *more: Expr) -> Apply:
        operands = (self.gate, self.weight, self.key, self.value, self.initial)
        return Apply(name, (*more, *operands), self.dtype)

    @property
    def read(self) -> Apply:
        """Stands for the read in a write's value."""
        if self.opposite:
            return self._result("chunked_pair", self.opposite.final)
        return self._result("chunked_read", *filter(None, [self.query]))

    @property
    def final(self) -> Apply:
        """Stands for the state after the last step."""
        return self._result("chunked_final")

    @property
    def entry(self) -> Apply:
        """Stands for the state with which each of `entries` begins."""
        return self._result("chunked_entry")

    def mapped(self, change: Callable[[Expr], Expr]) -> ChunkedForm:
        return replace(
            self,
            gate=change(self.gate),
            weight=change(self.weight),
            key=change(self.key),
            value=change(self.value),
            initial=change(self.initial),
            query=self.query and change(self.query),
            opposite=self.opposite and self.opposite.mapped(change),
        )

    def at(self, values: Mapping[Axis, Size]) -> ChunkedForm:
        return self.mapped(lambda each: substitute(each, values))

    def transposed(self) -> ChunkedForm:
        return replace(self, depth=self.width, width=self.depth, key=self.value, value=self.key)


def gated(gate: Expr, state: Expr) -> Expr:
    """`gate * state`, with the gate's conditions outside, where they hide what is not finite."""
    match gate:
        case Const(0):
            return gate
        case Const(1):
            return state
        case Apply("select", (condition, *choices)):
            return select(condition, *(gated(each, state) for each in choices))
    return apply("mul", gate, state)
