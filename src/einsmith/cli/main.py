"""The `einsmith` command. A user's mistake exits 2 with one message; any other failure exits 1."""

from __future__ import annotations

import io
import sys
import warnings
from typing import Annotated

import typer

import einsmith as es
from einsmith.cli import bench, cache, doctor, export, run, show
from einsmith.tune.measure import WrongResult

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # programs are full of square brackets
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(show.explain)
app.command()(show.source)
app.command()(export.export)
app.command()(bench.bench)
app.command()(doctor.doctor)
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
    arguments = sys.argv[1:] if arguments is None else arguments
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            app(arguments, prog_name="einsmith")
    except Exception as error:
        if arguments[:1] == ["--traceback"]:
            raise
        if isinstance(error, WrongResult):
            _say(f"the kernel is wrong, which is a fault in Einsmith: {error}")
        elif isinstance(error, es.Error):
            _say(str(error))
            sys.exit(2)
        elif isinstance(error, MemoryError):
            _say(f"the arrays do not fit in memory: {error}")
            sys.exit(2)
        else:
            _say(f"{type(error).__name__}: {error}\n`einsmith --traceback ...` shows where.")
        sys.exit(1)


def _say(message: str) -> None:
    print(f"einsmith: {message}", file=sys.stderr)
