import errno
import json
import os
import signal
import sqlite3
import subprocess
import sys
import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from einsmith import settings
from einsmith.backends.driver import Binary
from einsmith.ir.dtypes import FLOAT32
from einsmith.ir.expr import Sym, Tensor
from einsmith.runtime.codec import FormatError
from einsmith.runtime.signature import Signature
from einsmith.store.records import Record
from einsmith.store.store import DiskStore, StoreError, StoreWarning

BINARY = Binary(bytes(range(256)) * 40, {"shared": 7})


def record(size=8, name="x", **changes):
    signature = Signature((Tensor.dense(name, FLOAT32, (size,)),), (), (("alpha", "float"),))
    fields = {"outline": "o", "program": "y[I] = x[I] * alpha", "options": {"tf32": False}}
    made = Record(
        **fields, signature=signature, device="d", threads=2, config="{}", seconds=1.0, created=0.0
    )
    return replace(made, **changes)


def sizes(store):
    return sorted(each.signature.inputs[0].shape[0] for each in store.records())


def writer(folder, first, count):
    """A process that writes records and a binary, and prints a line after each."""
    code = (
        "import runpy, sys; names = runpy.run_path(sys.argv[1])\n"
        "store = names['DiskStore'](sys.argv[2])\n"
        "for size in range(int(sys.argv[3]), int(sys.argv[3]) + int(sys.argv[4])):\n"
        "    store.put_record(names['record'](size))\n"
        "    store.put_binary('key', names['BINARY'])\n"
        "    print(size, flush=True)\n"
    )
    command = [sys.executable, "-W", "error::UserWarning", "-c", code, __file__]
    return subprocess.Popen(
        [*command, str(folder), str(first), str(count)],
        stdout=subprocess.PIPE,
        env=settings.child_environment(),
    )


@pytest.fixture
def store(store_folder):
    return DiskStore(store_folder / "new")


def test_reading_creates_nothing(store):
    assert store.records() == [] and store.binary("key") is None and store.artifact("key") is None
    assert not store.folder.exists()


def test_a_record_returns_as_it_was_put(store):
    dynamic = record(Sym("x.shape[0]", 64, 4), providers={"generated": 1.0, "aten": "no layout"})
    store.put_record(dynamic)
    assert DiskStore(store.folder).records(dynamic.family) == [dynamic]
    assert store.records("another family") == []


def test_a_key_ignores_names_and_heeds_everything_else():
    assert record(name="other").key == record().key
    others = [record(9), record(device="e"), record(threads=1), record(options={"tf32": True})]
    assert len({each.key for each in [record(), *others, record(outline="p")]}) == 6
    assert record(9).family == record().family


def test_tuning_again_replaces_the_record(store):
    store.put_record(record())
    store.put_record(record(config="newer"))
    assert [each.config for each in store.records()] == ["newer"]


@pytest.mark.parametrize("kind", ["blobs", "builds"])
@pytest.mark.parametrize("damage", [lambda data: data[:50], lambda data: data[:-9] + b"7" * 9])
def test_a_damaged_binary_is_never_served(store, kind, damage):
    store.put_binary("key", BINARY)
    (path,) = (store.folder / kind).iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(StoreWarning, match="built again"):
        assert store.binary("key") is None
    store.put_binary("key", BINARY)
    assert store.binary("key") == BINARY


def test_records_are_recovered_from_a_corrupt_database(store):
    for size in range(1, 6):
        store.put_record(record(size))
    store.put_record(record(5, config="newer"))
    path = store.folder / "records.sqlite"
    path.write_bytes(b"\xff" * 200 + path.read_bytes()[200:])
    with pytest.warns(StoreWarning, match="corrupt.*5 tuning record"):
        assert sizes(store) == [1, 2, 3, 4, 5]
    assert {each.config for each in DiskStore(store.folder).records()} == {"{}", "newer"}
    assert len(list(store.folder.glob("records.sqlite.corrupt-*"))) == 1


