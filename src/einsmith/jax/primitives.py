"""An op as JAX primitives. Each rule binds another op, so the transforms nest.

`einsmith` gives an op's results. `einsmith_tangents` gives their tangents, and is there so that
`grad`, which transposes it, gets the backward op itself and never derives the forward-mode one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import NamedSharding, PartitionSpec

from einsmith.api.op import Op
from einsmith.api.transforms import batched_op, gradient_op, result_names, result_types, tangent_op
from einsmith.errors import ShapeError
from einsmith.jax.calls import OpCall
from einsmith.jax.lowering import PLATFORMS, held_as, launch
from einsmith.runtime.layout import known

_CALL, _TANGENTS = Primitive("einsmith"), Primitive("einsmith_tangents")
_CALL.multiple_results = _TANGENTS.multiple_results = True
_ERRORS = {"OUT_OF_RANGE": IndexError, "INVALID_ARGUMENT": ShapeError}


def results_of(op: Op, arguments: Mapping[str, Any]) -> list[Any]:
    """The tensors that `result_names` lists. `arguments` may hold more than the op takes."""
    call = OpCall.of(op, arguments)
    return list(_CALL.bind(*_varying_alike([arguments[name] for name in call.tensors]), call=call))


def _varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, an operand that the devices share must be marked as each one's own."""
    own = [jax.typeof(array).mat.varying for array in arrays]
    every = frozenset[Any]().union(*own)
    return [
        jax.lax.pcast(array, tuple(every - axes), to="varying") if every - axes else array
        for array, axes in zip(arrays, own, strict=True)
    ]


def _named(call: OpCall, arrays: Sequence[Any]) -> dict[str, Any]:
    """JAX may hand a rule a number for an array of rank 0."""
    shaped = (jnp.asarray(each) if isinstance(each, int | float) else each for each in arrays)
    return {**dict(zip(call.tensors, shaped, strict=False)), **call.scalars}


def _eagerly(*arrays: Any, call: OpCall) -> Any:
    """On the host it waits, as any op's call does, and so can raise what an op does."""
    call.op._error_flags.check()
    try:
        results = xla.apply_primitive(_CALL, *arrays, call=call)
        is_on_host = all(device.platform == "cpu" for device in results[0].devices())
        return jax.block_until_ready(results) if is_on_host else results
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        code, _, message = str(error).partition(": ")
        if code in _ERRORS:
            raise _ERRORS[code](message) from None
        raise


def _result_types(*arrays: Any, call: OpCall) -> list[Any]:
    tensors = result_types(call.op, call.types(_named(call, arrays))).values()
    like = {}
    if arrays:  # whole on each device, unless `shard_map` has made the arrays each one's own
        whole = NamedSharding(arrays[0].sharding.mesh, PartitionSpec())
        like = {"sharding": whole, "manual_axis_type": arrays[0].mat}
    return [jax.core.ShapedArray(known(each.shape), held_as(each), **like) for each in tensors]


def _batched(arrays: Sequence[Any], dims: Sequence[int | None], *, call: OpCall) -> tuple[Any, Any]:
    named, pairs = _named(call, arrays), zip(call.tensors, dims, strict=True)
    moved = {name: jnp.moveaxis(named[name], dim, 0) for name, dim in pairs if dim is not None}
    one = {name: jax.ShapeDtypeStruct(each.shape[1:], each.dtype) for name, each in moved.items()}
    whole, batched = batched_op(call.op, call.types(named | one), tuple(moved))
    size = len(next(iter(moved.values())))
    for name in batched & named.keys() - moved.keys():
        moved[name] = jnp.broadcast_to(named[name], (size, *named[name].shape))
    places = [0 if name in batched else None for name in result_names(call.op)]
    return results_of(whole, named | moved), places


def _is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, call: OpCall) -> tuple[Any, Any]:
    results = _CALL.bind(*arrays, call=call)
    triples = zip(call.tensors, arrays, tangents, strict=True)
    given = {
        n: each for n, array, each in triples if type(each) is not ad.Zero and _is_float(array)
    }
    is_smooth = [bool(given) and _is_float(each) for each in results]
    found = iter(
        _TANGENTS.bind(*arrays, *given.values(), call=call, varied=tuple(given))
        if any(is_smooth)
        else ()
    )
    pairs = zip(results, is_smooth, strict=True)
    return results, [
        next(found) if s else ad.Zero(jax.typeof(r).to_tangent_aval()) for r, s in pairs
    ]


