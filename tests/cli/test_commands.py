import json
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import einsmith as es
from einsmith.cli import run
from einsmith.cli.main import main

PRODUCT = "c[M,N] +=! a[M,K] * b[K,N]"
SIZES = "-i", "a=float32[20,30]", "-i", "b=float32[30,10]"
FILE = "# Größe: a layer\np[M] +=! x[M, N].cast('float32')\n\ny[M] = p[M] * 2\n"


@pytest.fixture
def einsmith(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("einsmith.tune.measure._TIMING_SECONDS", 0.01)

    def call(*arguments, code=0):
        with pytest.raises(SystemExit) as ending:
            main(list(arguments))
        out, err = capsys.readouterr()
        assert ending.value.code == code, out + err
        assert "Traceback" not in err
        return err if code else out

    return call


def test_run_reads_checks_times_and_saves(einsmith, target):
    a, b = np.random.default_rng(0).standard_normal((2, 30, 30), np.float32)
    np.save("a.npy", np.asfortranarray(a))
    np.savez("weights.npz", b=b.astype(">f4"), other=a)
    inputs = "-i", "a=a.npy", "-i", "b=weights.npz", "-i", "alpha=0.5"
    out = einsmith("run", f"{PRODUCT} * alpha", *inputs, "-o", "c.npy", "-t", target.name)
    assert all(word in out for word in ("correct", "GFLOP/s", "GB/s", "of the roofline"))
    np.testing.assert_allclose(np.load("c.npy"), a @ b / 2, atol=1e-4)


def test_tuning_records_can_be_listed_moved_and_cleared(einsmith):
    found = json.loads(einsmith("run", PRODUCT, *SIZES, "--tune", "1m", "--trials", "2", "--json"))
    assert found["outputs"] == {"c": {"dtype": "float32", "shape": [20, 10]}}
    assert found["gflops"] == pytest.approx(2 * 20 * 30 * 10 / found["seconds"] / 1e9, rel=0.1)
    assert found["config"] == found["tuning"]["config"] and found["tuning"]["counts"]["tried"] == 2
    assert PRODUCT in einsmith("cache", "list")
    assert "1 record" in einsmith("cache", "export", "records.json")
    assert "1 tuning record(s) kept" in einsmith("cache", "clear")
    einsmith("cache", "clear", "--records")
    assert json.loads(einsmith("cache", "list", "--json"))["records"] == []
    assert "1 record" in einsmith("cache", "import", "records.json")
    assert "tuned" in einsmith("explain", PRODUCT, *SIZES)


def test_a_record_of_another_thread_count_is_said_to_be_unused(einsmith, monkeypatch):
    monkeypatch.setenv("EINSMITH_NUM_THREADS", "3")
    einsmith("run", PRODUCT, *SIZES, "--trials", "1")
    einsmith("cache", "export", "records.json")
    for threads, is_used in [("3", True), ("1", False)]:
        monkeypatch.setenv("EINSMITH_NUM_THREADS", threads)
        einsmith("cache", "clear", "--records")
        imported, listed = einsmith("cache", "import", "records.json"), einsmith("cache", "list")
        assert "with 3 threads" in listed
        for out in (imported, listed):
            assert ("not used here" not in out) == ("EINSMITH_NUM_THREADS=3" not in out) == is_used
        assert ("tuned" in einsmith("explain", PRODUCT, *SIZES)) == is_used


def test_several_results_scatters_and_narrow_types(einsmith):
    x = np.arange(6).astype(ml_dtypes.bfloat16)
    np.save("x.npy", x)
    np.save("ids.npy", [0, 1, 1, 0, 2, 2])
    np.save("dst.npy", np.ones(3, np.float32))
    program = "file[I] = x[I] * 2; dst[ids[I]] +=. x[I]"
    inputs = "-i", "x=bfloat16:x.npy", "-i", "ids=ids.npy", "-i", "dst=dst.npy"
    einsmith("run", program, *inputs, "--outputs", "file,dst", "-o", "all.npz", "-o", "dst=sum")
    assert np.load("all.npz")["file"].tolist() == [0, 2, 4, 6, 8, 10]
    assert np.load("sum").tolist() == [4, 4, 10]
    assert "x=bfloat16:x.npy" in einsmith("run", "y[I] = x[I]", "-i", "x=x.npy", code=2)


def test_an_export_gives_a_tuple_only_where_outputs_are_named(einsmith):
    x = np.arange(4, dtype=np.float32)
    options = "h[I] = x[I] * 2; y[I] = h[I] + 1", "-i", "x=float32[4]"
    einsmith("export", *options, "-o", "last")
    einsmith("export", *options, "-o", "both", "--outputs", "h,y")
    assert es.load("last")(x).tolist() == [1, 3, 5, 7]
    assert [each.tolist() for each in es.load("both")(x)] == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_explain_and_source_need_no_device(einsmith):
    options = *SIZES, "--target", "cuda:sm_90", "--dynamic", "a:0"
    op = es.op(PRODUCT, target="cuda:sm_90", dynamic={"a": [0]})
    specs = es.Spec("float32", (20, 30)), es.Spec("float32", (30, 10))
    assert einsmith("explain", PRODUCT, *options).strip() == op.explain(*specs).strip()
    assert einsmith("source", PRODUCT, *options).strip() == op.source(*specs).strip()


@pytest.mark.parametrize(
    "data",
    [
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("\n", "\r").encode() + b"\x1a",
        *(f"\ufeff{FILE}".encode(name) for name in ("utf-16-le", "utf-16-be")),
    ],
    ids=["bom-crlf", "dos", "utf-16-le", "utf-16-be"],
)
def test_a_program_file_as_people_save_it(einsmith, tmp_path, data):
    (tmp_path / "my [1].es").write_bytes(data)
    options = "-i", "x=int8[4,5]"
    assert einsmith("source", "my [1].es", *options) == einsmith("source", FILE, *options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("c[M,N] = a[M,K] * b[K,N]", *SIZES), "+=!"),
        (("missing.es", *SIZES), "cannot read the program missing.es"),
        (("junk.npy", *SIZES), "not a text file"),
        ((PRODUCT, *SIZES[:2]), "-i b=float32[64,64]"),
        ((PRODUCT, *SIZES, "-i", "bb=1"), "did you mean 'b'"),
        ((PRODUCT, *SIZES, "-i", "a"), "NAME=VALUE"),
        ((PRODUCT, *SIZES, *SIZES), "given twice"),
        ((PRODUCT, *SIZES[:3], "b=float32[31,10]"), "31"),
        ((PRODUCT, *SIZES[:3], "b=float32[-1,10]"), "whole numbers"),
        ((PRODUCT, *SIZES[:3], "b=float33[30,10]"), "float33"),
        ((PRODUCT, *SIZES[:3], "b=3"), "b is a tensor"),
        ((PRODUCT, *SIZES[:3], "b=absent.npy"), "No such file"),
        ((PRODUCT, *SIZES[:3], "b=junk.npy"), "not a whole .npy"),
        ((PRODUCT, *SIZES[:3], "b=objects.npy"), "of numbers"),
        ((PRODUCT, *SIZES, "--tune", "soon"), "10s"),
        ((PRODUCT, *SIZES, "--target", "tpu"), "tpu"),
        ((PRODUCT, *SIZES, "--dynamic", "a"), "NAME:DIMS"),
        ((PRODUCT, *SIZES, "-o", "absent/c.npy"), "no folder absent"),
        ((PRODUCT, *SIZES, "-o", "d=c.npy"), "not an output"),
        (("y[I] = x[I] * s", "-i", "x=int8[3]", "-i", "s=big"), "scalar"),
        (("y[I] = x[k[I]]", "-i", "x=int8[3]", "-i", "k=far.npy"), "out of"),
        (("y[I] = x[I]", "-i", "x=float32[100000000000000]"), "memory"),
    ],
)
def test_a_mistake_exits_2_with_one_message(einsmith, tmp_path, arguments, message):
    (tmp_path / "junk.npy").write_bytes(b"\x93NUMPY\x01\x00v\x00{'descr'")
    np.save("objects.npy", np.array([{}]))
    np.save("far.npy", [0, 3])
    error = einsmith("run", *arguments, code=2)
    assert message in error and error.count("einsmith: ") == 1


def test_a_wrong_result_exits_1(einsmith, monkeypatch):
    real = run.make_job
    faulty = es.op(PRODUCT + " * 2")
    faulty._variant = es.op(PRODUCT)._variant
    monkeypatch.setattr(run, "make_job", lambda options: replace(real(options), op=faulty))
    assert "the kernel is wrong" in einsmith("run", PRODUCT, *SIZES, code=1)


@pytest.mark.slow
def test_bench_sets_the_default_beside_the_winner(einsmith):
    found = json.loads(einsmith("bench", PRODUCT, *SIZES, "--trials", "2", "--json"))
    assert list(found) == ["default", "tuned"] and found["tuned"]["seconds"] > 0


def test_doctor_says_what_works_and_what_is_missing(einsmith, monkeypatch):
    targets = json.loads(einsmith("doctor", "--quick", "--json"))["targets"]
    assert targets["cpu"]["status"] == "runs" and targets["cuda:sm_90"]["status"] == "builds"
    monkeypatch.setenv("EINSMITH_CC", "no-such-compiler")
    command = [sys.executable, "-m", "einsmith", "doctor", "--quick"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "unavailable" in done.stdout and "no-such-compiler" in done.stdout
