"""The tile IR: what every skeleton lowers to and every emitter prints.

A kernel runs its body once for each value of `block`, in any order or in parallel. An expression
that mentions dims is a tile, with one value for each combination of them; dims broadcast by
name. All of an expression is evaluated, both sides of a `select` too: each `Load` carries the mask
that makes it safe, and nothing traps.

Types are the machine's. A narrow float appears only as the result of a `Load`, `cast`, `bitcast`
or `Const`, and goes only into a `cast`, `bitcast`, `Assign`, `Dot` or `Store`. There is no `Read`,
`Fold`, `promote` or `pin`. A function named `approx_NAME` is NAME on float32, and needs only the
accuracy of a 16-bit float.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from einsmith.ir.build import TRUE
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Axis, Combine, Const, Expr, Param, Size, Sym, Tensor, as_expr
from einsmith.ir.program import Repeat
from einsmith.ir.walk import find
from einsmith.lower.schedule import Schedule

APPROX = frozenset({"exp", "exp2", "tanh", "erf", "sigmoid", "div", "rsqrt"})
"""The functions that have an `approx_` form on every target. `fast_math` adds NVIDIA's."""
FLOAT8_RUN = 128
"""The float8 terms that a matrix unit may sum in its own short precision, as cuBLAS's do."""


@dataclass(frozen=True, eq=False)
class TileDim(Axis):
    """A dimension of a tile. On a GPU its extent is a power of two, except in `hopper`."""

    extent: int


@dataclass(frozen=True, eq=False)
class PlacedDim(TileDim):
    """A dim whose skeleton has dealt it to threads: `run` neighbours at a time, to each of
    `threads` threads whose indices are `stride` apart. A body has only such dims, or none."""

    threads: int
    stride: int
    run: int


@dataclass(frozen=True)
class PrivateTensor(Tensor):
    """A local tensor that is indexed by `PlacedDim`s alone, so that each thread can keep its own
    elements. The first has one thread, and a scalar may stand for it."""


@dataclass(frozen=True, eq=False)
class Tile(Expr):
    """A variable. Its last dim is the one to keep contiguous; with none it is a scalar."""

    name: str
    dims: tuple[TileDim, ...]
    dtype: DType

    def summary(self) -> dict[str, Any]:
        return {"free": frozenset(self.dims), "depth": 1, "is_index": False}


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """`tensor[indices]` where `mask` holds; elsewhere `other`, and memory is not touched."""

    tensor: Tensor
    indices: tuple[Expr, ...]
    mask: Expr
    other: Const

    @property
    def children(self) -> tuple[Expr, ...]:
        return (*self.indices, self.mask)

    @property
    def offset(self) -> Expr:
        return as_expr(self.tensor.offset(self.indices))

    def rebuilt(self, children: tuple[Expr, ...]) -> Expr:
        return Load(self.tensor, children[:-1], children[-1], self.other)

    def summary(self) -> dict[str, Any]:
        return {**super().summary(), "dtype": self.tensor.dtype}


@dataclass(frozen=True)
class Bind:
    """Gives `axis` a scalar value, which lies within its extent."""

    axis: Axis
    value: Expr


@dataclass(frozen=True)
class Assign:
    """The first assignment declares the tile, for the rest of the enclosing body."""

    tile: Tile
    value: Expr


@dataclass(frozen=True)
class Reduce:
    """Declares `tile` as `value` folded over `dim`. Never an argmax or argmin."""

    tile: Tile
    combine: Combine
    value: Expr
    dim: TileDim


@dataclass(frozen=True)
class Scan:
    """Declares `tile` as the inclusive running fold of `value` along `dim`, its last."""

    tile: Tile
    combine: Combine
    value: Expr
    dim: TileDim


@dataclass(frozen=True)
class Sort:
    """Declares `tile` as `value`, a signed integer of 32 or 64 bits, falling along `dim`.

    On a GPU that is the tile's last dim, and on a CPU its first. A body has at most one.
    """

    tile: Tile
    value: Expr
    dim: TileDim
    filled: int
    """From here on along `dim`, the values are all the type's least."""


@dataclass(frozen=True)
class Merge:
    """Declares `tile` as `value` folded over the warps or blocks that share a reduction.

    Each has run the steps before with its own `sharer`. A run of merges joins a whole state: a
    value uses each sharer's own tiles, and the results of earlier merges. Whoever merges in several
    rounds takes `tile` from one round as `own` in the next. Only stores and checks follow.
    """

    tile: Tile
    combine: Combine
    value: Expr
    own: Tile
    sharer: Axis


