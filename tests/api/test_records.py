import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einsmith as es
from einsmith import settings
from einsmith.codegen.resources import ResourceError
from einsmith.store.records import dump_records
from einsmith.store.store import StoreWarning, default_store
from einsmith.tune import audit
from einsmith.tune.build_pool import BuildPool

MM = "c[M, N] +=! a[M, K] * b[K, N]"
RENAMED = "z[I, J] +=! left[I, L]*right[L, J]  # the same program"


@pytest.fixture
def operands(random):
    return random(24, 40), random(40, 32)


def tune(op, *args):
    return op.tune(*args, trials=2, in_process=True, progress=False)


def in_use(op, *args, **options):
    return op._variant(*args, **options).plan[0].to_text()


def plant(op, *args, **changes):
    """Makes a rival of the default the winner on record, so that its use can be seen."""
    compiler = op._variant(*args).compiler
    default = compiler.default()
    rivals = (compiler.apply(default, move) for move in compiler.ranked(default))
    config = next(rival for rival in rivals if rival and rival != default).to_text()
    tune(op, *args)
    store = default_store()
    store.put_record(replace(store.records()[-1], **{"config": config, **changes}))
    return config


def test_a_winner_reaches_ops_that_are_warm_already(operands):
    a, b = operands
    op, other = es.op(MM), es.op(RENAMED, inputs=["right", "left"])
    op(a, b), other(b, a)
    report = tune(op, a, b)
    for each, args in [(op, (a, b)), (other, (b, a))]:
        assert "tuned" in each.explain(*args) and in_use(each, *args) == report.config
        assert_allclose(each(*args), a @ b, atol=1e-4)


def test_a_record_serves_its_own_program_types_and_options(operands):
    a, b = operands
    config = plant(es.op(MM), a, b)
    assert in_use(es.op(RENAMED), a, b) == config
    assert in_use(es.op(MM), a, b, out=a @ b) == config
    assert "tuned" not in es.op(MM, deterministic=True).explain(a, b)
    assert "tuned" not in es.op(MM).explain(a.astype(np.float64), b.astype(np.float64))
    assert "tuned" not in es.op(MM.replace("*", "+")).explain(a, b)
    assert es.op(MM)._variant(a[:23], b).record.config == config


def test_a_search_cut_short_keeps_a_faster_record(operands):
    config = plant(es.op(MM), *operands, seconds=1e-12)
    es.op(MM).tune(*operands, trials=1, in_process=True, progress=False)
    assert in_use(es.op(MM), *operands) == config
    report = tune(es.op(MM), *operands)
    assert [record.seconds for record in default_store().records()] == [report.seconds]


def test_a_pinned_config_needs_no_record(operands):
    a, b = operands
    config = plant(es.op(MM), a, b)
    default_store().clear(records=True)
    op = es.op(MM, config=config)
    assert in_use(op, a, b) == config
    for rows in (24, 7):
        assert_allclose(op(a[:rows], b), a[:rows] @ b, atol=1e-4)


def test_a_later_process_uses_the_winner_and_compiles_nothing(operands):
    report = tune(es.op(MM), *operands)
    code = (
        "import sys, numpy as np, einsmith as es\n"
        "op, a, b = es.op(sys.argv[1]), np.ones((24, 40), 'f'), np.ones((40, 32), 'f')\n"
        "assert (op(a, b) == 40).all() and 'einsmith.compiler.pipeline' not in sys.modules\n"
        "print(op._variant(a, b).artifact.config)"
    )
    command, environment = [sys.executable, "-c", code, MM], settings.child_environment()
    assert subprocess.check_output(command, env=environment, text=True).strip() == report.config


def test_a_record_of_an_older_compiler_is_checked_once(operands, monkeypatch):
    config, checked, verify = plant(es.op(MM), *operands, stamp="older"), [], audit.verify
    monkeypatch.setattr(audit, "verify", lambda *args: checked.append(args[1]) or verify(*args))
    assert [in_use(es.op(MM), *operands) for _ in range(2)] == [config, config]
    assert checked == [config]


def test_a_record_that_no_longer_fits_is_kept_and_not_used(operands):
    a, b = operands
    plant(es.op(MM), a, b, stamp="older", config='{"of": "another age"}')
    with pytest.warns(StoreWarning, match="kept, but no longer used"):
        assert_allclose(es.op(MM)(a, b), a @ b, atol=1e-4)
    (record,) = default_store().records()
    assert record.problem and "another age" in record.config


def test_a_record_outlasts_a_machine_that_cannot_build_it(operands, monkeypatch, tmp_path):
    a, b = operands
    config = plant(es.op(MM), a, b, stamp="older")
    default_store().clear()
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
        warning = pytest.warns(StoreWarning, match="until it can be checked.*TMPDIR")
        with warning, pytest.raises(es.TargetError, match="TMPDIR"):
            es.op(MM)(a, b)
    assert in_use(es.op(MM), a, b) == config


UNFIT = {"stamp": "older", "config": '{"of": "another age"}', "seconds": 1e-12}


