"""The device's kernels in PyTorch's dispatcher: the table's operators, and what holds them up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from einsmith.api.pytorch import PRIVATE_TYPE
from einsmith.ops.array import Declined
from einsmith.torch.aten.table import overload, table
from einsmith.torch.eager.dispatch import served_call, untraced
from einsmith.torch.nesting import thread
from einsmith.torch.private_device import cells, memory
from einsmith.torch.private_device.fallback import logs, run_on_cpu
from einsmith.torch.private_device.module import module

aten = torch.ops.aten
_KEY = "PrivateUse1"
_METADATA = (
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
    "is_set_to",
)
"""ATen's CPU kernels of these read no element."""


def register_kernels() -> list[Any]:
    """Gives the libraries, which hold the kernels for as long as they live."""
    library: Any = torch.library.Library
    operators, others = library("aten", "IMPL"), library("_", "IMPL")
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key
    kernels = {
        op: _table_kernel(op)
        for op in table()
        if not is_composite(op._name, "CompositeImplicitAutograd")
    }
    kernels |= {overload(name): memory.cpu_kernel(overload(name)) for name in _METADATA}
    kernels |= {
        aten.empty.memory_format: _empty,
        aten.empty_strided.default: _empty_strided,
        aten.resize_.default: memory.resize_,
        aten.set_.default: lambda x: x.set_(x.new_empty(0)),
        aten.copy_.default: _copy_,
        aten._copy_from.default: lambda source, target, non_blocking=False: _copy_(target, source),
        aten._to_copy.default: _to_copy,
        aten._local_scalar_dense.default: lambda x: memory.to_host(x).item(),
        aten._efficientzerotensor.default: lambda size, **options: torch.zeros(size, **options),
    }
    for op, kernel in kernels.items():
        operators.impl(op, untraced(kernel) if hasattr(kernel, "__code__") else kernel, _KEY)
    for op, kernel in cells.KERNELS.items():
        operators.impl(op, kernel, f"Autograd{_KEY}")
        operators.impl(op, kernel, _KEY)
    # No copy from the host is asynchronous, so pinning gains nothing.
    operators.impl(aten._pin_memory.default, lambda x, device=None: x.clone(), "CPU")
    others.fallback(untraced(_fallback), _KEY)
    others.fallback(torch.library.fallthrough_kernel, f"Autocast{_KEY}")
    return [operators, others]


def _fallback(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return run_on_cpu(op, args, kwargs, "it has no lowering", module.resolved)


def _serve(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Raises `Declined`."""
    call = served_call(op)
    assert call is not None
    if kwargs.get("device") is not None:
        kwargs["device"] = module.resolved(kwargs["device"])
    result = call(args, kwargs)
    for log in () if thread.is_inside else logs():
        log.ran(op.overloadpacket.__name__)
    return result


def _table_kernel(op: OpOverload) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            return _serve(op, args, kwargs)
        except Declined as declined:
            reason = str(declined)
        return run_on_cpu(op, args, kwargs, reason, module.resolved)

    return kernel


def _empty(size: Sequence[int], *, memory_format: Any = None, **options: Any) -> torch.Tensor:
    strides = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return _empty_strided(size, strides, **options)


def _empty_strided(
    size: Sequence[int],
    strides: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device,
    pin_memory: bool | None = None,
    layout: Any = None,
) -> torch.Tensor:
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    dtype = dtype or torch.get_default_dtype()
    return memory.empty_strided(size, strides, dtype, module.resolved(device))


def _copy_(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    if source.device == target.device:
        try:
            return _serve(aten.copy_.default, (target, source), {})  # type: ignore[no-any-return]
        except Declined as declined:
            reason = str(declined)
        return run_on_cpu(aten.copy_.default, (target, source), {}, reason, module.resolved)  # type: ignore[no-any-return]
    if target.is_meta:
        return target
    host = memory.to_host(source) if source.device.type == PRIVATE_TYPE else source
    if target.device.type == PRIVATE_TYPE:
        memory.from_host(target, host)
        return target
    return target.copy_(host)


def _to_copy(x: torch.Tensor, **options: Any) -> Any:
    device = module.resolved(options.get("device") or x.device)
    if device == x.device:
        return _table_kernel(aten._to_copy.default)(x, **options)
    # A result on the host would be pinned for a copy that does not block.
    options |= {"device": device, "non_blocking": False}
    return aten._to_copy.default._op_dk(
        torch._C.DispatchKey.CompositeExplicitAutograd, x, **options
    )
