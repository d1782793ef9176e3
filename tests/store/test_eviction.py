"""The store's kernels stay within their limit, and nothing else is ever taken."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einsmith as es
from einsmith import settings
from einsmith.backends.driver import Binary
from einsmith.runtime.codec import key_of
from einsmith.store.eviction import CACHES
from einsmith.store.store import DiskStore, default_store
from tests.store.test_store import record

LIMIT = 10**6

CHURN = """
import random, sys
from einsmith.runtime.codec import key_of
from einsmith.store.store import default_store
from einsmith.backends.driver import Binary

store, chance = default_store(), random.Random(sys.argv[1])
for _ in range(400):
    number = chance.randrange(100)
    wanted = Binary(random.Random(number).randbytes(30_000), {})
    if (found := store.binary(key_of(number))) is None:
        store.put_binary(key_of(number), wanted)
    assert found in (None, wanted)
"""


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setenv("EINSMITH_CACHE_MB", "1")
    return default_store()


def binary(number):
    chance = random.Random(number)
    return Binary(chance.randbytes(chance.randrange(60_000)), {})


def fill(store, numbers):
    for number in numbers:
        store.put_binary(key_of(number), binary(number))


def held(store):
    return sum(path.stat().st_size for kind in CACHES for path in (store.folder / kind).glob("*"))


def age(store, seconds):
    for path in store.folder.rglob("*"):
        os.utime(path, (then := path.stat().st_mtime - seconds, then))


def test_the_limit_holds_after_each_write_of_short_lived_processes(store):
    for number in range(200):
        fill(DiskStore(store.folder), [number])
        assert held(store) <= LIMIT and store.binary(key_of(number)) == binary(number)
    assert held(store) > LIMIT / 2


def test_what_was_used_last_stays(store):
    fill(store, [0, 1])
    for number in range(2, 100):
        age(store, 10)
        assert store.binary(key_of(0)) == binary(0)
        fill(store, [number])
    assert store.binary(key_of(1)) is None


def test_a_store_that_never_had_a_limit_shrinks_at_its_first_write(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("EINSMITH_CACHE_MB")
        fill(store, range(100))
    assert held(store) > 2 * LIMIT
    (store.folder / "written").unlink()
    store.put_binary(key_of("small"), Binary(b"small", {}))
    assert held(store) <= LIMIT


@pytest.mark.parametrize("empty", [lambda store: fill(store, range(100)), DiskStore.clear])
def test_records_and_the_files_of_others_stay(store, empty):
    store.put_record(record())
    like_ours = key_of(0)
    names = [f"{kind}/{like_ours}" for kind in ("antares", "autort", "service", "blobs/sha256")]
    names += ["builds/notes.txt", "artifacts/model.bin", "records.sqlite.corrupt-1"]
    for path in (paths := [store.folder / name for name in names]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    age(store, 10**6)
    empty(store)
    assert {path.read_text() for path in paths} == {"mine"}
    assert DiskStore(store.folder).records() == [record()]


def test_a_partial_file_goes_only_once_its_writer_must_be_dead(store):
    fill(store, [0])
    old, young = (store.folder / "blobs" / f".{pid}-1-0123abcd" for pid in (1, 2))
    old.write_bytes(b"old")
    age(store, 10**4)
    young.write_bytes(b"young")
    fill(store, range(100))
    assert young.exists() and not old.exists()


@pytest.mark.slow
def test_processes_evict_beside_each_other_and_read_nothing_wrong(store):
    command = [sys.executable, "-W", "error", "-c", CHURN]
    environment = settings.child_environment()
    children = [subprocess.Popen([*command, str(seed)], env=environment) for seed in range(4)]
    assert [child.wait() for child in children] == [0] * 4
    fill(store, range(100, 110))
    assert held(store) <= LIMIT


@pytest.mark.filterwarnings("error::einsmith.errors.StoreWarning")
def test_an_evicted_winner_is_built_again_from_its_record(store):
    text, x = "y[I] +=! x[I, J]", np.arange(600, dtype=np.float32).reshape(20, 30)
    loaded = es.op(text)
    report = loaded.tune(x, trials=2, in_process=True, progress=False)
    loaded(x)
    age(store, 10)
    fill(store, range(100))
    assert store.usage().artifacts == 0
    for op in (loaded, es.op(text)):
        assert_array_equal(op(x), x.sum(1))
        assert op._variant(x).artifact.config == report.config


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("EINSMITH_CACHE_MB", "2GB")
    with pytest.raises(es.TargetError, match="EINSMITH_CACHE_MB must be a positive integer"):
        es.op("y[I] = x[I]")(np.ones(3))
