"""The options that several commands take, alone and in groups."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any

import typer

from einsmith.errors import Error

ProgramText = Annotated[
    str,
    typer.Argument(
        metavar="PROGRAM",
        help="The program, a file that holds it, or - for stdin; or a model's .onnx or .pt2 file.",
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "-i",
        "--input",
        metavar="NAME=VALUE",
        help="An argument: a=float32[512,512] (random), b=weights.npy or alpha=0.5.",
    ),
]
Outputs = Annotated[
    str | None,
    typer.Option(metavar="NAMES", help="The results, by commas; else the last statement."),
]
Target = Annotated[
    str,
    typer.Option(
        "-t", "--target", help="cpu, cuda, rocm, opencl or webgpu, with an optional :architecture."
    ),
]
Providers = Annotated[
    str | None, typer.Option(metavar="NAMES", help="Who may supply kernels, as in generated,aten.")
]
Dynamic = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME:DIMS", help="Run-time sizes, as in a:0 or a:0,1; all or none."),
]
Dialect = Annotated[str, typer.Option(help="The language: einsmith, antares or autort.")]
Precision = Annotated[str | None, typer.Option(help="tf32 lets float32 products use TF32.")]
Deterministic = Annotated[
    bool, typer.Option("--deterministic", help="Float scatters give the same bits on every run.")
]
Pinned = Annotated[
    str | None,
    typer.Option("--config", metavar="TEXT", help="A configuration that tuning printed."),
]
Tune = Annotated[
    str | None, typer.Option(metavar="TIME", help="Tune first, for a time such as 10s or 2m.")
]
Trials = Annotated[
    int | None, typer.Option(min=1, help="Tune first, with at most this many candidates.")
]
Server = Annotated[str | None, typer.Option(metavar="URL", help="Tune on this service's devices.")]
Cluster = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Build and measure on this Dask scheduler's workers."),
]
Devices = Annotated[
    list[str] | None,
    typer.Option(
        "-d",
        "--device",
        metavar="NAME",
        help="A device to use, as in cpu or cuda:1; repeat it. Else the CPU and each NVIDIA GPU.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ms|s|sec|m|min|h|)")
_UNITS = {"ms": 1e-3, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True)
class JobOptions:
    """A program, its arguments, and the options of `es.op`."""

    program: ProgramText
    inputs: Inputs = None
    outputs: Outputs = None
    target: Target = "cpu"
    dynamic: Dynamic = None
    providers: Providers = None
    precision: Precision = None
    deterministic: Deterministic = False
    config: Pinned = None
    dialect: Dialect = "einsmith"


@dataclass(frozen=True)
class TuningOptions:
    """Whether to tune first, for how long, and where."""

    tune: Tune = None
    trials: Trials = None
    server: Server = None
    cluster: Cluster = None

    def keywords(self) -> dict[str, Any]:
        """Those of `op.tune`; none where no tuning was asked for."""
        given = {
            "seconds": seconds_in(self.tune) or None,
            "trials": self.trials,
            "server": self.server,
            "cluster": self.cluster,
        }
        return {name: value for name, value in given.items() if value is not None}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer knows no groups, so it is shown the fields of each parameter that is a dataclass."""
    groups: dict[str, Any] = {}
    shown: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            shown += inspect.signature(groups[name], eval_str=True).parameters.values()
        else:
            shown.append(parameter)

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    # By keyword, since only then may one without a default follow one that has a default.
    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in shown])
    gather.__signature__ = signature  # type: ignore[attr-defined]
    gather.__annotations__ = {each.name: each.annotation for each in shown}
    return gather


def seconds_in(time: str | None) -> float:
    """The value of `--tune`, which is 0 where it is not given."""
    if time is None:
        return 0
    found = _DURATION.fullmatch(time.strip().lower())
    if found is None:
        raise Error(f"--tune takes a time such as 10s or 2m, not {time!r}")
    return float(found[1]) * _UNITS[found[2]]


def names_in(text: str | None) -> list[str] | None:
    """Those between commas or spaces."""
    return None if text is None else text.replace(",", " ").split()
