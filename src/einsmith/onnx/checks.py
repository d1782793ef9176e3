"""Finds all that a model has and Einsmith lacks, before any size is known."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from einsmith.errors import ProgramError
from einsmith.onnx.elements import ELEMENTS, type_name
from einsmith.onnx.legacy import is_upgraded
from einsmith.onnx.limits import MAX_NESTING, MAX_NODES, quoted, within
from einsmith.onnx.registry import Converter, converters
from einsmith.onnx.schemas import NEWEST_OPSET, OnnxSchema, schema_of
from einsmith.onnx.structure import (
    AttributeReference,
    FunctionKey,
    OnnxFunction,
    OnnxGraph,
    OnnxNode,
    Unreadable,
)

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_MOST_LINES = 300
_RANDOM = "it draws random numbers"
_DATA_SIZED = "the size of its result depends on data"
_REASONS = {
    **dict.fromkeys(("Bernoulli", "Multinomial", "RandomNormal", "RandomUniform"), _RANDOM),
    **dict.fromkeys(("RandomNormalLike", "RandomUniformLike"), _RANDOM),
    **dict.fromkeys(("NonMaxSuppression", "Unique"), _DATA_SIZED),
}


class Refusals:
    """Reasons, each with the places where it holds. They are raised together."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def add(self, reason: str, place: str) -> None:
        self._places.setdefault(reason, []).append(place)

    def raise_any(self) -> None:
        lines = [
            f"  {reason} (at {places[0]}{f', and {len(places) - 1} more' * (len(places) > 1)})"
            for reason, places in self._places.items()
        ]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
        if lines:
            raise ProgramError("\n".join(["the model cannot be compiled:", *lines]))


def converter_of(node: OnnxNode, schema: OnnxSchema) -> Converter | None:
    name = f"{node.domain}.{node.op}" if node.domain else node.op
    return converters().get(name) if schema.version <= NEWEST_OPSET else None


def reasons_against(
    node: OnnxNode, schema: OnnxSchema | None, attributes: Mapping[str, Any]
) -> Iterator[str]:
    """For a node that calls none of the model's functions."""
    name = node.operator
    converter = schema and converter_of(node, schema)
    reason = _REASONS.get(node.op) if not node.domain else None
    if schema is None or reason or not (converter or schema.has_body):
        is_later = schema is not None and schema.version > NEWEST_OPSET
        version = f" of opset {schema.version}" if schema and is_later else ""
        yield f"the operator {name}{version} is not supported" + (f": {reason}" if reason else "")
        return
    if faults := [*schema.faults(node, attributes)]:
        yield from (f"{name} is malformed: {fault}" for fault in faults)
        return
    for key, value in {**schema.defaults, **attributes}.items():
        if not schema.has_attribute(key):
            yield f"{name} is malformed: its opset gives it no attribute {quoted(key)}"
        elif isinstance(value, Unreadable):
            yield value.reason
        elif isinstance(value, AttributeReference):
            continue
        elif key in _TYPE_ATTRIBUTES and isinstance(value, int) and value not in (0, *ELEMENTS):
            yield f"the type {type_name(value)} is not supported"
        elif not converter or is_upgraded(node.op, key):
            continue
        elif key not in converter.attributes:
            yield f"the attribute {key} of {name} is not supported"
        elif key in converter.choices and value not in converter.choices[key]:
            shown = quoted(value) if isinstance(value, str) else str(value)[:40]
            yield f"{name} with {key}={shown} is not supported"


class ModelChecker:
    def __init__(self, functions: Mapping[FunctionKey, OnnxFunction], refusals: Refusals) -> None:
        self._functions, self._refusals = functions, refusals
        self._extents: dict[FunctionKey, tuple[int, int] | None] = {}

    def check(self, graph: OnnxGraph, opsets: Mapping[str, int], depth: int = 0) -> tuple[int, int]:
        """Gives the number of its nodes with functions expanded, and how deeply they nest."""
        within(depth, MAX_NESTING, "the nesting of subgraphs and functions")
        for name, stored in graph.initializers.items():
            if isinstance(stored, Unreadable):
                self._refusals.add(stored.reason, f"the initializer {quoted(name)}")
        count, height = len(graph.nodes), 0
        for node in graph.nodes:
            inner = [self.check(each, opsets, depth + 1) for each in node.subgraphs]
            if node.key in self._functions:
                inner.append(self._call(node, opsets, depth + 1))
            else:
                for reason in reasons_against(node, schema_of(node, opsets), node.attributes):
                    self._refusals.add(reason, quoted(node.name))
            for own_count, own_height in inner:
                count, height = count + own_count, max(height, own_height + 1)
        within(depth + height, MAX_NESTING, "the nesting of subgraphs and functions")
        within(count, MAX_NODES, "the number of nodes, with functions expanded,")
        return count, height

    def check_closed(self, graph: OnnxGraph) -> None:
        for name in graph.captured:
            self._refusals.add("a name is read that nothing assigns", quoted(name))

    def _call(self, node: OnnxNode, opsets: Mapping[str, int], depth: int) -> tuple[int, int]:
        function = self._functions[node.key]
        body = function.body
        if len(node.inputs) > len(body.inputs) or len(node.outputs) > len(body.outputs):
            reason = f"{node.operator} is malformed: its function has fewer inputs or outputs"
            self._refusals.add(reason, quoted(node.name))
        if node.key not in self._extents:
            self._extents[node.key] = None
            self.check_closed(body)
            self._extents[node.key] = self.check(body, {**opsets, **function.opsets}, depth)
        if (extent := self._extents[node.key]) is None:
            self._refusals.add(f"the function {node.operator} calls itself", quoted(node.name))
        return extent or (0, 0)
