"""How the narrow floats are encoded, for targets that convert them on the bits."""

from __future__ import annotations

from typing import NamedTuple

from einsmith.ir.dtypes import DType


class Format(NamedTuple):
    """A narrow float: its short name, its mantissa bits, its bias, and three codes."""

    tag: str
    digits: int
    bias: int
    largest: int
    overflow: int
    nan: int


FORMATS = {
    DType.FLOAT16: Format("f16", 10, 15, 0x7BFF, 0x7C00, 0x7E00),
    DType.BFLOAT16: Format("bf16", 7, 127, 0x7F7F, 0x7F80, 0x7FC0),
    DType.FLOAT8_E4M3FN: Format("e4m3", 3, 7, 0x7E, 0x7F, 0x7F),
    DType.FLOAT8_E4M3FNUZ: Format("e4m3uz", 3, 8, 0x7F, 0x80, 0x80),
    DType.FLOAT8_E5M2: Format("e5m2", 2, 15, 0x7B, 0x7C, 0x7E),
    DType.FLOAT8_E5M2FNUZ: Format("e5m2uz", 2, 16, 0x7F, 0x80, 0x80),
}
