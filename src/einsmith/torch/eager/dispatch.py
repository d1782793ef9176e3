"""Routes ATen's operators to Einsmith, through stand-ins in PyTorch's dispatcher.

Most stand in at the last key before the devices' own, and pass a call on by redispatching it. That
releases the GIL, without which an operator that calls others from ATen's threads would hang.
Pointwise operators do no such thing, and constructors use that key themselves: the stand-ins of
both replace the CPU and CUDA kernels, which costs a call less.
"""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from einsmith.ops.array import Declined
from einsmith.torch.aten.table import overload, table
from einsmith.torch.eager.sessions import sessions
from einsmith.torch.eager_ops.errors import KernelError
from einsmith.torch.eager_ops.operators import Call, served
from einsmith.torch.nesting import inside, thread

_BOOKKEEPING = frozenset(
    {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "resize_", "set_"}
    | {"_local_scalar_dense", "_unsafe_view", "is_set_to", "record_stream", "_efficientzerotensor"}
    | {"_fused_sdp_choice", "_assert_async", "_assert_tensor_metadata", "lift_fresh_copy"}
    | {"unsafe_split", "unsafe_split_with_sizes"}
)
"""They compute nothing, and so are neither served nor counted."""
_EXACT_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_KEPT_CLOSINGS = 16
_LAST_KEY = "BackendSelect"

_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


class AtenOverrides:
    """Registers the kernels with PyTorch's dispatcher, and removes them all again."""

    def __init__(self) -> None:
        self._library: Any = None
        self._retired: deque[list[Any]] = deque(maxlen=_KEPT_CLOSINGS)

    def open(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        register = partial(self._library.impl, allow_override=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for op, key in _places():
                if key == _LAST_KEY:
                    register(op, _before_devices(op), key, with_keyset=True)
                else:
                    register(op, _on_device(op, key), key)

    def close(self) -> None:
        # Another thread may be inside one of the stand-ins, which must outlive its call.
        self._retired.append([torch.library.get_kernel(op, key) for op, key in _places()])
        self._library._destroy()
        self._library = None
        # Tracing remembers which keys have a kernel, and would call one that is gone.
        for op, _ in _places():
            op._dispatch_cache.clear()


@cache
def _places() -> tuple[tuple[OpOverload, str], ...]:
    """The operators of the table, and to count them, all others that have a kernel of their own."""
    has_cuda = torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    ours = {op._name for op in table()}

    def keys(name: str) -> Iterator[str]:
        devices = ["CPU", "CUDA"] if has_cuda else ["CPU"]
        # Autograd sees a composite's parts only while it has no kernel of its own.
        if name not in ours or _has_kernel(name, "CompositeImplicitAutograd"):
            devices = [key for key in devices if _has_kernel(name, key)]
        if not devices or (op := overload(name)).is_view or torch.Tag.inplace_view in op.tags:
            return
        if op.overloadpacket.__name__ in _BOOKKEEPING:
            return
        if torch.Tag.pointwise in op.tags or _has_kernel(name, _LAST_KEY):
            exists = torch._C._dispatch_has_computed_kernel_for_dispatch_key
            yield from (key for key in devices if exists(name, key))
        else:
            yield _LAST_KEY

    return tuple((overload(name), key) for name in sorted(names) for key in keys(name))


@cache
def served_call(op: OpOverload) -> Call | None:
    return served(table()[op]) if op in table() else None


def _on_device(op: OpOverload, key: str) -> Callable[..., Any]:
    keys = DispatchKeySet(getattr(DispatchKey, key))
    return _stand_in(op, partial(torch.library.get_kernel(op, key).call_boxed, keys))


@cache
def _before_devices(op: OpOverload) -> Callable[..., Any]:
    """This key sees sparse, meta and other tensors too, which pass on uncounted."""
    routes: dict[int, Callable[..., Any]] = {}

    def kernel(keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        if (route := routes.get(keys.raw_repr())) is None:
            rest = keys.remove(DispatchKey.BackendSelect)
            original = partial(op.redispatch, rest)
            if rest.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA):
                route = _stand_in(op, original)
            elif rest.highestPriorityTypeId() == DispatchKey.PrivateUse1:
                route = partial(_with_tensors, op, original)  # our device counts its own calls
            else:
                route = partial(pass_on, op, original)
            routes[keys.raw_repr()] = route
        return route(*args, **kwargs)

    return untraced(kernel)


def _stand_in(op: OpOverload, original: Callable[..., Any]) -> Callable[..., Any]:
    name, ours = op.overloadpacket.__name__, served_call(op)
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if thread.is_inside or not (active := sessions.own or sessions.shared):
            return pass_on(op, original, *args, **kwargs)
        if ours is None:
            reason = "it has no lowering"
        elif name in active[-1].excluded:
            reason = "only= or skip= leaves it out"
        elif is_random and _may_be_replayed():
            reason = "a checkpoint may draw these numbers again, when ATen has the call"
        else:
            try:
                result = ours(args, kwargs)
            except Declined as declined:
                reason = str(declined)
            except KernelError as fault:
                if fault.is_late:
                    raise
                if op._schema.is_mutable:
                    _try_on_copies(op, original, args, kwargs)
                    raise
                reason = str(fault)
            else:
                for session in active:
                    session.log.ran(name)
                return result
        for session in active:
            session.log.left(name, reason)
        return pass_on(op, original, *args, **kwargs)

    return untraced(kernel)


def _may_be_replayed() -> bool:
    """Checkpoints run under saved-tensor hooks or in a custom function, and again in backward."""
    if torch._C._current_graph_task_id() != -1:
        return True
    is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return is_in_function or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _try_on_copies(
    op: OpOverload, original: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Lets ATen raise its own error, without applying an update for the second time."""
    arguments = op._schema.arguments
    written = {each.name for each in arguments if each.is_write}

    def spared(name: str, value: Any) -> Any:
        return value.clone() if name in written and torch.is_tensor(value) else value

    with inside():
        positional = [spared(each.name, x) for each, x in zip(arguments, args, strict=False)]
        pass_on(op, original, *positional, **{name: spared(name, x) for name, x in kwargs.items()})


def untraced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """TorchDynamo would otherwise compile the stand-in of an operator that runs between graphs."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


def pass_on(op: OpOverload, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The operators that ATen's kernel calls are ATen's too."""
    before, thread.is_inside = thread.is_inside, True
    try:
        return _with_tensors(op, original, *args, **kwargs)
    finally:
        thread.is_inside = before


def _with_tensors(op: OpOverload, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for place in _tensor_places(op):
        if place < len(args) and type(args[place]) in _EXACT_TYPES:
            args = (*args[:place], _as_tensor(args[place], args), *args[place + 1 :])
    return call(*args, **kwargs)


@cache
def _tensor_places(op: OpOverload) -> list[int]:
    return [at for at, each in enumerate(op._schema.arguments) if "Tensor" in str(each.type)]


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
