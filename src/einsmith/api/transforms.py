"""Ops made from an op, for any framework's transforms: its batched form and its derivatives."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from einsmith.api.op import Op
from einsmith.api.options import Options
from einsmith.api.recipe import read_recipe
from einsmith.api.spec import element_type
from einsmith.autodiff.derive import Gradient, Saving, derive, saving
from einsmith.ir.expr import Tensor
from einsmith.ir.program import Program
from einsmith.language.batching import batched_text, scalars_as_tensors
from einsmith.language.bind import bind
from einsmith.language.parse import Parsed, parse
from einsmith.language.source import fresh_name
from einsmith.runtime.layout import known

Layout = tuple[str, Any, tuple[int, ...]]
"""A tensor's name, its type in any library's spelling, and its shape."""


@dataclass(frozen=True)
class CallTypes:
    """What a transform depends on, of a call's arguments."""

    layouts: tuple[Layout, ...]
    scalars: tuple[tuple[str, type | int], ...]
    """Each one's class, or its value if it sets an extent."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {
            name: Tensor.dense(name, element_type(dtype, name), shape)
            for name, dtype, shape in self.layouts
        }

    def passed_to(self, op: Op, others: Mapping[str, Tensor]) -> CallTypes:
        """For a call of `op` on some of these arguments, and on `others`."""
        tensors = self.tensors | dict(others)
        named = ((name, tensors[name]) for name in op.inputs if name in tensors)
        layouts = tuple((name, each.dtype.label, known(each.shape)) for name, each in named)
        return CallTypes(layouts, tuple(pair for pair in self.scalars if pair[0] in op.inputs))


@dataclass(frozen=True)
class SavingOp:
    op: Op
    """The forward op, with further outputs."""
    outputs: Mapping[str, str]
    """For each tensor that the backward pass takes, the output that holds it."""


@dataclass(frozen=True)
class DerivativeOp:
    op: Op
    """It takes some of the forward call's arguments, and seeds."""
    seeds: Mapping[str, str]
    """For each tensor whose gradient or tangent it takes, the name of that argument."""
    gives: tuple[str, ...]
    """The tensor that each of its outputs is the gradient or tangent of."""
    unread: Mapping[str, Tensor] = field(default_factory=dict)
    """Further arguments, for which zeros serve."""


@lru_cache(maxsize=1024)
def shared_op(
    text: str, inputs: tuple[str, ...] | None, outputs: tuple[str, ...], options: Options
) -> Op:
    """One op for all the calls that give one text, whose sizes can then turn dynamic."""
    return Op(parse(text, inputs, outputs, options.dialect), options, gives_tuple=True)


@lru_cache(maxsize=1024)
def op_of(recipe: str) -> Op:
    read = read_recipe(recipe)
    return shared_op(read.text, read.inputs, read.outputs, read.options)


def result_names(op: Op) -> list[str]:
    """What a framework's operation gives: the outputs, and then the other updated inputs."""
    updated = (name for name in op.inputs if name in op._parsed.updated)
    return list(dict.fromkeys((*op.outputs, *updated)))


def result_types(op: Op, types: CallTypes) -> dict[str, Tensor]:
    program = _typed(op._parsed, types)
    tensors = {tensor.name: tensor for tensor in (*program.inputs, *program.outputs)}
    return {name: tensors[name] for name in result_names(op)}


@lru_cache(maxsize=1024)
def _typed(parsed: Parsed, types: CallTypes) -> Program:
    return bind(parsed, types.tensors, dict(types.scalars))


@lru_cache(maxsize=1024)
def batched_op(op: Op, types: CallTypes, inputs: tuple[str, ...]) -> tuple[Op, frozenset[str]]:
    """The op for a batch of `inputs`, each like those of `types`, and all that is then batched.

    The batch is the first dimension. An updated input may need one though it is not in `inputs`.
    """
    _typed(op._parsed, types)  # so that an error shows the user's own text and shapes
    parsed = op._parsed.for_ranks({name: len(shape) for name, _, shape in types.layouts})
    text, batched = batched_text(parsed, inputs)
    dynamic = op._options.dynamic
    if isinstance(dynamic, tuple) and dynamic:
        dynamic = tuple((name, dim + (name in batched and dim >= 0)) for name, dim in dynamic)
        dynamic += ((inputs[0], 0),)
    options = replace(op._options, config=None, dynamic=dynamic)
    return shared_op(text, op.inputs, op.outputs, options), batched


