"""Real ops on a store that is shared, killed, damaged, full, read-only or moved."""

import json
import os
import platform
import resource
import shutil
import signal
import subprocess
import tempfile
import time
import traceback
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import einsmith as es
from einsmith.backends.cpu import detect, driver
from einsmith.store.database import seal
from einsmith.store.records import dump_record
from einsmith.store.store import DiskStore, StoreWarning, default_store
from tests.store.test_store import record, sizes

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

SCALED = "y[I] +=! x[I, J] * 3"
NOBODY = 65534


def is_right(rows):
    """On whole numbers, which float32 adds exactly. A new op knows only what the store holds."""
    x = np.random.default_rng(rows).integers(-99, 99, (rows, 40)).astype(np.float32)
    return np.array_equal(es.op(SCALED)(x), x.sum(axis=1) * 3)


def tune(rows):
    return es.op(SCALED).tune(es.Spec("float32", (rows, 40)), trials=1, in_process=True)


def tuned_rows():
    return sorted(each.signature.inputs[0].shape[0] for each in default_store().records())


class Child:
    """A forked process, which spares the imports. It gives the messages of its warnings."""

    def __init__(self, work, *arguments):
        self._reading, writing = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always", StoreWarning)
                    work(*arguments)
                answer = [str(each.message) for each in caught if each.category is StoreWarning]
            except BaseException:
                answer = traceback.format_exc()
            finally:
                os.write(writing, json.dumps(answer).encode())
                os._exit(0)
        os.close(writing)

    def result(self):
        with open(self._reading) as pipe:
            answer = json.loads(pipe.read() or "[]")
        os.waitpid(self.pid, 0)
        assert isinstance(answer, list), answer
        return answer


def corrupt(path):
    path.write_bytes(b"\xff" * 200 + path.read_bytes()[200:])


def test_eight_processes_meet_a_corrupt_database_and_lose_nothing(store_folder):
    def work(first):
        os.read(gate, 1)
        for size in range(first, first + 5):
            DiskStore(store_folder).put_record(record(size))

    store = DiskStore(store_folder)
    for size in range(1, 61):
        store.put_record(record(size))
    corrupt(store_folder / "records.sqlite")
    gate, opener = os.pipe()
    children = [Child(work, first) for first in range(61, 101, 5)]
    os.write(opener, bytes(8))
    (message,) = (message for child in children for message in child.result())
    assert "60 tuning record(s) were recovered" in message
    assert sizes(store) == list(range(1, 101))


@pytest.mark.filterwarnings("error::einsmith.errors.StoreWarning")
def test_a_kill_at_any_moment_leaves_the_store_whole(store_folder):
    """Each child writes one record and one artifact over and over, so that it dies mid-write."""

    def work():
        store, variant = default_store(), es.op(SCALED)._variant(es.Spec("float32", (5, 40)))
        artifact = variant.artifact
        os.write(told, b".")
        while True:
            store.put_artifact(variant.key, artifact)
            store.put_record(replace(kept, created=time.time()))

    tune(5)
    (kept,) = default_store().records()
    heard, told = os.pipe()
    for delay in np.random.default_rng(0).uniform(0, 0.02, 25):
        child = Child(work)
        os.read(heard, 1)
        time.sleep(delay)
        os.kill(child.pid, signal.SIGKILL)
        child.result()
        assert [each.config for each in default_store().records()] == [kept.config] and is_right(5)


def test_no_damage_to_any_file_lets_a_wrong_kernel_run(store_folder):
    tune(5)
    assert is_right(7)
    files = sorted(path for path in store_folder.glob("*/*") if path.parent.name != "turns")
    contents = [path.read_bytes() for path in files]
    largest = max(contents, key=len)
    for damage in (
        lambda data, other: b"",
        lambda data, other: data[:-1],
        lambda data, other: bytes(len(data)),
        lambda data, other: largest if data != largest else data[::-1],
        lambda data, other: other,
    ):
        for path, data in zip(files, contents, strict=True):
            siblings = [c for p, c in zip(files, contents, strict=True) if p.parent == path.parent]
            path.write_bytes(damage(data, siblings[siblings.index(data) - 1]))
        default_store()._warned.clear()
        with pytest.warns(StoreWarning, match="built again"):
            assert is_right(5) and is_right(7)
    assert tuned_rows() == [5]


def test_an_entry_under_another_key_is_never_served(store_folder):
    assert is_right(5) and is_right(7)
    for kind in ("artifacts", "builds"):
        first, second = (store_folder / kind).iterdir()
        contents = first.read_bytes(), second.read_bytes()
        first.write_bytes(contents[1])
        second.write_bytes(contents[0])
    with pytest.warns(StoreWarning, match="another key"):
        assert is_right(5) and is_right(7)


