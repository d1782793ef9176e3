"""The steps of a chain's kernel by what they do, and what the decode emitter refuses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from einsmith.codegen.hopper.decode.operands import RUN, Runs
from einsmith.codegen.hopper.decode.schedule import DecodeSchedule
from einsmith.errors import ProgramError
from einsmith.ir.dtypes import FLOAT32
from einsmith.ir.linear import bounds
from einsmith.ir.walk import find
from einsmith.lower.tile import (
    Assign,
    Bind,
    Check,
    Dot,
    Kernel,
    Loop,
    Merge,
    Reduce,
    Step,
    Store,
    TileDim,
)

ROWS = 16
"""Those of one `mma.sync`."""
PIECE = 8 * RUN
"""The terms of one key or value that a warp's read covers."""
MOST_KEYS = 32
"""In a step: one for each lane."""
PADDING = 4
"""Floats after each row of a state in shared memory, which spread the rows over the banks."""

_Kind = TypeVar("_Kind")


@dataclass(frozen=True)
class DecodeParts:
    schedule: DecodeSchedule
    opening: list[Bind | Assign]
    query: Assign
    loop: Loop
    score: Dot
    second: Dot
    keys: Runs
    values: Runs
    closing: list[Assign]
    merges: list[Merge]
    results: list[Store | Check]

    @staticmethod
    def of(kernel: Kernel) -> DecodeParts:
        s, body = DecodeSchedule.of(kernel.schedule), list(kernel.body)
        loops, merges = _all(Loop, body), _all(Merge, body)
        _require(s.skeleton == "chain" and not (s.resident or s.flip), "a chain")
        _require(len(loops) == 1 and bool(merges), "one loop, which several warps share")
        (loop,), dots = loops, _all(Dot, list(loops[0].body))
        is_flat = all(isinstance(step, Assign | Reduce | Dot) for step in loop.body)
        _require(is_flat and len(dots) == 2, "two products, the first of a fixed depth")
        before, after = body[: body.index(loop)], body[body.index(loop) + 1 :]
        score, second = dots
        queries = [step for step in _all(Assign, before) if step.tile is score.a]
        _require(bool(queries) and not second.fresh, "scores and a second product")
        types = {side.dtype for dot in dots for side in (dot.a, dot.b)}
        is_half = [(each.is_float, each.bits) for each in types] == [(True, 16)]
        _require(is_half and all(m.tile.dtype is FLOAT32 for m in merges), "16-bit floats")
        fits = s.m == ROWS and s.k <= MOST_KEYS and s.n >= PIECE
        _require(fits, f"tiles of {ROWS} rows, up to {MOST_KEYS} keys and {PIECE} columns or more")
        wide = second.tile.dims[1]
        keys, values = Runs.of(score.b, score.k), Runs.of(second.b, wide)
        _require(bool(keys and values), "operands whose rows are contiguous and aligned")
        totals = (s.value for s in _all(Assign, [*body, *loop.body]) if wide in s.tile.dims)
        _require(not find(TileDim, *totals), "totals that are only scaled in the loop")
        results = [step for step in after if isinstance(step, Store | Check)]
        _require(not any(each.combine for each in _all(Store, after)), "plain stores")
        assert keys is not None and values is not None
        opening = [step for step in before if isinstance(step, Bind | Assign)]
        closing = _all(Assign, after)
        return DecodeParts(
            s, opening, queries[0], loop, score, second, keys, values, closing, merges, results
        )

    @property
    def rows(self) -> int:
        """How many of the tile's may be in use."""
        return max(min(bounds(self.score.rows)[1], ROWS), 1)

    @property
    def owned(self) -> int:
        """The elements of the tile that each block of a cluster finishes, but for the last."""
        return -(-self.rows * self.schedule.n // self.schedule.cluster)

    def pitch(self, merge: Merge) -> int:
        """The floats that one row of a warp's state takes in shared memory."""
        return self.schedule.n + PADDING if len(merge.own.dims) > 1 else 1

    @property
    def shared_bytes(self) -> int:
        """A barrier, each warp's state, and what the cluster's blocks send."""
        s = self.schedule
        states = sum(-(-s.warps * self.rows * self.pitch(each) // 4) * 4 for each in self.merges)
        return 16 + 4 * (states + len(self.merges) * self.owned * s.cluster * (s.cluster > 1))


def _all(kind: type[_Kind], steps: list[Step]) -> list[_Kind]:
    return [step for step in steps if isinstance(step, kind)]


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ProgramError(f"the decode emitter takes only {what}")
