"""The subcommands of `antares`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from einsmith.cli.antares import variables
from einsmith.cli.antares.evaluation import evaluate, inputs_for
from einsmith.cli.antares.generation import COMMITTED, fitting, generate, show
from einsmith.cli.files import check_writable
from einsmith.cli.reporting import new_app, run_app
from einsmith.compat.backends import BACKENDS, AntaresBackend, absence
from einsmith.compat.compute import Compute, read_compute
from einsmith.compat.saved import read_saved, render
from einsmith.compat.solution import write_solution
from einsmith.errors import Error
from einsmith.store.store import default_store
from einsmith.text import read_text

_MOST_BYTES = 64 << 20
_EPILOG = "\b\nVariables:\n" + "\n".join(f"  {n:21}{m}" for n, m in variables.MEANINGS.items())

app = new_app(needs_arguments=False)


@app.callback(invoke_without_command=True, epilog=_EPILOG)
def antares(context: typer.Context) -> None:
    """Einsmith in Antares's place. With no command: make the source, print it, and run it."""
    if context.invoked_subcommand is None:
        generate(None)


@app.command()
def save(file: Path) -> None:
    """As with no command, and write the source to FILE."""
    check_writable(file)
    generate(file)


@app.command("eval")
def evaluate_saved(file: Path) -> None:
    """Run the program and the config that FILE names."""
    with _reopened(file) as (compute, backend, config):
        show(render(compute, backend, config))
        if not variables.flag("CODE_ONLY"):
            evaluate(compute, compute.op(backend, config), inputs_for(compute))


@app.command("compile")
def compile_saved(file: Path, folder: Path) -> None:
    """Write FILE's kernels as a FOLDER that `make` builds and runs."""
    with _reopened(file) as (compute, backend, config):
        write_solution(folder, compute, backend, config)
    print(f"[Solution] Kernel binaries have been compiled to directory: {folder.resolve()}")


@contextmanager
def _reopened(file: Path) -> Iterator[tuple[Compute, AntaresBackend, str | None]]:
    """The kernels are made again from the header: the code in a file never runs."""
    try:
        with file.open("rb") as stream:
            text = read_text(stream, file, _MOST_BYTES)
    except OSError as error:
        raise Error(f"cannot read {file}: {error.strerror}") from None
    saved = read_saved(text, str(file))
    if variables.text("BACKEND") not in ("", saved.backend):
        raise Error(f"{file} is for another back end: set BACKEND={saved.backend}, or unset it")
    compute, backend = read_compute(saved.compute), variables.backend(saved.backend)
    with variables.applied(backend.threads):
        config = fitting(compute, backend, saved.config, f"the config in {file}")
        if read_saved(render(compute, backend, config), "").kernels != saved.kernels:
            message = f"the code in {file} is not what its header gives here, and is not used"
            warnings.warn(message, stacklevel=1)
        yield compute, backend, config


@app.command()
def backends() -> None:
    """List the back ends, and say which can run here."""
    for name in BACKENDS:
        backend = variables.backend(name)
        state = "runs here" if absence(backend) is None else "source only"
        print(f"{name:16}{backend.target:14}{state}")


@app.command()
def clean() -> None:
    """Delete the built kernels, and what COMMIT has kept."""
    with variables.applied():
        store = default_store()
        before = store.usage()
        store.clear()
        print(f"{before.binaries} kernel(s) and {COMMITTED.clear()} committed source(s) deleted")
    if before.records:
        print(f"{before.records} tuning record(s) stay; `einsmith cache clear --records` ends them")


@app.command("help")
def print_help(context: typer.Context) -> None:
    """Show this message."""
    print(context.find_root().get_help())


@app.command("rest-server")
def rest_server() -> None:
    """Serve Antares's REST protocol on HTTP_PORT."""
    from einsmith.cli.serve import PORT, serve

    backend = variables.backend()
    port = variables.number("HTTP_PORT", PORT, most=65535)
    devices = [f"{backend.kind}:{backend.index}"] if variables.text("DEVICE_ID") else None
    with variables.applied(backend.threads):
        serve(port=port, backend=backend.name, devices=None if backend.kind == "cpu" else devices)


@app.command("torch-setup")
def torch_setup() -> None:
    """Nothing needs building for PyTorch."""
    print("Nothing to set up: from einsmith.compat.antares import CustomOp")


def main(arguments: list[str] | None = None) -> None:
    run_app(app, "antares", arguments)
