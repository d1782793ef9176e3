"""What version 1 of each stored format looks like. The samples are frozen: never edit one.

An export's manifest and the service's jobs have theirs in `tests/export` and `tests/service`.
"""

import json
import pickle
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einsmith as es
from einsmith.backends.driver import Binary
from einsmith.backends.registry import device_for
from einsmith.compat import autort
from einsmith.devices.instructions import instructions_for
from einsmith.providers.selection import read_config
from einsmith.runtime.codec import digest
from einsmith.store.database import seal, unseal
from einsmith.store.store import default_store

FROZEN = Path(__file__).with_name("version_1")
PRODUCT = "c[M, N] +=! a[M, K] * b[K, N]"
RECORDED = """
    s[I, J] +=! x[I, L] * w[L, J - 1].pad(0) where J in w.shape[1]
    z[I, J] = (max(s[I, J], 0.5) * gain if I < J else -inf).cast(float16)
"""
CONFIGS = (FROZEN / "configs.txt").read_text().splitlines()


def frozen(name):
    return (FROZEN / name).read_text()


def newer(text):
    """The same sample, as if a later release had written it."""
    return text.replace('"version": 1', '"version": 2', 1).replace("version = 1", "version = 2", 1)


def open_database(script):
    with closing(sqlite3.connect(default_store().folder / "records.sqlite")) as link:
        link.executescript(script)


def assert_the_record_is_used():
    """So its outline, its options and the hash of its family are all as they were."""
    op = es.op(RECORDED, target="cuda:sm_80", providers="simt", dynamic={"x": [0]})
    variant = op._variant(es.Spec("float32", (99, 32)), es.Spec("float32", (32, 48), (1, 32)), 2.0)
    (record,) = json.loads(frozen("records.json"))["records"]
    assert variant.plan[0].to_text() == record["config"] and not variant.borrowed


def test_a_database():
    open_database(frozen("records.sql"))
    assert_the_record_is_used()
    (record,) = default_store().records()
    assert record.key in frozen("records.sql")


def test_a_newer_database():
    open_database(newer(frozen("records.sql")))
    with pytest.warns(es.StoreWarning, match="schema version 2, and this Einsmith knows 1"):
        assert default_store().records() == []


def test_an_export_is_not_replaced_when_the_records_cannot_be_read(tmp_path):
    open_database(newer(frozen("records.sql")))
    (tmp_path / "backup").write_text("earlier")
    with pytest.raises(es.Error, match=r"cannot read the tuning records.*schema version 2"):
        default_store().export_records(tmp_path / "backup")
    assert (tmp_path / "backup").read_text() == "earlier"


def test_exported_records(tmp_path):
    store, path = default_store(), tmp_path / "records.json"
    assert store.import_records(FROZEN / "records.json") == 1
    store.export_records(path)
    assert json.loads(path.read_text()) == json.loads(frozen("records.json"))
    assert_the_record_is_used()
    path.write_text(newer(frozen("records.json")))
    with pytest.raises(es.Error, match="has version 2, and this Einsmith reads version 1"):
        store.import_records(path)


def test_a_build_entry(store_folder):
    entry, line = store_folder / "builds" / "key", frozen("build-entry").encode()
    for path, data in [(entry, line), (store_folder / "blobs" / digest(b"code"), b"code")]:
        path.parent.mkdir()
        path.write_bytes(data)
    assert default_store().binary("key") == Binary(b"code", {"threads": 128})
    entry.write_bytes(seal(unseal(line) | {"version": 2}))
    with pytest.warns(es.StoreWarning, match="built again: its entry has version 2"):
        assert default_store().binary("key") is None


@pytest.mark.parametrize("config", CONFIGS, ids=["generated", "aten", "ck"])
def test_a_config(config):
    assert read_config(config).to_text() == config
    with pytest.raises(es.ProgramError, match="has version 2; this Einsmith reads 1"):
        es.op(PRODUCT, config=newer(config))


def test_a_config_still_runs(random):
    a, b = random(5, 7), random(7, 9)
    assert_allclose(es.op(PRODUCT, config=CONFIGS[0])(a, b), a.astype(float) @ b, atol=1e-5)


def test_the_fields_that_a_config_leaves_out_keep_their_names_and_values():
    short = '{"version": 1, "fusion": "full", "kernels": [{"skeleton": "map"}]}'
    assert read_config(frozen("config-in-full.json")) == read_config(short)


def test_a_pickled_op(random):
    """A graph that PyTorch has exported holds the same recipe."""
    op, b, x = pickle.loads(frozen("op.pickle").encode()), random(3), random(3, 8)
    y, s = op(b, x, 2.0)
    assert_allclose(s, 2 * x.sum(1), atol=1e-5)
    assert_allclose(y, 2 * x.sum(1) + b, atol=1e-5)
    assert pickle.dumps(op, protocol=0).decode() == frozen("op.pickle")
    with pytest.raises(es.Error, match="saved op has version 2, and this Einsmith reads version 1"):
        pickle.loads(newer(frozen("op.pickle")).encode())


def test_an_op_that_autort_exported(store_folder):
    (store_folder / "autort").mkdir()
    shutil.copy(FROZEN / "autort-op.json", store_folder / "autort" / "frozen.json")
    (store_folder / "autort" / "newer.json").write_text(newer(frozen("autort-op.json")))
    try:
        assert_array_equal(autort.ops.frozen(np.float32([1, 2]), extra=[0.5]), [0.5, 1])
    finally:
        vars(autort.ops).pop("frozen", None)
    with pytest.raises(es.Error, match="version"):
        _ = autort.ops.newer


def test_a_device_profile(tmp_path):
    device = device_for(f"cuda:{FROZEN / 'profile.toml'}")
    assert (device.name, device.arch, device.units) == ("A100, one slice", "sm_80", 14)
    assert (device.bandwidth, device.local_bytes) == (0.23e12, 49152)
    assert device.peak("float64") == 2.5e12
    (tmp_path / "newer.toml").write_text(newer(frozen("profile.toml")))
    with pytest.raises(es.TargetError, match="version"):
        device_for(f"cuda:{tmp_path / 'newer.toml'}")


def test_a_table_of_instructions(tmp_path, monkeypatch):
    monkeypatch.setenv("EINSMITH_INSTRUCTIONS", str(FROZEN / "instructions.toml"))
    first, *_ = instructions_for(device_for("cuda:sm_80"))
    assert (first.name, first.shape) == ("wide_mma", (16, 8, 64))
    (tmp_path / "later.toml").write_text(newer(frozen("instructions.toml")))
    monkeypatch.setenv("EINSMITH_INSTRUCTIONS", str(tmp_path / "later.toml"))
    with pytest.raises(es.TargetError, match="version"):
        instructions_for(device_for("cuda:sm_80"))
