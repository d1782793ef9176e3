"""The `autort` command."""

from __future__ import annotations

from typing import Annotated

import typer

from einsmith.cli.files import read_program
from einsmith.cli.reporting import new_app, run_app
from einsmith.compat.autort import export

app = new_app()


@app.command(no_args_is_help=True)
def autort(
    ir: Annotated[
        str, typer.Option(metavar="PROGRAM", help="The program, a file that holds it, or -.")
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Option("-i", "--input", metavar="NAME=SPEC", help="As in x=float32[N:4096, 8]."),
    ] = None,
    config: Annotated[
        str | None, typer.Option("-c", "--config", help="tune:N tries N candidates.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("-n", "--name", help="By default, the last output's name.")
    ] = None,
) -> None:
    """Make an op that any process can then call as einsmith.compat.autort.ops.NAME."""
    operator = export(read_program(ir), inputs or [], config, name)
    print(f"exported autort.ops.{name or operator.output}({', '.join(operator.inputs)})")


def main(arguments: list[str] | None = None) -> None:
    run_app(app, "autort", arguments)


if __name__ == "__main__":
    main()
