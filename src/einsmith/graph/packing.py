"""Packs weights once: the pre-passes that read only constants run now, and leave the launch plan.

launch(pack w; y = x @ packed)   ->   constant packed;  launch(y = x @ packed)

They run in NumPy, so the plan's device may be absent.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from einsmith.backends.driver import ALIGNMENT
from einsmith.backends.host_memory import aligned_empty
from einsmith.codegen.sizes import round_up
from einsmith.compiler.config import Config
from einsmith.graph.graph import Graph
from einsmith.graph.kernels import GraphKernel
from einsmith.ir.constants import ConstantTensor, SpreadFilters
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Apply, Const, Expr, Read, Tensor, as_expr
from einsmith.ir.walk import hint, walk
from einsmith.lower.copies import copy_of
from einsmith.plan.group import Group, Write
from einsmith.plan.winograd import are_spread
from einsmith.providers.selection import read_config
from einsmith.reference.pointwise import held_as, operate
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.launch_plan import BufferKind, BufferRef, LaunchPlan, PlanBuffer, PlanLaunch
from einsmith.runtime.layout import known, span

_Array: TypeAlias = np.ndarray[Any, Any]
_Sources: TypeAlias = Mapping[str, _Array]
"""The elements of each tensor that a pre-pass reads, from its first on."""
_Origins: TypeAlias = tuple[tuple[PlanBuffer, int], ...]
"""The constant and the byte at which each of those tensors starts."""

_PIECE = 1 << 18
"""The elements that are worked out at a time."""

_known = weakref.WeakValueDictionary[tuple[Write, _Origins], PlanBuffer]()
"""A model's builds share what they pack alike."""


def mark_constants(graph: Graph) -> None:
    """Has the graph's kernels scheduled for `pack_constants`."""
    for buffer, values in graph.constants.items():
        buffer.constant = SpreadFilters if are_spread(values) else ConstantTensor


def pack_constants(plan: LaunchPlan, kernels: Iterable[GraphKernel]) -> LaunchPlan:
    """`kernels` are those whose artifacts the plan launches."""
    buffers, launches = [*plan.buffers], [*plan.launches]
    numbers: dict[PlanBuffer, int] = {}
    places: dict[int, list[int]] = {}
    for at, launch in enumerate(launches):
        places.setdefault(id(launch.artifact), []).append(at)
    for kernel in kernels:
        artifact = kernel.artifact
        if not artifact.packed or not (uses := places.pop(id(artifact), [])):
            continue
        rest, added = artifact.without_packing, {at: dict[str, int]() for at in uses}
        for group, write, copy in _pre_passes(kernel):
            tensors = [*dict.fromkeys(read.tensor for read in group.reads)]
            names = [_in_batch(tensor, copy, kernel).name for tensor in tensors]
            origins = [_origins(launches[at], names, buffers) for at in uses]
            for at, buffer in zip(uses, _packed(group, write, tensors, origins), strict=True):
                if buffer not in numbers:
                    numbers[buffer] = len(buffers)
                    buffers.append(buffer)
                added[at][_in_batch(write.tensor, copy, kernel).name] = numbers[buffer]
        for at in uses:
            launches[at] = _with_packed(launches[at], rest, added[at])
    return _without_idle_constants(replace(plan, buffers=tuple(buffers), launches=tuple(launches)))


def _pre_passes(kernel: GraphKernel) -> Iterator[tuple[Group, Write, int]]:
    """Each write that the artifact's kernels read, for each member of a batch."""
    config, wanted = read_config(kernel.artifact.config), {t.name for t in kernel.artifact.packed}
    assert isinstance(config, Config)
    for group in kernel.job.provider_set().compiler.pre_passes(config):
        for write in group.writes:
            for copy in range(kernel.copies):
                if _in_batch(write.tensor, copy, kernel).name in wanted:
                    yield group, write, copy


def _in_batch(tensor: Tensor, copy: int, kernel: GraphKernel) -> Tensor:
    return copy_of(tensor, copy) if kernel.copies > 1 else tensor


def _origins(launch: PlanLaunch, names: Sequence[str], buffers: Sequence[PlanBuffer]) -> _Origins:
    refs = {tensor.name: ref for tensor, ref in launch.operands()}
    return tuple((buffers[refs[name].buffer], hint(refs[name].offset)) for name in names)


def _packed(
    group: Group, write: Write, tensors: Sequence[Tensor], origins: Sequence[_Origins]
) -> list[PlanBuffer]:
    """What `write` stores at each use, where the `tensors` that it reads have these origins."""
    found = {each: _known.get((write, each)) for each in origins}
    missing = [each for each, buffer in found.items() if buffer is None]
    sources = [
        {t.name: _elements(t, *origin) for t, origin in zip(tensors, each, strict=True)}
        for each in missing
    ]
    for each, data in zip(missing, _stored(group, write, sources), strict=True):
        tensor = replace(write.tensor, name=f"{each[0][0].tensor.name} packed")
        found[each] = _known[write, each] = PlanBuffer(BufferKind.CONSTANT, tensor, data.data)
    return [buffer for each in origins if (buffer := found[each])]