def test_a_damaged_record_is_passed_over(store):
    store.put_record(record(1, config="first"))
    store.put_record(record(2))
    path = store.folder / "records.sqlite"
    path.write_bytes(path.read_bytes().replace(b"first", b"firsd"))
    with pytest.warns(StoreWarning, match="passed over"):
        assert sizes(store) == [2]


def test_a_newer_schema_is_left_alone(store):
    store.put_record(record())
    path = store.folder / "records.sqlite"
    with closing(sqlite3.connect(path)) as link:
        link.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    with pytest.warns(StoreWarning, match="schema version 99"):
        store.put_record(record(9))
        assert sizes(store) == [9]
    assert path.read_bytes() == before


def test_a_folder_that_cannot_be_made_costs_only_persistence(tmp_path):
    (tmp_path / "file").touch()
    store = DiskStore(tmp_path / "file" / "store")
    with pytest.warns(StoreWarning, match="Not a directory"):
        store.put_record(record())
        store.put_binary("key", BINARY)
    assert store.records() == [record()]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_keeps_what_was_there_and_warns_once(store, monkeypatch, code):
    store.put_binary("key", BINARY)
    write = Path.write_bytes

    def fail_midway(path, data):
        write(path, data[:10])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", fail_midway)
    with pytest.warns(StoreWarning, match=os.strerror(code)) as caught:
        store.put_binary("key", BINARY)
        store.put_binary("other", Binary(b"other", {}))
    assert len(caught) == 1
    assert store.binary("key") == BINARY and store.binary("other") is None
    assert len(list((store.folder / "blobs").iterdir())) == 1


@pytest.mark.slow
def test_eight_processes_lose_nothing(store):
    processes = [writer(store.folder, 1 + 5 * i, 5) for i in range(8)]
    assert [(each.communicate(), each.returncode)[1] for each in processes] == [0] * 8
    assert sizes(store) == list(range(1, 41)) and store.binary("key") == BINARY


def test_a_kill_loses_no_finished_write(store):
    with writer(store.folder, 1, 100_000) as process:
        finished = [int(process.stdout.readline()) for _ in range(10)]
        process.send_signal(signal.SIGKILL)
    with warnings.catch_warnings():
        warnings.simplefilter("error", StoreWarning)
        assert sizes(store)[:10] == finished and store.binary("key") == BINARY
        store.put_record(record(0))
        assert sizes(store)[0] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_shares_the_store(store):
    store.put_record(record(1))
    if (child := os.fork()) == 0:
        try:
            store.put_record(record(2))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert sizes(store) == [1, 2]


def test_clearing_keeps_records_unless_asked(store):
    store.put_record(record())
    store.put_binary("key", BINARY)
    assert (store.usage().binaries, store.usage().bytes > len(BINARY.code)) == (1, True)
    store.clear()
    assert (store.usage().binaries, store.usage().records) == (0, 1)
    store.clear(records=True)
    assert store.records() == []


def test_imported_records_await_a_check_and_never_replace_faster_ones(store, tmp_path):
    for each in (record(1, stamp="theirs"), record(2, seconds=3.0), record(3, seconds=0.5)):
        store.put_record(each)
    assert store.export_records(tmp_path / "records.json") == 3
    other = DiskStore(tmp_path / "other")
    other.put_record(record(2))
    other.put_record(record(3))
    assert other.import_records(tmp_path / "records.json") == 2
    assert {each.key: (each.seconds, each.stamp) for each in other.records()} == {
        record(size).key: (seconds, "") for size, seconds in [(1, 1.0), (2, 1.0), (3, 0.5)]
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: [], "not a file of tuning records"),
        (lambda data: data | {"version": 2}, "version 2"),
        (lambda data: data | {"records": [*data["records"], {"version": 1}]}, "malformed"),
    ],
)
def test_a_bad_file_imports_nothing(store, tmp_path, change, message):
    store.put_record(record())
    path, other = tmp_path / "records.json", DiskStore(tmp_path / "other")
    store.export_records(path)
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(FormatError, match=message):
        other.import_records(path)
    assert other.records() == []
    with pytest.raises(StoreError, match="No such file"):
        other.import_records(tmp_path / "absent")
