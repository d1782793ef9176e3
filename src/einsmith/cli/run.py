"""`einsmith run`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import einsmith as es
from einsmith.api.options import suggestion
from einsmith.backends.registry import device_for
from einsmith.cli.files import check_writable, write_arrays
from einsmith.cli.job import CommandJob, make_job
from einsmith.cli.model_job import is_model_file, make_model_job, median_seconds
from einsmith.cli.options import AsJson, JobOptions, TuningOptions, with_groups
from einsmith.cli.reporting import bad_index_as_mistake
from einsmith.cli.speed import speed_of
from einsmith.tune.buffers import Array
from einsmith.tune.measure import check_results, random_inputs
from einsmith.tune.report import duration

Destinations = Annotated[
    list[str] | None,
    typer.Option(
        "-o", "--output", metavar="[NAME=]FILE", help="Save a result as .npy, or all as .npz."
    ),
]


@with_groups
def run(
    options: JobOptions,
    tuning: TuningOptions,
    destinations: Destinations = None,
    as_json: AsJson = False,
) -> None:
    """Run a program, check its result, and print its speed. A model is run and timed."""
    if is_model_file(options.program):
        _run_model(options, tuning, destinations or [], as_json)
        return
    job = make_job(options)
    files = _files(destinations or [], job.parsed.outputs)
    keywords = tuning.keywords()
    report = job.op.tune(job.arguments, **keywords) if keywords else None
    results = _checked_results(job)
    speed = speed_of(job)
    for path, names in files.items():
        write_arrays(path, {name: results[name] for name in names})
    if as_json:
        layouts = _layouts(results)
        tuned = None if report is None else report.to_json()
        print(json.dumps({"correct": True, "outputs": layouts, **speed.to_json(), "tuning": tuned}))
        return
    if report is not None:
        print(report, end="\n\n")
    _print(results, ", correct against the float64 reference", files, speed.device, str(speed))


def _run_model(
    options: JobOptions, tuning: TuningOptions, destinations: list[str], as_json: bool
) -> None:
    job = make_model_job(options)
    files = _files(destinations, job.model.outputs)
    report, arrays = job.tune(tuning), job.arrays()
    results = job.results(arrays)
    for path, names in files.items():
        write_arrays(path, {name: results[name] for name in names})
    (seconds,), device = median_seconds([job.timer(arrays)]), device_for(options.target).name
    if as_json:
        layouts = {"inputs": _layouts(arrays), "outputs": _layouts(results)}
        print(json.dumps({**layouts, "device": device, "seconds": seconds}))
        return
    if report is not None:
        print(report, end="\n\n")
    for name, array in arrays.items():
        origin = ", random" * isinstance(job.arguments[name], es.Spec)
        print(f"{'input':10}{name} = {_layout(array)}{origin}")
    _print(results, "", files, device, duration(seconds))


def _layouts(arrays: dict[str, Array]) -> dict[str, Any]:
    return {name: {"dtype": a.dtype.name, "shape": a.shape} for name, a in arrays.items()}


def _layout(array: Array) -> str:
    return f"{array.dtype.name}[{','.join(map(str, array.shape))}]"


def _files(destinations: list[str], outputs: tuple[str, ...]) -> dict[Path, list[str]]:
    files: dict[Path, list[str]] = {}
    for destination in destinations:
        name, equals, rest = destination.partition("=")
        is_named = bool(equals) and (name.isidentifier() or name in outputs)
        if is_named and name not in outputs:
            raise es.Error(f"{name!r} is not an output; {suggestion(name, outputs)}")
        path = Path(rest if is_named else destination).expanduser()
        check_writable(path)
        files.setdefault(path, []).extend([name] if is_named else outputs)
        if len(files[path]) > 1 and path.suffix != ".npz":
            raise es.Error(f"{path} can hold one result: use -o NAME=FILE for each, or a .npz file")
    return files


def _checked_results(job: CommandJob) -> dict[str, Array]:
    program = job.op._variant(job.arguments).program
    values: dict[str, Any] = random_inputs(program, job.arguments.keys() - job.values) | job.values
    copies = {name: np.array(values[name]) for name in job.parsed.updated}
    with bad_index_as_mistake():
        returned = job.op(values | copies)
    arrays = returned if isinstance(returned, tuple) else (returned,)
    results = dict(zip(job.parsed.outputs, arrays, strict=True))
    check_results(program, values, results)
    return results


def _print(
    results: dict[str, Array], verdict: str, files: dict[Path, list[str]], device: str, time: str
) -> None:
    for name, array in results.items():
        saved = "".join(f", saved to {path}" for path, names in files.items() if name in names)
        print(f"{'result':10}{name} = {_layout(array)}{verdict}{saved}")
    print(f"{'device':10}{device}")
    print(f"{'time':10}{time}")
