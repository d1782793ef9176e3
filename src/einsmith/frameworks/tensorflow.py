"""Hands TensorFlow every call on its tensors. The kernels get their memory through NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from einsmith.api.inspection import plain_scalar
from einsmith.api.op import Op
from einsmith.api.parameters import Parameters, Values
from einsmith.api.spec import element_type
from einsmith.api.transforms import CallTypes, gradient_op, op_of, result_names, result_types
from einsmith.errors import ProgramError, ShapeError
from einsmith.ir.expr import Size, Sym, Tensor
from einsmith.language.bind import bind

_UNKNOWN_HINT = 64
"""Stands in for a size that a graph leaves open."""


def intercepts(values: Values) -> bool:
    return any(map(tf.is_tensor, values))


def call(recipe: str, parameters: Parameters, values: Values) -> Any:
    if any(value is not None for value in values[len(parameters.arguments) :]):
        raise ShapeError("out= cannot be used with TensorFlow's tensors: use the result")
    op, given = op_of(recipe), dict(zip(parameters.arguments, values, strict=False))
    for name in result_names(op)[len(op.outputs) :]:
        if not isinstance(given[name], tf.Variable):
            raise ShapeError(
                f"a tensor never changes, so the update of {name} would be lost:"
                " pass a tf.Variable, or list it in outputs= and use that result"
            )
    results = _results(op, {name: _argument(op, name, value) for name, value in given.items()})
    for name in parameters.updated:
        if isinstance(given[name], tf.Variable):
            given[name].assign(results[name])
    chosen = tuple(results[name] for name in op.outputs)
    return chosen if parameters.gives_tuple else chosen[0]


def run_eagerly(run: Callable[[Values], Any], values: Values) -> Any:
    if not tf.executing_eagerly():
        raise ProgramError("only an op can be traced by TensorFlow: call this outside tf.function")
    arrays = tuple(value.numpy() if tf.is_tensor(value) else value for value in values)
    return tf.nest.map_structure(tf.convert_to_tensor, run(arrays))


def _argument(op: Op, name: str, value: Any) -> Any:
    if name not in op._parsed.scalars:
        return _tensor(name, value)
    if not tf.is_tensor(value):
        return plain_scalar(name, value)
    value = tf.convert_to_tensor(value)
    if (number := tf.get_static_value(value)) is not None:
        return plain_scalar(name, number)
    if name in op._parsed.sizes:
        raise ShapeError(f"{name} sets an extent, so it must be known when the graph is traced")
    return value


def _tensor(name: str, value: Any) -> Any:
    kinds = tf.Tensor, tf.Variable, tf.IndexedSlices, np.ndarray, np.generic
    if not isinstance(value, kinds) and not hasattr(value, "__tf_tensor__"):  # as Keras's weights
        raise ShapeError(f"{name} must be a dense tensor, not {type(value).__name__}")
    tensor = tf.convert_to_tensor(value)
    element_type(tensor.dtype.name, name)
    if tensor.shape.rank is None:
        raise ShapeError(f"the rank of {name} is unknown: give it one with tf.ensure_shape")
    return tensor


def _results(op: Op, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With a gradient, which is another op and so has one too."""
    names = [name for name in op.inputs if name not in op._parsed.scalars]
    floats = [name for name in names if arguments[name].dtype.is_floating]

    def differentiable(*tensors: Any) -> Any:
        named = {**arguments, **dict(zip(names, tensors, strict=True))}
        results = _launched(partial(_forward, op), named, lambda: _layouts(op, named))

        def backward(*given: Any) -> list[Any]:
            pairs = zip(result_names(op), results, given, strict=True)
            seeds = {n: _tensor(n, s) for n, r, s in pairs if r.dtype.is_floating and s is not None}
            return [*map(_gradients(op, named, floats, seeds).get, names)]

        return results, backward

    results = tf.custom_gradient(differentiable)(*(arguments[name] for name in names))
    return dict(zip(result_names(op), results, strict=True))


def _gradients(
    op: Op, named: Mapping[str, Any], wanted: Sequence[str], seeds: Mapping[str, Any]
) -> dict[str, Any]:
    if all(value.shape.is_fully_defined() for value in filter(tf.is_tensor, named.values())):
        return _backward(_results, op, named, wanted, seeds)

    # The backward program depends on the sizes, which are known only when the graph runs.
    def late(arrays: Mapping[Any, Any]) -> list[Any]:
        given = {name: arrays[name,] for name in seeds}
        found = _backward(_named_results, op, arrays, wanted, given)
        return [found[name] if name in found else np.zeros_like(arrays[name]) for name in wanted]

    values: dict[Any, Any] = {**named, **{(name,): seed for name, seed in seeds.items()}}
    layouts = [tf.TensorSpec(named[name].shape, named[name].dtype) for name in wanted]
    return dict(zip(wanted, _launched(late, values, lambda: layouts), strict=True))


