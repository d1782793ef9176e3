"""Shared memory that AOTAutograd overlooks.

It traces changes to inputs for the way that they share memory in the first call, and no other.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from types import EllipsisType, NoneType
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node

from einsmith.torch.routines.strides import is_dense

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_IN_PLACE = frozenset(
    {"setitem", "iadd", "isub", "imul", "itruediv", "copy_", "add_", "sub_", "mul_", "div_"}
)


def changed_inputs(count: int) -> Collection[int]:
    """Of the graph that is being compiled. All, if AOTAutograd has renumbered them."""
    context = torch._guards.TracingContext.try_get()
    if context is None or (traced := context.fw_metadata) is None:
        return range(count)
    changed = {at for at, each in enumerate(traced.input_info) if each.mutates_data}
    return range(count) if changed and len(traced.input_info) != count else changed


def sharing_guard(
    examples: Sequence[Any], changed: Collection[int]
) -> Callable[[Sequence[Any]], bool]:
    """Tells whether the trace holds for the way that a call's changed inputs share memory."""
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

    def holds(inputs: Sequence[Any]) -> bool:
        found = sharing(inputs)
        if foreseen:
            return found == foreseen
        return not any(_overlap(inputs[a], inputs[b]) for a, b in found)

    return holds


def drop_idle_dropout(module: GraphModule) -> None:
    """In eager mode it gives its input itself. Tracing gives a copy, which a write would miss."""
    for node in module.graph.find_nodes(op="call_function", target=F.dropout):
        given = dict(zip(("input", "p", "training"), node.args, strict=False)) | dict(node.kwargs)
        if given.get("training") is False or given.get("p") == 0:
            node.replace_all_uses_with(given["input"])
            module.graph.erase_node(node)


def writes_over_itself(node: Node) -> bool:
    """Whether ATen would refuse it, as it does `x[1:] += x[:-1]`. Sizes must be fixed."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    if name not in _IN_PLACE or not node.args:
        return False
    target, *others = (_example(each) for each in node.args)
    if name == "setitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        parts = (
            part
            for each in index
            for part in ((each.start, each.stop, each.step) if isinstance(each, slice) else (each,))
        )
        is_view = all(type(part) in (int, NoneType, EllipsisType) for part in parts)
        target = target[node.args[1]] if is_view and target is not None else None
    if target is None:
        return False
    if name != "setitem" and torch._debug_has_internal_overlap(target) == 1:
        return True
    return any(x is not None and _overlap_in_part(target, x) for x in others)


def _example(argument: object) -> torch.Tensor | None:
    x = argument.meta.get("example_value") if isinstance(argument, Node) else None
    return x if _is_fixed(x) and isinstance(x, FakeTensor) else None


def _is_fixed(x: object) -> TypeGuard[torch.Tensor]:
    is_plain = isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested
    return is_plain and not getattr(x, "_has_symbolic_sizes_strides", False)


def _overlap_in_part(x: torch.Tensor, y: torch.Tensor) -> bool:
    """ATen looks only at tensors without gaps."""
    if not (torch._C._is_alias_of(x, y) and is_dense(x) and is_dense(y) and x.dtype is y.dtype):
        return False
    gap = y.storage_offset() - x.storage_offset()
    is_same = gap == 0 and x.numel() == y.numel() and x.stride() == y.stride()
    return not is_same and -y.numel() < gap < x.numel()


def may_overlap(x: object) -> bool:
    """Whether two elements of a traced tensor of fixed sizes may lie at one address."""
    if not _is_fixed(x):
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
