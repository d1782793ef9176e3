"""`einsmith cache`: the store of tuning records and built kernels."""

from __future__ import annotations

import json
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from einsmith.cli.options import AsJson
from einsmith.devices.device import Device
from einsmith.store.records import Record, dump_record
from einsmith.store.store import default_store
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
    devices = _devices()
    for record in store.records():
        print(f"\n{textwrap.shorten(record.program, 100, placeholder=' ...')}")
        print(f"  {record.signature}\n  {duration(record.seconds)} on {_model(record, devices)}")
        if record.problem:
            print(f"  not used: {record.problem}")
        elif mismatch := _mismatch(record, devices):
            print(f"  {mismatch}")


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
    store = default_store()
    before = {record.key: record for record in store.records()}
    print(f"{store.import_records(file)} record(s) taken from {file}")
    devices = _devices()
    taken = (record for record in store.records() if record != before.get(record.key))
    kinds = Counter((_model(record, devices), _mismatch(record, devices)) for record in taken)
    for (model, mismatch), count in kinds.items():
        if mismatch:
            print(f"{count} of them, tuned on {model}, {'is' if count == 1 else 'are'} {mismatch}")


def _devices() -> list[Device]:
    from einsmith.tune.pool import named_devices

    return [tuning_device.device for tuning_device in named_devices([])]


def _model(record: Record, devices: Sequence[Device]) -> str:
    """A record does not say whether its device is a GPU."""
    units = {each.name: "multiprocessor" if each.is_gpu else "thread" for each in devices}
    s = "s" * (record.threads != 1)
    unit = units.get(record.device, f"thread{s} or multiprocessor")
    return f"{record.device} with {record.threads} {unit}{s}"


def _mismatch(record: Record, devices: Sequence[Device]) -> str | None:
    """Why calls on this machine's processor and NVIDIA GPUs do not use a record."""
    alike = [device for device in devices if device.name == record.device]
    if not alike:
        return "not used here, except by an op whose target is that model"
    if any(device.units == record.threads for device in alike):
        return None
    if alike[0].is_gpu:
        return f"not used here, where that model has {alike[0].units} multiprocessors"
    return (
        f"not used here, where calls take {alike[0].units} thread(s):"
        f" set EINSMITH_NUM_THREADS={record.threads}, or tune again"
    )


def describe_store() -> str:
    store = default_store()
    usage = store.usage()
    counts = f"{usage.records} tuning record(s), {usage.binaries} kernel(s)"
    return f"{store.folder}: {counts}, {usage.bytes / 1e6:.1f} MB"
