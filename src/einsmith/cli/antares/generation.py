"""`antares` and `antares save`: choose a config, by tuning if asked; then print, keep and run."""

from __future__ import annotations

import warnings
from pathlib import Path

from einsmith.backends.registry import device_for
from einsmith.cli.antares import variables
from einsmith.cli.antares.evaluation import evaluate, inputs_for
from einsmith.cli.files import write_text
from einsmith.compat.backends import AntaresBackend, absence
from einsmith.compat.compute import DEFAULT, Compute, read_compute
from einsmith.compat.saved import RULE, read_saved, render, trailer
from einsmith.compat.text_folder import TextFolder
from einsmith.errors import Error, ProgramError, TargetError
from einsmith.runtime.codec import key_of
from einsmith.tune.buffers import Array

COMMITTED = TextFolder("antares")


def generate(file: Path | None) -> None:
    backend = variables.backend()
    with variables.applied(backend.threads):
        _generate(read_compute(variables.text("COMPUTE_V1") or DEFAULT), backend, file)


def _generate(compute: Compute, backend: AntaresBackend, file: Path | None) -> None:
    config = variables.our_config(variables.text("CONFIG"), "CONFIG")
    steps = variables.number("STEP", 0) if config is None else 0
    is_forced = variables.text("COMMIT") == "force"
    commits = is_forced or variables.flag("COMMIT")
    runs = not variables.flag("CODE_ONLY")
    variables.flag("CHECK")  # a bad value is refused before the tuning, not after it
    missing = absence(backend) if runs or steps else None
    if missing and steps:
        raise TargetError(f"tuning needs the device: {missing}")
    entry = _entry(compute, backend)
    kept, ending = COMMITTED.read(entry), ""
    if commits and kept is not None and (steps or config) and not is_forced:
        raise Error("a config is committed for this program already: COMMIT=force replaces it")
    arrays = inputs_for(compute) if (runs or steps) and not missing else {}
    if steps:
        config, ending = _tune(compute, backend, arrays, steps)
    elif config is None and kept is not None:
        config, ending = _committed(compute, backend, kept)
    source = render(compute, backend, config)
    show(source + ending)
    if file is not None:
        write_text(file, source + ending)
    if runs and missing:
        if file is None:
            raise TargetError(f"{missing}\nCODE_ONLY=1 makes the source without running it.")
        warnings.warn(f"{file} is saved, but has not run: {missing}", stacklevel=1)
    elif runs:
        seconds = evaluate(compute, compute.op(backend, config), arrays)
        ending = ending or trailer(seconds)
    if commits:
        print(f"  >> Update current code to codehub: {COMMITTED.write(entry, source + ending)}")


def _entry(compute: Compute, backend: AntaresBackend) -> str:
    """The name under which COMMIT keeps this program's source for this device."""
    device = device_for(backend.or_stand_in().target, backend.index)
    return f"{key_of(compute.key, device.name, device.units)}.{backend.name}"


def _tune(
    compute: Compute, backend: AntaresBackend, arrays: dict[str, Array], steps: int
) -> tuple[str, str]:
    """Gives the winner's config, and the trailer of its source."""
    op = compute.op(backend)
    report = op.tune(arrays, trials=steps, progress=variables.flag("PROGRESS") or None)
    configs = [trial.config for trial in report.trials]
    step = configs.index(report.config) + 1
    rate = op._variant(arrays).compiler.work[0] / report.seconds / 1e9
    print(
        f"\n[Best Config] CONFIG='{report.config}'  ==>  Performance is up to {rate:f} Gflops,"
        f" occurred at step {step} / {steps}; time per run = {report.seconds:g} sec.\n"
    )
    completed = None if report.interrupted else len(configs)
    return report.config, trailer(report.seconds, step, steps, completed)


def _committed(compute: Compute, backend: AntaresBackend, text: str) -> tuple[str | None, str]:
    """The config and the trailer of a committed source, where they can still be used."""
    try:
        saved = read_saved(text, "the committed source")
    except Error as error:
        warnings.warn(f"{error}. It is not used", stacklevel=1)
        return None, ""
    config = fitting(compute, backend, saved.config, "the committed config")
    return config, saved.trailer if config == saved.config else ""


def fitting(
    compute: Compute, backend: AntaresBackend, config: str | None, origin: str
) -> str | None:
    """A config from another machine or version, where it can still be used."""
    try:
        config = variables.our_config(config, origin)
        if config is not None:
            render(compute, backend, config)
    except ProgramError as error:
        warnings.warn(f"{origin} is not used: {error}", stacklevel=1)
        return None
    return config


def show(source: str) -> None:
    if variables.flag("VERBOSE", True) and not variables.flag("PROGRESS"):
        print(f"\n{RULE}\n{source}\n{RULE}")
