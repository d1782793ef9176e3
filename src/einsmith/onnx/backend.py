"""An `onnx.backend` back end: `prepare`, `run_model`, `run_node` and `supports_device`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper
from onnx.backend import base

from einsmith.api.model import model as load_model
from einsmith.backends.registry import driver_for
from einsmith.errors import Error, ProgramError, TargetError
from einsmith.onnx.source import OnnxSource, read

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_TARGETS = {"CPU": "cpu", "CUDA": "cuda"}


class PreparedModel(base.BackendRep):
    def __init__(self, proto: ModelProto, **options: Any) -> None:
        self.model = load_model(proto, **options)
        self._source = cast(OnnxSource, self.model._source)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the graph's order, a dict by name, or one array."""
        source = self._source
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [*(port.name for port in source.inputs), *source.defaults]
            if len(listed) > len(names):
                raise TypeError(f"the model takes {len(names)} inputs, and is given {len(listed)}")
            inputs = dict(zip(names, listed, strict=False))
        results = self.model(**{name: self._held(name, x) for name, x in inputs.items()})
        names = [port.name for port in source.outputs]
        pairs = zip(names, results if isinstance(results, tuple) else [results], strict=True)
        outputs: Any = base.namedtupledict("Outputs", names)
        return outputs(*(self._declared(name, x) for name, x in pairs))  # type: ignore[no-any-return]

    def _held(self, name: str, x: Any) -> Any:
        array = numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x)
        element = self._source.elements.get(name)
        is_widened = element and element.is_widened and array.dtype == element.numpy
        return array.astype(element.dtype.numpy) if element and is_widened else array

    def _declared(self, name: str, x: Any) -> Any:
        element = self._source.elements.get(name)
        return np.asarray(x).astype(element.numpy, copy=False) if element else np.asarray(x)


class EinsmithBackend(base.Backend):
    """Keywords are the options of `es.model`, such as `target`."""

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            read(model)
        except ProgramError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        kind, _, index = device.partition(":")
        if kind not in _TARGETS or index not in ("", "0"):
            raise TargetError(f"the device is 'CPU' or 'CUDA', not {device!r}")
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return PreparedModel(model, **{"target": _TARGETS[kind], **options})

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        names = [*filter(None, node.input)]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(x) for name, x in given.items()}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.pop("opset_version", 1 if node.domain else defs.onnx_opset_version())
        graph = helper.make_graph([node], node.op_type, ports, results)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, opset)])
        return cls.run_model(model, arrays, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, index = device.partition(":")
        try:
            return kind in _TARGETS and index in ("", "0") and bool(driver_for(_TARGETS[kind], 0))
        except Error:
            return False


is_compatible = EinsmithBackend.is_compatible
prepare = EinsmithBackend.prepare
run_model = EinsmithBackend.run_model
run_node = EinsmithBackend.run_node
supports_device = EinsmithBackend.supports_device