def test_a_faster_record_that_no_longer_fits_does_not_cost_a_new_tuning(operands):
    plant(es.op(MM), *operands, **UNFIT)
    with pytest.warns(StoreWarning, match="gives way to a slower one"):
        report = tune(es.op(MM), *operands)
    (record,) = default_store().records()
    assert (record.config, record.problem, record.reserve) == (report.config, "", None)


def test_imported_records_that_prove_wrong_do_not_cost_ours(operands, tmp_path):
    config, store = plant(es.op(MM), *operands), default_store()
    (ours,) = store.records()
    for seconds in (1e-12, 1e-13):
        theirs = replace(ours, config=f'{{"of": {seconds}}}', seconds=seconds)
        (tmp_path / "theirs").write_text(dump_records([theirs]))
        assert store.import_records(tmp_path / "theirs") == 1
    with pytest.warns(StoreWarning, match="gives way to a slower one"):
        assert in_use(es.op(MM), *operands) == config
    assert store.records() == [ours]


def test_a_check_does_not_overwrite_what_another_process_has_tuned_since(operands):
    (a, b), op, store = operands, es.op(MM), default_store()
    plant(es.op(MM), a, b, stamp="older")
    op(a[:3], b)
    newer = replace(store.records()[0], seconds=1e-9, created=2e9)
    store.put_record(newer)
    assert_allclose(op(a, b), a @ b, atol=1e-4)
    assert store.records() == [newer]


@pytest.mark.parametrize("error", [ResourceError, MemoryError])
def test_a_record_outlasts_a_device_with_no_room_to_check_it(operands, monkeypatch, error):
    def no_room(problem):
        raise error("out of memory")

    config = plant(es.op(MM), *operands, stamp="older")
    with monkeypatch.context() as patch, pytest.warns(StoreWarning, match="until it can be"):
        patch.setattr(audit, "MeasureWorker", no_room)
        es.op(MM)(*operands)
    assert in_use(es.op(MM), *operands) == config


def test_a_faster_record_outlasts_a_search_that_could_not_build_it(operands, monkeypatch):
    config, real = plant(es.op(MM), *operands, seconds=1e-12), BuildPool._generate

    def generate(self, host, candidate, limit):
        if candidate.to_text() == config:
            raise OSError("no space left on device")
        return real(self, host, candidate, limit)

    monkeypatch.setattr(BuildPool, "_generate", generate)
    assert tune(es.op(MM), *operands).counts["unbuilt"] == 1
    assert in_use(es.op(MM), *operands) == config


def test_a_truncated_binary_is_built_again(operands, store_folder, builds):
    a, b = operands
    es.op(MM)(a, b), es.op(MM)(a, b)
    assert len(builds) == 1
    for path in (store_folder / "blobs").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    with pytest.warns(StoreWarning, match="damaged"):
        assert_allclose(es.op(MM)(a, b), a @ b, atol=1e-4)
    es.op(MM)(a, b)
    assert len(builds) == 2


def test_calls_and_tuning_work_without_a_store(operands, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EINSMITH_CACHE_DIR", str(tmp_path / "file" / "store"))
    op, (a, b) = es.op(MM), operands
    with pytest.warns(StoreWarning, match="cannot save"):
        report = tune(op, a, b)
        assert_allclose(op(a, b), a @ b, atol=1e-4)
    assert "tuned" in op.explain(a, b) and in_use(op, a, b) == report.config


def test_tuning_leaves_the_arguments_alone(random):
    op, dst, ids = es.op("dst[ids[I]] +=. 1"), np.zeros(4, np.float32), np.array([1, 1, 3])
    tune(op, dst, ids)
    assert not dst.any()
    assert op(dst, ids).tolist() == [0, 2, 0, 1]


def test_tuned_sizes_keep_their_own_kernels(operands, builds):
    op, (a, b) = es.op(MM), operands
    tune(op, a, b)
    for rows in (10, 24, 11, 3):
        assert_allclose(op(a[:rows], b), a[:rows] @ b, atol=1e-4)
        assert bool(op._variant(a[:rows], b).signature.symbols) == (rows != 24)
    assert len(builds) == 2


def test_each_tuning_of_a_dynamic_op_adds_a_bucket(random, builds):
    op, b = es.op(MM, dynamic={"a": [0]}), random(16, 16)
    for rows in (4, 256):
        tune(op, es.Spec("float32", (rows, 16)), b)
    for each in (op, es.op(MM, dynamic={"a": [0]})):
        for rows, hint in [(1, 4), (9, 4), (100, 256), (999, 256)]:
            a = random(rows, 16)
            assert_allclose(each(a, b), a @ b, atol=1e-4)
            assert list(each._variant(a, b).signature.hints.values()) == [hint]
    assert len(builds) == 2
    for rows in (200, 300):
        a, out = random(rows, 16), random(rows, 20)[:, :16]
        assert_allclose(op(a, b, out=out), a @ b, atol=1e-4)
    assert len(builds) == 3 and "tuned" in op.explain(a, b, out=out)
