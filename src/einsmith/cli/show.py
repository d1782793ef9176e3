"""`einsmith explain` and `einsmith source`, which need neither data nor the device."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from einsmith.cli.job import (
    Deterministic,
    Dialect,
    Dynamic,
    Inputs,
    Outputs,
    Pinned,
    Precision,
    ProgramText,
    Providers,
    Target,
    make_job,
)
from einsmith.errors import Error


def explain(
    program: ProgramText,
    inputs: Inputs = None,
    outputs: Outputs = None,
    target: Target = "cpu",
    dynamic: Dynamic = None,
    providers: Providers = None,
    precision: Precision = None,
    deterministic: Deterministic = False,
    config: Pinned = None,
    dialect: Dialect = "einsmith",
) -> None:
    """Say how a program is fused, mapped and tiled."""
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
    print(job.op.explain(job.arguments))


def source(
    program: ProgramText,
    inputs: Inputs = None,
    path: Annotated[
        Path | None, typer.Option("-o", "--output", help="Write it to this file.")
    ] = None,
    outputs: Outputs = None,
    target: Target = "cpu",
    dynamic: Dynamic = None,
    providers: Providers = None,
    precision: Precision = None,
    deterministic: Deterministic = False,
    config: Pinned = None,
    dialect: Dialect = "einsmith",
) -> None:
    """Print the generated kernels."""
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
    text = job.op.source(job.arguments).rstrip("\n") + "\n"
    if path is None:
        print(text, end="")
        return
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
