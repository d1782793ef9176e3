"""Cuts a long launch plan into segments, between which its caller can free and allocate memory.

A plan holds its inputs to its end, and allocates its outputs and its arena at its start. A backward
pass would so hold every saved activation beside every gradient. Each segment here takes little more
than the most that one of its launches needs.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from einsmith.ir.expr import Param
from einsmith.runtime.launch_plan import BufferKind, BufferRef, LaunchPlan
from einsmith.runtime.layout import end_of

_SLACK_SHARE = 0.01
"""A segment may hold this share of the plan's peak in bytes that no launch needs at the time."""


@dataclass(frozen=True)
class Segment:
    """Its buffers and parameters are given by their numbers in the whole plan."""

    plan: LaunchPlan
    inputs: tuple[int, ...]
    params: tuple[int, ...]
    outputs: tuple[int, ...]
    """With the temporaries that later segments read."""
    expired: tuple[int, ...]
    """The inputs that nothing needs afterwards."""


def cut_segments(plan: LaunchPlan, least_slack: int) -> list[Segment]:
    """For a plan of fixed sizes. No cut is made to save fewer bytes than `least_slack`."""
    lives = _Lifetimes(plan)
    return [_segment(plan, lives, span) for span in _spans(plan, lives, least_slack)]


class _Lifetimes:
    """For each buffer, its bytes and the launches from which and to which it must exist."""

    def __init__(self, plan: LaunchPlan) -> None:
        count, end = len(plan.buffers), len(plan.launches)
        self.first, self.last = np.full(count, end - 1), np.full(count, 0)
        for position, launch in enumerate(plan.launches):
            numbers = [ref.buffer for ref in launch.arguments if ref]
            self.first[numbers] = np.minimum(self.first[numbers], position)
            self.last[numbers] = position
        self.first[plan.numbers(BufferKind.INPUT, BufferKind.CONSTANT)] = -1
        self.last[plan.numbers(BufferKind.OUTPUT, BufferKind.CONSTANT)] = end
        self.sizes = np.array([end_of(buffer.tensor, {}) for buffer in plan.buffers], np.int64)

    def bytes_of(self, chosen: np.ndarray[tuple[int], np.dtype[np.bool]]) -> int:
        return int(self.sizes[chosen].sum())


def _spans(plan: LaunchPlan, lives: _Lifetimes, least_slack: int) -> Iterator[range]:
    """Greedy: each goes on for as long as it stays within the slack."""
    first, last, end = lives.first, lives.last, len(plan.launches)
    scratch = [
        sum(end_of(tensor, each.sizes_at({})) for tensor in each.artifact.scratch)
        for each in plan.launches
    ]
    needed = [lives.bytes_of((first <= at) & (at <= last)) + scratch[at] for at in range(end)]
    slack = max(least_slack, _SLACK_SHARE * max(needed, default=0))
    start, arena = 0, np.array(scratch, np.int64)
    for at in range(end):
        for number in np.flatnonzero((first >= start) & (last == at)):
            arena[first[number] : at + 1] += lives.sizes[number]
        is_held = np.where(first < start, last >= start, (first <= at) & (last > at))
        taken = lives.bytes_of(is_held) + arena[start : at + 1].max()
        if at > start and taken > max(needed[start : at + 1]) + slack:
            yield range(start, at)
            start, arena[at] = at, scratch[at] + lives.bytes_of((first == at) & (last == at))
    yield range(start, end)


def _segment(plan: LaunchPlan, lives: _Lifetimes, span: range) -> Segment:
    launches = plan.launches[span.start : span.stop]
    is_new = (span.start <= lives.first) & (lives.first < span.stop)
    outlives = lives.last >= span.stop
    touched = {ref.buffer for launch in launches for ref in launch.arguments if ref}
    kinds = {}
    for number in sorted(touched.union(np.flatnonzero(is_new & outlives).tolist())):
        if plan.buffers[number].kind is BufferKind.CONSTANT:
            kinds[number] = BufferKind.CONSTANT
        elif is_new[number]:
            kinds[number] = BufferKind.OUTPUT if outlives[number] else BufferKind.TEMPORARY
        else:
            kinds[number] = BufferKind.INPUT
    places = {number: place for place, number in enumerate(kinds)}
    buffers = tuple(
        plan.buffers[n] if plan.buffers[n].kind is kind else replace(plan.buffers[n], kind=kind)
        for n, kind in kinds.items()
    )

    def moved(ref: BufferRef | None) -> BufferRef | None:
        return ref and ref._replace(buffer=places[ref.buffer])

    launches = tuple(replace(one, arguments=tuple(map(moved, one.arguments))) for one in launches)
    taken = {each for launch in launches for each in launch.params if isinstance(each, Param)}
    params = tuple(number for number, param in enumerate(plan.params) if param in taken)
    is_expired = ~is_new & ~outlives & (lives.last >= span.start)
    return Segment(
        LaunchPlan(buffers, tuple(plan.params[number] for number in params), launches),
        tuple(number for number, kind in kinds.items() if kind is BufferKind.INPUT),
        params,
        tuple(number for number, kind in kinds.items() if kind is BufferKind.OUTPUT),
        tuple(np.flatnonzero(is_expired).tolist()),
    )
