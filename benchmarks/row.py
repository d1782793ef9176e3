"""Tuning, checking and timing one row."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

import einsmith as es
from benchmarks.accuracy import accuracy, exact_result
from benchmarks.plan import Plan
from benchmarks.suite.workload import Workload
from benchmarks.timing import Function, cpu_seconds, gpu_seconds, input_sets, queue_seconds
from einsmith.api.pytorch import from_numpy
from einsmith.api.variant import Variant


def make_op(row: Workload, target: str, **options: Any) -> es.Op:
    return es.op(row.program, inputs=list(row.inputs), target=target, **options)


def measure(row: Workload, plan: Plan, is_tuned: bool) -> Iterator[dict[str, Any]]:
    """The row's fields, a few at a time, so that a crash loses only those still to come."""
    torch.manual_seed(0)
    inputs = row.sample(plan.torch_device)
    own = _placed(inputs, plan)
    ours = make_op(row, plan.target, providers=plan.providers)
    variant = ours._variant(*own)
    program, compiler = variant.program, variant.compiler
    yield {"model_roofline_us": compiler.roofline * 1e6}

    if is_tuned:
        report = ours.tune(*own, seconds=plan.tune, progress=False)
        yield {"tuning": report.to_json()}
    artifact = ours._variant(*own).artifact
    default = Variant(variant.context, variant.signature).artifact.config
    yield {"default_config": default, "config": artifact.config, "kernels": len(artifact.kernels)}

    began = time.monotonic()
    contenders: dict[str, Function] = {"ours": ours}
    if artifact.config != default:
        contenders["default"] = make_op(row, plan.target, providers=plan.providers, config=default)
    if plan.aten and not plan.is_portable:
        providers = "generated", "aten"
        seeded = make_op(row, plan.target, providers=providers, config=artifact.config)
        if library := seeded._variant(*inputs).provider_set["aten"].configs():
            trials = len(library) + len({default, artifact.config})
            report = seeded.tune(*inputs, trials=trials, in_process=True, progress=False)
            contenders["with_aten"] = make_op(row, plan.target, providers=providers)
            yield {"aten": {"provider": report.provider, "providers": dict(report.providers)}}
        else:
            yield {"aten": {"provider": "generated"}}
    exact = exact_result(row, inputs)
    checks = {
        name: accuracy(_tensor(call(*own), exact.device), exact, program)
        for name, call in contenders.items()
    }
    del exact
    yield {
        "right": all(check.is_right for check in checks.values()),
        "accuracy": {
            name: vars(check) | {"right": check.is_right} for name, check in checks.items()
        },
    }

    times = {}
    if plan.is_portable:
        sets = input_sets(row, inputs) if plan.torch_device == "cuda" else [inputs]
        times = queue_seconds(contenders, [_placed(each, plan) for each in sets], plan.target)
        contenders = {}
    contenders["eager"] = row.peer
    if plan.compile:
        torch.compiler.reset()
        mode = "max-autotune-no-cudagraphs" if plan.torch_device == "cuda" else None
        contenders["compile"] = torch.compile(row.peer, mode=mode, dynamic=False)
    times |= _seconds(row, plan, contenders, inputs)
    for name in ("default", "with_aten") if plan.aten else ("default",):
        times.setdefault(name, times["ours"])
    yield {"us": {name: seconds * 1e6 for name, seconds in times.items()}}
    yield {"timing_seconds": time.monotonic() - began}


def _placed(inputs: Sequence[torch.Tensor], plan: Plan) -> Sequence[Any]:
    return [es.to_device(each, plan.target) for each in inputs] if plan.is_portable else inputs


def _tensor(result: torch.Tensor | es.DeviceArray, device: torch.device) -> torch.Tensor:
    return result if isinstance(result, torch.Tensor) else from_numpy(result.numpy()).to(device)


def _seconds(
    row: Workload, plan: Plan, contenders: dict[str, Function], inputs: Sequence[torch.Tensor]
) -> dict[str, float]:
    if plan.torch_device == "cuda":
        return gpu_seconds(contenders, input_sets(row, inputs))
    calls = {name: partial(function, *inputs) for name, function in contenders.items()}
    if row.numpy_peer is not None:
        calls["numpy"] = partial(row.numpy_peer, *(each.numpy() for each in inputs))
    return cpu_seconds(calls, is_brief=plan.scale == "small")
