"""Runs a model's nodes on symbolic values, and so adds their operations to a graph."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from einsmith.errors import ProgramError, ShapeError
from einsmith.graph.builder import GraphBuilder
from einsmith.graph.sizes import volume
from einsmith.onnx.checks import Refusals, converter_of, reasons_against
from einsmith.onnx.context import NodeContext, TensorGraph
from einsmith.onnx.folding import folded
from einsmith.onnx.idioms import rewritten
from einsmith.onnx.legacy import upgraded
from einsmith.onnx.limits import (
    MAX_ELEMENTS,
    MAX_NESTING,
    MAX_NODES,
    MAX_RANK,
    LimitError,
    quoted,
    within,
)
from einsmith.onnx.schemas import OnnxSchema, schema_of
from einsmith.onnx.structure import (
    AttributeReference,
    FunctionKey,
    OnnxFunction,
    OnnxGraph,
    OnnxNode,
)
from einsmith.onnx.values import OnnxTensor, OnnxValue, Origin
from einsmith.ops.array import Declined, require

_SHOWN_INPUTS = 4
_MALFORMED = (ValueError, IndexError, TypeError, AttributeError, ArithmeticError)
"""What arithmetic on attributes and shapes raises where they do not fit each other."""


@dataclass(frozen=True)
class _CallFrame:
    """Where nodes run: in the model's graph, or in a call of a function."""

    names: MutableMapping[str, OnnxValue]
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    depth: int = 0


