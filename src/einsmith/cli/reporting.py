"""How every command ends. A user's mistake exits 2 with one message; any other failure exits 1."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from einsmith.errors import Error
from einsmith.tune.measure import WrongResult


def new_app(*, needs_arguments: bool = True) -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        no_args_is_help=needs_arguments,
        rich_markup_mode=None,  # programs are full of square brackets
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


@contextmanager
def bad_index_as_mistake() -> Iterator[None]:
    """Around a kernel's run, where an IndexError comes from the user's data and not from a bug."""
    try:
        yield
    except IndexError as error:
        raise Error(str(error)) from None


def run_app(app: typer.Typer, name: str, arguments: list[str] | None) -> None:
    def say(message: str) -> None:
        print(f"{name}: {message}", file=sys.stderr)

    arguments = sys.argv[1:] if arguments is None else arguments
    shows_where = arguments[:1] == ["--traceback"]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            app(arguments[shows_where:], prog_name=name)
    except Exception as error:
        if shows_where:
            raise
        if isinstance(error, WrongResult):
            say(f"the kernel is wrong, which is a fault in Einsmith: {error}")
        elif isinstance(error, Error):
            say(str(error))
            sys.exit(2)
        elif isinstance(error, MemoryError):
            say(f"the arrays do not fit in memory: {error}")
            sys.exit(2)
        else:
            say(f"{type(error).__name__}: {error}\n`{name} --traceback ...` shows where.")
        sys.exit(1)
