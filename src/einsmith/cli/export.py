"""`einsmith export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from einsmith.cli.job import make_job
from einsmith.cli.model_job import is_model_file, make_model_job
from einsmith.cli.options import JobOptions, TuningOptions, with_groups


@with_groups
def export(
    options: JobOptions,
    tuning: TuningOptions,
    folder: Annotated[Path, typer.Option("-o", "--output", help="The folder to write.")],
    name: Annotated[
        str | None, typer.Option(help="The stem of the C files and functions: op, or model.")
    ] = None,
) -> None:
    """Write a C library that runs the program or the model without Python."""
    from einsmith.export.spelling import check_name

    is_model = is_model_file(options.program)
    usual = "model" if is_model else "op"
    name = check_name(usual if name is None else name)  # before the tuning, which may be long
    if is_model:
        model_job = make_model_job(options)
        model_job.tune(tuning)
        model_job.model.export(folder, model_job.arguments, name=name)
    else:
        job = make_job(options)
        if keywords := tuning.keywords():
            job.op.tune(job.arguments, **keywords)
        job.op.export(folder, job.arguments, name=name)
    if (folder / "Makefile").exists():
        use = f"`make` there builds lib{name}.a, lib{name}.so and an example"
    else:
        use = f"{options.target} has no launcher in C, so `es.load` runs the kernels"
    print(f"exported to {folder}: {use}")
