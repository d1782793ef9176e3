"""An op's call as a call of `jax.ffi`: XLA hands its own buffers to the launcher in C."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from einsmith.api.exported import package_of
from einsmith.api.spec import Spec
from einsmith.api.transforms import result_names, result_types, shared_op
from einsmith.api.variant import Variant
from einsmith.errors import ShapeError
from einsmith.export.xla_handler import XlaHandler, attribute_name
from einsmith.ir.expr import Tensor
from einsmith.jax.calls import OpCall
from einsmith.runtime.layout import known
from einsmith.runtime.locks import Lock

_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
"""XLA's name for each target whose kernels it can launch."""
PLATFORMS = tuple(_PLATFORMS)
_ATTRIBUTES = {bool: np.bool_, int: np.int64, float: np.float64}

_handlers: dict[str, XlaHandler] = {}
_lock = Lock()


def held_as(tensor: Tensor) -> np.dtype[Any]:
    """Unless 64 bits are enabled, JAX has int32 for an int64, as from its own `argmax`."""
    dtype: np.dtype[Any] = np.dtype(jax.dtypes.canonicalize_dtype(tensor.dtype.numpy))
    if tensor.dtype.is_float and dtype != tensor.dtype.numpy:
        raise ShapeError(
            f"{tensor.name} is {tensor.dtype}, which JAX has turned off:"
            " cast it in the program, or call jax.config.update('jax_enable_x64', True)"
        )
    return dtype


def launch(platform: str, *arrays: jax.Array, call: OpCall) -> Sequence[jax.Array]:
    op, named = call.op, dict(zip(call.tensors, arrays, strict=True))
    results = result_types(op, call.types(named))
    if op._options.target not in (None, platform) and not _is_for(platform, op._options.target):
        return _on_the_host(call, arrays, list(results.values()))
    options = replace(op._options, target=op._options.target or platform)
    own = shared_op(op.text, op._parsed.listed, op.outputs, options)
    specs = {name: Spec(array.dtype, array.shape) for name, array in named.items()}
    handler = _handler(platform, own._exported_variant(specs | dict(call.scalars)), call)
    workspace = handler.workspace_bytes([array.shape for array in arrays])
    layouts = [*map(_layout, results.values()), jax.ShapeDtypeStruct((workspace,), np.uint8)]
    updated = {call.tensors.index(name): list(results).index(name) for name in op._parsed.updated}
    values = (value for name, value in call.scalars.items() if name not in op._parsed.sizes)
    attributes = {attribute_name(at): _ATTRIBUTES[type(v)](v) for at, v in enumerate(values)}
    function = jax.ffi.ffi_call(handler.name, layouts, input_output_aliases=updated)
    *given, _ = function(*arrays, **attributes)
    pairs = zip(given, results.values(), strict=True)
    return [array[..., 0] if array.ndim > len(each.shape) else array for array, each in pairs]


def _is_for(platform: str, target: str | None) -> bool:
    return target != "cuda:interpreter" and str(target).partition(":")[0] == platform


def _layout(tensor: Tensor) -> jax.ShapeDtypeStruct:
    """An integer that is too wide for JAX is two words, the low one first."""
    dtype, shape = held_as(tensor), known(tensor.shape)
    return jax.ShapeDtypeStruct((*shape, 2) if dtype != tensor.dtype.numpy else shape, dtype)


def _handler(platform: str, variant: Variant, call: OpCall) -> XlaHandler:
    with _lock:
        if variant.key not in _handlers:
            package = package_of("op", variant, call.op._parameters)
            device, results = variant.context.device, result_names(call.op)
            handler = XlaHandler(package, device, results, jax.ffi.include_dir(), jax.__version__)
            if package.is_gpu and package.can_fail:
                handler.report_to(call.op._error_flags, variant.executable)
            if all(other.name != handler.name for other in _handlers.values()):
                capsule = jax.ffi.pycapsule(handler.function)
                jax.ffi.register_ffi_target(handler.name, capsule, _PLATFORMS[platform])
            _handlers[variant.key] = handler
        return _handlers[variant.key]


def _on_the_host(
    call: OpCall, arrays: Sequence[jax.Array], results: Sequence[Tensor]
) -> Sequence[jax.Array]:
    """For an op whose `target` is another device: its arrays go there and back, as NumPy's do."""
    op = call.op
    layouts = [jax.ShapeDtypeStruct(known(each.shape), held_as(each)) for each in results]

    def run(*values: Any) -> list[Any]:
        named = {name: np.array(value) for name, value in zip(call.tensors, values, strict=True)}
        named |= zip(op.outputs, op(named | dict(call.scalars)), strict=True)
        return [named[t.name].astype(s.dtype) for t, s in zip(results, layouts, strict=True)]

    given: Sequence[jax.Array] = jax.pure_callback(run, layouts, *map(jnp.asarray, arrays))
    return given
