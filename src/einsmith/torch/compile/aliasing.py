"""Tensors that share memory in ways that tracing overlooks."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, count
from operator import ne
from types import EllipsisType, NoneType
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node

from einsmith.graph.sizes import overlaps_itself
from einsmith.torch.compile.tensors import is_strided
from einsmith.torch.eager_ops.strides import is_dense

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_IN_PLACE = frozenset(
    {"setitem", "iadd", "isub", "imul", "itruediv", "copy_", "add_", "sub_", "mul_", "div_"}
)


class SharingGuard:
    """Tells whether a trace holds for the way that a call's changed inputs share memory."""

    def __init__(
        self, examples: Sequence[Any], changed: Sequence[bool], module: GraphModule
    ) -> None:
        """`changed` is for AOTAutograd's inputs, among which it merges those that overlap."""
        is_renumbered = len(changed) != len(examples)
        self._changed = [True] * len(examples) if is_renumbered else changed
        self._places = [
            at
            for at, x in enumerate(examples)
            if type(x) in _PLAIN and is_strided(x) and not x.is_meta
        ]
        sharing = self._sharing(examples)
        self._is_merged = is_renumbered and bool(sharing)
        # Tracing does not see that two storages hold the same memory.
        is_seen = all(
            _are_views(examples[group[0]], examples[at]) for group in sharing for at in group
        )
        self._foreseen = sharing if is_seen else {}
        traced = [*map(_example, module.graph.find_nodes(op="placeholder"))]
        self._separation = _Separation(
            [None if traced[at] is None else _span(examples[at])[1] for at in self._places],
            {n for n, at in enumerate(self._places) if self._changed[at]},
        )

    def holds(self, inputs: Sequence[Any]) -> bool:
        is_plain = not self._foreseen and not self._is_merged
        if is_plain and self._separation.holds([inputs[at] for at in self._places]):
            return True
        sharing = self._sharing(inputs)
        if sharing == self._foreseen:
            return True
        spans = ((*_span(inputs[at]), at) for group in sharing for at in group)
        return not self._is_merged and not any(self._changed_groups(spans))

    def _sharing(self, inputs: Sequence[Any]) -> dict[tuple[int, ...], list[int]]:
        """The offsets of each group of inputs whose storages meet."""
        storages = ((inputs[at].untyped_storage(), at) for at in self._places)
        groups = self._changed_groups((each.data_ptr(), each.nbytes(), at) for each, at in storages)
        return {group: [inputs[at].storage_offset() for at in group] for group in groups}

    def _changed_groups(self, spans: Iterable[tuple[int, int, int]]) -> Iterator[tuple[int, ...]]:
        """Each span is an address, a length and an input's place. Those that meet form a group."""
        groups: list[list[int]] = []
        end = 0
        for start, length, at in sorted(spans):
            if start >= end:
                groups.append([])
            groups[-1].append(at)
            end = max(end, start + length)
        for group in groups:
            if len(group) > 1 and any(self._changed[at] for at in group):
                yield tuple(sorted(group))


class _Separation:
    """A quick test that each changed tensor meets no other. It looks only at what has moved."""

    def __init__(self, lengths: Sequence[int | None], changed: set[int]) -> None:
        """`lengths` are in bytes, and None where they vary."""
        self._lengths, self._changed = [length or 0 for length in lengths], changed
        self._varying = [at for at, length in enumerate(lengths) if length is None]
        self._passed: tuple[list[int], list[int], list[int]] = [-1] * len(lengths), [], []
        """The starts and lengths that last passed, and the changed tensors' edges in order."""

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        starts, lengths = [*map(torch.Tensor.data_ptr, tensors)], [*self._lengths]
        for at in self._varying:
            x = tensors[at]
            lengths[at] = x.nbytes if x.is_contiguous() else _span(x)[1]
        old_starts, old_lengths, edges = self._passed
        moved = [*compress(count(), map(ne, starts, old_starts))]
        if lengths != old_lengths or not self._changed.isdisjoint(moved):
            spans = sorted((starts[at], starts[at] + lengths[at]) for at in self._changed)
            edges = [*chain.from_iterable(spans)]
            if edges != sorted(edges):
                return False
            moved = [at for at in range(len(starts)) if at not in self._changed]
        for at in moved:
            passed = bisect_right(edges, starts[at])
            if passed % 2 or bisect_left(edges, starts[at] + lengths[at]) > passed:
                return False
        self._passed = starts, lengths, edges
        return True


def changed_inputs() -> list[bool]:
    """For each input of the forward graph that is being compiled, whether it is changed."""
    context = torch._guards.TracingContext.try_get()
    traced = context.fw_metadata if context else None
    return [each.mutates_data for each in traced.input_info] if traced else []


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
        index: Any = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        parts = (
            part
            for each in index
            for part in ((each.start, each.stop, each.step) if isinstance(each, slice) else (each,))
        )
        is_view = all(type(part) in (int, NoneType, EllipsisType) for part in parts)
        target = target[index] if is_view and target is not None else None
    if target is None:
        return False
    if name != "setitem" and torch._debug_has_internal_overlap(target) == 1:
        return True
    return any(x is not None and _overlap_in_part(target, x) for x in others)


def _example(argument: object) -> torch.Tensor | None:
    x = argument.meta.get("example_value") if isinstance(argument, Node) else None
    return x if _is_fixed(x) and isinstance(x, FakeTensor) else None


def _is_fixed(x: object) -> TypeGuard[torch.Tensor]:
    return is_strided(x) and not x._has_symbolic_sizes_strides


def _overlap_in_part(x: torch.Tensor, y: torch.Tensor) -> bool:
    """ATen looks only at tensors without gaps."""
    if not (_are_views(x, y) and is_dense(x) and is_dense(y) and x.dtype is y.dtype):
        return False
    gap = y.storage_offset() - x.storage_offset()
    is_same = gap == 0 and x.numel() == y.numel() and x.stride() == y.stride()
    return not is_same and -y.numel() < gap < x.numel()


def may_overlap(x: object) -> bool:
    """Whether two elements of a traced tensor of fixed sizes may lie at one address."""
    return _is_fixed(x) and overlaps_itself(x.shape, x.stride())


def _are_views(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.untyped_storage() is y.untyped_storage()


def _span(x: torch.Tensor) -> tuple[int, int]:
    reach = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), (reach + 1) * x.itemsize if x.numel() else 0