def _elements(tensor: Tensor, buffer: PlanBuffer, offset: int) -> _Array:
    count = span(tensor)[1] // tensor.dtype.itemsize
    return np.frombuffer(buffer.data, tensor.dtype.numpy, count, offset)


def _with_packed(launch: PlanLaunch, rest: Artifact, added: Mapping[str, int]) -> PlanLaunch:
    refs = {tensor.name: ref for tensor, ref in launch.operands()}
    refs |= {name: BufferRef(number) for name, number in added.items()}
    touched = {tensor.name for tensor in rest.touched}
    arguments = (
        None if isinstance(t, ConstantTensor) and t.name not in touched else refs.get(t.name)
        for t in rest.arguments
    )
    return replace(launch, artifact=rest, arguments=tuple(arguments))


def _without_idle_constants(plan: LaunchPlan) -> LaunchPlan:
    used = {ref.buffer for launch in plan.launches for _, ref in launch.operands()}
    idle = set(plan.numbers(BufferKind.CONSTANT)) - used
    kept = [number for number in range(len(plan.buffers)) if number not in idle]
    numbers = {old: new for new, old in enumerate(kept)}

    def renumbered(launch: PlanLaunch) -> PlanLaunch:
        refs = (ref and ref._replace(buffer=numbers[ref.buffer]) for ref in launch.arguments)
        return replace(launch, arguments=tuple(refs))

    buffers = tuple(plan.buffers[number] for number in kept)
    return replace(plan, buffers=buffers, launches=tuple(map(renumbered, plan.launches)))


def _stored(group: Group, write: Write, sources: Sequence[_Sources]) -> list[_Array]:
    """The bytes that `write` stores from each of `sources`. They share the work on indices."""
    tensor, shape = write.tensor, known(axis.extent for axis in group.axes)
    dims = zip(tensor.shape, known(tensor.strides), strict=True)
    steps = [step * tensor.dtype.itemsize for length, step in dims if length != 1]
    size = span(tensor)[1]
    pitch = round_up(size, ALIGNMENT)
    memory = aligned_empty(pitch * len(sources))  # one allocation is likelier to get huge pages
    memory.fill(0)
    results = [memory[at * pitch :][:size] for at in range(len(sources))]
    offsets = {read: as_expr(read.tensor.offset(read.indices)) for read in group.reads}
    for piece in _pieces(shape) if size and sources else ():
        places = np.ix_(*(np.arange(each.start, each.stop) for each in piece))
        indices: dict[Expr, _Array] = dict(zip(group.axes, places, strict=True))
        for result, source in zip(results, sources, strict=True):
            with np.errstate(all="ignore"):
                values = _Evaluator(indices, offsets, source).value(write.value)
                np.ndarray(shape, tensor.dtype.numpy, result, 0, steps)[piece] = values
    return results


def _pieces(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    if math.prod(shape) <= _PIECE:
        yield tuple(slice(0, size) for size in shape)
        return
    step = max(_PIECE // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], step):
        for rest in _pieces(shape[1:]):
            yield slice(start, min(start + step, shape[0])), *rest


class _Evaluator:
    """A value that is only moved keeps its type, and so its bits. Arithmetic rounds each step."""

    def __init__(
        self, indices: dict[Expr, _Array], offsets: Mapping[Read, Expr], source: _Sources
    ) -> None:
        self._indices, self._offsets, self._source = indices, offsets, source
        self._values: dict[Expr, _Array] = {}

    def value(self, root: Expr) -> _Array:
        def is_leaf(node: Expr) -> bool:
            return isinstance(node, Read) or node in self._indices or node in self._values

        for node in walk(root, stop=is_leaf):
            held = self._indices if node.is_index else self._values
            if node not in held:
                held[node] = self._computed(node)
        return self._known(root)

    def _known(self, node: Expr) -> _Array:
        return (self._indices if node.is_index else self._values)[node]

    def _computed(self, node: Expr) -> _Array:
        match node:
            case Const(value, dtype):
                return np.array(value, dtype.numpy if value == 0 else held_as(dtype))
            case Read(tensor):
                # A place outside the tensor is under a guard, which discards what it gives.
                return np.take(
                    self._source[tensor.name], self.value(self._offsets[node]), mode="clip"
                )
            case Apply("select", args):
                return np.where(*map(self._known, args))
        assert isinstance(node, Apply), node
        wide = (self._known(arg).astype(held_as(arg.dtype), copy=False) for arg in node.args)
        result = operate(node, *wide)
        is_rounded = node.dtype.computed is DType.FLOAT32 and result.dtype == np.float64
        return result.astype(np.float32) if is_rounded else result
