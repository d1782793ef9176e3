"""`einsmith explain` and `einsmith source`, which need neither data nor the device."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from einsmith.cli.files import write_text
from einsmith.cli.job import make_job
from einsmith.cli.options import JobOptions, with_groups

Destination = Annotated[Path | None, typer.Option("-o", "--output", help="Write it to this file.")]


@with_groups
def explain(options: JobOptions) -> None:
    """Say how a program is fused, mapped and tiled."""
    job = make_job(options)
    print(job.op.explain(job.arguments))


@with_groups
def source(options: JobOptions, path: Destination = None) -> None:
    """Print the generated kernels."""
    job = make_job(options)
    text = job.op.source(job.arguments).rstrip("\n") + "\n"
    if path is None:
        print(text, end="")
    else:
        write_text(path, text)
