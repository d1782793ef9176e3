"""Antares's bindings: `CustomOp` for PyTorch, and `make_op` for TensorFlow."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from einsmith.compat.compute import declare, tune_in_steps
from einsmith.compat.declarations import brief
from einsmith.errors import ProgramError, ShapeError

if TYPE_CHECKING:
    from einsmith.compat.custom_op import CustomOp

__all__ = ["CustomOp", "make_op"]


def __getattr__(name: str) -> Any:
    """`CustomOp` is a PyTorch module, and TensorFlow's users need no PyTorch."""
    if name != "CustomOp":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from einsmith.compat.custom_op import CustomOp

    return CustomOp


def make_op(ir: str, feed_dict: Mapping[str, Any], extra_outputs: Iterable[str] = ()) -> FedOp:
    """A program in Antares's language on TensorFlow's tensors. `emit()` gives its results."""
    if not isinstance(feed_dict, Mapping):
        raise ProgramError(f"feed_dict must map names to tensors, not {brief(feed_dict)}")
    return FedOp(ir, feed_dict, extra_outputs)


class FedOp:
    def __init__(self, ir: str, tensors: Mapping[str, Any], extra_outputs: Iterable[str]) -> None:
        declared = {name: _declared(name, tensor) for name, tensor in tensors.items()}
        compute = declare(ir, declared, extra_outputs)
        self._op, self._specs, self._tensors = compute.op(), compute.inputs, dict(tensors)

    def tune(self, step: int = 100, use_cache: bool = False, timeout: float = -1) -> Self:
        """As `CustomOp.tune`."""
        samples = {name: np.zeros(each.shape, each.dtype) for name, each in self._specs.items()}
        tune_in_steps(self._op, samples, step, use_cache, timeout)
        return self

    def emit(self) -> Any:
        """One tensor, or a tuple of them in the order of their names."""
        results = self._op({name: self._tensors[name] for name in self._specs})
        return results[0] if len(results) == 1 else results


def _declared(name: str, tensor: Any) -> dict[str, object]:
    if not hasattr(getattr(tensor, "shape", None), "is_fully_defined"):
        raise ProgramError(f"{name} must be a TensorFlow tensor, not {brief(tensor)}")
    if not tensor.shape.is_fully_defined():
        raise ShapeError(f"{name} has the shape {tensor.shape}, and make_op needs every size")
    return {"dtype": tensor.dtype.name, "shape": list(tensor.shape)}
