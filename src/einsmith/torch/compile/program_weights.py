"""A program's weights and state, as they were when `es.model` read it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from einsmith.api.pytorch import PYTORCH, is_wrapped
from einsmith.backends.host_memory import aligned_empty
from einsmith.graph.folding import Elements
from einsmith.graph.values import leaves
from einsmith.language.source import fresh_name


def weight_of(program: ExportedProgram, spec: InputSpec) -> Any:
    return program.state_dict.get(spec.target or "", program.constants.get(spec.target or ""))


class ProgramWeights:
    """Each is copied once, and is found again in any later trace of the same module."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, tuple[torch.Tensor, Elements]] = {}
        self._names: dict[Hashable, str] = {}
        self._named: dict[Hashable, Elements] = {}
        self._taken: set[str] = set()

    def name(self, program: ExportedProgram, spec: InputSpec) -> str:
        """A tensor that is neither a parameter nor a buffer is numbered anew in each trace."""
        key, wanted = _identity(weight_of(program, spec)), spec.target or ""
        if spec.kind is not InputKind.CONSTANT_TENSOR:
            self._taken.add(wanted)
            self._names.setdefault(key, wanted)
            return wanted
        if key not in self._names:
            self._names[key] = fresh_name(wanted, self._taken)
        return self._names[key]

    def values(self, program: ExportedProgram, spec: InputSpec) -> Elements:
        """They stay the first ones, even if the module has since been given another tensor."""
        tensor = weight_of(program, spec)
        if (key := (self.name(program, spec), tensor.dtype, tensor.shape)) not in self._named:
            self._named[key] = self.copy(tensor)
        return self._named[key]

    def copy(self, tensor: torch.Tensor) -> Elements:
        """Tied weights share one. The tensor is kept, so that no other takes its address."""
        if (key := _identity(tensor)) not in self._copies:
            values = PYTORCH.to_numpy(tensor)
            copy = aligned_empty(values.nbytes).view(values.dtype).reshape(values.shape)
            copy[...] = values
            self._copies[key] = tensor, copy
        return self._copies[key][1]


def _identity(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class _WriteLog(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.before: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # in a branch's body, where nothing really runs
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "").partition(".")[0]
        is_special = name.startswith("__i") or name == "__setitem__"
        writes = is_special if name.startswith("__") else name.endswith("_")
        targets = [args[:1] if writes or kwargs.get("inplace") else (), kwargs.get("out")]
        for target in leaves(targets):
            is_real = type(target) in (torch.Tensor, torch.nn.Parameter) and not is_wrapped(target)
            if is_real and id(target) not in self.before:
                with _disable_current_modes(), torch._C.DisableTorchFunction():
                    self.before[id(target)] = target, target.detach().clone()
        return function(*args, **kwargs)


@contextmanager
def undoing_writes() -> Iterator[None]:
    """`torch.export` really runs a write to a tensor that is no buffer, as to a cache's length."""
    log = _WriteLog()
    try:
        with log:
            yield
    finally:
        for tensor, values in reversed(log.before.values()):
            if not tensor.is_meta and not torch.equal(tensor, values):
                tensor.data.copy_(values)
