"""The process that runs rows. It writes one JSON event a line, and any row may kill it."""

from __future__ import annotations

import faulthandler
import json
import os
import platform
import sys
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import einsmith as es
from benchmarks.plan import Plan
from benchmarks.row import make_op, measure
from benchmarks.suite import further, select, workloads
from benchmarks.suite.workload import Scale, Workload
from einsmith import settings
from einsmith.backends.registry import device_for
from einsmith.store.store import default_store
from einsmith.tune.workers import Remote


def main(plan: Plan, done: Sequence[str], limit: float) -> None:
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    faulthandler.enable()

    def emit(**event: Any) -> None:
        print(json.dumps(event), file=events, flush=True)

    try:
        suite = workloads(plan.scale)
        suite += further.workloads(Scale.named(plan.scale, None)) if plan.names else []
        rows = [row for row in select(suite, plan.names) if row.name not in done]
        tuned = {row.name for row in select(suite, plan.retune)} if plan.tune else set()
        emit(machine=_set_up(plan), rows=[row.name for row in rows])
    except (ValueError, es.Error) as error:
        emit(refusal=str(error))
        return
    if plan.torch_device == "cuda":
        _build_ahead([row for row in rows if row.name not in tuned], plan)
    for row in rows:
        emit(begin=row.name, group=row.group)
        faulthandler.dump_traceback_later(limit, exit=True)
        try:
            with torch.no_grad():
                for fields in measure(row, plan, row.name in tuned):
                    emit(fields=fields)
                    if "tuning" in fields and plan.records:
                        default_store().export_records(Path(plan.records))
        except Exception:
            emit(fields={"failure": traceback.format_exc()})
            emit(end=row.name)
            if plan.torch_device == "cuda" and not _context_works():
                os._exit(1)
        else:
            emit(end=row.name)
        faulthandler.cancel_dump_traceback_later()


def _set_up(plan: Plan) -> dict[str, Any]:
    device = device_for(plan.target)
    if not device.is_gpu:
        torch.set_num_threads(device.units)
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    if plan.records and Path(plan.records).exists():
        default_store().import_records(Path(plan.records))
    packages = ["torch", "numpy", *(["triton"] if device.target == "cuda" else [])]
    return {
        "target": plan.target,
        "providers": plan.providers or "generated",
        "scale": plan.scale,
        "family": f"{device.target}:{device.arch}",
        "device": device.name,
        "units": device.units,
        "versions": {"python": platform.python_version()}
        | {p: metadata.version(p) for p in packages},
    }


def _build_ahead(rows: Sequence[Workload], plan: Plan) -> None:
    """Fills the store on every core, since rows take their turns on the GPU one by one."""

    def build(row: Workload) -> None:
        with suppress(Exception):  # the row's turn reports it
            specs = (es.Spec(*spec) for spec in row.inputs.values())
            op = make_op(row, plan.target, providers=plan.providers)
            with closing(Remote(partial(op._variant, *specs), "build")) as variant:
                variant.ask("__getattribute__", "artifact", limit=20)

    with ThreadPoolExecutor(settings.usable_cores()) as pool:
        pool.map(build, rows)


def _context_works() -> bool:
    try:
        return bool(torch.ones(1, device="cuda").normal_().isfinite().item())
    except RuntimeError:
        return False


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    main(Plan(**request["plan"]), request["done"], request["limit"])
