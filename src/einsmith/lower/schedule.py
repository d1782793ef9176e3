"""Schedules: the choices that turn a group into kernels, under names that records can keep."""

from __future__ import annotations

from dataclasses import dataclass

TMA_USES = ("", "loads", "all", "halves")
"""Nothing; loads; stores too; and stores as two half tiles."""


@dataclass(frozen=True)
class Schedule:
    """Axes are given by position: in the group's output axes, or for `depth` its reduced ones."""

    skeleton: str
    """map, reduce, contract, chain or scan."""
    rows: tuple[int, ...] = ()
    """The axes that share a tile's first dim, outermost first. Other axes go to the grid."""
    cols: tuple[int, ...] = ()
    """The axes that share its last dim, the one that a CPU keeps in vectors."""
    depth: tuple[int, ...] = ()
    """The reduced axes that share a dim. The others become loops."""
    m: int = 1
    n: int = 1
    k: int = 1
    """The sizes of the dims for `rows`, `cols` and `depth`."""
    row_box: tuple[int, ...] = ()
    col_box: tuple[int, ...] = ()
    """The tile's size along each axis of a dim. Without it the axes are flattened."""
    repeat: int = 1
    """Copies of a map's or a reduction's tile, on neighbouring rows, which share their loads."""
    split: int = 1
    """How many blocks share one reduction. A second kernel merges their parts."""
    staged: tuple[str, ...] = ()
    """For each operand, the pre-pass that copies it first: "", "pad", "depth" or "lane"."""
    instruction: str = ""
    unroll: int = 1
    """Terms of a reduction in each turn of its loop. Whole inner axes are written out first."""
    flip: bool = False
    """Whether a chain keeps its rows on the last dim."""
    peel: bool = False
    """Whether a chain has a loop of its own for the tiles that no mask cuts."""
    swizzle: int = 1
    """How many tile rows neighbouring blocks cover before they move to the next column."""
    resident: int = 0
    """Persistent blocks for each multiprocessor; 0 gives each tile a block."""
    warps: int = 4
    stages: int = 1
    """How many turns of a loop ahead its loads start. A CPU heeds it for gathered rows."""
    tma: str = ""
    """What goes through tensor descriptors where layouts allow: one of `TMA_USES`."""
    overlap: bool = False
    """Whether a launch may begin while the one before it drains."""
    micro: tuple[int, ...] = ()
    """A CPU's register tile in a product: rows, and vectors in each."""
    threaded: bool = True
    """Whether a CPU shares the blocks among its threads."""
    emitter: str = ""
    """The name of the emitter that prints it. With none, Triton does on a GPU and C on a CPU."""
    cluster: int = 1
    """Neighbouring blocks that share one copy of an operand."""
    alternate: bool = False
    """Whether warp groups take turns at the matrix unit: by tiles, or in a chain by steps."""
    stream: bool = False
    """Whether persistent blocks share the last tiles' depth evenly (stream-K)."""
    delay: bool = False
    """Whether a chain's second product runs a step late, under the next step's vector work."""

    @property
    def is_one_kernel(self) -> bool:
        """Whether it needs no pre-pass, and no kernel that merges parts."""
        return self.split == 1 and not any(self.staged)

    @property
    def stores_boxes(self) -> bool:
        return self.tma in ("all", "halves")
