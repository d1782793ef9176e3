"""Works out, once and on the CPU, whatever in a graph depends only on its constants."""

from __future__ import annotations

import math
import weakref
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from einsmith.backends.host_memory import aligned_empty
from einsmith.graph.compile import GraphCompiler
from einsmith.graph.graph import Graph, LoweringContext, live
from einsmith.graph.launches import Binder, plan_launches, tensor_of
from einsmith.graph.sizes import Formula, Values
from einsmith.graph.values import Buffer, Operation, View, mapped
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Tensor
from einsmith.kernel_cache.context import BuildContext
from einsmith.runtime.bind_plan import ArrayHooks, bind_plan
from einsmith.runtime.codec import key_of
from einsmith.runtime.error_flags import ErrorFlags
from einsmith.runtime.layout import ALIGNMENT, end_of, known

Elements: TypeAlias = np.ndarray[Any, Any]

_SMALL_BYTES, _MOST_GROWTH = 1 << 16, 2
"""A larger result that is so many times its constants is cheaper to compute where it is read, as a
broadcast or a dequantised weight is."""


@dataclass
class _Folded:
    values: weakref.ref[Elements]
    origins: list[Elements]
    """Its key has their addresses, which must not be reused while it is kept."""


_folded: dict[str, _Folded] = {}
"""A model's specializations fold the same weights, and share the results."""


def fold_constants(graph: Graph) -> None:
    """Replaces the results that follow from constants alone by new constants."""
    operations = live(graph.operations, graph.outputs)
    keys = {buffer: _identity(values) for buffer, values in graph.constants.items()}
    weights = {buffer: values.nbytes for buffer, values in graph.constants.items()}
    costly: set[Operation] = set()
    for each in operations:
        read = {view.buffer for view in each.operands}
        is_varying = each.target or each.traits.is_random or not read <= keys.keys()
        if is_varying or each.symbols:
            continue
        outline = mapped(
            (each.args, each.kwargs), lambda x: (keys[x.buffer], x.sizes) if type(x) is View else x
        )
        if not each.traits.is_repeatable or any(b.producer in costly for b in read):
            costly.add(each)
        for at, buffer in enumerate(each.results):
            if buffer is not None:
                keys[buffer] = key_of(repr((each.op, outline, at, buffer.strides, graph.context)))
                weights[buffer] = sum(weights[b] for b in read)

    def is_worthwhile(buffer: Buffer) -> bool:
        size = math.prod(buffer.shape) * buffer.dtype.itemsize
        # What is made of indices alone stays in sight of the planner, as a causal mask must.
        is_small = weights[buffer] > 0 and size <= max(_SMALL_BYTES, _MOST_GROWTH * weights[buffer])
        return is_small or buffer.producer in costly

    outputs = set(graph.outputs)
    needed, kept, folded = set(outputs), [], []
    for each in reversed(operations):
        wanted = [buffer for buffer in each.buffers if buffer in needed]
        if wanted and all(b in keys and b not in outputs and is_worthwhile(b) for b in wanted):
            folded += wanted
        elif wanted or each.target:
            kept.append(each)
            needed.update(view.buffer for view in each.operands)
    for buffer, values in zip(folded, _recall(folded, keys, graph), strict=True):
        graph.constants[buffer] = values
    for buffer in folded:
        buffer.producer = None
    graph.operations = kept[::-1]
    graph.constants = {b: values for b, values in graph.constants.items() if b in needed}


def _identity(values: Elements) -> str:
    return repr((values.ctypes.data, values.dtype, values.shape, values.strides))


def _recall(buffers: Sequence[Buffer], keys: Mapping[Buffer, str], graph: Graph) -> list[Elements]:
    found = {keys[b]: kept.values() for b in buffers if (kept := _folded.get(keys[b]))}
    missing = {keys[b]: b.whole for b in buffers if found.get(keys[b]) is None}
    made = evaluate([*missing.values()], graph.constants, {}, graph.context)
    for (key, view), values in zip(missing.items(), made, strict=True):
        origins = [graph.constants[b] for b in leaves_of([view], graph.constants)[1]]
        forget = weakref.ref(values, lambda _, key=key: _folded.pop(key, None))  # type: ignore[misc]
        found[key], _folded[key] = values, _Folded(forget, origins)
    return [each for buffer in buffers if (each := found[keys[buffer]]) is not None]


