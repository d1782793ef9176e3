"""A typed program: what the language produces and the planner consumes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from einsmith.ir.build import TRUE
from einsmith.ir.expr import Axis, Combine, Expr, Param, Read, Size, Sym, Tensor, as_expr
from einsmith.ir.walk import find


@dataclass(frozen=True)
class Statement:
    """`tensor[axes] = value`, folded by `combine` over `reduced`, which may be empty.

    `value` has the tensor's type, except under an argmax or argmin. A scatter has `indices`: it
    visits every point of `axes`, and updates in place an input or an earlier statement's tensor,
    through `combine` or, without one, by overwriting. Its reads see the values from before it.
    """

    tensor: Tensor
    axes: tuple[Axis, ...]
    value: Expr
    combine: Combine | None = None
    reduced: tuple[Axis, ...] = ()
    indices: tuple[Expr, ...] | None = None
    checked: bool = False
    """Whether a scatter's indices need a test at run time."""
    guard: Expr = TRUE
    """Over `axes`. Where it is false nothing is read or written: the element keeps its value."""
    fault: str = ""
    """A message makes it a check, which nothing reads: the call fails where `value` is true."""
    is_stored: bool = False
    """Whether its tensor must reach memory, as between the stages of a sort."""
    is_unique: bool = False
    """Whether a scatter is known to write no element twice."""
    rank: int | None = None
    """Of a top-k: the dimension along which its results fall. `value` lacks that axis."""

    @property
    def is_scatter(self) -> bool:
        return self.indices is not None

    @property
    def own_indices(self) -> tuple[Expr, ...]:
        """Its axes as indices of its tensor, with 0 for an axis of extent 1."""
        return tuple(as_expr(0) if axis.extent == 1 else axis for axis in self.axes)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.value, self.guard, *(self.indices or ()))

    @property
    def reads(self) -> list[Read]:
        return find(Read, *self.expressions)


@dataclass(frozen=True)
class Limit:
    """A call is refused unless its scalar arguments and symbols meet `condition`."""

    condition: Expr
    message: str


@dataclass(frozen=True)
class Repeat:
    """Neighbouring kernels that share one run `count` times in turn, with `step` from 0 up."""

    step: Sym
    count: Size


@dataclass(frozen=True)
class Program:
    """Statements in order. No two tensors share a name, and only a scatter writes one again.

    Only the statements of a recurrence read what is defined later: see `ir.recurrences`.

    An output that is also an input is a scatter's target. Each `Sym` is a whole dimension or
    stride of an input or of an output that the caller supplies, or the magnitude of a scalar
    argument that sets an extent.
    """

    inputs: tuple[Tensor, ...]
    params: tuple[Param, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[Tensor, ...]
    assumptions: tuple[Expr, ...] = ()
    """Conditions on symbols. A call that breaks one needs the program typed again."""
    tf32: bool = False
    deterministic: bool = False
    limits: tuple[Limit, ...] = ()


def live(statements: Sequence[Statement], results: Iterable[str]) -> list[Statement]:
    """The checks, and the statements that they or the tensors named in `results` depend on."""
    needed, kept = set(results), set[int]()
    passed: dict[str, int] = {}  # the definitions left out so far, which a recurrence may yet read
    for at in reversed(range(len(statements))):
        statement = statements[at]
        pending = [at] if statement.tensor.name in needed or statement.fault else []
        if not pending and not statement.is_scatter:
            passed[statement.tensor.name] = at
        while pending:
            kept.add(each := pending.pop())
            names = {read.tensor.name for read in statements[each].reads}
            needed |= names
            pending += [passed.pop(name) for name in names if name in passed]
    return [statements[at] for at in sorted(kept)]


def axes_over(tensor: Tensor) -> tuple[Axis, ...]:
    """An axis for each dimension."""
    return tuple(Axis(f"I{dim}", size) for dim, size in enumerate(tensor.shape))
