"""Element types."""

from __future__ import annotations

from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np


class DType(Enum):
    BOOL = ("bool", "bool", 8)
    INT8 = ("int8", "int", 8)
    INT16 = ("int16", "int", 16)
    INT32 = ("int32", "int", 32)
    INT64 = ("int64", "int", 64)
    UINT8 = ("uint8", "uint", 8)
    UINT16 = ("uint16", "uint", 16)
    UINT32 = ("uint32", "uint", 32)
    UINT64 = ("uint64", "uint", 64)
    FLOAT8_E4M3FN = ("float8_e4m3fn", "float", 8)
    FLOAT8_E4M3FNUZ = ("float8_e4m3fnuz", "float", 8)
    FLOAT8_E5M2 = ("float8_e5m2", "float", 8)
    FLOAT8_E5M2FNUZ = ("float8_e5m2fnuz", "float", 8)
    FLOAT16 = ("float16", "float", 16)
    BFLOAT16 = ("bfloat16", "float", 16)
    FLOAT32 = ("float32", "float", 32)
    FLOAT64 = ("float64", "float", 64)

    def __init__(self, label: str, kind: str, bits: int) -> None:
        self.label = label
        self.kind = kind
        self.bits = bits
        self.itemsize = bits // 8
        self.is_float = kind == "float"
        self.is_integer = kind in ("int", "uint")
        self.is_narrow_float = self.is_float and bits < 32

    def __str__(self) -> str:
        return self.label

    __repr__ = __str__
    __hash__ = object.__hash__  # Enum's runs in Python, and every node's key holds a type

    @property
    def computed(self) -> DType:
        """The type that arithmetic on this one is done in."""
        return DType.FLOAT32 if self.is_narrow_float else self

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer or bool type."""
        if self is DType.BOOL:
            return 0, 1
        if self.kind == "uint":
            return 0, 2**self.bits - 1
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    @property
    def numpy(self) -> np.dtype[Any]:
        if self.is_narrow_float and self is not DType.FLOAT16:
            import ml_dtypes

            scalar: type[np.generic] = getattr(ml_dtypes, self.label)
            return np.dtype(scalar)
        return np.dtype(self.label)


DTYPES = {dtype.label: dtype for dtype in DType}
BOOL, INT32, INT64 = DType.BOOL, DType.INT32, DType.INT64
FLOAT32, FLOAT64 = DType.FLOAT32, DType.FLOAT64
