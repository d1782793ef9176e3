"""Where a kernel's tensors and tiles live."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from einsmith.codegen.cpu.loops import CArray, Fetch
from einsmith.codegen.cpu.names import CNames
from einsmith.codegen.sizes import round_up
from einsmith.devices.device import Device
from einsmith.ir.build import TRUE, apply, cast
from einsmith.ir.dtypes import BOOL, INT32, DType
from einsmith.ir.expr import Const, Expr, Size, Tensor, as_expr, ceil_pow2
from einsmith.ir.walk import hint, rewrite
from einsmith.lower.tile import Load, Tile, TileDim

LINE = 64
"""The bytes of a cache line."""


def vector_width(device: Device, extent: int, itemsize: int = 4) -> int:
    """The lanes of a vector over `extent` elements. Small types keep float32's count."""
    full = device.vector_bytes // max(itemsize, 4)
    return 1 if extent <= 1 else min(full, max(ceil_pow2(extent), 4))


@dataclass(frozen=True)
class TileArray:
    """A tile in an array, padded so that whole vectors can be read and written."""

    array: CArray
    dims: tuple[TileDim, ...]
    strides: tuple[int, ...]

    @property
    def offset(self) -> Expr:
        total: Size = 0
        for dim, stride in zip(self.dims, self.strides, strict=True):
            total = total + dim * stride
        return as_expr(total)


class ArrayStorage:
    def __init__(
        self,
        device: Device,
        names: CNames,
        room: Mapping[Tile, tuple[int, ...]],
        shared: Mapping[Tile, Tile],
        local: Iterable[Tensor] = (),
    ) -> None:
        """`room` gives the extents of tiles that need more, and `shared` whose array one takes.

        Each block has the `local` tensors to itself.
        """
        self.device = device
        self.names = names
        self.arrays: list[CArray] = []
        self.cleared: set[CArray] = set()
        """Those that are worked on whole but only partly written. Subnormal litter is slow."""
        self._room, self._shared = room, shared
        self._places: dict[Tile, TileArray] = {}
        self._local = {
            each: self.local(each.name, each.dtype, hint(each.shape[0] * each.strides[0]))
            for each in local
        }

    def tensor(self, tensor: Tensor) -> CArray:
        if tensor in self._local:
            return self._local[tensor]
        dtype = DType.UINT8 if tensor.dtype is BOOL else tensor.dtype
        return CArray(self.names.of(tensor.name, tensor.name), dtype, 0, tensor.alignment)

    def local(self, hint: str, dtype: DType, size: int) -> CArray:
        self.arrays.append(CArray(self.names.fresh(hint), dtype, max(size, 1)))
        return self.arrays[-1]

    def padded(
        self, hint: str, dtype: DType, dims: tuple[TileDim, ...], room: tuple[int, ...] = ()
    ) -> TileArray:
        extents = list(room or (dim.extent for dim in dims))
        if extents:
            extents[-1] = round_up(extents[-1], vector_width(self.device, extents[-1]))
        if len(extents) > 1 and extents[-1] * dtype.itemsize % (8 * LINE) == 0:
            extents[-1] += LINE // dtype.itemsize  # or its rows would share a few cache sets
        strides, size = [], 1
        for extent in reversed(extents):
            strides.append(size)
            size *= extent
        return TileArray(self.local(hint, dtype, size), dims, tuple(reversed(strides)))

    def tile(self, tile: Tile) -> TileArray:
        tile = self._shared.get(tile, tile)
        if tile not in self._places:
            dtype = INT32 if tile.dtype is BOOL else tile.dtype
            self._places[tile] = self.padded(tile.name, dtype, tile.dims, self._room.get(tile, ()))
            if tile in self._room:
                self.cleared.add(self._places[tile].array)
        return self._places[tile]

    def flattened(self, value: Size) -> Expr:
        """`value` with its loads and tiles as fetches from arrays."""

        def rule(node: Expr) -> Expr | None:
            if isinstance(node, Tile):
                place = self.tile(node)
                array, offset, mask, other = place.array, place.offset, as_expr(TRUE), 0.0
            elif isinstance(node, Load):
                array, offset, mask = self.tensor(node.tensor), node.offset, node.mask
                other = node.other.value
            else:
                return None
            fallback = Const(other if array.dtype.is_float else int(other), array.dtype)
            loaded = Fetch(array, offset, mask, fallback)
            if node.dtype is BOOL:
                return apply("ne", cast(loaded, INT32), Const(0, INT32))
            return loaded

        return rewrite(as_expr(value), rule)
