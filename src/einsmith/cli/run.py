"""`einsmith run`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import einsmith as es
from einsmith.api.options import suggestion
from einsmith.cli.files import check_writable, write_arrays
from einsmith.cli.job import (
    AsJson,
    Cluster,
    Deterministic,
    Dialect,
    Dynamic,
    Inputs,
    Job,
    Outputs,
    Pinned,
    Precision,
    ProgramText,
    Providers,
    Server,
    Target,
    Trials,
    Tune,
    make_job,
    tuning_options,
)
from einsmith.cli.speed import Speed, speed_of
from einsmith.tune.buffers import Array
from einsmith.tune.measure import check_results, random_inputs

Destinations = Annotated[
    list[str] | None,
    typer.Option(
        "-o", "--output", metavar="[NAME=]FILE", help="Save a result as .npy, or all as .npz."
    ),
]


def run(
    program: ProgramText,
    inputs: Inputs = None,
    destinations: Destinations = None,
    tune: Tune = None,
    trials: Trials = None,
    server: Server = None,
    cluster: Cluster = None,
    outputs: Outputs = None,
    target: Target = "cpu",
    dynamic: Dynamic = None,
    providers: Providers = None,
    precision: Precision = None,
    deterministic: Deterministic = False,
    config: Pinned = None,
    dialect: Dialect = "einsmith",
    as_json: AsJson = False,
) -> None:
    """Run a program, check its result, and print its speed."""
    job = make_job(
        program,
        inputs,
        outputs,
        dynamic,
        providers,
        dialect,
        target=target,
        precision=precision,
        deterministic=deterministic,
        config=config,
    )
    files = _files(destinations or [], job.parsed.outputs)
    tuning = tuning_options(tune, trials, server=server, cluster=cluster)
    try:
        report = job.op.tune(job.arguments, **tuning) if tuning else None
        results = _checked_results(job)
        speed = speed_of(job)
    except IndexError as error:
        raise es.Error(str(error)) from None
    for path, names in files.items():
        write_arrays(path, {name: results[name] for name in names})
    if as_json:
        layouts = {n: {"dtype": a.dtype.name, "shape": a.shape} for n, a in results.items()}
        tuned = None if report is None else report.to_json()
        print(json.dumps({"correct": True, "outputs": layouts, **speed.to_json(), "tuning": tuned}))
        return
    if report is not None:
        print(report, end="\n\n")
    _print(results, speed, files)


def _files(destinations: list[str], outputs: tuple[str, ...]) -> dict[Path, list[str]]:
    files: dict[Path, list[str]] = {}
    for destination in destinations:
        name, equals, rest = destination.partition("=")
        is_named = bool(equals) and name.isidentifier()
        if is_named and name not in outputs:
            raise es.Error(f"{name!r} is not an output; {suggestion(name, outputs)}")
        path = Path(rest if is_named else destination).expanduser()
        check_writable(path)
        files.setdefault(path, []).extend([name] if is_named else outputs)
        if len(files[path]) > 1 and path.suffix != ".npz":
            raise es.Error(f"{path} can hold one result: use -o NAME=FILE for each, or a .npz file")
    return files


def _checked_results(job: Job) -> dict[str, Array]:
    program = job.op.variant(job.arguments).program
    given = {name: value for name, value in job.arguments.items() if not isinstance(value, es.Spec)}
    values: dict[str, Any] = random_inputs(program, set(job.arguments) - set(given)) | given
    returned = job.op(values | {name: np.array(values[name]) for name in job.parsed.updated})
    arrays = returned if isinstance(returned, tuple) else (returned,)
    results = dict(zip(job.parsed.outputs, arrays, strict=True))
    check_results(program, values, results)
    return results


def _print(results: dict[str, Array], speed: Speed, files: dict[Path, list[str]]) -> None:
    for name, array in results.items():
        saved = "".join(f", saved to {path}" for path, names in files.items() if name in names)
        layout = f"{array.dtype.name}[{','.join(map(str, array.shape))}]"
        print(f"{'result':10}{name} = {layout}, correct against the float64 reference{saved}")
    print(f"{'device':10}{speed.device}")
    print(f"{'time':10}{speed}")