def leaves_of(
    views: Iterable[View], given: Container[Buffer]
) -> tuple[list[Operation], list[Buffer]]:
    """The operations that make these views, in an order to run in, and the buffers they read."""
    operations: dict[Operation, None] = {}
    roots: dict[Buffer, None] = {}
    pending = [(view.buffer, False) for view in views][::-1]
    while pending:
        buffer, is_ready = pending.pop()
        if buffer in given or buffer.producer is None:
            roots[buffer] = None
        elif is_ready:
            operations[buffer.producer] = None
        elif buffer.producer not in operations:
            pending.append((buffer, True))
            pending += [(view.buffer, False) for view in reversed(buffer.producer.operands)]
    return [*operations], [*roots]


def evaluate(
    views: Sequence[View],
    constants: Mapping[Buffer, Elements],
    hints: Values | None = None,
    context: LoweringContext | None = None,
) -> list[Elements]:
    """The values of views that depend on nothing but `constants`, with the views' own strides."""
    binder = Binder(hints or {})
    memories: dict[Buffer, Elements] = {}

    def memory(buffer: Buffer) -> Elements:
        if buffer not in memories:
            memories[buffer] = laid_out(constants[buffer], tensor_of("", buffer, binder.size))
        return memories[buffer]

    def seen(view: View) -> Elements:
        shape, strides = (tuple(map(binder.size, each)) for each in (view.shape, view.strides))
        return _strided(
            memory(view.buffer), view.buffer.dtype, shape, strides, binder.size(view.offset)
        )

    wanted = dict.fromkeys(view.buffer for view in views if view.buffer not in constants)
    for buffer in [*wanted]:  # a change of layout needs no kernel
        maker = buffer.producer
        if maker and maker.op.name == "clone" and maker.args[0].buffer in constants:
            memories[buffer] = laid_out(seen(maker.args[0]), tensor_of("", buffer, binder.size))
            del wanted[buffer]
    if wanted:
        operations, roots = leaves_of([buffer.whole for buffer in wanted], constants)
        graph = Graph(context or LoweringContext(), operations, roots, [*wanted])
        memories.update(zip(wanted, _run(graph, binder, [*map(memory, roots)]), strict=True))
    return [*map(seen, views)]


def _run(graph: Graph, binder: Binder, memories: Sequence[Elements]) -> tuple[Elements, ...]:
    context = BuildContext.on("cpu")
    compiler = GraphCompiler(context, binder.values)
    uses = compiler.add(graph)
    compiler.build()
    inputs, outputs = (
        {b: tensor_of(f"{prefix}{at}", b, binder.size) for at, b in enumerate(buffers)}
        for prefix, buffers in (("x", graph.inputs), ("y", graph.outputs))
    )
    plan, sources = plan_launches(inputs, outputs, uses, binder.size, {})
    address = attrgetter("ctypes.data")
    hooks = ArrayHooks(lambda tensor: lambda: aligned_empty(end_of(tensor, {})), address)
    params = [each.at(binder.values) for each in sources if isinstance(each, Formula)]
    return bind_plan(plan, context.driver, hooks, ErrorFlags())(*map(address, memories), *params)


def laid_out(values: Elements, tensor: Tensor) -> Elements:
    """The bytes of an array in a tensor's layout. They are its own where it lies so already."""
    shape, strides, size = known(tensor.shape), known(tensor.strides), end_of(tensor, {})
    steps = zip(shape, strides, values.strides, strict=True)
    is_alike = all(n == 1 or ours * values.itemsize == theirs for n, ours, theirs in steps)
    if size and is_alike and values.dtype.isnative and values.ctypes.data % ALIGNMENT == 0:
        corner: Any = (*[slice(1)] * values.ndim, ...)
        first = values[corner].reshape(1).view(np.uint8)
        return np.lib.stride_tricks.as_strided(first, (size,), (1,))
    memory = aligned_empty(size)
    if size != values.nbytes:
        memory.fill(0)
    _strided(memory, tensor.dtype, shape, strides, 0)[...] = values
    return memory


def _strided(
    memory: Elements, dtype: DType, shape: tuple[int, ...], strides: Sequence[int], offset: int
) -> Elements:
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    steps = [step * dtype.itemsize for step in strides]
    return np.ndarray(shape, dtype.numpy, memory, offset * dtype.itemsize, steps)
