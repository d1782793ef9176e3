"""A call of the vendor library as data. It stands in a launch list like any kernel."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from einsmith.codegen.source import Argument, Source
from einsmith.ir.expr import Param, Size, Tensor
from einsmith.ir.walk import hint
from einsmith.runtime.artifact import VENDOR_LANGUAGE
from einsmith.runtime.codec import dump_size, load_size, require_version

_VERSION = 1


@dataclass(frozen=True)
class VendorView:
    """A tensor as the library takes it. The offset and strides count elements."""

    tensor: Tensor
    offset: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


@dataclass(frozen=True)
class VendorCall:
    operator: str
    """A key of `runtime.aten.OPERATORS`."""
    views: Mapping[str, VendorView]
    """By the operator's names for them. `out` is the one that it writes."""
    options: Mapping[str, Any]
    """JSON values. `alpha` and `beta` are lists of factors: numbers, and names of `params`."""
    params: tuple[Param, ...] = ()

    def __str__(self) -> str:
        views = (
            f"{role}={view.tensor.name}{[*map(hint, view.shape)]}"
            for role, view in self.views.items()
        )
        return f"aten.{self.operator}({', '.join(views)})"

    def source(self) -> Source:
        fields = {"version": _VERSION, "operator": self.operator, "options": dict(self.options)}
        for role, view in self.views.items():
            fields[role] = {
                "tensor": view.tensor.name,
                "offset": dump_size(view.offset),
                "shape": [*map(dump_size, view.shape)],
                "strides": [*map(dump_size, view.strides)],
            }
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
        text = "{\n" + ",\n".join(lines) + "\n}\n"
        tensors = dict.fromkeys(view.tensor for view in self.views.values())
        arguments: tuple[Argument, ...] = (*tensors, *self.params)
        return Source(
            self.operator, VENDOR_LANGUAGE, text, arguments, (self.views["out"].tensor,), 1
        )

    @staticmethod
    def read(source: Source, code: bytes) -> VendorCall:
        """`code` is the source's text, which is all that building it gives."""
        fields = json.loads(code)
        require_version(fields["version"], _VERSION, "a call of the vendor library")
        tensors = {each.name: each for each in source.arguments if isinstance(each, Tensor)}
        views = {
            role: VendorView(
                tensors[view["tensor"]],
                load_size(view["offset"]),
                tuple(map(load_size, view["shape"])),
                tuple(map(load_size, view["strides"])),
            )
            for role, view in fields.items()
            if role not in ("version", "operator", "options")
        }
        params = tuple(each for each in source.arguments if isinstance(each, Param))
        return VendorCall(fields["operator"], views, fields["options"], params)
