"""Whether a schedule fits a recurrence."""

from __future__ import annotations

import math

from einsmith.devices.device import Device
from einsmith.ir.walk import hint
from einsmith.lower.schedule import LARGEST_TILE, Schedule, size_problem
from einsmith.plan.recurrent.group import RecurrenceGroup, capacity

MOST_STEPS = 1024
"""In one turn."""
_OWN_FIELDS = {"skeleton", "rows", "row_box", "m", "k", "unroll", "emitter"}
_OWN_FIELDS |= {"threads", "buffers", "shuffled"}


def recurrence_problem(group: RecurrenceGroup, s: Schedule, device: Device) -> str:
    if s.skeleton != group.kind:
        return f"the kernel is a {group.kind}, not a {s.skeleton}"
    if (
        others := Schedule.of(s).chosen().keys()
        & Schedule.__dataclass_fields__.keys() - _OWN_FIELDS
    ):
        return f"a recurrence has no {min(others)!r}"
    if len(set(s.rows)) < len(s.rows) or not set(s.rows) <= set(range(len(group.state_axes))):
        return "it names axes that the kernel does not have"
    if problem := size_problem(s.m, s.k, s.unroll, s.shuffled, *s.row_box, *s.threads):
        return problem
    if len(s.row_box) != len(s.rows) or math.prod(s.row_box) != s.m:
        return "a box must have a side for each axis, and fill its tile dimension"
    sides = {group.axes[at]: side for at, side in zip(s.rows, s.row_box, strict=True)}
    if any(sides.get(axis, 1) < capacity(axis) for axis in group.whole):
        return "a block must hold all of each axis along which the state mixes"
    if s.k > MOST_STEPS or s.k & (s.k - 1) or s.unroll > s.k or s.k % (group.period or 1):
        return f"a turn is a power of two of steps, up to {MOST_STEPS}, and of whole periods"
    if group.is_chunked and hint(group.time.extent) % s.k:
        return "a turn must divide a chunk"
    if s.buffers not in (0, 1, 2) or (s.buffers and not s.has_local_memory):
        return "`buffers` is 0, or 1 or 2 where a block has memory of its own"
    if s.buffers and s.k * max(s.row_box, default=1) > LARGEST_TILE:
        return "its tile is too large"
    return _thread_problem(s, device)


def _thread_problem(s: Schedule, device: Device) -> str:
    if not (device.is_gpu and s.has_local_memory):
        return "only per-thread code takes `threads`" if s.threads or s.shuffled > 1 else ""
    if len(s.threads) != len(s.rows) or math.prod(s.threads) > s.block_threads(device):
        return "`threads` shares a block's threads among the rows"
    pairs = zip(s.row_box, s.threads, strict=True)
    if any(n & (n - 1) for n in (*s.threads, s.shuffled)) or any(side % n for side, n in pairs):
        return "the threads along an axis are a power of two that divides its side"
    return ""
