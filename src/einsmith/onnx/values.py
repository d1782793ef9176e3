"""What a name of an ONNX graph stands for while the graph is imported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from einsmith.graph.sizes import Dim, expanded
from einsmith.graph.values import View
from einsmith.ir.dtypes import DTYPES, INT64, DType
from einsmith.onnx.elements import OWN_ELEMENTS, OnnxType
from einsmith.onnx.limits import MAX_FOLDED

NumpyArray: TypeAlias = np.ndarray[Any, Any]


class Origin(NamedTuple):
    """The node that made a value, so that a later one can see what it is the end of."""

    op: str
    inputs: Sequence[Any]
    attributes: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class OnnxTensor:
    content: View | NumpyArray
    """An array is known while the graph is built. One of objects holds run-time sizes."""
    element: OnnxType
    origin: Origin | None = field(default=None, repr=False)
    is_weight: bool = False
    """Whether even a single number is read from memory, so that equal layers share kernels."""

    @staticmethod
    def of(content: View | NumpyArray | np.generic) -> OnnxTensor:
        if isinstance(content, View):
            return OnnxTensor(content, OWN_ELEMENTS[content.buffer.dtype])
        array = np.asarray(content)
        if array.dtype == object:
            return OnnxTensor.of_sizes(array)
        return OnnxTensor(array, OWN_ELEMENTS[DTYPES[array.dtype.name]])

    @staticmethod
    def of_sizes(sizes: Any, dtype: DType = INT64) -> OnnxTensor:
        """From a `Dim`, or a list or an array of them."""
        given = np.asarray(sizes, object)
        flat = [int(n) if isinstance(n, np.integer) else expanded(n) for n in given.flat]
        is_fixed = all(isinstance(n, int) for n in flat)
        array = np.array(flat, dtype.numpy if is_fixed else object).reshape(given.shape)
        return OnnxTensor(array, OWN_ELEMENTS[dtype])

    @property
    def dtype(self) -> DType:
        return self.element.dtype

    @property
    def shape(self) -> tuple[Dim, ...]:
        return tuple(self.content.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def small(self) -> NumpyArray | None:
        """Its values, if they are known and few enough to work with at once."""
        content = self.content
        return content if not isinstance(content, View) and content.size <= MAX_FOLDED else None

    @property
    def has_sizes(self) -> bool:
        return not isinstance(self.content, View) and self.content.dtype == object

    @property
    def number(self) -> bool | int | float | None:
        """Its value, if it is one known number."""
        known = self.small
        if known is None or known.size != 1 or self.has_sizes:
            return None
        number: bool | int | float = float(known.item()) if self.dtype.is_float else known.item()
        return number

    def holding(self, content: Any) -> OnnxTensor:
        """Other values of its type."""
        if isinstance(content, View):
            return OnnxTensor(content, self.element)
        array = np.asarray(content, object if self.has_sizes else None)
        if array.dtype == object:
            return OnnxTensor.of_sizes(array, self.dtype)
        return OnnxTensor(array, self.element, is_weight=self.is_weight)

    def made_by(self, op: str) -> Origin | None:
        return self.origin if self.origin and self.origin.op == op else None


@dataclass(frozen=True)
class OnnxSequence:
    """Its length is known while the graph is built."""

    members: tuple[OnnxTensor, ...]


OnnxValue: TypeAlias = OnnxTensor | OnnxSequence | None
"""None is an absent input, or an optional that is empty. One that is not is its content."""
