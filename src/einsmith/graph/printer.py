"""A graph as text, partition by partition."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from einsmith.graph.clusters import Partition
from einsmith.graph.graph import Graph
from einsmith.graph.values import Buffer, Operation, View, mapped


@dataclass(frozen=True)
class _Verbatim:
    text: str

    def __repr__(self) -> str:
        return self.text


def print_graph(graph: Graph, partitions: Sequence[Partition]) -> str:
    given = [*graph.inputs, *graph.constants]
    made = (buffer for operation in graph.operations for buffer in operation.buffers)
    names = {buffer: f"%{number}" for number, buffer in enumerate([*given, *made])}

    def declared(buffer: Buffer) -> str:
        return f"{names[buffer]}: {buffer.dtype}{list(buffer.shape)}"

    def operand(view: object) -> object:
        if not isinstance(view, View):
            return view
        layout = f".view({list(view.shape)}, {list(view.strides)}, {view.offset})"
        return _Verbatim(names[view.buffer] + layout * (view != view.buffer.whole))

    def call(operation: Operation) -> str:
        args, kwargs = mapped((operation.args, operation.kwargs), operand)
        listed = ", ".join([*map(repr, args), *(f"{k}={v!r}" for k, v in kwargs.items())])
        line = f"{', '.join(map(declared, operation.buffers))} = {operation.op.name}({listed})"
        return line + " in place" * bool(operation.target)

    lines = [f"{'constant' if b in graph.constants else 'input'} {declared(b)}" for b in given]
    for partition in partitions:
        lines.append(f"partition, which stores {', '.join(names[b] for b in partition.outputs)}:")
        lines += (f"  {call(operation)}" for operation in partition.operations)
    return "\n".join([*lines, *(f"output {names[buffer]}" for buffer in graph.outputs), ""])
