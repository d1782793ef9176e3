"""One program on random data, held against the reference evaluator."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from einsmith.api.library import Array
from einsmith.api.op import Op, op
from einsmith.backends.registry import device_for
from einsmith.errors import TargetError
from einsmith.ir.dtypes import DTYPES
from einsmith.reference.sampling import expect

_DECLARATION = re.compile(r"(\w+)=(\w+)\[([\d,]*)\](?:<(\d+))?")


class Failure(AssertionError):
    """A back end broke a rule."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise Failure(rule)


@dataclass(frozen=True)
class Case:
    text: str
    tensors: str
    """Such as `x=float32[3,4] ids=int64[9]<3`, where the integers are from 0 to below 3."""
    outputs: str = ""
    scalars: Mapping[str, bool | int | float] = field(default_factory=dict)

    def op(self, target: str, **options: Any) -> Op:
        return op(self.text, outputs=self.outputs.split() or None, target=target, **options)

    def arguments(self) -> dict[str, Any]:
        random = np.random.default_rng(zlib.crc32(self.text.encode()))
        values: dict[str, Any] = dict(self.scalars)
        for name, label, sizes, limit in _DECLARATION.findall(self.tensors):
            dtype, shape = DTYPES[label], tuple(map(int, filter(None, sizes.split(","))))
            low, high = (0, int(limit) - 1) if limit else (0, 0) if dtype.is_float else dtype.limits
            if dtype.is_float:
                values[name] = np.asarray(random.standard_normal(shape)).astype(dtype.numpy)
            else:
                values[name] = random.integers(low, high, shape, dtype.numpy, endpoint=True)
        return values

    def run(self, target: str, config: str | None = None) -> str:
        return hold(self.op(target, config=config), self.arguments(), target)


def hold(tried: Op, arguments: Mapping[str, Any], target: str) -> str:
    """Says how the op passed: by right values, or by naming a type that the profile refuses."""
    try:
        program = tried._variant(arguments).program
        expected = expect(program, arguments)
        results = tried(arguments)
    except TargetError as error:
        if named := [label for label in device_for(target).refused if label in str(error)]:
            return f"passed: {named[0]} is refused by name"
        raise
    results = results if isinstance(results, tuple) else (results,)
    found: dict[str, Array] = {**arguments, **dict(zip(tried.outputs, results, strict=True))}
    for name, wanted in expected.items():
        got = found[name]
        require(got.shape == wanted.value.shape, f"{name} has the shape {got.shape}")
        wrong = np.argwhere(~wanted.accepts(got))
        if len(wrong):
            at = tuple(wrong[0])
            raise Failure(
                f"{len(wrong)} of {got.size} values are wrong in {tried.text!r}:"
                f" {name}{[*map(int, at)]} is {got[at]}, not {wanted.value[at]}"
            )
    return "passed"
