"""`einsmith export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from einsmith.cli.job import (
    Cluster,
    Deterministic,
    Dialect,
    Dynamic,
    Inputs,
    Outputs,
    Pinned,
    Precision,
    ProgramText,
    Server,
    Target,
    Trials,
    Tune,
    make_job,
    tuning_options,
)


def export(
    program: ProgramText,
    folder: Annotated[Path, typer.Option("-o", "--output", help="The folder to write.")],
    inputs: Inputs = None,
    name: Annotated[str, typer.Option(help="The stem of the C files and functions.")] = "op",
    outputs: Outputs = None,
    target: Target = "cpu",
    dynamic: Dynamic = None,
    precision: Precision = None,
    deterministic: Deterministic = False,
    config: Pinned = None,
    dialect: Dialect = "einsmith",
    tune: Tune = None,
    trials: Trials = None,
    server: Server = None,
    cluster: Cluster = None,
) -> None:
    """Write a C library that runs the program without Python."""
    from einsmith.export.spelling import check_name

    check_name(name)
    options = {"precision": precision, "deterministic": deterministic, "config": config}
    job = make_job(program, inputs, outputs, dynamic, None, dialect, target=target, **options)
    if budget := tuning_options(tune, trials, server=server, cluster=cluster):
        job.op.tune(job.arguments, **budget)
    job.op.export(folder, job.arguments, name=name)
    if (folder / "Makefile").exists():
        print(f"exported to {folder}: `make` there builds lib{name}.a, lib{name}.so and an example")
    else:
        print(f"exported to {folder}: {target} has no launcher in C, so `es.load` runs the kernels")
