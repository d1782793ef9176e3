"""The strides that ATen gives its results, found by running it once on stand-ins.

Meta kernels are right for contiguous arguments. For others they often are not: ATen's choice
depends on the device, and on the library that takes the call.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from operator import eq, mul
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from einsmith.api.pytorch import PRIVATE_TYPE
from einsmith.torch.nesting import inside

_NOT_RUN = re.compile(
    r"attention|mm$|repeat_interleave|embedding_bag|ctc_loss|segment_reduce|masked_scatter"
)
"""These are costly, or would trip a GPU's assertion on stand-ins. Their meta kernels are right."""


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_new: bool = field(default=False, compare=False)
    """Whether it is a result that fills memory of its own."""

    @staticmethod
    def of(x: torch.Tensor, is_new: bool = False) -> Layout:
        return Layout(x.dtype, aten_device(x.device), tuple(x.shape), x.stride(), is_new)

    @property
    def is_usual(self) -> bool:
        """The strides of a dimension of size 1 count too: they can mark an image channels-last."""
        packed = accumulate(reversed(self.shape), mul, initial=1)
        return all(map(eq, reversed(self.strides), packed))

    @property
    def order(self) -> list[int]:
        """The dimensions from the outermost in."""
        return sorted(range(len(self.shape)), key=lambda d: (-self.strides[d], self.shape[d] == 1))

    def stand_in(self) -> torch.Tensor:
        """Of valid indices, masks, weights or probabilities."""
        length = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        value = int(self.dtype.is_floating_point or self.dtype is torch.bool)
        memory = torch.full(
            (0 if 0 in self.shape else length,), value, dtype=self.dtype, device=self.device
        )
        return memory.as_strided(self.shape, self.strides)


def aten_device(device: torch.device) -> torch.device:
    """ATen has no kernels for our own device, whose results are laid out as the CPU's."""
    return torch.device("cpu") if device.type == PRIVATE_TYPE else device


def is_dense(tensor: torch.Tensor) -> bool:
    return bool(torch.ops.aten.is_non_overlapping_and_dense(tensor))


def observed(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """The results, with layouts for tensors here and in the arguments. None if it was not run."""
    layouts = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Layout)]
    has_indices = any(x.dtype in (torch.int32, torch.int64) and 0 not in x.shape for x in layouts)
    is_empty = any(isinstance(x, Layout) and 0 in x.shape for x in tree_leaves(args))
    if _NOT_RUN.search(name) or (has_indices and is_empty):  # then no index is valid
        return None
    with inside(), torch.no_grad():
        try:
            args, kwargs = tree_map_only(Layout, Layout.stand_in, (args, kwargs))
            args, kwargs = tree_map_only(torch.device, aten_device, (args, kwargs))
            given = {_memory(x) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
            return tree_map_only(
                torch.Tensor,
                lambda x: Layout.of(x, _memory(x) not in given and is_dense(x)),
                function(*args, **kwargs),
            )
        except Exception:  # ATen lacks the type, or refuses these values, or memory is short
            return None


def _memory(x: torch.Tensor) -> int:
    return x.untyped_storage().data_ptr()


def result_layouts(
    op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Layout | None]:
    """For each result of a call on real tensors. Empty where the meta kernel's strides will do."""
    layouts: list[Layout] = []

    def described(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            layouts.append(Layout.of(value))
            return layouts[-1]
        if isinstance(value, list | tuple):
            return tuple(map(described, value))
        return None if isinstance(value, torch.Generator) else value

    arguments = described(args), described([*kwargs.items()])
    if all(each.is_usual for each in layouts) and op is not torch.ops.aten.nonzero_static.default:
        return []
    return _result_layouts(op, *arguments)


@lru_cache(maxsize=1024)
def _result_layouts(
    op: torch._ops.OpOverload, args: tuple[Any, ...], named: tuple[tuple[str, Any], ...]
) -> list[Layout | None]:
    devices = (each.device for each in tree_leaves(args) if isinstance(each, Layout))
    gpus = {each.index for each in devices if each.type == "cuda"}
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with torch.random.fork_rng(gpus, enabled=is_random, device_type="cuda"):
        results = observed(op.overloadpacket.__name__, op, args, dict(named))
    listed = results if isinstance(results, tuple | list) else [results]
    return [each if isinstance(each, Layout) and each.is_new else None for each in listed]
