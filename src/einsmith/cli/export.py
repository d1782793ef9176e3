"""`einsmith export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from einsmith.cli.job import make_job
from einsmith.cli.options import JobOptions, TuningOptions, with_groups


@with_groups
def export(
    options: JobOptions,
    tuning: TuningOptions,
    folder: Annotated[Path, typer.Option("-o", "--output", help="The folder to write.")],
    name: Annotated[str, typer.Option(help="The stem of the C files and functions.")] = "op",
) -> None:
    """Write a C library that runs the program without Python."""
    from einsmith.export.spelling import check_name

    check_name(name)  # before the tuning, which may be long
    job = make_job(options)
    if keywords := tuning.keywords():
        job.op.tune(job.arguments, **keywords)
    job.op.export(folder, job.arguments, name=name)
    if (folder / "Makefile").exists():
        use = f"`make` there builds lib{name}.a, lib{name}.so and an example"
    else:
        use = f"{options.target} has no launcher in C, so `es.load` runs the kernels"
    print(f"exported to {folder}: {use}")