def test_random_damage_to_the_database_loses_no_record_whose_bytes_are_whole(tmp_path):
    records = [record(size, outline=str(size % 3)) for size in range(1, 80)]
    DiskStore(tmp_path / "whole")._write_records(records)
    whole = (tmp_path / "whole" / "records.sqlite").read_bytes()
    random = np.random.default_rng(0)
    for round_ in range(40):
        start = int(random.choice([0, 100, *range(0, len(whole), 32768), len(whole) - 999]))
        start += int(random.integers(0, 50))
        length = int(random.choice([1, 8, 512, 4096]))
        patch = [bytes(length), random.bytes(length), None][round_ % 3]
        data = whole[:start] if patch is None else whole[:start] + patch + whole[start + length :]
        store = DiskStore(tmp_path / str(round_))
        store.folder.mkdir()
        (store.folder / "records.sqlite").write_bytes(data)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = [each for first in records[:3] for each in store.records(first.family)]
        intact = [each for each in records if seal(dump_record(each)) in data]
        assert all(each in records for each in found)
        is_of_another_version = any("schema version" in str(each.message) for each in caught)
        lost = [each.key for each in intact if each not in found]
        assert is_of_another_version or not lost, (start, length, [str(each) for each in caught])


@pytest.fixture
def folder(monkeypatch):
    """A store that another user can reach, as none in pytest's own folder can be."""
    with tempfile.TemporaryDirectory() as name:
        monkeypatch.setenv("EINSMITH_CACHE_DIR", name)
        yield Path(name)


def fill_the_disk():
    """No file may grow beyond a few bytes."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, resource.RLIM_INFINITY))


def lose_the_right_to_write(folder):
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555 if path.is_dir() else 0o444)
    if os.geteuid() == 0:
        os.setuid(NOBODY)


@pytest.mark.parametrize("is_corrupt", [False, True], ids=["sound", "corrupt"])
@pytest.mark.parametrize(("fault", "cause"), [("full", "too large"), ("read-only", "denied")])
def test_a_store_that_cannot_be_written_still_serves(folder, fault, cause, is_corrupt):
    def work():
        store = DiskStore(folder)
        fill_the_disk() if fault == "full" else lose_the_right_to_write(folder)
        assert store.records() == [kept] and store.artifact(variant.key) == variant.artifact
        store.put_artifact("new", variant.artifact)
        store.put_record(record())
        assert store.records() == [record(), kept]

    tune(5)
    (kept,) = default_store().records()
    variant = es.op(SCALED)._variant(es.Spec("float32", (5, 40)))
    if is_corrupt:
        corrupt(folder / "records.sqlite")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    messages = "\n".join(Child(work).result())
    assert "cannot save kernels" in messages and cause in messages
    assert "cannot save tuning records" in messages and ("is corrupt" in messages) == is_corrupt
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("model", ["the same name", "another name"])
def test_a_store_copied_to_an_older_cpu_runs_no_instruction_that_it_lacks(
    store_folder, tmp_path, monkeypatch, model
):
    """A virtual machine may hide features and keep the model's name."""
    if platform.machine() != "x86_64" or "avx2" not in detect.host_device().features:
        pytest.skip("the cpu lacks AVX2")

    def uses_avx(code):
        (tmp_path / "kernel.so").write_bytes(code)
        listing = subprocess.check_output(["objdump", "-d", tmp_path / "kernel.so"], text=True)
        return "\tv" in listing

    loaded, load = [], driver._load
    monkeypatch.setattr(driver, "_load", lambda code: loaded.append(code) or load(code))
    tune(5)
    assert is_right(5) and is_right(7) and all(map(uses_avx, set(loaded)))
    es.op(SCALED).export(tmp_path / "exported", es.Spec("float32", (5, 40)))

    shutil.copytree(store_folder, tmp_path / "copy")
    monkeypatch.setenv("EINSMITH_CACHE_DIR", str(tmp_path / "copy"))
    name = detect.host_device().name if model == "the same name" else "Nehalem"
    monkeypatch.setattr(detect, "_cpuinfo", lambda: {"model name": name, "flags": "sse2 sse4_2"})
    monkeypatch.setattr(detect, "_one_core", detect._one_core.__wrapped__)
    loaded.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", StoreWarning)  # the record need not fit this processor
        assert is_right(5) and is_right(7)
    with pytest.raises(es.TargetError, match=r"lacks.*avx2|avx2.*lacks"):
        es.op(SCALED, target="cpu:avx2")(np.ones((5, 40), np.float32))
    with pytest.raises(es.TargetError, match="lacks"):
        es.load(tmp_path / "exported")(np.ones((5, 40), np.float32))
    assert loaded and not any(map(uses_avx, set(loaded)))
    assert tuned_rows() == [5]
