"""Schedules: the choices that turn a group into kernels, under names that records can keep."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """Axes are given by position: in the group's output axes, or for `depth` its reduced ones."""

    skeleton: str
    """map, reduce, contract, chain or scan."""
    rows: tuple[int, ...] = ()
    """The axes that share a tile's first lane, outermost first. Other axes go to the grid."""
    cols: tuple[int, ...] = ()
    """The axes that share its last lane, the one that a CPU keeps in vectors."""
    depth: tuple[int, ...] = ()
    """The reduced axes that share a lane. The others become loops."""
    m: int = 1
    n: int = 1
    k: int = 1
    """The sizes of the lanes for `rows`, `cols` and `depth`."""
    box: tuple[int, ...] = ()
    """The tile's size along each axis of the lane with several, where they are not flattened."""
    split: int = 1
    """How many blocks share one reduction. A second kernel merges their parts."""
    staged: tuple[str, ...] = ()
    """For each operand, the pre-pass that copies it first: "", "pad", "depth" or "lane"."""
    instruction: str = ""
    unroll: int = 1
    swizzle: int = 1
    """How many tile rows neighbouring blocks cover before they move to the next column."""
    resident: int = 0
    """Persistent blocks for each multiprocessor; 0 gives each tile a block."""
    warps: int = 4
    stages: int = 1
    tma: str = ""
    """What goes through tensor descriptors where layouts allow: "", "loads" or "all"."""
    micro: tuple[int, ...] = ()
    """A CPU's register tile in a product: rows, and vectors in each."""
    threaded: bool = True
    """Whether a CPU shares the blocks among its threads."""
