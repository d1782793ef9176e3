import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import publish
from benchmarks import run as runner
from benchmarks.figures import Results, merge
from benchmarks.plan import Plan
from benchmarks.table import markdown

ROOT = Path(__file__).parents[2]
H100 = {"device": "NVIDIA H100", "units": 132, "scale": "gpu", "target": "cuda", "versions": {}}

SABOTAGE = """
import os, runpy, time
import benchmarks.row

def measure(row, plan, is_tuned, real=benchmarks.row.measure):
    yield {"reached": True}
    if row.name == "gemv":
        raise ValueError("no luck")
    if row.name == "bmm":
        os.abort()
    if row.name == "addmm":
        __import__("faulthandler").dump_traceback_later(0.1, exit=True)
        time.sleep(60)
    yield from real(row, plan, is_tuned)

benchmarks.row.measure = measure
runpy.run_module("benchmarks.child", run_name="__main__")
"""


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--scale", "small", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def row(name, ours, eager, config="a", **more):
    times = {"ours": ours, "default": 2 * ours, "eager": eager}
    fixed = {"group": "library", "right": True, "kernels": 1, "model_roofline_us": 1.0}
    return {"name": name, "us": times, "config": config, **fixed, **more}


def results(*rows, machine=H100):
    found = Results(machine, {})
    for each in rows:
        found.add(each)
    return found


@pytest.mark.unsampled
@pytest.mark.slow
def test_a_run_carries_its_records_to_the_next(tmp_path, monkeypatch):
    records = tmp_path / "records.json"
    first = benchmarks(
        "gemv,transpose",
        "--tune",
        1,
        "--retune",
        "gemv",
        "--records",
        records,
        "--out",
        tmp_path / "a",
    )
    assert first.returncode == 0, first.stdout + first.stderr
    rows = Results.load(tmp_path / "a.json").rows
    assert rows["gemv"]["right"] and "tuning" not in rows["transpose"]
    assert rows["gemv"]["tuning"]["trials"][0]["config"] == rows["gemv"]["default_config"]
    assert rows["gemv"]["ratio"] == rows["gemv"]["best_peer_us"] / rows["gemv"]["us"]["ours"]
    assert "`transpose`" in (tmp_path / "a.md").read_text()
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")

    carried = json.loads(records.read_text())
    (record,) = carried["records"]
    config = json.loads(record["config"])
    config["kernels"][0]["swizzle"] = 2
    record["config"] = json.dumps(config)
    records.write_text(json.dumps(carried))
    monkeypatch.setenv("EINSMITH_CACHE_DIR", str(tmp_path / "another-machine"))
    assert benchmarks("gemv", "--records", records, "--out", tmp_path / "b").returncode == 0
    assert json.loads(Results.load(tmp_path / "b.json").rows["gemv"]["config"]) == config


@pytest.mark.slow
def test_rows_that_fail_crash_or_hang_are_recorded_and_the_run_goes_on(monkeypatch):
    monkeypatch.setattr(runner, "_CHILD", [sys.executable, "-c", SABOTAGE])
    plan = Plan("cpu", "small", ["gemv", "bmm", "addmm", "transpose"], 0, [], None, False, False)
    rows = runner.run(plan, 120, math.inf, lambda *_: None).rows
    assert "ValueError: no luck" in rows["gemv"]["failure"]
    assert "in measure" in rows["bmm"]["failure"] and "died" in rows["bmm"]["failure"]
    assert rows["addmm"]["failure"].endswith("hung") and rows["addmm"]["reached"]
    assert rows["transpose"]["right"]


def test_the_published_peer_counts_only_on_an_h100_and_never_in_our_favour():
    def peer(eager, machine=H100):
        found = results(row("mm_ragged", 100, eager), machine=machine).rows["mm_ragged"]
        return found["best_peer"], pytest.approx(found["best_peer_us"])

    assert peer(126.7 * 1.04) == ("published", 106.9)
    assert peer(126.7 * 1.2) == ("published, unconfirmed", 106.9)
    assert peer(126.7 / 2) == ("published, unconfirmed", 106.9 / 2)
    assert peer(126.7, H100 | {"device": "another"}) == ("eager", 126.7)


def test_merging_takes_the_last_row_or_medians_of_one_config():
    first = results(row("gemv", 10, 48, tuning={"counts": {"tried": 7}}), row("bmm", 80, 75))
    runs = [
        first,
        results(row("gemv", 99, 48, "other")),
        *(results(row("gemv", t, 48)) for t in (20, 60)),
    ]
    last, median = (merge(runs, medians).rows for medians in (False, True))
    assert (last["gemv"]["us"]["ours"], median["gemv"]["us"]["ours"]) == (60, 20)
    assert last["gemv"]["tuning"] == {"counts": {"tried": 7}} and "bmm" in last
    with pytest.raises(ValueError, match="different devices"):
        merge([first, results(machine=H100 | {"device": "another"})])


def test_a_row_outside_the_suite_has_its_own_group_and_stays_out_of_the_total():
    text = markdown(results(row("extra", 1, 8, group="further"), row("bmm", 37.5, 75)))
    assert "further: 1 of 1 right; geometric mean 8.00" in text
    assert "whole suite: 1 of 1 right; geometric mean 2.00" in text


def test_a_wrong_row_is_shown_and_its_time_is_not():
    text = markdown(results(row("bmm", 37.5, 75), row("gemv", 1, 48, right=False)))
    assert "1 of 2 right; geometric mean 2.00" in text and "| `gemv` | wrong |" in text


def test_the_published_tables_are_those_of_the_committed_results():
    assert publish.PAGE.read_text(encoding="utf-8") == publish.page()