@dataclass(frozen=True)
class Dot:
    """`tile[m, n] += sum over k of a[m, k] * b[k, n]`; where `fresh`, it declares the tile.

    The operands have the types that `instruction` takes. Rows and columns past `rows` and `cols`
    are never used, and both operands are zero past `depth`, so a target may skip all of those.
    """

    tile: Tile
    a: Expr
    b: Expr
    k: TileDim
    instruction: str
    rows: Size
    cols: Size
    depth: Size
    fresh: bool = False
    scale: Expr | None = None
    """It multiplies the sum before that is added. See `Schedule.takes_scaled_dots`."""
    parts: tuple[Expr, ...] = ()
    """The bfloat16 parts of `b`, as a pre-pass stored them. See `Schedule.takes_split_dots`."""
    power: int = field(default=0, kw_only=True)
    """If 1 or 2, each term is `abs(a - b) ** power`. See `Schedule.takes_distance_dots`."""


@dataclass(frozen=True)
class Store:
    """Writes `value`, or merges it through `combine`, where `mask` holds.

    `dims` holds every dim in use, the most contiguous in memory last. Two points or blocks meet
    at one element only where `shared`: a merge is then atomic, and a plain write keeps any one.
    """

    tensor: Tensor
    indices: tuple[Expr, ...]
    value: Expr
    dims: tuple[TileDim, ...]
    mask: Expr = TRUE
    combine: Combine | None = None
    shared: bool = False

    @property
    def offset(self) -> Expr:
        return as_expr(self.tensor.offset(self.indices))


@dataclass(frozen=True)
class Check:
    """Where `failed` holds at any point, sets the kernel's error flag to `code`, and goes on."""

    failed: Expr
    dims: tuple[TileDim, ...]
    code: int


@dataclass(frozen=True)
class Barrier:
    """After it, the block's threads see what any of them has stored before."""


@dataclass(frozen=True)
class Loop:
    """Runs `body` with `axis` at `start`, `start + step`, ... below `stop`, in order."""

    axis: Axis
    start: Size
    stop: Size
    body: tuple[Step, ...]
    step: int = 1
    unroll: int = 1
    persistent: bool = False
    """Each iteration is a whole tile's work, and may overlap the next."""
    is_spread: bool = False
    """The threads that share a tile take one iteration each, and see all that they have stored."""


@dataclass(frozen=True)
class If:
    """Where the condition is a tile, the body runs at least for the points at which it holds."""

    condition: Expr
    body: tuple[Step, ...]


Step: TypeAlias = (
    Bind | Assign | Reduce | Scan | Sort | Merge | Dot | Store | Check | Barrier | Loop | If
)


@dataclass(frozen=True)
class Kernel:
    """Names of tensors, axes and tiles come from the user, and may clash or be any Unicode."""

    name: str
    block: Axis
    body: tuple[Step, ...]
    schedule: Schedule
    faults: tuple[str, ...] = ()
    """The message for each fault code, from 1."""
    merges: bool = False
    """Whether it merges the parts that the kernel before it has stored."""
    copy: Axis | None = None
    """In a batch, each tensor stands for the `copy_of` it that this axis numbers."""
    local: tuple[Tensor, ...] = ()
    """The tensors of which each block has its own, in shared memory."""
    repeat: Repeat | None = None
    awaited: tuple[Tensor, ...] = ()
    """If any, all that it takes from the kernel before it, beside which it may otherwise run."""

    @property
    def written(self) -> list[Tensor]:
        return list(dict.fromkeys(s.tensor for s in steps(self.body) if isinstance(s, Store)))

    @property
    def tensors(self) -> list[Tensor]:
        loaded = (load.tensor for load in find(Load, *expressions(self.body)))
        return list(dict.fromkeys([*loaded, *self.written]))

    @property
    def scalars(self) -> list[Sym | Param]:
        layouts = (as_expr(s) for tensor in self.tensors for s in (*tensor.shape, *tensor.strides))
        roots = [*expressions(self.body), *layouts, as_expr(self.block.extent)]
        return [*find(Sym, *roots), *find(Param, *roots)]


def dims_of(*roots: Expr) -> set[TileDim]:
    return {axis for root in roots for axis in root.free if isinstance(axis, TileDim)}


def steps(body: tuple[Step, ...]) -> Iterator[Step]:
    """Every step, those inside loops and branches too."""
    for step in body:
        yield step
        if isinstance(step, Loop | If):
            yield from steps(step.body)


def operands(step: Step) -> tuple[Expr, ...]:
    """The expressions that `step` itself evaluates."""
    match step:
        case Dot():
            sizes = map(as_expr, (step.rows, step.cols, step.depth))
            return (step.a, step.b, *sizes, *filter(None, [step.scale]), *step.parts)
        case Store():
            return (*step.indices, step.value, step.mask)
        case Check():
            return (step.failed,)
        case Loop():
            return as_expr(step.start), as_expr(step.stop)
        case If():
            return (step.condition,)
        case Barrier():
            return ()
    return (step.value,)


def expressions(body: tuple[Step, ...]) -> list[Expr]:
    return [operand for step in steps(body) for operand in operands(step)]