class Importer:
    def __init__(
        self, builder: GraphBuilder, functions: Mapping[FunctionKey, OnnxFunction]
    ) -> None:
        self.graph, self._functions, self._count = TensorGraph(builder), functions, 0

    def run(
        self, graph: OnnxGraph, opsets: Mapping[str, int], inputs: Mapping[str, OnnxValue]
    ) -> list[OnnxValue]:
        """After a node is refused, those that do not need it are still tried, for one message."""
        frame, refusals = _CallFrame({**graph.initializers, **inputs}, opsets), Refusals()  # type: ignore[dict-item]
        are_shapes = True
        for node in graph.nodes:
            if all(name in frame.names for name in node.reads):
                try:
                    self._run_node(node, frame)
                except LimitError:
                    raise
                except (Declined, ProgramError, ShapeError) as error:
                    are_shapes &= isinstance(error, ShapeError)
                    refusals.add(f"{node.operator}: {error}", self._place(node, frame))
        try:
            refusals.raise_any()
        except ProgramError as error:
            raise (ShapeError(str(error)) if are_shapes else error) from None
        return [frame.names[name] for name in graph.outputs]

    def _place(self, node: OnnxNode, frame: _CallFrame) -> str:
        given = (frame.names.get(name) for name in node.inputs[:_SHOWN_INPUTS])
        hint = self.graph.builder.hint
        shown = [f"{x.element}{[*map(hint, x.shape)]}" for x in given if isinstance(x, OnnxTensor)]
        return quoted(node.name) + f", of {', '.join(shown)}" * bool(shown)

    def _run_graph(self, outer: _CallFrame, graph: OnnxGraph, inputs: Sequence[OnnxValue]) -> Any:
        count = len(graph.inputs)
        is_given = len(inputs) <= count and {*graph.inputs[len(inputs) :]} <= {*graph.initializers}
        require(is_given, f"its subgraph takes {count} inputs, and is given {len(inputs)}")
        own: Any = {**graph.initializers, **dict(zip(graph.inputs, inputs, strict=False))}
        frame = replace(outer, names=ChainMap(own, outer.names), depth=outer.depth + 1)
        within(frame.depth, MAX_NESTING, "the nesting of subgraphs and functions")
        self._spend()
        for node in graph.nodes:
            try:
                self._run_node(node, frame)
            except Declined as error:
                raise Declined(f"in {node.title}, {error}") from None
        return [frame.names.get(name) for name in graph.outputs]  # a body may omit optional ones

    def _spend(self) -> None:
        self._count += 1
        within(self._count, MAX_NODES, "the number of nodes, with loops unrolled,")

    def _run_node(self, node: OnnxNode, frame: _CallFrame) -> None:
        self._spend()
        for name in node.inputs:
            require(not name or name in frame.names, f"nothing assigns {quoted(name)}")
        inputs = [frame.names[name] if name else None for name in node.inputs]
        attributes = _resolved(node.attributes, frame.attributes)
        if function := self._functions.get(node.key):
            results = self._call(function, attributes, inputs, frame)
        else:
            schema = schema_of(node, frame.opsets)
            if frame.depth:  # a body's attributes, and a schema's whole body, are only now known
                for reason in reasons_against(node, schema, attributes):
                    raise Declined(reason)
            assert schema is not None
            try:
                results = self._convert(node, schema, attributes, inputs, frame)
            except RecursionError:
                raise LimitError(f"the sizes at {node.title} nest too deeply") from None
            except _MALFORMED as error:
                raise Declined(f"its inputs and attributes do not fit ({error})") from error
        for at, name in enumerate(node.outputs):
            if name:
                require(at < len(results), f"it has no output {at}")
                frame.names[name] = self._checked(results[at], name)

    def _call(
        self,
        function: OnnxFunction,
        attributes: Mapping[str, Any],
        inputs: Sequence[OnnxValue],
        caller: _CallFrame,
    ) -> Any:
        opsets, given = {**caller.opsets, **function.opsets}, {**function.defaults, **attributes}
        absent = [None] * (len(function.body.inputs) - len(inputs))
        frame = replace(caller, opsets=opsets, attributes=given)
        return self._run_graph(frame, function.body, [*inputs, *absent])

    def _convert(
        self,
        node: OnnxNode,
        schema: OnnxSchema,
        given: Mapping[str, Any],
        inputs: Sequence[OnnxValue],
        frame: _CallFrame,
    ) -> Sequence[OnnxValue]:
        types, attributes = schema.bind_types(inputs), {**schema.defaults, **given}
        results: Any = NotImplemented
        if converter := converter_of(node, schema):
            wanted, subgraph = [*map(bool, node.outputs)], partial(self._run_graph, frame)
            c = NodeContext(self.graph, frame.opsets[node.domain], wanted, subgraph)
            values, keywords = upgraded(c, node.op, inputs, attributes)
            results = folded(c, node.op, values, keywords)
            if results is None:
                results = rewritten(c, node.op, values, keywords) or converter.function(
                    c, *values, **keywords
                )
                if isinstance(results, OnnxTensor) and not any(results is x for x in values):
                    results = replace(results, origin=Origin(node.op, values, keywords))
        if results is NotImplemented:  # a converter may leave rare forms to the schema's body
            return self._call(schema.body(node, given, inputs), attributes, inputs, frame)  # type: ignore[no-any-return]
        listed = list(results) if isinstance(results, tuple | list) else [results]
        for at, x in enumerate(listed):
            like = types.get(schema.output_variable(at))
            if (
                like
                and like.element.is_widened
                and isinstance(x, OnnxTensor)
                and not node.subgraphs
            ):
                listed[at] = replace(x, element=like.element)
        return listed

    def _checked(self, value: OnnxValue, name: str) -> OnnxValue:
        if isinstance(value, OnnxTensor):
            shape = [*map(self.graph.builder.hint, value.shape)]
            within(len(shape), MAX_RANK, f"the rank of {quoted(name)}")
            require(min(shape, default=0) >= 0, f"its result would have the shape {shape}")
            within(max([volume(shape), *shape]), MAX_ELEMENTS, f"the size of {quoted(name)}")
        return value


def _resolved(attributes: Mapping[str, Any], of_call: Mapping[str, Any]) -> dict[str, Any]:
    """An attribute that refers to one that the call lacks is itself absent."""
    pairs = (
        (name, of_call.get(value.name) if isinstance(value, AttributeReference) else value)
        for name, value in attributes.items()
    )
    return {name: value for name, value in pairs if value is not None}
