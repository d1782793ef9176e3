"""The op and the arguments that a command's options describe."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import einsmith as es
from einsmith.api.options import suggestion
from einsmith.cli.files import read_array, read_program
from einsmith.cli.options import JobOptions, names_in
from einsmith.ir.dtypes import DTYPES
from einsmith.language.parse import Parsed, parse

_SPEC = re.compile(r"(\w+)\s*\[([^\]]*)\]")


@dataclass(frozen=True)
class CommandJob:
    op: es.Op
    parsed: Parsed
    arguments: dict[str, Any]
    """Arrays, Specs and scalars, by name."""

    @property
    def values(self) -> dict[str, Any]:
        """The arguments that the user gave data for: all but the Specs."""
        return {name: v for name, v in self.arguments.items() if not isinstance(v, es.Spec)}


def make_job(options: JobOptions) -> CommandJob:
    text = read_program(options.program)
    outputs = names_in(options.outputs)
    parsed = parse(text, outputs=outputs, dialect=options.dialect)
    op = es.op(
        text,
        outputs=outputs,
        target=options.target,
        dynamic=dynamic_in(options.dynamic or []),
        providers=names_in(options.providers),
        precision=options.precision,
        deterministic=options.deterministic,
        config=options.config,
        dialect=options.dialect,
    )
    return CommandJob(op, parsed, _arguments(parsed, options.inputs or []))


def named_entries(entries: list[str]) -> Iterator[tuple[str, str]]:
    """The name and the value of each `-i`."""
    seen = set()
    for entry in entries:
        name, equals, value = (part.strip() for part in entry.partition("="))
        if not (name and equals and value):
            raise es.Error(f"-i {entry} is not NAME=VALUE, as in a=float32[64,64] or a=data.npy")
        if name in seen:
            raise es.Error(f"{name} is given twice")
        seen.add(name)
        yield name, value


def _arguments(parsed: Parsed, entries: list[str]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, value in named_entries(entries):
        if name not in parsed.arguments:
            raise es.Error(
                f"the program has no argument {name!r}; {suggestion(name, parsed.arguments)}"
            )
        arguments[name] = (scalar_in if name in parsed.scalars else tensor_in)(name, value)
    if missing := [name for name in parsed.arguments if name not in arguments]:
        examples = " ".join(f"-i {name}={_example(parsed, name)}" for name in missing)
        raise es.Error(f"no value was given for {', '.join(missing)}; add, for example, {examples}")
    return arguments


def dynamic_in(entries: list[str]) -> bool | dict[str, list[int]] | None:
    if not entries:
        return None
    if "all" in entries or "none" in entries:
        return "all" in entries
    dimensions: dict[str, list[int]] = {}
    for entry in entries:
        found = re.fullmatch(r"(.+)[:=](-?\d+(?:,-?\d+)*)", entry.replace(" ", ""))
        if found is None:
            raise es.Error(
                f"--dynamic takes NAME:DIMS, as in a:0 or a:0,1, or all, or none; not {entry!r}"
            )
        dimensions.setdefault(found[1], []).extend(map(int, found[2].split(",")))
    return dimensions


def _example(parsed: Parsed, name: str) -> str:
    if name in parsed.scalars:
        return "1"
    rank = parsed.ranks[name]
    return f"float32[{','.join(['64'] * (1 if rank is None else rank))}]"


def scalar_in(name: str, text: str) -> bool | int | float:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    raise es.Error(f"{name} is a scalar argument: give a number, true or false, not {text!r}")


def tensor_in(name: str, text: str) -> Any:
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
