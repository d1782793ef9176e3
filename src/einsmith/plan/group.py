"""A fusion group: the statements that one schedule covers, as the values that it stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from einsmith.ir.build import TRUE, cast, promote
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Axis, Combine, Expr, Fold, Read, Tensor
from einsmith.ir.program import Repeat
from einsmith.ir.walk import find, hint, walk
from einsmith.plan.chunked.form import ChunkedForm


@dataclass(frozen=True)
class Write:
    """`tensor[indices] = value` where `guard` holds, with every fused producer inside `value`."""

    tensor: Tensor
    indices: tuple[Expr, ...]
    value: Expr
    guard: Expr = TRUE
    combine: Combine | None = None
    shared: bool = False
    """Iterations that run in parallel may write the same element."""
    sweeps: bool = False
    """It ranges over the group's reduced axes too, as a softmax's result does."""
    fault: str = ""
    """If set, nothing is stored: where `value` holds, this message is raised."""
    partial: Literal["", "fold", "moments"] = ""
    """If set, each block stores its part of a reduction over the group's summed axes: `value`
    folded by `combine`, or its mean and its squares about that. See `Partials`."""
    is_spare: bool = False
    """Only the group's partial sums read it, so it is stored only if they are set apart."""

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.indices, self.value, self.guard)

    @property
    def as_read(self) -> Expr:
        """The value that a reader in another kernel would see."""
        dtype = self.tensor.dtype
        return cast(self.value, dtype) if dtype.is_narrow_float else promote(self.value, dtype)

    def mapped(self, change: Callable[[Expr], Expr]) -> Write:
        indices = tuple(map(change, self.indices))
        return replace(self, indices=indices, value=change(self.value), guard=change(self.guard))


@dataclass(frozen=True)
class Partials:
    """Reductions across a kernel's blocks. Each block stores its part, and `finish` merges them."""

    summed: tuple[Axis, ...]
    """Those of the group's axes that they run over."""
    finish: Group
    """Its folds run first over `PART`, whose true extent only a schedule settles."""
    apart: Group | None
    """A kernel for these reductions alone, which reads what the group has stored."""


PART = Axis("part of the sum", 2)


def moment_tensors(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A part's moments: a value near its mean, the rest of the mean, and the squares about it."""
    centre, rest, squares = (
        replace(tensor, name=f"{tensor.name} {role}") for role in ("centre", "rest", "squares")
    )
    return centre, rest, squares


def part_size(dtype: DType) -> Read:
    """Stands for how many terms a part has."""
    return Read(Tensor.dense("terms of the part", dtype, (PART.extent,)), (PART,))


@dataclass(frozen=True)
class Group:
    """Its writes happen at every point of `axes`. No axis has a fixed extent of 1."""

    kind: Literal["map", "reduce", "chain", "scan", "ragged", "sort", "chunked", "recurrence"]
    axes: tuple[Axis, ...]
    writes: tuple[Write, ...]
    reduced: tuple[Axis, ...] = ()
    """The axes of every fold except a chain's scores. In a map: a scatter's serial axes."""
    wide: tuple[Axis, ...] = ()
    """The axes that a chain's second product adds."""
    approx_division: bool = False
    """Whether a quotient of 16-bit floats may be off in float32's last places: nothing truncates
    or compares one."""
    tf32: bool = False
    partials: Partials | None = None
    repeat: Repeat | None = None
    """Set where it is part of one step of a recurrence, and launched for each."""
    chunked: ChunkedForm | None = None
    """A chunked group's. Its axes then end with the form's time and width."""

    @property
    def launches(self) -> int:
        return hint(self.repeat.count) if self.repeat else 1

    @cached_property
    def without_partials(self) -> Group:
        writes = (replace(write, is_spare=False) for write in self.writes if not write.partial)
        return replace(self, writes=tuple(writes), partials=None)

    @property
    def plain_writes(self) -> tuple[Write, ...]:
        """Those that its kernel stores element by element."""
        return tuple(write for write in self.writes if not (write.partial or write.is_spare))

    @property
    def stores(self) -> tuple[Write, ...]:
        """What later groups may read: its own writes, and those that finish its partial sums."""
        return (*self.plain_writes, *(self.partials.finish.writes if self.partials else ()))

    @cached_property
    def expressions(self) -> list[Expr]:
        return expressions_of(self.writes)

    @cached_property
    def folds(self) -> list[Fold]:
        """In post-order: each comes after those nested in it."""
        return find(Fold, *self.expressions)

    @cached_property
    def reads(self) -> list[Read]:
        return find(Read, *self.expressions)

    @property
    def sweeps(self) -> bool:
        return any(write.sweeps for write in self.writes)

    @cached_property
    def is_single_pass(self) -> bool:
        return not self.sweeps and not any(folds_in(fold.body) for fold in self.folds)

    @cached_property
    def is_splittable(self) -> bool:
        """Whether parts of the reduction can run apart and be merged afterwards."""
        indexed = any(fold.combine.gives_index for fold in self.folds)
        return self.kind in ("reduce", "scan") and self.is_single_pass and not indexed


def expressions_of(writes: Iterable[Write]) -> list[Expr]:
    return [expr for write in writes for expr in write.expressions]


def folds_in(*roots: Expr) -> list[Fold]:
    """The outermost folds."""
    roots = tuple(root for root in roots if root.kinds & Fold.bit)
    outermost = walk(*roots, stop=lambda node: not node.kinds & Fold.bit or type(node) is Fold)
    return [node for node in outermost if isinstance(node, Fold)]


def points(axes: Iterable[Axis]) -> int:
    """How many points the axes span, at the hinted sizes. For costs, an empty axis has one."""
    return math.prod(max(hint(axis.extent), 1) for axis in axes)


def elements(tensor: Tensor) -> int:
    return math.prod(max(hint(size), 1) for size in tensor.shape)


def tagged(axis: Axis, statement: int) -> Axis:
    """A reduced axis marked with its statement, so that nested folds never capture each other's."""
    return Axis(f"{axis.name}@{statement}", axis.extent)


def origin(fold: Fold) -> int:
    """The statement that a fold over tagged axes came from."""
    return int(fold.axes[0].name.rpartition("@")[2])


def label(axis: Axis) -> str:
    """The user's name for an axis."""
    return axis.name.partition("@")[0]
