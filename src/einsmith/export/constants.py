"""A plan's constants in C, so that its library needs no other file."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from einsmith.export.spelling import Spelling
from einsmith.runtime.launch_plan import BufferKind

_ROW_BYTES = 1024
_ESCAPES = np.array([f"\\{byte:03o}" for byte in range(256)], "S4")


def declarations(spelling: Spelling) -> Iterator[str]:
    """Of each constant's bytes, and of the table `es_constants`."""
    numbers = spelling.package.plan.numbers(BufferKind.CONSTANT)
    for number in numbers:
        yield f"static const _Alignas(64) unsigned char es_constant_{number}[] ="
        yield f'#include "{spelling.constant_stem(number)}.inc"'
        yield ";"
    yield "static const es_constant es_constants[] = {"
    yield from (f"  {{es_constant_{n}, sizeof es_constant_{n} - 1}}," for n in numbers)
    yield "  {NULL, 0}};"


def string_literal(data: bytes) -> str:
    """A compiler reads this far quicker than a list of numbers, and in far less memory."""
    codes = np.frombuffer(data, np.uint8)
    rows = (codes[start : start + _ROW_BYTES] for start in range(0, len(data) or 1, _ROW_BYTES))
    return "".join(f'"{_ESCAPES[row].tobytes().decode()}"\n' for row in rows)
