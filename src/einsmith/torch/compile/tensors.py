"""Traced tensors and sizes as a graph's buffers, views and dimensions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeGuard

import sympy
import torch
from torch.utils._sympy.functions import Max

from einsmith.graph.sizes import Dim, expanded
from einsmith.graph.values import Buffer, View
from einsmith.torch.dtypes import dtype_of


def dim_of(size: Any) -> Dim:
    return expanded(size.node.expr if isinstance(size, torch.SymInt) else size)


def dims_of(sizes: Iterable[Any]) -> tuple[Dim, ...]:
    return tuple(map(dim_of, sizes))


def order_of(x: torch.Tensor) -> list[int]:
    """Its dimensions from the widest stride down, at the sizes of the first call."""
    steps = [step if isinstance(step, int) else step.node.hint or 0 for step in x.stride()]
    return sorted(range(x.ndim), key=lambda dim: -steps[dim])


def is_strided(x: object) -> TypeGuard[torch.Tensor]:
    return isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested


def buffer_like(tensor: torch.Tensor) -> Buffer:
    """Raises `Declined` for a type that Einsmith lacks."""
    shape = dims_of(tensor.shape)
    strides = tuple(_without_floors(step, {*shape}) for step in tensor.stride())
    return Buffer(dtype_of(tensor.dtype), shape, strides)


def view_of(tensor: torch.Tensor, buffer: Buffer, base: torch.Tensor) -> View:
    shape, start = dims_of(tensor.shape), dim_of(base.storage_offset())
    sizes = {*shape, *dims_of(base.shape)}
    strides = tuple(_without_floors(step, sizes) for step in tensor.stride())
    offset = _without_floors(dim_of(tensor.storage_offset()) - start, sizes)
    return View(buffer, shape, strides, offset)


def _without_floors(size: Any, shapes: set[Dim]) -> Dim:
    """A stride or an offset with `n` for `max(1, n)`: if a size is 0, no element is reached."""
    size = dim_of(size)
    if isinstance(size, int):
        return size
    floors = (each for each in size.atoms(sympy.Function, Max) if isinstance(each, Max))
    pairs = ((floor, floor.args[-1]) for floor in floors if floor.args[:-1] == (1,))
    idle = {floor: n for floor, n in pairs if n in shapes or {*sympy.Mul.make_args(n)} <= shapes}
    return dim_of(size.xreplace(idle))
