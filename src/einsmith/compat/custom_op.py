"""Antares's `CustomOp`, for PyTorch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Self

from einsmith.compat.compute import declare, tune_in_steps
from einsmith.compat.declarations import brief
from einsmith.errors import ProgramError, ShapeError, TargetError
from einsmith.runtime.layout import known

try:
    import torch
except ImportError:
    raise TargetError("CustomOp needs PyTorch: pip install 'einsmith[torch]'") from None

from einsmith.api.pytorch import torch_type

Output = tuple[str, torch.dtype, list[int]]


class CustomOp(torch.nn.Module):
    """A program in Antares's language, called with tensors in the order of `input_orders`.

    Each of its values is a tensor, or another op's `output(i)`. With a `device`, arguments are
    moved there; without one, the op runs where they live.
    """

    def __init__(
        self,
        ir: str,
        input_orders: Mapping[str, torch.Tensor | Output],
        extra_outputs: Iterable[str] = (),
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(input_orders, Mapping):
            raise ProgramError(f"input_orders must map names to tensors, not {brief(input_orders)}")
        given = {name: _declared(name, value) for name, value in input_orders.items()}
        compute = declare(ir, given, extra_outputs)
        self._op, self._specs = compute.op(), compute.inputs
        self._order = list(input_orders)
        self._places = [self._order.index(name) for name in compute.inputs]
        self._device = None if device is None else torch.device(device)
        tensors = (each for each in input_orders.values() if isinstance(each, torch.Tensor))
        self._home = self._device or next((each.device for each in tensors), torch.device("cpu"))
        self._outputs = [
            (tensor.name, torch_type(tensor.dtype), list(known(tensor.shape)))
            for tensor in compute.program.outputs
        ]
        self.output_names = list(compute.outputs)

    def output(self, index: int = 0) -> Output:
        """The name, type and shape of a result."""
        return self._outputs[index]

    def tune(self, step: int = 100, use_cache: bool = False, timeout: float = -1) -> Self:
        """Tries `step` candidates, for at most `timeout` seconds if that is positive.

        With `use_cache`, an earlier tuning of these sizes is enough.
        """
        tune_in_steps(self._op, self._samples(), step, use_cache, timeout)
        return self

    def emit(self) -> Self:
        """Builds the kernels now, rather than at the first call."""
        _ = self._op._variant(self._samples()).artifact
        return self

    def forward(self, *inputs: torch.Tensor) -> Any:
        if len(inputs) != len(self._order):
            wanted = ", ".join(self._order)
            raise ShapeError(f"{len(inputs)} arguments were given; the op takes ({wanted})")
        arguments = [inputs[place] for place in self._places]
        if self._device is not None:
            arguments = [
                each.to(self._device) if torch.is_tensor(each) else each for each in arguments
            ]
        results = self._op(*arguments)
        return results[0] if len(results) == 1 else results

    def extra_repr(self) -> str:
        return " ".join(self._op.text.split())

    def _samples(self) -> dict[str, torch.Tensor]:
        return {
            name: torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype), device=self._home)
            for name, spec in self._specs.items()
        }


def _declared(name: str, value: Any) -> dict[str, object]:
    if isinstance(value, tuple) and len(value) == 3:
        _, dtype, shape = value
    elif hasattr(value, "dtype") and hasattr(value, "shape"):
        dtype, shape = value.dtype, value.shape
    else:
        raise ProgramError(f"{name} must be a tensor or an op's output(i), not {brief(value)}")
    return {"dtype": str(dtype).removeprefix("torch."), "shape": shape}
