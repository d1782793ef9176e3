"""`einsmith cache`: the store of tuning records and built kernels."""

from __future__ import annotations

import json
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from einsmith.cli.options import AsJson
from einsmith.runtime.records import dump_record
from einsmith.runtime.store import default_store
from einsmith.tune.report import duration

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def cache(context: typer.Context) -> None:
    """List, clear or move what the store holds."""
    if context.invoked_subcommand is None:
        print(describe_store())


@app.command("list")
def list_records(as_json: AsJson = False) -> None:
    """List the tuning records."""
    store = default_store()
    if as_json:
        records = [dump_record(record) for record in store.records()]
        usage = vars(store.usage())
        print(json.dumps({"folder": str(store.folder), "usage": usage, "records": records}))
        return
    print(describe_store())
    for record in store.records():
        print(f"\n{textwrap.shorten(record.program, 100, placeholder=' ...')}")
        print(f"  {record.signature}\n  {duration(record.seconds)} on {record.device}")
        if record.problem:
            print(f"  not used: {record.problem}")


@app.command()
def clear(
    records: Annotated[
        bool, typer.Option("--records", help="Delete the tuning records too.")
    ] = False,
) -> None:
    """Delete the built kernels. Tuning records stay unless you ask."""
    store = default_store()
    before = store.usage()
    store.clear(records)
    fate = "deleted" if records else "kept (--records deletes them)"
    print(f"{before.binaries} kernel(s) deleted; {before.records} tuning record(s) {fate}")


@app.command("export")
def export_records(file: Path) -> None:
    """Write the tuning records to a file, for another machine."""
    print(f"{default_store().export_records(file)} record(s) written to {file}")


@app.command("import")
def import_records(file: Path) -> None:
    """Add the tuning records of a file. Ours stay where they are faster."""
    print(f"{default_store().import_records(file)} record(s) taken from {file}")


def describe_store() -> str:
    store = default_store()
    usage = store.usage()
    counts = f"{usage.records} tuning record(s), {usage.binaries} kernel(s)"
    return f"{store.folder}: {counts}, {usage.bytes / 1e6:.1f} MB"
