"""The graph: operations over buffers, in an order in which they can run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from einsmith.graph.values import Buffer, Operation, View, mapped


@dataclass(frozen=True)
class LoweringContext:
    """What decides an operator's program, beside its arguments."""

    device: str = "cpu"
    """`cpu` or `cuda`, for the few operators whose results differ between them."""
    index: int = 0
    stamp: str = ""
    """Whatever else a front end's operators depend on, such as its version."""


@dataclass(eq=False)
class Graph:
    context: LoweringContext
    operations: list[Operation] = field(default_factory=list)
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)
    """Results that get memory of their own. An update of an input is not among them."""
    constants: dict[Buffer, np.ndarray[Any, Any]] = field(default_factory=dict)
    updated: dict[Buffer, Buffer] = field(default_factory=dict)
    """For each input that the operations change, its last values."""
    returned: dict[Buffer, Buffer] = field(default_factory=dict)
    """How a caller sees the outputs, which may be in another shape over the same bytes."""

    def append(self, operation: Operation) -> None:
        self.operations.append(operation)
        if target := operation.target:
            self.updated[target.buffer.memory] = operation.buffers[0]

    def latest(self, arguments: Any) -> Any:
        """With each view of an updated input as a view of what the input now holds."""

        def current(leaf: Any) -> Any:
            after = self.updated.get(leaf.buffer.memory) if isinstance(leaf, View) else None
            return replace(leaf, buffer=after) if after else leaf

        return mapped(arguments, current)


Order = Mapping[Operation, int]
"""The operations that count, each with its place."""


def cone(
    roots: Iterable[Operation], order: Order, is_loaded: Callable[[Buffer], bool]
) -> list[Operation]:
    """The roots and the operations that they need, back to the buffers that are loaded."""
    found = set(roots)
    pending = list(found)
    while pending:
        for view in pending.pop().operands:
            producer = view.buffer.producer
            is_new = producer in order and producer not in found
            if producer and is_new and not is_loaded(view.buffer):
                found.add(producer)
                pending.append(producer)
    return sorted(found, key=order.__getitem__)


def live(operations: Sequence[Operation], outputs: Iterable[Buffer]) -> list[Operation]:
    """The updates, and the operations that they and the outputs depend on."""
    needed, kept = set(outputs), []
    for operation in reversed(operations):
        if operation.target or not needed.isdisjoint(operation.buffers):
            kept.append(operation)
            needed.update(view.buffer for view in operation.operands)
    return kept[::-1]