def _tangent_types(*arrays: Any, call: OpCall, varied: tuple[str, ...]) -> list[Any]:
    return list(filter(_is_float, _result_types(*arrays, call=call)))


def _tangents(*arrays: Any, call: OpCall, varied: tuple[str, ...]) -> list[Any]:
    """Of the float results. The tangents of the `varied` inputs follow the inputs in `arrays`."""
    named, found = _named(call, arrays), {}
    types, given = call.types(named), dict(zip(varied, arrays[-len(varied) :], strict=True))
    if derived := tangent_op(call.op, types, varied):
        named |= {name: given[of] for of, name in derived.seeds.items()}
        named |= {n: jnp.zeros(known(t.shape), held_as(t)) for n, t in derived.unread.items()}
        found = dict(zip(derived.gives, results_of(derived.op, named), strict=True))
    floats = (each for each in result_types(call.op, types).values() if each.dtype.is_float)
    wanted = [found.get(t.name, jnp.zeros(known(t.shape), held_as(t))) for t in floats]
    return _varying_alike([arrays[0], *wanted])[1:]


def _gradients(
    call: OpCall, named: Mapping[str, Any], wanted: Sequence[str], seeds: Mapping[str, Any]
) -> list[Any]:
    """None for each of the `wanted` inputs that no result depends on."""
    given = {name: seed for name, seed in seeds.items() if type(seed) is not ad.Zero}
    found = {}
    if derived := gradient_op(call.op, call.types(named), wanted, given):
        arguments = {**named, **{name: given[of] for of, name in derived.seeds.items()}}
        found = dict(zip(derived.gives, results_of(derived.op, arguments), strict=True))
    return [found.get(name) for name in wanted]


def _transposed_tangents(
    seeds: Sequence[Any], *arrays: Any, call: OpCall, varied: tuple[str, ...]
) -> list[Any]:
    named = _named(call, arrays)
    results = result_types(call.op, call.types(named))
    floats = (name for name, each in results.items() if each.dtype.is_float)
    found = _gradients(call, named, varied, dict(zip(floats, seeds, strict=True)))
    pairs = zip(arrays, [None] * len(call.tensors) + found, strict=True)
    return [gradient if ad.is_undefined_primal(array) else None for array, gradient in pairs]


def _transposed(seeds: Sequence[Any], *arrays: Any, call: OpCall) -> list[Any]:
    """JAX asks for it only where the op is linear, and then its gradient is the same everywhere."""
    named = _named(call, arrays)
    linear = [name for name in call.tensors if ad.is_undefined_primal(named[name])]
    named |= {name: ad.instantiate_zeros(ad.Zero(named[name].aval)) for name in linear}
    found = _gradients(call, named, linear, dict(zip(result_names(call.op), seeds, strict=True)))
    return [*map(dict(zip(linear, found, strict=True)).get, call.tensors)]


def _batched_tangents(arrays: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    results = jax.vmap(partial(_tangents, **params), tuple(dims))(*arrays)
    return results, [0] * len(results)


def _jvp_of_tangents(arrays: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [at for at, each in enumerate(tangents) if type(each) is not ad.Zero]

    def function(*values: Any) -> list[Any]:
        replaced = dict(enumerate(arrays)) | dict(zip(moving, values, strict=True))
        return _tangents(*replaced.values(), **params)

    return jax.jvp(function, [arrays[at] for at in moving], [tangents[at] for at in moving])


_CALL.def_impl(_eagerly)
_CALL.def_abstract_eval(_result_types)
for _platform in PLATFORMS:
    mlir.register_lowering(_CALL, mlir.lower_fun(partial(launch, _platform)), _platform)
batching.primitive_batchers[_CALL] = _batched
ad.primitive_jvps[_CALL] = _jvp
ad.primitive_transposes[_CALL] = _transposed

_TANGENTS.def_impl(_tangents)
_TANGENTS.def_abstract_eval(_tangent_types)
mlir.register_lowering(_TANGENTS, mlir.lower_fun(_tangents))
batching.primitive_batchers[_TANGENTS] = _batched_tangents
ad.primitive_jvps[_TANGENTS] = _jvp_of_tangents
ad.primitive_transposes[_TANGENTS] = _transposed_tangents
