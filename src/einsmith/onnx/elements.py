"""ONNX's element types. One that the language lacks is held in a wider type that has its values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from einsmith.ir.dtypes import DTYPES, DType
from einsmith.ops.array import Declined

_RENAMED = {"FLOAT": "float32", "DOUBLE": "float64"}
_HELD_IN = {
    "INT4": ("int8", 4),
    "UINT4": ("uint8", 4),
    "INT2": ("int8", 2),
    "UINT2": ("uint8", 2),
    "FLOAT4E2M1": ("float16", 4),
    "FLOAT6E2M3": ("float16", 6),
    "FLOAT6E3M2": ("float16", 6),
    "FLOAT8E8M0": ("float32", 8),
}
_NAMES: dict[int, str] = {number: name for name, number in TensorProto.DataType.items()}


@dataclass(frozen=True, repr=False)
class OnnxType:
    number: int
    """In `TensorProto.DataType`."""
    dtype: DType
    bits: int

    @property
    def is_widened(self) -> bool:
        return self.bits != self.dtype.bits

    @property
    def numpy(self) -> np.dtype[Any]:
        """The type that the `onnx` package gives its arrays."""
        return np.dtype(helper.tensor_dtype_to_np_dtype(self.number))

    @property
    def limits(self) -> tuple[int, int]:
        low = -(2 ** (self.bits - 1)) if self.dtype.kind == "int" else 0
        return low, low + 2**self.bits - 1

    def __repr__(self) -> str:
        return type_name(self.number)


def type_name(number: int) -> str:
    """As schemas spell it."""
    return _NAMES.get(number, f"number {number}").lower()


def _element(number: int, name: str) -> OnnxType | None:
    if name in _HELD_IN:
        label, bits = _HELD_IN[name]
        return OnnxType(number, DTYPES[label], bits)
    dtype = DTYPES.get(_RENAMED.get(name, name.lower().replace("float8", "float8_")))
    return dtype and OnnxType(number, dtype, dtype.bits)


ELEMENTS = {number: each for number, name in _NAMES.items() if (each := _element(number, name))}
OWN_ELEMENTS = {each.dtype: each for each in ELEMENTS.values() if not each.is_widened}


def element_of(number: int) -> OnnxType:
    if number not in ELEMENTS:
        raise Declined(f"the type {type_name(number)} is not supported")
    return ELEMENTS[number]
