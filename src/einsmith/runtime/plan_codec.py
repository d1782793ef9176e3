"""Launch plans as JSON values. Loading raises `FormatError`, and runs nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from einsmith.errors import ShapeError
from einsmith.ir.expr import Param, Tensor, as_expr
from einsmith.runtime.codec import (
    FormatError,
    checked_blob,
    decoding,
    digest,
    dump_artifact,
    dump_size,
    dump_tensor,
    load_artifact,
    load_param,
    load_size,
    load_tensor,
)
from einsmith.runtime.launch_plan import (
    BufferKind,
    BufferRef,
    LaunchPlan,
    LaunchPlanBuilder,
    ParamValue,
    PlanBuffer,
)
from einsmith.runtime.layout import end_of

_HELD = (BufferKind.CONSTANT, BufferKind.STATE)


def _by_hash(buffer: PlanBuffer) -> dict[str, Any]:
    return {"data": digest(buffer.data)}


def dump_plan(
    plan: LaunchPlan, place: Callable[[PlanBuffer], dict[str, Any]] = _by_hash
) -> dict[str, Any]:
    """Sources and binaries are named by their hashes. `place` says where a buffer's bytes are."""
    numbers = {id(artifact): number for number, artifact in enumerate(plan.artifacts)}
    return {
        "buffers": [
            {"kind": each.kind.value, **dump_tensor(each.tensor)}
            | (place(each) if each.kind in _HELD else {})
            for each in plan.buffers
        ],
        "params": [*map(dump_size, plan.params)],
        "guards": [*map(dump_size, plan.guards)],
        "formulas": [[*map(dump_size, pair)] for pair in plan.formulas.items()],
        "artifacts": [dump_artifact(artifact)[0] for artifact in plan.artifacts],
        "launches": [
            {
                "artifact": numbers[id(each.artifact)],
                "arguments": [r and (r.buffer, dump_size(r.offset)) for r in each.arguments],
                "params": [*map(_dump_value, each.params)],
                "sizes": {name: dump_size(size) for name, size in each.sizes.items()},
            }
            for each in plan.launches
        ],
    }


def load_plan(
    data: Any,
    read: Callable[[str], bytes],
    held: Callable[[BufferKind, Tensor, Any], PlanBuffer] | None = None,
) -> LaunchPlan:
    """`read` gives the file that has a hash; what it gives is checked here.

    `held` gives the buffers of a plan that was dumped with a `place`.
    """
    builder = LaunchPlanBuilder()
    with decoding("the launch plan"):
        for each in data["buffers"]:
            kind, tensor = BufferKind(each["kind"]), load_tensor(each)
            if held and kind in _HELD:
                builder.add(held(kind, tensor, each))
                continue
            values = checked_blob(each["data"], read) if kind in _HELD else b""
            if kind in _HELD and len(values) != end_of(tensor, {}):
                raise ValueError(f"the constant {tensor.name} has {len(values)} bytes")
            builder.add(PlanBuffer(kind, tensor, values))
        for each in data["params"]:
            builder.param(load_param(each))
        artifacts = [load_artifact(each, read) for each in data["artifacts"]]
        try:
            for each in data["launches"]:
                builder.launch(
                    artifacts[each["artifact"]],
                    [None if r is None else _load_ref(*r) for r in each["arguments"]],
                    [*map(_load_value, each["params"])],
                    {str(name): load_size(size) for name, size in each["sizes"].items()},
                )
            formulas = {load_param(p): as_expr(load_size(f)) for p, f in data.get("formulas", ())}
            guards = tuple(as_expr(load_size(each)) for each in data.get("guards", ()))
            plan = replace(builder.finish(), guards=guards).deriving(formulas)
            plan.validate()
        except ShapeError as error:
            raise FormatError(f"the launch plan is malformed: {error}") from None
    return plan


def _load_ref(buffer: Any, offset: Any = 0) -> BufferRef:
    return BufferRef(int(buffer), load_size(offset))


def _dump_value(value: ParamValue) -> Any:
    """JSON has no infinity, so a float is text."""
    if isinstance(value, Param):
        return dump_size(value)
    return value.hex() if isinstance(value, float) else value


def _load_value(data: Any) -> ParamValue:
    if isinstance(data, int):
        return data
    return float.fromhex(data) if isinstance(data, str) else load_param(data)
