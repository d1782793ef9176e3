"""Shared memory that AOTAutograd overlooks.

It traces changes to inputs for the way that they share memory in the first call, and no other.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def changed_inputs(count: int) -> Collection[int]:
    """Of the graph that is being compiled. All, if AOTAutograd has renumbered them."""
    context = torch._guards.TracingContext.try_get()
    if context is None or (traced := context.fw_metadata) is None:
        return range(count)
    changed = {at for at, each in enumerate(traced.input_info) if each.mutates_data}
    return range(count) if changed and len(traced.input_info) != count else changed


def guarded(
    compiled: Callable[..., Any],
    eager: Callable[..., Any],
    examples: Sequence[Any],
    changed: Collection[int],
) -> Callable[..., Any]:
    """Calls whose sharing the trace did not foresee run `eager`."""
    places = [
        at
        for at, x in enumerate(examples)
        if type(x) in _PLAIN and x.layout is torch.strided and not (x.is_nested or x.is_meta)
    ]

    def sharing(inputs: Sequence[Any]) -> dict[tuple[int, int], tuple[int, int]]:
        return {
            (a, b): (inputs[a].storage_offset(), inputs[b].storage_offset())
            for a, b in _neighbours(inputs, places)
            if a in changed or b in changed
        }

    foreseen = sharing(examples)
    if not all(torch._C._is_alias_of(examples[a], examples[b]) for a, b in foreseen):
        foreseen = {}  # tracing does not see that two storages hold the same memory

    def run(*inputs: Any) -> Any:
        found = sharing(inputs)
        if foreseen:
            is_safe = found == foreseen
        else:
            is_safe = not any(_overlap(inputs[a], inputs[b]) for a, b in found)
        return (compiled if is_safe else eager)(*inputs)

    untraced: Callable[..., Any] = torch.compiler.disable(run)  # type: ignore[no-untyped-call]
    return untraced


def may_overlap(x: object) -> bool:
    """Whether two elements of a traced tensor of fixed sizes may lie at one address."""
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_nested:
        return False
    if x._has_symbolic_sizes_strides:
        return False
    reach = 0
    for step, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False


def _neighbours(inputs: Sequence[Any], places: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The pairs whose storages meet."""
    storages = ((inputs[at].untyped_storage(), at) for at in places)
    open_ones: list[tuple[int, int]] = []
    for start, size, at in sorted((each.data_ptr(), each.nbytes(), at) for each, at in storages):
        open_ones = [each for each in open_ones if each[0] > start]
        for _, other in open_ones:
            yield min(at, other), max(at, other)
        open_ones.append((start + size, at))


def _overlap(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.device == y.device and x.data_ptr() < _end(y) and y.data_ptr() < _end(x)


def _end(x: torch.Tensor) -> int:
    reach = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr() + (reach + 1) * x.itemsize if x.numel() else 0
