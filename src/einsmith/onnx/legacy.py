"""Old opsets' nodes in today's form. Most differences are attributes that became inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from einsmith.ir.dtypes import FLOAT32
from einsmith.onnx.context import NodeContext
from einsmith.onnx.values import OnnxTensor

_REDUCTIONS = (
    *("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"),
)
_NOW_INPUTS: Mapping[str, Mapping[str, int]] = {
    **{f"Reduce{name}": {"axes": 1} for name in _REDUCTIONS},
    "Clip": {"min": 1, "max": 2},
    "DFT": {"axis": 2},
    "Dropout": {"ratio": 1},
    "Pad": {"pads": 1, "value": 2},
    "Reshape": {"shape": 1},
    "Slice": {"starts": 1, "ends": 2, "axes": 3},
    "Split": {"split": 1},
    "Squeeze": {"axes": 1},
    "TopK": {"k": 1},
    "Unsqueeze": {"axes": 1},
    "Upsample": {"scales": 1},
}
_ALIGNED_BY_AXIS = (
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Pow",
    "And",
    "Or",
    "Xor",
    "Equal",
    "Less",
    "Greater",
)
_IDLE = ("consumed_inputs", "broadcast")


def is_upgraded(op: str, attribute: str) -> bool:
    is_axis = attribute == "axis" and op in _ALIGNED_BY_AXIS
    return is_axis or attribute in _IDLE or attribute in _NOW_INPUTS.get(op, ())


def upgraded(
    c: NodeContext, op: str, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    values = list(inputs)
    for name, at in _NOW_INPUTS.get(op, {}).items():
        if name in attributes:
            values += [None] * (at + 1 - len(values))
            values[at] = _tensor(attributes[name], values[0])
    if op in _ALIGNED_BY_AXIS and "axis" in attributes:
        x, y = values
        trailing = x.ndim - attributes["axis"] % max(x.ndim, 1) - y.ndim
        values[1] = c.reshape(y, (*y.shape, *[1] * trailing))
    if op == "PRelu" and c.opset < 7 and values[1].ndim == 1:  # a slope for each channel
        values[1] = c.reshape(values[1], (*values[1].shape, *[1] * (values[0].ndim - 2)))
    return values, {name: each for name, each in attributes.items() if not is_upgraded(op, name)}


def _tensor(value: Any, first: OnnxTensor) -> OnnxTensor:
    array = np.array(value)
    if array.dtype.kind != "f" or not array.size:
        return OnnxTensor.of(array.astype(np.int64))
    with np.errstate(all="ignore"):  # Clip's defaults are float32's limits
        return OnnxTensor.of(array.astype((FLOAT32 if array.ndim else first.dtype).numpy))
