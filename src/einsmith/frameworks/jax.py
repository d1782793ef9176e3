"""Hands JAX every call on its arrays, as a primitive."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from einsmith.api.inspection import plain_scalar
from einsmith.api.parameters import Parameters, Values
from einsmith.api.spec import element_type
from einsmith.api.transforms import op_of, result_names, with_tensor_scalars
from einsmith.errors import ProgramError, ShapeError
from einsmith.jax.calls import OpCall
from einsmith.jax.primitives import results_of


def intercepts(values: Values) -> bool:
    """A concrete JAX number beside another library's arrays is only a number."""
    others = any(hasattr(each, "__dlpack__") and not isinstance(each, jax.Array) for each in values)
    own = (each for each in values if isinstance(each, jax.Array))
    return any(isinstance(each, jax.core.Tracer) or each.ndim or not others for each in own)


def call(recipe: str, parameters: Parameters, values: Values) -> Any:
    if any(value is not None for value in values[len(parameters.arguments) :]):
        raise ShapeError(
            "out= cannot be used with JAX's arrays, which never change: use the result"
        )
    op, named = op_of(recipe), dict(zip(parameters.arguments, values, strict=False))
    boxed = {name: named[name] for name in parameters.scalars if _is_boxed(named[name])}
    for name, value in named.items():
        if name not in parameters.scalars:
            named[name] = _array(name, value)
        elif name in boxed and (name not in parameters.sizes or isinstance(value, jax.core.Tracer)):
            named[name] = np.zeros((), value.dtype).item()
        else:
            named[name] = plain_scalar(name, boxed.pop(name, value))
    if boxed:
        layouts = tuple((name, boxed[name].dtype, ()) for name in sorted(boxed))
        op = with_tensor_scalars(op, OpCall.of(op, named).types(named), layouts)
    results = results_of(op, named | boxed)
    if unseen := result_names(op)[len(op.outputs) :]:
        raise ShapeError(
            f"JAX's arrays never change, so the update of {unseen[0]} would be lost:"
            " list it in outputs=, and use that result"
        )
    return tuple(results) if parameters.gives_tuple else results[0]


def run_eagerly(run: Callable[[Values], Any], values: Values) -> Any:
    if any(isinstance(value, jax.core.Tracer) for value in values):
        raise ProgramError("only an op can be traced by JAX: call this outside jit, grad and vmap")

    def ours(array: Any) -> jax.Array:
        return jnp.asarray(array) if isinstance(array, np.ndarray) else jnp.from_dlpack(array)

    return jax.tree.map(ours, run(values))


def _is_boxed(value: Any) -> bool:
    """Whether a scalar argument is an array, whose value may not be known or on the host."""
    return isinstance(value, jax.Array) and value.ndim == 0


def _array(name: str, value: Any) -> jax.Array:
    if getattr(value, "__jax_array__", None):  # as the weights of Flax and Keras
        value = value.__jax_array__()
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        raise ShapeError(f"{name} must be a JAX or NumPy array, not {type(value).__name__}")
    element_type(value.dtype, name)
    return value if isinstance(value, jax.Array) else jnp.asarray(value)
