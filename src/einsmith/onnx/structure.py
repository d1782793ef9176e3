"""A model's graphs and functions as plain data, with only the nodes that their outputs need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from einsmith.errors import ProgramError
from einsmith.onnx.data import TensorReader
from einsmith.onnx.limits import MAX_NESTING, MAX_NODES, LimitError, quoted, within
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Declined

FunctionKey = tuple[str, str, str]
"""A domain, a name and an overload."""


class AttributeReference(NamedTuple):
    """In a function's body, an attribute of its call."""

    name: str


class Unreadable(NamedTuple):
    """In place of a stored tensor that is refused, which counts only if it is used."""

    reason: str


@dataclass(frozen=True, eq=False)
class OnnxNode:
    op: str
    domain: str
    overload: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """With "" for one that nothing reads."""
    attributes: Mapping[str, Any]

    @property
    def key(self) -> FunctionKey:
        return self.domain, self.op, self.overload

    @property
    def operator(self) -> str:
        full = f"{self.domain}.{self.op}" if self.domain else self.op
        return full if full.replace(".", "_").isidentifier() and len(full) < 80 else quoted(full)

    @property
    def title(self) -> str:
        return f"{self.operator} {quoted(self.name)}"

    @property
    def subgraphs(self) -> list[OnnxGraph]:
        return [each for each in self.attributes.values() if isinstance(each, OnnxGraph)]

    @property
    def reads(self) -> list[str]:
        """With the outer names that its subgraphs use."""
        return [*filter(None, self.inputs), *(n for each in self.subgraphs for n in each.captured)]


@dataclass(frozen=True, eq=False)
class OnnxGraph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[OnnxNode, ...]
    initializers: Mapping[str, OnnxTensor | Unreadable]
    captured: tuple[str, ...]
    """The names that it takes from the graphs round it."""
    encoded: bytes = field(default=b"", repr=False)
    """A subgraph's `GraphProto`, where a schema's body may be made from it."""


@dataclass(frozen=True, eq=False)
class OnnxFunction:
    body: OnnxGraph
    opsets: Mapping[str, int]
    defaults: Mapping[str, Any]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def opsets_of(imports: Iterable[Any]) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in imports}


def _text(name: str | bytes) -> str:
    """Protocol Buffers gives bytes for a string that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _texts(names: Iterable[str | bytes]) -> tuple[str, ...]:
    return tuple(map(_text, names))


class GraphParser:
    def __init__(self, tensors: TensorReader) -> None:
        self._tensors, self._count = tensors, 0

    def graph(self, proto: GraphProto, depth: int = 0) -> OnnxGraph:
        within(depth, MAX_NESTING, "the nesting of subgraphs")
        read = self._tensors
        stored = {_text(t.name): _attempt(read.dense, t) for t in proto.initializer}
        stored |= {_text(t.values.name): _attempt(read.sparse, t) for t in proto.sparse_initializer}
        inputs, outputs = (_texts(v.name for v in each) for each in (proto.input, proto.output))
        return _arranged(inputs, outputs, self._nodes(proto.node, depth), stored)

    def function(self, proto: FunctionProto) -> OnnxFunction:
        body = _arranged(_texts(proto.input), _texts(proto.output), self._nodes(proto.node, 0), {})
        defaults = {each.name: self.attribute(each) for each in proto.attribute_proto}
        return OnnxFunction(body, opsets_of(proto.opset_import), defaults)

    def attribute(self, proto: AttributeProto, depth: int = 0, keeps_source: bool = False) -> Any:
        if proto.ref_attr_name:
            return AttributeReference(proto.ref_attr_name)
        match proto.type:
            case AttributeProto.GRAPH:
                graph = self.graph(proto.g, depth + 1)
                return (
                    replace(graph, encoded=proto.g.SerializeToString()) if keeps_source else graph
                )
            case AttributeProto.TENSOR:
                return _attempt(self._tensors.dense, proto.t)
            case AttributeProto.SPARSE_TENSOR:
                return _attempt(self._tensors.sparse, proto.sparse_tensor)
            case AttributeProto.STRING:
                return _text(proto.s)
            case AttributeProto.STRINGS:
                return [*_texts(proto.strings)]
            case AttributeProto.INT | AttributeProto.INTS | AttributeProto.FLOAT:
                return helper.get_attribute_value(proto)
            case AttributeProto.FLOATS:
                return list(proto.floats)
        return None  # a type, or a list of tensors or graphs: no operator here looks at one

    def _nodes(self, protos: Sequence[NodeProto], depth: int) -> list[OnnxNode]:
        self._count += len(protos)
        within(self._count, MAX_NODES, "the number of nodes")
        return [self._node(proto, depth) for proto in protos]

    def _node(self, proto: NodeProto, depth: int) -> OnnxNode:
        op, outputs = _text(proto.op_type), _texts(proto.output)
        keeps_source = op not in ("If", "Loop", "Scan")
        return OnnxNode(
            op,
            domain_of(proto.domain),
            _text(proto.overload),
            _text(proto.name) or next(filter(None, outputs), ""),
            _texts(proto.input),
            outputs,
            {_text(a.name): self.attribute(a, depth, keeps_source) for a in proto.attribute},
        )


def _attempt(read: Callable[[Any], OnnxTensor], proto: Any) -> OnnxTensor | Unreadable:
    try:
        return read(proto)
    except LimitError:
        raise
    except (Declined, ProgramError) as error:
        return Unreadable(str(error))


def _arranged(
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    nodes: Sequence[OnnxNode],
    stored: Mapping[str, OnnxTensor | Unreadable],
) -> OnnxGraph:
    """The format asks for nodes in an order that can run, but some writers ignore that."""
    makers: dict[str, int] = {}
    given = {*inputs, *stored}
    for at, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise ProgramError(f"the model is malformed: {quoted(name)} is assigned twice")
            makers[name] = at
    needed, pending, sources = dict.fromkeys(outputs), list(outputs), dict[int, list[int]]()
    while pending:
        maker = makers.get(pending.pop())
        if maker is not None and maker not in sources:
            reads = nodes[maker].reads
            sources[maker] = [makers[name] for name in reads if name in makers]
            pending += (name for name in reads if name not in needed)
            needed |= dict.fromkeys(reads)
    order = sorted(sources)
    if any(source >= at for at, own in sources.items() for source in own):
        try:
            order = list(TopologicalSorter(sources).static_order())
        except CycleError as error:
            title = nodes[error.args[1][0]].title
            raise ProgramError(f"the model is malformed: {title} depends on itself") from None
    kept = (nodes[at] for at in order)
    return OnnxGraph(
        inputs,
        outputs,
        tuple(replace(n, outputs=tuple(o * (o in needed) for o in n.outputs)) for n in kept),
        {name: each for name, each in stored.items() if name in needed or name in inputs},
        tuple(name for name in needed if name and name not in makers and name not in given),
    )
