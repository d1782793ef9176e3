"""Runs an operator that Einsmith lacks on the CPU, on copies of its tensors."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from einsmith.api.pytorch import PRIVATE_TYPE
from einsmith.torch.eager.dispatch import pass_on
from einsmith.torch.eager.sessions import Log, sessions
from einsmith.torch.private_device.memory import from_host, to_host

log = Log()
"""Every call on the device so far."""
_warned: set[str] = set()


def logs() -> list[Log]:
    return [log, *(session.log for session in sessions.own or sessions.shared)]


def run_on_cpu(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], reason: str, default: Any
) -> Any:
    """`default` gives the device for one that is named without its index."""
    leaves = tree_leaves((args, kwargs))
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    named = [default(each) for each in leaves if _is_ours(each)]
    device = (named or [each.device for each in tensors if _is_ours(each.device)])[0]
    _require_one_device(op, tensors, device)
    ours = {id(tensor): tensor for tensor in tensors if tensor.device == device}
    copies = {key: _copy(tensor) for key, tensor in ours.items()}

    def moved(value: Any) -> Any:
        return torch.device("cpu") if _is_ours(value) else copies.get(id(value), value)

    positional, keywords = tree_map(moved, (tuple(args), dict(kwargs)))
    results = pass_on(op, op, *positional, **keywords)
    _count(op.overloadpacket.__name__, reason)
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | {**kwargs}
    originals: dict[int, torch.Tensor] = {}
    for argument in op._schema.arguments:
        # Batch norms update their running statistics, though their schemas do not say so.
        if argument.is_write or argument.name in ("running_mean", "running_var"):
            for key in ours.keys() & map(id, tree_leaves(given.get(argument.name))):
                _write_back(ours[key], copies[key])
                originals[id(copies[key])] = ours[key]

    def restored(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)] if id(value) in originals else value.to(device)

    return tree_map(restored, results)


def _is_ours(value: object) -> bool:
    return isinstance(value, torch.device) and value.type == PRIVATE_TYPE


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """In memory of PyTorch's own, which an operator may resize."""
    host = to_host(tensor)
    made = torch.empty(0, dtype=host.dtype, device="cpu")
    made.set_(host.untyped_storage().clone(), 0, host.shape, host.stride())  # type: ignore[no-untyped-call]
    return host.clone() if host.is_conj() or host.is_neg() else made


def _require_one_device(op: OpOverload, tensors: list[torch.Tensor], device: torch.device) -> None:
    """As on any GPU, a CPU tensor may be a number, or hold indices or lengths."""
    for tensor in tensors:
        is_allowed = tensor.is_cpu and not (tensor.ndim and tensor.is_floating_point())
        if tensor.device != device and not is_allowed and "like" not in op._name:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {op} has some on {device}"
                f" and some on {tensor.device}"
            )


def _write_back(tensor: torch.Tensor, host: torch.Tensor) -> None:
    if tensor.shape != host.shape:
        tensor.resize_(host.shape)
        if torch.ops.aten.is_non_overlapping_and_dense(host):
            tensor.as_strided_(host.shape, host.stride())
    from_host(tensor, host)


def _count(name: str, reason: str) -> None:
    for each in logs():
        each.left(name, reason)
    if name not in _warned:
        _warned.add(name)
        message = f"Einsmith runs {name} on the CPU, with copies of its tensors: {reason}"
        warnings.warn(message, stacklevel=1)
