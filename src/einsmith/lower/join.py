"""Horizontal kernel fusion: small independent kernels share one launch.

a over 8 blocks;  b over 4   ->   for block < 12: if block < 8: a(block) else: b(block - 8)
"""

from __future__ import annotations

from dataclasses import replace

from einsmith.ir.build import in_range
from einsmith.ir.constants import ConstantTensor
from einsmith.ir.expr import Axis, as_expr
from einsmith.ir.walk import hint
from einsmith.lower.tile import Bind, Check, If, Kernel, Loop, Step
from einsmith.plan.group import elements

_SMALL_GRID = 1 << 13
"""With more blocks than this, a launch's overhead is negligible."""
_LONG_KERNEL = 12
"""A kernel with more tensors than this is joined with no further one."""


def join_independent(kernels: list[Kernel], most_tensors: int = 0) -> list[Kernel]:
    """No joined kernel takes more than `most_tensors`, unless that is 0."""
    joined: list[Kernel] = []
    for kernel in kernels:
        if joined and _can_join(joined[-1], kernel, most_tensors):
            joined[-1] = _join(joined[-1], kernel)
        else:
            joined.append(kernel)
    return joined


def _can_join(first: Kernel, second: Kernel, most_tensors: int) -> bool:
    pair = (first, second)
    if first.repeat != second.repeat:
        return False
    if most_tensors and len({*first.tensors, *second.tensors}) > most_tensors:
        return False
    if len({isinstance(tensor, ConstantTensor) for k in pair for tensor in k.written}) > 1:
        return False  # one of them runs only once
    if any(k.schedule.skeleton not in ("map", "reduce") for k in pair):
        return False
    if not (first.schedule.can_join(second.schedule) and second.schedule.can_join(first.schedule)):
        return False
    if min(hint(k.block.extent) for k in pair) > _SMALL_GRID or len(first.tensors) > _LONG_KERNEL:
        return False
    return not (
        set(first.written) & set(second.tensors) or set(second.written) & set(first.tensors)
    )


def _join(first: Kernel, second: Kernel) -> Kernel:
    block = Axis(f"{first.block.name} of {second.name}", first.block.extent + second.block.extent)
    branches = []
    second = replace(second, body=with_later_codes(second.body, len(first.faults)))
    for kernel, start in ((first, 0), (second, first.block.extent)):
        own = as_expr(block - start)
        branches.append(
            If(in_range(own, kernel.block.extent), (Bind(kernel.block, own), *kernel.body))
        )
    larger = max(first, second, key=_elements)
    return replace(larger, block=block, body=tuple(branches), faults=first.faults + second.faults)


def with_later_codes(body: tuple[Step, ...], count: int) -> tuple[Step, ...]:
    """For a kernel in which `count` other faults come first."""

    def changed(step: Step) -> Step:
        if isinstance(step, If | Loop):
            return replace(step, body=with_later_codes(step.body, count))
        return replace(step, code=step.code + count) if isinstance(step, Check) else step

    return tuple(map(changed, body)) if count else body


def _elements(kernel: Kernel) -> int:
    """The kernel with more work keeps its schedule."""
    return sum(elements(tensor) for tensor in kernel.tensors)
