"""Descriptors for TMA, encoded as Triton's own launcher encodes them."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

from einsmith.backends.cuda.context import CudaContext
from einsmith.backends.cuda.library import Constant
from einsmith.backends.cuda.signature import MAP_BYTES
from einsmith.codegen.sizes import round_up
from einsmith.codegen.source import Descriptor
from einsmith.ir.walk import value_of

_KEPT = 256
_Storage = ctypes.c_char * (2 * MAP_BYTES)
"""With room to align a map."""


class TensorMaps:
    """One descriptor at fixed sizes, encoded once for each address that it has lately met."""

    def __init__(
        self,
        context: CudaContext,
        descriptor: Descriptor,
        facts: Mapping[str, Any],
        sizes: Mapping[str, int],
    ) -> None:
        self.shape = [value_of(size, sizes) for size in descriptor.shape]
        self.strides = [value_of(size, sizes) for size in descriptor.strides]
        self._name, self._facts = descriptor.tensor.name, facts
        self._library = context.library
        self._known: dict[int, tuple[int, object]] = {}
        rank, itemsize = len(self.shape), descriptor.tensor.dtype.itemsize
        # The driver lists dimensions innermost first, and omits the innermost stride.
        steps = [stride * itemsize for stride in self.strides[-2::-1]]
        self._layout = (
            (ctypes.c_uint64 * rank)(*self.shape[::-1]),
            (ctypes.c_uint64 * rank)(*steps, self.shape[0] * (steps[-1] if steps else itemsize)),
            (ctypes.c_uint32 * rank)(*facts["box"][::-1]),
            (ctypes.c_uint32 * rank)(*descriptor.steps[::-1] or [1] * rank),
            Constant.CU_TENSOR_MAP_INTERLEAVE_NONE,
            facts["swizzle"],
            Constant.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            Constant.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )

    def at(self, address: int) -> tuple[int, object]:
        """Where the map lies, and what keeps it there. The GPU's context must be current."""
        found = self._known.get(address)
        if found is None:
            if len(self._known) >= _KEPT:
                self._known.clear()
            found = self._known[address] = self._encode(address)
        return found

    def _encode(self, address: int) -> tuple[int, object]:
        storage = _Storage()
        place = round_up(ctypes.addressof(storage), MAP_BYTES)
        # The driver refuses an empty tensor, which no kernel reads: its map stays blank.
        if all(self.shape):
            kind, rank = self._facts["element_type"], len(self.shape)
            encode = self._library.typed["cuTensorMapEncodeTiled"]
            if status := encode(place, kind, rank, address, *self._layout):
                raise self._library.error(
                    status,
                    f"describing {self._name} (address {address:#x}, shape {self.shape},"
                    f" strides {self.strides}, {dict(self._facts)})",
                )
        return place, storage
