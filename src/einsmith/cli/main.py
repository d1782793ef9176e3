"""The `einsmith` command."""

from __future__ import annotations

from typing import Annotated

import typer

import einsmith as es
from einsmith.cli import bench, cache, doctor, export, run, serve, show, worker
from einsmith.cli.reporting import new_app, run_app

app = new_app()
app.command()(run.run)
app.command()(show.explain)
app.command()(show.source)
app.command()(export.export)
app.command()(bench.bench)
app.command()(doctor.doctor)
app.command()(serve.serve)
app.command()(worker.worker)
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"einsmith {es.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    traceback: Annotated[
        bool, typer.Option("--traceback", help="Show where a failure happened.")
    ] = False,
) -> None:
    """Write the math, get a fused, verified, tuned kernel."""


def main(arguments: list[str] | None = None) -> None:
    run_app(app, "einsmith", arguments)