@lru_cache(maxsize=1024)
def with_tensor_scalars(op: Op, types: CallTypes, scalars: tuple[Layout, ...]) -> Op:
    """The op that takes these scalar arguments as tensors, whose values a trace may not know.

    Its results have the types that they had, though a tensor can widen what a scalar does not.
    """
    names = [name for name, _, _ in scalars]
    lines, outputs = [scalars_as_tensors(op._parsed, names)], list(op.outputs)
    rest = tuple(pair for pair in types.scalars if pair[0] not in names)
    parsed = parse(lines[0], op.inputs, outputs)
    widened = _typed(parsed, CallTypes((*types.layouts, *scalars), rest)).outputs
    taken = {*parsed.ranks, *parsed.scalars}
    for at, (own, new) in enumerate(zip(_typed(op._parsed, types).outputs, widened, strict=True)):
        if own.dtype is not new.dtype:
            outputs[at] = fresh_name(own.name, taken)
            lines.append(f"{outputs[at]}[...] = {own.name}[...].cast('{own.dtype}')")
    return shared_op("\n".join(lines), op.inputs, tuple(outputs), replace(op._options, config=None))


def saving_op(op: Op, types: CallTypes) -> SavingOp | None:
    """None where the backward pass needs only the arguments, or the op is pinned to a config."""
    found = None if op._options.config else _saving(op._parsed, types)
    if found is None:
        return None
    text, outputs = found.parsed.text, found.parsed.outputs
    return SavingOp(shared_op(text, op.inputs, outputs, op._options), found.outputs)


def gradient_op(
    op: Op,
    types: CallTypes,
    wanted: Collection[str],
    results: Collection[str],
    has_saved: bool = False,
) -> DerivativeOp | None:
    """The vector-Jacobian product. None where nothing flows from `results` to the `wanted` inputs.

    With `has_saved` it may also take what `saving_op` gives.
    """
    parsed = op._parsed
    if has_saved and (saves := _saving(parsed, types)) and saves.is_needless:
        has_saved = False
    # As in the forward pass, only a scalar's first value gets a kernel of its own.
    sizes, first = [p for p in types.scalars if p[0] in parsed.sizes], _first_sizes(parsed.text)
    varies = op._options.dynamic != () and any(
        first.setdefault(n, size) != size for n, size in sizes
    )
    gradient = _derived(parsed, types, tuple(wanted), tuple(results), varies, has_saved)
    if gradient.parsed is None:
        return None
    names, options = gradient.parsed.arguments, op._options
    dynamic = options.dynamic
    if isinstance(dynamic, tuple):
        dynamic = tuple(entry for entry in dynamic if entry[0] in names) or (dynamic and None)
    options = replace(options, config=None, dynamic=dynamic, dialect=gradient.parsed.dialect)
    derived = shared_op(gradient.parsed.text, names, gradient.parsed.outputs, options)
    seeds = {of: name for of, name in gradient.seeds.items() if name in names}
    return DerivativeOp(derived, seeds, tuple(gradient.outputs))


@lru_cache(maxsize=1024)
def tangent_op(op: Op, types: CallTypes, varied: tuple[str, ...]) -> DerivativeOp | None:
    """The Jacobian-vector product. None where no result depends on the `varied` inputs.

    The backward pass is linear in its seeds, so its own gradient with respect to them is this.
    """
    results = result_types(op, types)
    backward = gradient_op(op, types, varied, results)
    if backward is None:
        return None
    seeds = {name: results[of] for of, name in backward.seeds.items()}
    forward = gradient_op(
        backward.op, types.passed_to(backward.op, seeds), seeds, backward.op.outputs
    )
    if forward is None:
        return None
    inputs = dict(zip(backward.op.outputs, backward.gives, strict=True))
    return DerivativeOp(
        forward.op,
        {inputs[output]: name for output, name in forward.seeds.items()},
        tuple(seeds[name].name for name in forward.gives),
        {name: tensor for name, tensor in seeds.items() if name in forward.op.inputs},
    )


@lru_cache(maxsize=1024)
def _saving(parsed: Parsed, types: CallTypes) -> Saving | None:
    return saving(parsed, types.tensors, dict(types.scalars))


@lru_cache(maxsize=1024)
def _first_sizes(text: str) -> dict[str, type | int]:
    """Filled in by a program's first backward pass."""
    return {}


@lru_cache(maxsize=1024)
def _derived(
    parsed: Parsed,
    types: CallTypes,
    wanted: tuple[str, ...],
    results: tuple[str, ...],
    names_scalars: bool,
    uses_saved: bool,
) -> Gradient:
    scalars = dict(types.scalars)
    return derive(parsed, types.tensors, scalars, wanted, results, names_scalars, uses_saved)
