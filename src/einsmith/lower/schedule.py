"""Schedules: the choices that turn a group into kernels, under names that records can keep."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

from einsmith.devices.device import Device
from einsmith.ir.expr import Tensor

LARGEST_TILE = 1 << 20


@dataclass(frozen=True)
class Schedule:
    """What lowering reads. Each emitter has a subclass, whose further fields are its options.

    Axes are given by position: in the group's output axes, or for `depth` its reduced ones.
    """

    is_skinny: ClassVar[bool] = False
    """Whether a product's tile may have eight columns, and a vector may stand for them."""
    folds_columns_once: ClassVar[bool] = False
    """Whether the total of a product's column can only be stored, and not used in its tile."""
    takes_scaled_dots: ClassVar[bool] = False
    """Whether the emitter applies a `Dot`'s scale. Others get a fresh `Dot` and an `Assign`."""
    depth_multiple: ClassVar[int] = 0
    """On a GPU, a score's depth is padded to a multiple of this, or else to a power of two."""
    takes_phases: ClassVar[bool] = False
    """Whether the emitter prints a product whose epilogue is a loop over `phases`."""
    takes_distance_dots: ClassVar[bool] = False
    """Whether the emitter prints a `Dot` with a power. For others, a distance is a plain loop."""
    takes_split_dots: ClassVar[bool] = False
    """Whether the emitter does all that `lower.split_floats` does for a `Dot` that has parts."""
    has_local_memory: ClassVar[bool] = False
    """Whether the emitter keeps any `Kernel.local`. For others a recurrence takes scratch."""

    skeleton: str
    """map, reduce, contract, chain or scan."""
    rows: tuple[int, ...] = ()
    """The axes that share a tile's first dim, outermost first. Other axes go to the grid."""
    cols: tuple[int, ...] = ()
    """The axes that share its last dim, the one that a CPU keeps in vectors."""
    depth: tuple[int, ...] = ()
    """The reduced axes that share a dim. The others become loops."""
    phases: tuple[int, ...] = field(default=(), kw_only=True)
    """The short axes for each of whose points a product's tile keeps a sum of its own."""
    phase_box: tuple[int, ...] = field(default=(), kw_only=True)
    """How many points of each a tile takes, if not all: a few of a convolution's many groups."""
    m: int = 1
    n: int = 1
    k: int = 1
    """The sizes of the dims for `rows`, `cols` and `depth`."""
    row_box: tuple[int, ...] = ()
    col_box: tuple[int, ...] = ()
    depth_box: tuple[int, ...] = ()
    """The tile's size along each axis of a dim. Without it the axes are flattened."""
    repeat: int = 1
    """Copies of a map's or a reduction's tile, on neighbouring rows, which share their loads."""
    interleave: bool = False
    """Whether a reduction's tile takes one row from each of `m` equal runs of the rows."""
    align: int = 1
    """Each row's tiles start at a multiple of so many elements in memory, and so before the row."""
    split: int = 1
    """How many blocks share one reduction. A second kernel merges their parts."""
    turns: int = 1
    """Tiles of rows that a block takes in turn, and adds to the same partial sums."""
    apart: bool = False
    """Whether a group's partial sums are left to a kernel of their own."""
    bundled: bool = False
    """Whether its kernel runs the whole `Bundle` that the group leads."""
    staged: tuple[str, ...] = ()
    """For each operand, the pre-pass that copies it first: one of `staging.MODES`."""
    instruction: str = ""
    unroll: int = 1
    """Terms of a reduction in each iteration of its loop. Whole inner axes unroll first."""
    flip: bool = False
    """Whether a chain keeps its rows on the last dim."""
    peel: bool = False
    """Whether the tiles that no mask cuts have code of their own. A product has none."""
    swizzle: int = 1
    """How many tile rows neighbouring blocks cover before they move to the next column."""
    resident: int = 0
    """Persistent blocks for each multiprocessor; 0 gives each tile a block."""
    threads: tuple[int, ...] = field(default=(), kw_only=True)
    """In per-thread code for a recurrence: the threads along each of `rows`."""
    buffers: int = field(default=0, kw_only=True)
    """With 1, a recurrence's turn of `k` steps is loaded and stored as a whole, through the block's
    own memory. With 2, each turn's loads are issued before the steps of the turn before."""
    shuffled: int = field(default=1, kw_only=True)
    """So many neighbouring threads merge their parts of a follower's fold at each step. The
    epilogue of the turn merges the rest."""
    emitter: str = ""
    """The name of the emitter that prints it. With none, Triton does on a GPU and C on a CPU."""

    @classmethod
    def of(cls, schedule: Schedule) -> Self:
        """`schedule` as this class, without any options that this class lacks."""
        if isinstance(schedule, cls):
            return schedule
        own = {each.name for each in fields(cls)}
        return cls(**{name: value for name, value in schedule.chosen().items() if name in own})

    def chosen(self) -> dict[str, Any]:
        """The fields that differ from their defaults. Records keep these, so defaults are fixed."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return {each.name: value for each, value in values if value != each.default}

    @property
    def is_one_kernel(self) -> bool:
        """Whether it needs no pre-pass, and no kernel that merges parts."""
        return self.split == 1 and not (self.apart or any(self.staged) or self.winograd_side)

    @property
    def has_dense_copies(self) -> bool:
        """Whether the pre-passes leave no gaps to align their rows, since gaps would be read."""
        return False

    @property
    def panel_shape(self) -> tuple[int, ...]:
        """For the `panels` pre-pass: a panel's columns, and the terms in each of its words."""
        return ()

    @property
    def winograd_side(self) -> int:
        """The side of a patch of results, for a convolution by Winograd's transforms."""
        return 0

    @property
    def band_rows(self) -> int:
        """The rows of a stencil tail that a block makes."""
        return 0

    @property
    def may_copy_parts(self) -> bool:
        """Whether a pre-pass may store float32 as bfloat16 parts, whose runs must align too."""
        return self.instruction.endswith("_split")

    @property
    def sharers(self) -> int:
        """The warps that take a chain's steps in turn, and merge their states in one kernel."""
        return 1

    def block_threads(self, device: Device) -> int:
        return 1

    def run_alignment(self, size: int) -> int:
        """The bytes to a multiple of which a pre-pass pads runs of `size` bytes."""
        return 16 if size > 16 else 1

    @property
    def boxed(self) -> tuple[bool, bool, bool]:
        """Whether the rows, the columns and the depth are cut into boxes."""
        return bool(self.row_box), bool(self.col_box), bool(self.depth_box)

    @property
    def structure(self) -> Hashable:
        """The choices that a cost model ranks least reliably. The tuner tries each early."""
        mapping = self.skeleton, self.rows, self.cols, self.depth, self.instruction
        return mapping, self.staged, self.split > 1, self.apart, self.emitter

    @property
    def pattern(self) -> Hashable:
        """The schedule without its sizes. An emitter that refuses one mostly refuses them all."""
        mapping = self.rows, self.cols, self.depth, self.phases, self.boxed
        return mapping, self.staged, self.split > 1, self.apart, self.emitter

    def option_problem(self) -> str:
        """What is wrong with the emitter's options, if anything."""
        return ""

    def can_join(self, other: Schedule) -> bool:
        """Whether the options let a kernel share its launch with one under `other`."""
        return self.emitter == other.emitter

    def as_helper_of(self, main: Schedule) -> Self:
        """For a pre-pass or a merge: this schedule, with the options that follow `main`'s."""
        return self

    def zeroed(self, name: str, device: Device) -> tuple[Tensor, ...]:
        """The emitter's scratch tensors that must be zero when the kernel `name` starts."""
        return ()


def size_problem(*sizes: int) -> str:
    if min(sizes) < 1:
        return "its sizes must be positive"
    return "its tile is too large" if max(sizes) > LARGEST_TILE else ""
