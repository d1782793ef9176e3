"""`einsmith bench`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import typer

import einsmith as es
from einsmith.cli import models
from einsmith.cli.job import make_job
from einsmith.cli.model_job import is_model_file
from einsmith.cli.onnx_bench import bench_onnx
from einsmith.cli.options import (
    AsJson,
    Deterministic,
    Inputs,
    JobOptions,
    Outputs,
    Precision,
    Providers,
    Target,
    Trials,
    Tune,
    TuningOptions,
)
from einsmith.cli.speed import Speed, speed_of

_SAMPLES = {
    "product": ("c[M, N] +=! a[M, K] * b[K, N]", "a=float32[1024,1024]", "b=float32[1024,1024]"),
    "softmax": (
        "top[M] >=! x[M, N]; z[M] +=! exp(x[M, N] - top[M]);"
        " y[M, N] = exp(x[M, N] - top[M]) / z[M]",
        "x=float32[4096,2048]",
    ),
    "transposition": ("y[N, M] = x[M, N]", "x=float32[4096,2048]"),
}


def bench(
    program: Annotated[
        str | None,
        typer.Argument(metavar="[PROGRAM]", help="Without one, three samples are timed."),
    ] = None,
    inputs: Inputs = None,
    tune: Tune = None,
    trials: Trials = None,
    outputs: Outputs = None,
    target: Target = "cpu",
    providers: Providers = None,
    precision: Precision = None,
    deterministic: Deterministic = False,
    as_json: AsJson = False,
    model: models.Model = None,
    batch: models.Batch = None,
    length: models.Length = None,
    dtype: models.Dtype = None,
    small: models.Small = False,
    layers: models.Layers = None,
    chart: models.Chart = None,
) -> None:
    """Time a program's untuned default beside its tuned kernels, or a model beside its peers."""
    if model is None and program is not None and is_model_file(program):
        model, program = program, None
    if model is not None and model.lower().endswith(".onnx"):
        if small or any(each is not None for each in (program, dtype, layers, chart)):
            raise es.Error("an .onnx file takes no program, --dtype, --small, --layers or --chart")
        options = JobOptions(
            model, inputs, outputs, target, None, providers, precision, deterministic
        )
        bench_onnx(options, TuningOptions(tune, trials), batch, length, as_json)
        return
    if model is not None:
        if program is not None or inputs or outputs or trials:
            raise es.Error("--model takes no program, -i, --outputs or --trials")
        shape = models.Shape(batch, length, dtype, small)
        choices = models.backend_options(tune, providers, precision, deterministic)
        models.bench_model(model, shape, target, choices, layers, chart, as_json)
        return
    if small or any(each is not None for each in (batch, length, dtype, layers, chart)):
        raise es.Error("--batch, --length, --dtype, --small, --layers and --chart need --model")
    if program is None and (inputs or outputs):
        raise es.Error("-i and --outputs need a program")
    tuning = TuningOptions(tune, trials).keywords()
    programs = _SAMPLES if program is None else {"program": (program, *(inputs or []))}
    found: dict[str, dict[str, Any]] = {}
    for name, (text, *arguments) in programs.items():
        options = JobOptions(
            text,
            arguments,
            outputs=outputs,
            target=target,
            providers=providers,
            precision=precision,
            deterministic=deterministic,
        )
        heading = f"{name:15}" if program is None else ""
        for label, speed in _speeds(options, tuning):
            found.setdefault(name, {})[label] = speed.to_json()
            if not as_json:
                print(f"{heading}{label:9}{speed}", flush=True)
    if as_json:
        print(json.dumps(found if program is None else found["program"]))


def _speeds(options: JobOptions, tuning: dict[str, Any]) -> Iterator[tuple[str, Speed]]:
    """The default's, and the winner's where this tuning or an earlier one has found any."""
    job = make_job(options)
    default = job.op._variant(job.arguments).compiler.default().to_text()
    untuned = es.op(
        job.parsed.text,
        outputs=job.parsed.outputs,
        target=options.target,
        precision=options.precision,
        deterministic=options.deterministic,
        config=default,
    )
    yield "default", speed_of(replace(job, op=untuned))
    if tuning:
        job.op.tune(job.arguments, **tuning)
    if tuning or job.op._variant(job.arguments).artifact.config != default:
        yield "tuned", speed_of(job)
