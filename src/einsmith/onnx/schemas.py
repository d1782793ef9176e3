"""What the `onnx` package says of an operator: its signature, its defaults and its body."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import FunctionProto, GraphProto, TypeProto, helper, numpy_helper

from einsmith.onnx.data import TensorReader
from einsmith.onnx.structure import (
    AttributeReference,
    GraphParser,
    OnnxFunction,
    OnnxGraph,
    OnnxNode,
    Unreadable,
)
from einsmith.onnx.values import OnnxSequence, OnnxTensor, OnnxValue
from einsmith.ops.array import Declined, require

NEWEST_OPSET = 29
"""The converters know the operators as they are up to here. A later change may alter a meaning."""


_KINDS: dict[str, type] = {
    "INT": int,
    "FLOAT": float,
    "STRING": str,
    "GRAPH": OnnxGraph,
    "TENSOR": OnnxTensor,
    "SPARSE_TENSOR": OnnxTensor,
}


class OnnxSchema:
    def __init__(self, schema: Any, opset: int) -> None:
        self._schema, self._opset = schema, opset
        self.version: int = schema.since_version
        self.has_body: bool = schema.has_function or schema.has_context_dependent_function
        self._attributes = dict(schema.attributes)
        parser = GraphParser(TensorReader())
        given = ((name, each.default_value) for name, each in self._attributes.items())
        self.defaults = {name: parser.attribute(proto) for name, proto in given if proto.type}
        self._inputs = [
            (p.name, p.type_str, p.option.name, p.is_homogeneous) for p in schema.inputs
        ]
        self._outputs: list[str] = [each.type_str for each in schema.outputs]
        # Later versions add types, and exporters often use them early.
        newest = onnx.defs.get_schema(schema.name, schema.domain).inputs
        self._types = [
            {*own.types, *(newest[at].types if at < len(newest) else ())}
            for at, own in enumerate(schema.inputs)
        ]

    def faults(self, node: OnnxNode, attributes: Mapping[str, Any]) -> Iterator[str]:
        """How the node departs from the signature."""
        schema = self._schema
        if not schema.min_input <= len(node.inputs) <= schema.max_input:
            yield f"it cannot take {len(node.inputs)} inputs"
        if not schema.min_output <= len(node.outputs) <= schema.max_output:
            yield f"it cannot give {len(node.outputs)} outputs"
        for (name, _, option, _), given in zip(self._inputs, node.inputs, strict=False):
            if option == "Single" and not given:
                yield f"it lacks the input {name}"
        for name, value in attributes.items():
            if name in self._attributes and not _is_of(value, self._attributes[name].type.name):
                yield f"its attribute {name} is not of type {self._attributes[name].type.name}"
        for name, attribute in self._attributes.items():
            if attribute.required and name not in attributes:
                yield f"it lacks the attribute {name}"

    def has_attribute(self, name: str) -> bool:
        return name in self._attributes

    def bind_types(self, values: Sequence[OnnxValue]) -> dict[str, OnnxTensor]:
        """An input for each type variable. Raises `Declined` for types that are not allowed."""
        bound: dict[str, OnnxTensor] = {}
        for at, value in enumerate(values):
            place = min(at, len(self._inputs) - 1)
            (name, variable, _, is_homogeneous), types = self._inputs[place], self._types[place]
            if isinstance(value, OnnxSequence):
                require(any("seq(" in each for each in types), f"its input {name} is a sequence")
            elif value is not None:
                spelt = f"tensor({value.element})"
                is_allowed = spelt in types or f"optional({spelt})" in types
                require(is_allowed, f"its input {name} cannot be of type {value.element}")
                first = bound.setdefault(variable, value).element
                if is_homogeneous and first != value.element:
                    raise Declined(f"its inputs are of the types {first} and {value.element}")
        return bound

    def output_variable(self, at: int) -> str:
        return self._outputs[min(at, len(self._outputs) - 1)]

    def body(
        self, node: OnnxNode, attributes: Mapping[str, Any], values: Sequence[OnnxValue]
    ) -> OnnxFunction:
        """The function that the schema gives for these attributes and types."""
        schema = self._schema
        if not schema.has_context_dependent_function:
            version = self._nearest(schema.function_opset_versions)
            return _parsed(schema.get_function_with_opset_version(version))
        inputs = [f"input{at}" * (value is not None) for at, value in enumerate(values)]
        outputs = [f"output{at}" for at in range(len(node.outputs))]
        proto = helper.make_node(node.op, inputs, outputs, domain=node.domain)
        for name, value in attributes.items():
            kind = self._attributes[name].type.value
            proto.attribute.append(helper.make_attribute(name, _encoded(value), attr_type=kind))
        try:
            encoded = schema.get_context_dependent_function_with_opset_version(
                self._nearest(schema.context_dependent_function_opset_versions),
                proto.SerializeToString(),
                [_type_of(value).SerializeToString() for value in values],
            )
        except Exception as error:  # the package's C++ raises several kinds
            raise Declined(f"its schema has no body for it: {error}") from None
        require(encoded, "its schema has no body for these types and attributes")
        return _parsed(encoded)

    def _nearest(self, versions: Sequence[int]) -> int:
        return max((each for each in versions if each <= self._opset), default=min(versions))


def _is_of(value: Any, kind: str) -> bool:
    if isinstance(value, AttributeReference | Unreadable):
        return True
    if kind in ("INTS", "FLOATS", "STRINGS"):
        return isinstance(value, list) and all(_is_of(each, kind[:-1]) for each in value)
    return isinstance(value, _KINDS.get(kind, object))


@cache
def _schema(op: str, domain: str, opset: int) -> OnnxSchema | None:
    try:
        return OnnxSchema(onnx.defs.get_schema(op, opset, domain), opset)
    except onnx.defs.SchemaError:
        return None


def schema_of(node: OnnxNode, opsets: Mapping[str, int]) -> OnnxSchema | None:
    opset = opsets.get(node.domain, 0)
    return _schema(node.op, node.domain, opset) if 0 < opset < 2**31 else None


@lru_cache(maxsize=256)
def _parsed(encoded: bytes) -> OnnxFunction:
    return GraphParser(TensorReader()).function(FunctionProto.FromString(encoded))


def _encoded(value: Any) -> Any:
    if isinstance(value, OnnxGraph):
        return GraphProto.FromString(value.encoded)
    if isinstance(value, OnnxTensor):
        return numpy_helper.from_array(np.asarray(value.content).astype(value.element.numpy))
    return value


def _type_of(value: OnnxValue) -> TypeProto:
    if not isinstance(value, OnnxTensor):
        return TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(value.element.number, shape)
