"""The options that commands share, and the op and arguments that they describe."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import typer

import einsmith as es
from einsmith.api.options import suggestion
from einsmith.cli.files import read_array, read_program
from einsmith.ir.dtypes import DTYPES
from einsmith.language.parse import Parsed, parse

ProgramText = Annotated[
    str,
    typer.Argument(metavar="PROGRAM", help="The program, a file that holds it, or - for stdin."),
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
    str, typer.Option("-t", "--target", help="cpu, cuda or rocm, with an optional :architecture.")
]
Providers = Annotated[
    str | None, typer.Option(metavar="NAMES", help="Who may supply kernels, as in generated,aten.")
]
Dynamic = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME:DIMS", help="Run-time sizes, as in a:0 or a:0,1, or all."),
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

_SPEC = re.compile(r"(\w+)\s*\[([^\]]*)\]")
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ms|s|sec|m|min|h|)")
_UNITS = {"ms": 1e-3, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Job:
    op: es.Op
    parsed: Parsed
    arguments: dict[str, Any]
    """Arrays, Specs and scalars, by name."""


def make_job(
    program: str,
    inputs: list[str] | None,
    outputs: str | None,
    dynamic: list[str] | None,
    providers: str | None,
    dialect: str = "einsmith",
    **options: Any,
) -> Job:
    text = read_program(program)
    parsed = parse(text, outputs=_names(outputs), dialect=dialect)
    options |= {"dynamic": _dynamic(dynamic or []), "providers": _names(providers)}
    op = es.op(text, outputs=parsed.outputs, dialect=dialect, **options)
    arguments: dict[str, Any] = {}
    for entry in inputs or []:
        name, equals, value = (part.strip() for part in entry.partition("="))
        if not (name and equals and value):
            raise es.Error(f"-i {entry} is not NAME=VALUE, as in a=float32[64,64] or a=data.npy")
        if name not in parsed.arguments:
            raise es.Error(
                f"the program has no argument {name!r}; {suggestion(name, parsed.arguments)}"
            )
        if name in arguments:
            raise es.Error(f"{name} is given twice")
        arguments[name] = (_scalar if name in parsed.scalars else _tensor)(name, value)
    if missing := [name for name in parsed.arguments if name not in arguments]:
        examples = " ".join(f"-i {name}={_example(parsed, name)}" for name in missing)
        raise es.Error(f"no value was given for {', '.join(missing)}; add, for example, {examples}")
    return Job(op, parsed, arguments)


def tuning_options(tune: str | None, trials: int | None, **venue: str | None) -> dict[str, Any]:
    """The keywords for `op.tune`; none where no tuning was asked for."""
    options: dict[str, Any] = {} if trials is None else {"trials": trials}
    if tune is not None:
        found = _DURATION.fullmatch(tune.strip().lower())
        if found is None:
            raise es.Error(f"--tune takes a time such as 10s or 2m, not {tune!r}")
        if seconds := float(found[1]) * _UNITS[found[2]]:
            options["seconds"] = seconds
    return options | {name: address for name, address in venue.items() if address is not None}


def _names(text: str | None) -> list[str] | None:
    return None if text is None else text.replace(",", " ").split()


def _dynamic(entries: list[str]) -> bool | dict[str, list[int]] | None:
    if "all" in entries or not entries:
        return True if entries else None
    dimensions: dict[str, list[int]] = {}
    for entry in entries:
        found = re.fullmatch(r"(\w+)[:=](-?\d+(?:,-?\d+)*)", entry.replace(" ", ""))
        if found is None:
            raise es.Error(f"--dynamic takes NAME:DIMS, as in a:0 or a:0,1, or all; not {entry!r}")
        dimensions.setdefault(found[1], []).extend(map(int, found[2].split(",")))
    return dimensions


def _example(parsed: Parsed, name: str) -> str:
    if name in parsed.scalars:
        return "1"
    rank = parsed.ranks[name]
    return f"float32[{','.join(['64'] * (1 if rank is None else rank))}]"


def _scalar(name: str, text: str) -> bool | int | float:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    raise es.Error(f"{name} is a scalar argument: give a number, true or false, not {text!r}")


def _tensor(name: str, text: str) -> Any:
    if found := _SPEC.fullmatch(text):
        sizes = [size for size in re.split(r"[\s,x]+", found[2]) if size]
        if not all(size.isdecimal() and len(size) < 19 for size in sizes):
            raise es.Error(f"the sizes of {name} must be whole numbers, not [{found[2]}]")
        return es.Spec(found[1], [int(size) for size in sizes])
    dtype, colon, path = text.partition(":")
    if colon and dtype in DTYPES:
        return read_array(path, name, dtype)
    if text in DTYPES or re.fullmatch(r"[-+.\d]+|\w*[\[(][-\d\s,]*[\])]?", text):
        raise es.Error(f"{name} is a tensor: give a file, or a type and sizes as in float32[64,64]")
    return read_array(text, name)
