"""`einsmith explain` and `einsmith source`, which need neither data nor the device."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import einsmith as es
from einsmith.cli.files import write_text
from einsmith.cli.job import make_job
from einsmith.cli.model_job import is_model_file, make_model_job
from einsmith.cli.options import JobOptions, with_groups

Destination = Annotated[Path | None, typer.Option("-o", "--output", help="Write it to this file.")]


def _subject(options: JobOptions) -> tuple[es.Op | es.Model, dict[str, Any]]:
    if is_model_file(options.program):
        model_job = make_model_job(options)
        return model_job.model, model_job.arguments
    job = make_job(options)
    return job.op, job.arguments


@with_groups
def explain(options: JobOptions) -> None:
    """Say how a program is fused, mapped and tiled."""
    subject, arguments = _subject(options)
    print(subject.explain(arguments))


@with_groups
def source(options: JobOptions, path: Destination = None) -> None:
    """Print the generated kernels."""
    subject, arguments = _subject(options)
    text = subject.source(arguments).rstrip("\n") + "\n"
    if path is None:
        print(text, end="")
    else:
        write_text(path, text)
