"""Flags, variables, routes and limits are those that the manual names, and the reverse."""

import re
from types import SimpleNamespace

import pytest
import typer

from einsmith.cli import autort
from einsmith.cli import main as einsmith
from einsmith.cli.antares import main as antares
from einsmith.cli.antares.variables import MEANINGS
from einsmith.service.api import json_routes
from einsmith.service.models import JobRequest, Limits
from einsmith.tune.client import API
from tests.manual.pages import ROOT, prose_of

FLAG = r"(?<![\w-])--?[a-z][a-z-]*"
COMMANDS = typer.main.get_command(einsmith.app).commands


def rows(page, heading):
    """The cells of the table whose first column has this heading."""
    table = (
        prose_of(next(ROOT.glob(f"docs/*/{page}")))
        .partition(f"\n| {heading} |")[2]
        .partition("\n\n")[0]
    )
    assert table, f"{page} has no table of {heading}"
    return [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]


def named(page, heading, pattern):
    return {name for first, *_ in rows(page, heading) for name in re.findall(pattern, first)}


def flags(command):
    return {flag for each in command.params for flag in each.opts if flag.startswith("-")}


def test_commands():
    assert named("cli.md", "command", r"`(\w+)") == set(COMMANDS)
    theirs = typer.main.get_command(antares.app).commands
    assert named("antares.md", "command", r"`([\w-]+)") == set(theirs)
    assert named("antares.md", "variable", r"`(\w+)`") == set(MEANINGS)


def test_each_commands_flags():
    documented = {
        "serve": named("service.md", "option", FLAG),
        "worker": named("clusters.md", "`einsmith worker` option", FLAG),
        "bench": named("compile.md", "`bench` option", FLAG),
    }
    for spellings, commands, _ in rows("cli.md", "option"):
        commands = commands.replace(
            "all with a program", "`run` `explain` `source` `export` `bench`"
        )
        for name in re.findall(r"`([\w ]+)`", commands):
            documented.setdefault(name, set()).update(re.findall(FLAG, spellings))
    real = {name: flags(command) for name, command in COMMANDS.items()}
    real |= {f"cache {name}": flags(each) for name, each in COMMANDS["cache"].commands.items()}
    real["einsmith"] = flags(typer.main.get_command(einsmith.app))
    assert documented == {name: found for name, found in real.items() if found}
    assert named("antares.md", "`autort` option", FLAG) == flags(typer.main.get_command(autort.app))


def test_routes():
    routes = json_routes(SimpleNamespace(jobs=None)).routes
    real = {f"{method} {route.path}" for route in routes for method in route.methods}
    documented = named("service.md", f"request, under `{API}`", r"`(\w+ [\w/]+)")
    assert {each.replace(" ", f" {API}").replace("ID", "{id}") for each in documented} == real


@pytest.mark.parametrize(("heading", "model"), [("name", Limits), ("field", JobRequest)])
def test_the_services_fields(heading, model):
    assert named("service.md", heading, r"`(\w+)`") == set(model.model_fields)
