"""Registers the device with PyTorch, and stands in where PyTorch would need C++ of ours."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch.utils import backend_registration

from einsmith.api.pytorch import PRIVATE_TYPE
from einsmith.errors import TargetError
from einsmith.runtime.locks import Lock
from einsmith.torch.private_device import memory
from einsmith.torch.private_device.kernels import register_kernels
from einsmith.torch.private_device.module import DeviceModule, module

_lock = Lock()


def register() -> DeviceModule:
    with _lock:
        _register()
    return module


@cache
def _register() -> list[Any]:
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise TargetError(f"PyTorch has room for one such device, and {taken!r} has taken it")
    set_up: Any = backend_registration._setup_privateuseone_for_python_backend
    set_up(PRIVATE_TYPE, module)
    _allocate_storages()
    variable: Any = torch.autograd.Variable
    variable._execution_engine = _Engine(variable._execution_engine)
    torch._C._accelerator_synchronizeDevice = lambda index: module.synchronize()  # type: ignore[assignment]
    return register_kernels()


def _allocate_storages() -> None:
    """PyTorch's own constructors would call the device's C++ allocator, which is a null pointer."""
    kind: Any = torch.UntypedStorage
    construct, empty = kind.__new__, kind.new

    def new(cls: type, *args: Any, **options: Any) -> Any:
        device = options.get("device")
        if device is None or torch.device(device).type != PRIVATE_TYPE:
            return construct(cls, *args, **options)
        is_size = not args or isinstance(args[0], int)
        host = None if is_size else construct(cls, *args)
        size = host.nbytes() if host is not None else sum(args)
        storage = memory.new_storage(size, module.resolved(device))
        return storage if host is None else storage.copy_(host)

    kind.__new__ = staticmethod(new)
    kind.new = lambda self: (
        kind(device=self.device) if self.device.type == PRIVATE_TYPE else empty(self)
    )


class _Engine:
    """Runs a backward pass in the caller's thread. PyTorch starts a thread for index 0 alone."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return self._engine.run_backward(*args, **kwargs)
