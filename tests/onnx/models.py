"""Small ONNX models for tests, and ONNX Runtime as their reference."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import einsmith as es

IR_VERSION = 10


def parsed(text, opset=21, **initializers):
    """From ONNX's text form, with arrays as further initializers."""
    header = f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} {text}")
    stored = (numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items())
    model.graph.initializer.extend(stored)
    return model


def port(name, x, shape=None):
    number = helper.np_dtype_to_tensor_dtype(x.dtype)
    return helper.make_tensor_value_info(name, number, x.shape if shape is None else shape)


def assembled(nodes, inputs, outputs, opset=21, initializers=None):
    """`outputs` are names, whose types are left open."""
    stored = [numpy_helper.from_array(x, name) for name, x in (initializers or {}).items()]
    results = [*map(helper.make_empty_tensor_value_info, outputs)]
    graph = helper.make_graph(nodes, "graph", inputs, results, stored)
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)


def reference(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    encoded = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(encoded, options, providers=["CPUExecutionProvider"])
    return session.run(None, feeds)


def assert_alike(results, expected, levels=0):
    """Integers may differ by `levels`, where a float decides them by rounding."""
    results = results if isinstance(results, tuple) else (results,)
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind == "f":
            rtol = 1e-2 if theirs.itemsize == 2 else 1e-4
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol, rtol / 10 * max(float(largest), 1e-3))
        elif levels:
            gaps = abs(ours.astype(np.int64) - theirs)
            assert gaps.max(initial=0) <= levels and np.count_nonzero(gaps) <= 1 + gaps.size // 100
        else:
            np.testing.assert_array_equal(ours, theirs)


def check(model, *calls, **options):
    """Compares one `es.model` with ONNX Runtime on each dict of inputs, and gives it."""
    ours = es.model(model, **options)
    for feeds in calls:
        assert_alike(ours(**feeds), reference(model, feeds))
    return ours
