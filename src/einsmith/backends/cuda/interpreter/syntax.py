"""Triton's intermediate form (TTIR), read from its text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from einsmith.ir.dtypes import DType

Value: TypeAlias = Any
"""A NumPy scalar, or an array of the tile's rank whose sides may be 1 where it is broadcast.
Integers are signed, as the operations carry the sign; a pointer is its address as an int64."""

_ELEMENTS = {
    "i1": DType.BOOL,
    "i8": DType.INT8,
    "i16": DType.INT16,
    "i32": DType.INT32,
    "i64": DType.INT64,
    "f8E4M3FN": DType.FLOAT8_E4M3FN,
    "f8E5M2": DType.FLOAT8_E5M2,
    "f16": DType.FLOAT16,
    "bf16": DType.BFLOAT16,
    "f32": DType.FLOAT32,
    "f64": DType.FLOAT64,
}
_TYPE = re.compile(r"(?:tensor(?:desc)?<((?:\d+x)*))?(!tt\.ptr<)?[su]?(bf16|i\d+|f8E\w+|f\d+)")
_LINE = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_VALUE = re.compile(r"%[\w#.$-]+")


@dataclass(frozen=True)
class Type:
    shape: tuple[int, ...]
    element: np.dtype[Any]
    """Of the tile, or of what its pointers point at."""
    is_pointer: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int64) if self.is_pointer else self.element


@dataclass(frozen=True)
class MlirBlock:
    arguments: tuple[str, ...]
    body: tuple[MlirOperation, ...]


@dataclass(frozen=True)
class MlirOperation:
    name: str
    results: tuple[str, ...]
    operands: tuple[str, ...]
    """Every value named before the first block, those that a loop or function declares too."""
    text: str
    """All that follows the name, without the blocks."""
    blocks: tuple[MlirBlock, ...]

    @cached_property
    def types(self) -> list[Type]:
        """Those of the signature. For nearly every operation the last is the result's."""
        return [
            Type(tuple(map(int, sides.split("x")[:-1])), _ELEMENTS[element].numpy, bool(pointer))
            for sides, pointer, element in _TYPE.findall(self.text.rpartition(" : ")[2])
        ]

    @property
    def keyword(self) -> str:
        return self.text.split()[0].rstrip(",")

    def attribute(self, name: str) -> str:
        found = re.search(rf'\b{name} = (?:"([^"]*)"|array<\w+: ([^>]*)>|([\w-]+))', self.text)
        return "".join(found.groups("")) if found else ""


def parse(text: str) -> MlirOperation:
    """The module's one function."""
    lines = (line.strip() for line in text.splitlines() if line.strip())
    (module,) = _block(lines)[0].body
    (function,) = module.blocks[0].body
    return function


def _block(lines: Iterator[str]) -> tuple[MlirBlock, str]:
    """Reads up to the line that closes the block, and gives that line too."""
    arguments: tuple[str, ...] = ()
    body: list[MlirOperation] = []
    for line in lines:
        if line.startswith("}"):
            return MlirBlock(arguments, tuple(body)), line
        if line.startswith("^"):
            arguments = tuple(_VALUE.findall(line))
        else:
            body.append(_operation(line, lines))
    return MlirBlock(arguments, tuple(body)), ""


def _operation(line: str, lines: Iterator[str]) -> MlirOperation:
    found = _LINE.fullmatch(line)
    assert found, line
    declared, name, text = found.groups("")
    operands = tuple(_VALUE.findall(re.sub(r'"[^"]*"', "", text)))
    blocks = []
    while line.endswith("{"):
        block, line = _block(lines)
        blocks.append(block)
        text += line
    first, _, count = declared.partition(":")
    results = [f"{first}#{n}" for n in range(int(count))] if count else _VALUE.findall(first)
    return MlirOperation(name, tuple(results), operands, text, tuple(blocks))
