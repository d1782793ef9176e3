"""Models that ONNX Runtime's own quantiser makes, in both of its formats."""

import re

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import einsmith as es
from tests.onnx.models import parsed, reference

random = np.random.default_rng(0)

NETWORK = """g (float[n, 16, 12, 12] x) => (float[n, 32] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, first, bias) b = Relu(a)
    c = Conv<pads = [0, 0, 1, 1], strides = [2, 2], group = 32>(b, depthwise)
    flat = Flatten(c) d = MatMul(flat, wide) y = Gemm<transB = 1>(d, last, bias)
}"""
SHAPES = {
    "first": (32, 16, 3, 3),
    "bias": (32,),
    "depthwise": (32, 1, 3, 3),
    "wide": (32 * 36, 64),
    "last": (32, 64),
}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self._left = [{"x": x}]

    def get_next(self):
        return self._left.pop() if self._left else None


def quantised(folder, x, activations, **options):
    weights = {
        name: random.standard_normal(shape, np.float32) / 9 for name, shape in SHAPES.items()
    }
    onnx.save(parsed(NETWORK, **weights), folder / "float.onnx")
    kind = quantization.QuantType[activations]
    paths = folder / "float.onnx", folder / "quantised.onnx"
    quantization.quantize_static(*paths, Calibration(x), activation_type=kind, **options)
    return paths[1]


FORMS = [
    ("QUInt8", {"per_channel": True}),
    ("QInt8", {}),
    ("QUInt8", {"weight_type": quantization.QuantType.QUInt8}),
    (
        "QUInt8",
        {
            "quant_format": quantization.QuantFormat.QOperator,
            "op_types_to_quantize": ["Conv", "MatMul"],
            "reduce_range": True,  # or ONNX Runtime saturates without VNNI
        },
    ),
]


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("activations", "options"), FORMS)
def test_results_are_within_a_level_or_two(tmp_path, where, activations, options):
    x = random.standard_normal((3, 16, 12, 12), np.float32) + 0.5
    path = quantised(tmp_path, x, activations, **options)
    ours, (theirs,) = es.model(path, target=where)(x), reference(path, {"x": x})
    level = np.ptp(theirs) / 255
    assert abs(ours - theirs).max() < 2.5 * level and abs(ours - theirs).mean() < level / 4


@pytest.mark.parametrize(("where", "count"), [("cpu:amx", 3), ("cuda:sm_90", 3), ("cpu:avx2", 0)])
def test_layers_run_in_integers_where_the_matrix_unit_takes_them(tmp_path, where, count):
    path = quantised(tmp_path, random.standard_normal((3, 16, 12, 12), np.float32), "QUInt8")
    text = es.model(path, target=where).explain(es.Spec("float32", (256, 16, 12, 12)))
    assert len(re.findall(r"instruction: .* on int8", text)) == count
    assert "on int32" not in text
