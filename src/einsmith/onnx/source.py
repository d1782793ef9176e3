"""An ONNX file or `ModelProto` as the source of `es.model`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto, ValueInfoProto
from onnx.defs import onnx_opset_version

from einsmith.errors import ProgramError
from einsmith.graph.builder import GraphBuilder
from einsmith.graph.source import Port
from einsmith.graph.values import View
from einsmith.onnx.checks import ModelChecker, Refusals
from einsmith.onnx.data import TensorReader
from einsmith.onnx.elements import ELEMENTS, OnnxType, type_name
from einsmith.onnx.importer import Importer
from einsmith.onnx.limits import MAX_FILE_BYTES, MAX_RANK, quoted, within
from einsmith.onnx.structure import (
    FunctionKey,
    GraphParser,
    OnnxFunction,
    OnnxGraph,
    domain_of,
    opsets_of,
)
from einsmith.onnx.values import NumpyArray, OnnxTensor
from einsmith.onnx.weights import with_weights_marked


@dataclass(frozen=True, eq=False)
class OnnxSource:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    defaults: Mapping[str, NumpyArray]
    elements: Mapping[str, OnnxType]
    """Of the inputs and outputs that declare one. A port has the type that it is held in."""
    graph: OnnxGraph
    functions: Mapping[FunctionKey, OnnxFunction]
    opsets: Mapping[str, int]

    def build(self, b: GraphBuilder, inputs: Mapping[str, View], /) -> Sequence[View]:
        given = {
            name: OnnxTensor(view, self.elements[name])
            for name, view in inputs.items()
            if name not in self.defaults or not b.is_constant(view)
        }
        importer, views = Importer(b, self.functions), []
        results = importer.run(self.graph, self.opsets, given)
        for name, x in zip(self.graph.outputs, results, strict=True):
            if not isinstance(x, OnnxTensor):
                raise ProgramError(f"the output {quoted(name)} is a sequence or is absent")
            if self.elements.get(name, x.element) != x.element:
                raise ProgramError(
                    f"the output {quoted(name)} is declared as {self.elements[name]},"
                    f" and is of type {x.element}"
                )
            views.append(importer.graph.view(x))
        return views


def read(model: Path | ModelProto) -> OnnxSource:
    """Raises one `ProgramError` that names all that is not supported, or is missing."""
    path, proto = (None, model) if isinstance(model, ModelProto) else (model, _load(model))
    if not proto.HasField("graph") or not proto.opset_import:
        lacking = "list of opsets" if proto.HasField("graph") else "graph"
        about = quoted(path.name) if path else "the model"
        raise ProgramError(f"{about} is truncated, or is no ONNX model: it has no {lacking}")
    parser, refusals = GraphParser(TensorReader(path)), Refusals()
    graph, opsets = with_weights_marked(parser.graph(proto.graph)), opsets_of(proto.opset_import)
    functions = {
        (domain_of(each.domain), each.name, each.overload): parser.function(each)
        for each in proto.functions
    }
    if opsets.get("", 0) > (newest := onnx_opset_version()):
        lack = f"opset {opsets['']} is not supported: the onnx package here knows up to {newest}"
        refusals.add(lack, "the model")
    checker = ModelChecker(functions, refusals)
    checker.check(graph, opsets)
    checker.check_closed(graph)
    if len(set(graph.inputs)) < len(graph.inputs) or "" in (*graph.inputs, *graph.outputs):
        refusals.add("an input's name is repeated, or a name is empty", "the graph")
    if not graph.outputs:
        refusals.add("it has no outputs", "the graph")
    ports, elements = dict[tuple[str, str], Port](), dict[str, OnnxType]()
    for side, names, infos in (
        ("input", graph.inputs, proto.graph.input),
        ("output", graph.outputs, proto.graph.output),
    ):
        for name, info in zip(names, infos, strict=True):
            if side == "input" and name in graph.initializers:
                continue
            if reason := _reason_against(info, side):
                refusals.add(reason, f"the {side} {quoted(name)}")
            else:
                ports[side, name] = _port(name, info)
                if element := ELEMENTS.get(info.type.tensor_type.elem_type):
                    elements.setdefault(name, element)
    refusals.raise_any()
    stored = {n: x for n in graph.inputs if isinstance(x := graph.initializers.get(n), OnnxTensor)}
    return OnnxSource(
        tuple(ports["input", name] for name in graph.inputs if name not in stored),
        tuple(ports["output", name] for name in graph.outputs),
        {name: x.content for name, x in stored.items() if not isinstance(x.content, View)},
        elements | {name: x.element for name, x in stored.items()},
        replace(graph, inputs=()),
        functions,
        opsets,
    )


def _load(path: Path) -> ModelProto:
    try:
        if path.exists() and not path.is_file():
            raise ProgramError(f"{quoted(str(path))} is not a regular file")
        within(path.stat().st_size, MAX_FILE_BYTES, "the number of bytes in its file")
        proto: ModelProto = ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise ProgramError(f"the model {str(path)!r} cannot be read: {error.strerror}") from None
    except DecodeError:
        causes = "is truncated or damaged, nests too deeply, or is no ONNX model"
        raise ProgramError(f"{quoted(path.name)} {causes}") from None
    return proto


def _reason_against(info: ValueInfoProto, side: str) -> str | None:
    kind, number = info.type.WhichOneof("value"), info.type.tensor_type.elem_type
    if kind not in (None, "tensor_type"):
        return f"the type {kind.removesuffix('_type')} is not supported for an input or an output"
    if number == 0:
        return "an input has no type" if side == "input" else None
    return None if number in ELEMENTS else f"the type {type_name(number)} is not supported"


def _port(name: str, info: ValueInfoProto) -> Port:
    """Some exporters write -1 or "?" for a size that varies."""
    declared = info.type.tensor_type
    within(len(declared.shape.dim), MAX_RANK, f"the rank of {quoted(name)}")
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (None if dim.dim_param in ("", "?", "None", "-1", "*") else str(dim.dim_param))
        for dim in declared.shape.dim
    )
    element = ELEMENTS.get(declared.elem_type)
    label = element.dtype.label if element else "?"
    return Port(name, label, shape if declared.HasField("shape") else None)