def _backward(
    run: Callable[[Op, Mapping[str, Any]], dict[str, Any]],
    op: Op,
    named: Mapping[str, Any],
    wanted: Sequence[str],
    seeds: Mapping[str, Any],
) -> dict[str, Any]:
    derived = gradient_op(op, _types(op, named), wanted, seeds)
    if derived is None:
        return {}
    values = {**named, **{name: seeds[of] for of, name in derived.seeds.items()}}
    found = run(derived.op, {name: values[name] for name in derived.op.inputs})
    return dict(zip(derived.gives, found.values(), strict=True))


def _named_results(op: Op, arrays: Mapping[str, Any]) -> dict[str, Any]:
    named = {n: np.array(v) if n in op._parsed.updated else v for n, v in arrays.items()}
    named |= zip(op.outputs, op(named), strict=True)
    return {name: named[name] for name in result_names(op)}


def _forward(op: Op, arrays: Mapping[str, Any]) -> list[Any]:
    return list(_named_results(op, arrays).values())


def _launched(
    function: Callable[[Mapping[Any, Any]], list[Any]],
    values: Mapping[Any, Any],
    layouts: Callable[[], list[Any]],
) -> list[Any]:
    """`function` on NumPy's arrays: at once, or as a node of the graph that gives `layouts`."""
    tensors = {name: value for name, value in values.items() if tf.is_tensor(value)}
    numbers = {name: value for name, value in values.items() if name not in tensors}

    def run(*arrays: Any) -> list[Any]:
        return function(numbers | dict(zip(tensors, map(np.asarray, arrays), strict=True)))

    if tf.executing_eagerly():
        return [*map(tf.convert_to_tensor, run(*tensors.values()))]
    specs = layouts()
    given = tf.numpy_function(run, [*tensors.values()], [s.dtype for s in specs], stateful=False)
    pairs = zip(tf.nest.flatten(given), specs, strict=True)
    return [tf.ensure_shape(tensor, spec.shape) for tensor, spec in pairs]


def _types(op: Op, named: Mapping[str, Any]) -> CallTypes:
    parsed, kinds = op._parsed, {}
    for name in parsed.scalars:
        value = named[name]
        value = np.zeros((), value.dtype.as_numpy_dtype) if tf.is_tensor(value) else value
        value = plain_scalar(name, value)
        kinds[name] = value if name in parsed.sizes and isinstance(value, int) else type(value)
    arrays = ((name, named[name]) for name in op.inputs if name not in kinds)
    return CallTypes(tuple((n, a.dtype.name, tuple(a.shape)) for n, a in arrays), (*kinds.items(),))


def _layouts(op: Op, named: Mapping[str, Any]) -> list[Any]:
    """The results' types, and the sizes that do not depend on those that the graph leaves open."""
    types = _types(op, named)
    sizes: list[Any] = [size for _, _, shape in types.layouts for size in shape]
    if None not in sizes:
        return [*map(_spec, result_types(op, types).values())]
    # An open size may have to equal a known one. Failing that, all are taken as open and equal.
    for guess in dict.fromkeys(filter(None, sizes)):
        with suppress(ShapeError):
            return _open_layouts(op, types, guess, False)
    with suppress(ShapeError):
        return _open_layouts(op, types, _UNKNOWN_HINT, False)
    return _open_layouts(op, types, _UNKNOWN_HINT, True)


def _open_layouts(op: Op, types: CallTypes, guess: int, is_all_open: bool) -> list[Any]:
    def opened(name: str, size: int | None) -> Size:
        return Sym(name, guess) if size is None or is_all_open else size

    tensors = {}
    for name, dtype, shape in types.layouts:
        sizes = tuple(opened(f"{name}.{dim}", size) for dim, size in enumerate(shape))
        tensors[name] = Tensor.dense(name, element_type(dtype, name), sizes)
    tensors |= {each.name: each for each in bind(op._parsed, tensors, dict(types.scalars)).outputs}
    return [_spec(tensors[name]) for name in result_names(op)]


def _spec(tensor: Tensor) -> Any:
    shape = [size if isinstance(size, int) else None for size in tensor.shape]
    return tf.TensorSpec(shape, tf.as_dtype(tensor.dtype.numpy))
