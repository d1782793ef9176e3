"""What a primitive knows of an op's call before it has the arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from einsmith.api.op import Op, tuning_count
from einsmith.api.transforms import CallTypes
from einsmith.errors import ShapeError


@dataclass(frozen=True)
class OpCall:
    op: Op
    spelling: str
    """Of the scalars, which tells 1 from 1.0 and 0.0 from -0.0."""
    tunings: int
    """So that a call outside `jit` is compiled again for a new winner."""
    scalars: Mapping[str, bool | int | float] = field(compare=False)

    @staticmethod
    def of(op: Op, arguments: Mapping[str, Any]) -> OpCall:
        scalars = {name: arguments[name] for name in op._parsed.scalars}
        return OpCall(op, repr(scalars), tuning_count(), scalars)

    @property
    def tensors(self) -> list[str]:
        """The names of the primitive's operands."""
        return [name for name in self.op.inputs if name not in self.scalars]

    def types(self, arrays: Mapping[str, Any]) -> CallTypes:
        """`arrays` need only have shapes and types."""
        layouts = tuple((name, arrays[name].dtype, arrays[name].shape) for name in self.tensors)
        for name, _, shape in layouts:
            if not all(isinstance(size, int) for size in shape):
                raise ShapeError(f"{name} has the symbolic shape {shape}, and an op needs numbers")
        sizes = self.op._parsed.sizes
        kinds = (
            (n, v if n in sizes and type(v) is int else type(v)) for n, v in self.scalars.items()
        )
        return CallTypes(layouts, tuple(kinds))

    def __repr__(self) -> str:
        return f"{self.op!r} with {self.spelling}" if self.scalars else repr(self.op)
