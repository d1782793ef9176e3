"""Routes ATen's operators to Einsmith, by standing in for their CPU and CUDA kernels."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from einsmith.torch.eager.operators import Call, served
from einsmith.torch.eager.routine import thread
from einsmith.torch.eager.sessions import sessions
from einsmith.torch.lowerings.table import overload, table
from einsmith.torch.symbolic.array import Declined

_BOOKKEEPING = frozenset(
    {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "resize_", "set_"}
    | {"_local_scalar_dense", "_unsafe_view", "is_set_to", "record_stream", "_efficientzerotensor"}
    | {"_fused_sdp_choice", "_assert_async", "_assert_tensor_metadata", "lift_fresh_copy"}
    | {"unsafe_split", "unsafe_split_with_sizes"}
)
"""They compute nothing, and so are neither served nor counted."""
_EXACT_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_KEPT_CLOSINGS = 15


class Door:
    """Closed, it leaves no trace in the dispatcher."""

    def __init__(self) -> None:
        self._library: Any = None
        self._retired: list[Any] = []

    def open(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key in _device_keys():
                for op in intercepted(key):
                    kernel = _kernel(op, key, torch.library.get_kernel(op, key))
                    self._library.impl(op, kernel, key, allow_override=True)

    def close(self) -> None:
        # Another thread may be inside one of the stand-ins, which must outlive its call.
        ours = [
            torch.library.get_kernel(op, key) for key in _device_keys() for op in intercepted(key)
        ]
        self._retired = [*self._retired[-_KEPT_CLOSINGS:], ours]
        self._library._destroy()
        self._library = None


def _device_keys() -> tuple[str, ...]:
    return ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",)  # type: ignore[no-untyped-call]


@cache
def intercepted(key: str) -> tuple[OpOverload, ...]:
    """The operators of the table, and to count them, all others that have a kernel of their own."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

    def computes(op: OpOverload) -> bool:
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        # Autograd sees a composite's parts only while it has no kernel of its own.
        is_composite = has_kernel(op.name(), "CompositeImplicitAutograd")
        is_composite = is_composite and not has_kernel(op.name(), key)
        return not (is_view or is_composite or op.overloadpacket.__name__ in _BOOKKEEPING)

    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}
    has_any = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    ours = (op for op in table() if op.name() in names and has_any(op.name(), key))
    theirs = (overload(name) for name in sorted(names) if has_kernel(name, key))
    return tuple(filter(computes, dict.fromkeys((*ours, *theirs))))


@cache
def _served(op: OpOverload) -> Call | None:
    return served(table()[op]) if op in table() else None


def _kernel(op: OpOverload, key: str, original: Any) -> Callable[..., Any]:
    name, ours = op.overloadpacket.__name__, _served(op)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if thread.is_inside or not (active := sessions.own or sessions.shared):
            return _call_aten(op, key, original, args, kwargs)
        if ours is None:
            reason = "it has no lowering"
        elif name in active[-1].excluded:
            reason = "only= or skip= leaves it out"
        else:
            try:
                result = ours(args, kwargs)
            except Declined as declined:
                reason = str(declined)
            else:
                for session in active:
                    session.log._served[name] += 1
                return result
        for session in active:
            session.log._fallbacks[name] += 1
            session.log.reasons[name] = reason
        return _call_aten(op, key, original, args, kwargs)

    return kernel


def _call_aten(
    op: OpOverload, key: str, original: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    places, keys = _prepared_call(op, key)
    before, thread.is_inside = thread.is_inside, True
    try:
        for place in places:
            if place < len(args) and type(args[place]) in _EXACT_TYPES:
                args = [*args[:place], _as_tensor(args[place], args), *args[place + 1 :]]
        return original.call_boxed(keys, *args, **kwargs)
    finally:
        thread.is_inside = before


@cache
def _prepared_call(op: OpOverload, key: str) -> tuple[list[int], Any]:
    """Where the operator takes tensors, and the keys that its kernel is called with."""
    places = [at for at, each in enumerate(op._schema.arguments) if str(each.type) == "Tensor"]
    return places, torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))


def _as_tensor(number: Any, args: Sequence[Any]) -> torch.Tensor:
    """Python sees the 2 of `x + 2` as a number, and cannot wrap it again as ATen had.

    This tensor of rank 0 gives a result of the same type.
    """
    is_huge = type(number) is int and number >= 2**63
    dtype = torch.uint64 if is_huge else _EXACT_TYPES[type(number)]
    exact = torch.tensor(number, dtype=dtype, device="cpu")
    other = next(filter(torch.is_tensor, args), number)
    common = torch.result_type(other, number)
    return exact if getattr(other, "ndim", 0) and common == other.dtype else exact.to(common)
