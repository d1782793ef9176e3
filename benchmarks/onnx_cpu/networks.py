"""Four networks as ONNX graphs with random weights, in the operators that PyTorch exports.

The weights keep the activations near 1 at every depth, as trained ones do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Feeds = dict[str, np.ndarray[Any, Any]]

LENGTH = 128
_OPSET, _IR_VERSION, _WORDS = 17, 9, 30522


class GraphWriter:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []

    def constant(self, values: Any, dtype: type = np.float32) -> str:
        name = f"w{len(self._weights)}"
        self._weights.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def random(self, *shape: int, deviation: float = 0.1, mean: float = 0) -> str:
        values = self.rng.random(shape, np.float32)
        return self.constant((values - 0.5) * (deviation * math.sqrt(12)) + mean)

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"t{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def conv(
        self, x: str, channels: int, filters: int, taps: int = 1, stride: int = 1, **rest: float
    ) -> str:
        """With its batch norm folded in, as the exporter leaves it."""
        group, gain = int(rest.get("group", 1)), rest.get("gain", 2)
        deviation = math.sqrt(gain * group / channels) / taps
        weights = self.random(filters, channels // group, taps, taps, deviation=deviation)
        window = {"kernel_shape": [taps] * 2, "strides": [stride] * 2, "pads": [taps // 2] * 4}
        return self.node("Conv", x, weights, self.random(filters), group=group, **window)

    def linear(self, x: str, depth: int, width: int) -> str:
        product = self.node("MatMul", x, self.random(depth, width, deviation=depth**-0.5))
        return self.node("Add", self.random(width), product)

    def classes(self, x: str, channels: int) -> str:
        pooled = self.node("Flatten", self.node("GlobalAveragePool", x))
        weights = self.random(1000, channels, deviation=channels**-0.5)
        return self.node("Gemm", pooled, weights, self.random(1000), transB=1)

    def model(self, feeds: Feeds, result: str, shape: Sequence[int]) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        output = helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, shape)
        graph = helper.make_graph(self._nodes, "network", inputs, [output], self._weights)
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


def resnet_50(batch: int) -> tuple[onnx.ModelProto, Feeds]:
    g = GraphWriter()
    relu, channels = partial(g.node, "Relu"), 64
    x = relu(g.conv("image", 3, channels, 7, 2))
    x = g.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = relu(g.conv(relu(g.conv(x, channels, width)), width, width, 3, stride))
            y = g.conv(y, width, 4 * width, gain=0.2)
            x = x if block else g.conv(x, channels, 4 * width, 1, stride, gain=1)
            x, channels = relu(g.node("Add", y, x)), 4 * width
    feeds = {"image": g.rng.standard_normal((batch, 3, 224, 224), np.float32)}
    return g.model(feeds, g.classes(x, channels), (batch, 1000)), feeds


def mobilenet_v2(batch: int) -> tuple[onnx.ModelProto, Feeds]:
    g, channels = GraphWriter(), 32

    def relu6(x: str) -> str:
        return g.node("Clip", x, g.constant(0), g.constant(6))

    x = relu6(g.conv("image", 3, channels, 3, 2))
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for filters, blocks, first_stride in stages:
        for block in range(blocks):
            wide = channels * (1 if filters == 16 else 6)
            y = x if wide == channels else relu6(g.conv(x, channels, wide))
            y = relu6(g.conv(y, wide, wide, 3, 1 if block else first_stride, group=wide))
            y = g.conv(y, wide, filters, gain=0.7)
            x, channels = g.node("Add", x, y) if block else y, filters
    x = relu6(g.conv(x, channels, 1280))
    feeds = {"image": g.rng.standard_normal((batch, 3, 224, 224), np.float32)}
    return g.model(feeds, g.classes(x, 1280), (batch, 1000)), feeds


def bert(batch: int, layers: int, width: int, heads: int = 12) -> tuple[onnx.ModelProto, Feeds]:
    g, head = GraphWriter(), width // heads
    integers = partial(g.constant, dtype=np.int64)

    def norm(x: str) -> str:
        parameters = g.random(width, mean=1), g.random(width)
        return g.node("LayerNormalization", x, *parameters, axis=-1, epsilon=1e-12)

    def by_heads(x: str, order: list[int]) -> str:
        parts = g.node("Reshape", g.linear(x, width, width), integers([0, 0, heads, head]))
        return g.node("Transpose", parts, perm=order)

    x = g.node("Gather", g.random(_WORDS, width), "input_ids")
    x = g.node("Add", x, g.node("Gather", g.random(2, width), "token_type_ids"))
    x = norm(g.node("Add", x, g.random(1, LENGTH, width)))
    mask = g.node("Unsqueeze", g.node("Unsqueeze", "attention_mask", integers([1])), integers([2]))
    mask = g.node("Sub", g.constant(1), g.node("Cast", mask, to=onnx.TensorProto.FLOAT))
    mask = g.node("Mul", mask, g.constant(np.finfo(np.float32).min))
    for _ in range(layers):
        q, k, v = (by_heads(x, order) for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
        scores = g.node("Div", g.node("MatMul", q, k), g.constant(math.sqrt(head)))
        weights = g.node("Softmax", g.node("Add", scores, mask), axis=3)
        y = g.node("Transpose", g.node("MatMul", weights, v), perm=[0, 2, 1, 3])
        y = g.linear(g.node("Reshape", y, integers([0, 0, width])), width, width)
        x = norm(g.node("Add", y, x))
        y = g.linear(x, width, 4 * width)
        gate = g.node("Add", g.node("Erf", g.node("Div", y, g.constant(2**0.5))), g.constant(1))
        y = g.node("Mul", g.node("Mul", y, gate), g.constant(0.5))
        x = norm(g.node("Add", g.linear(y, 4 * width, width), x))
    feeds = {
        "input_ids": g.rng.integers(0, _WORDS, (batch, LENGTH)),
        "attention_mask": np.ones((batch, LENGTH), np.int64),
        "token_type_ids": g.rng.integers(0, 2, (batch, LENGTH)),
    }
    return g.model(feeds, x, (batch, LENGTH, width)), feeds


NETWORKS: dict[str, Callable[[int], tuple[onnx.ModelProto, Feeds]]] = {
    "resnet-50": resnet_50,
    "mobilenet-v2": mobilenet_v2,
    "bert-base": partial(bert, layers=12, width=768),
    "minilm": partial(bert, layers=6, width=384),
}
