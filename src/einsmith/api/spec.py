"""Stand-ins for arrays, and the element types of the libraries that we meet."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from einsmith.errors import ShapeError
from einsmith.ir.dtypes import DTYPES, DType


@dataclass(frozen=True, init=False)
class Spec:
    """An array's type and layout, for methods that need no data. Strides count elements."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None

    def __init__(
        self, dtype: Any, shape: Iterable[int] | int, strides: Iterable[int] | None = None
    ) -> None:
        sizes = _integers(shape, "shape")
        steps = None if strides is None else _integers(strides, "strides")
        if any(size < 0 for size in sizes):
            raise ShapeError(f"a Spec's shape cannot hold a negative size: {sizes}")
        if steps is not None and len(steps) != len(sizes):
            raise ShapeError(f"a Spec of shape {sizes} needs {len(sizes)} stride(s), not {steps}")
        vars(self).update(dtype=element_type(dtype, "a Spec").label, shape=sizes, strides=steps)


def element_type(dtype: Any, owner: str) -> DType:
    """Takes a name, or a type of NumPy's or PyTorch's."""
    label = str(dtype).removeprefix("torch.")
    if label not in DTYPES and dtype is not None:
        with suppress(TypeError, ValueError, SyntaxError):
            label = np.dtype(dtype).name
    if label in DTYPES:
        return DTYPES[label]
    if "complex" in label:
        raise ShapeError(
            f"{owner} has the type {label}, and complex types are not supported:"
            " pass the real and imaginary parts as separate tensors"
        )
    raise ShapeError(f"{owner} has the type {label}, which is not one of {', '.join(DTYPES)}")


def _integers(values: Any, what: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values if np.iterable(values) else [values]))
    except TypeError:
        raise ShapeError(f"a Spec's {what} must be integers, not {values!r}") from None
