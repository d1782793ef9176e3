"""`python -m benchmarks.jobs`: its processes, its JSON and its tables."""

import math
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from benchmarks import workers as runner
from benchmarks.figures import Results
from benchmarks.jobs.table import markdown

ROOT = Path(__file__).parents[2]

STAND_IN = """
import os, time
from pathlib import Path

class Contenders:
    def __init__(self, folder, name):
        self.name, self.pulse = name, Path(folder, "pulse")

    def compile(self):
        if self.name == "raises":
            raise ValueError("CUDA out of memory")
        if self.name == "dies":
            os._exit(7)
        while self.name == "endless":
            with self.pulse.open("a") as file:
                file.write(".")
            time.sleep(0.005)
        while self.name == "watches" and not self.pulse.exists():
            time.sleep(0.005)
        return {"error": {"ours": float("inf" if self.name == "overflows" else 0)}}

    def time(self):
        before = self.pulse.stat().st_size
        time.sleep(0.1)
        return {"us": {"eager": 9, "inductor": 6, "ours": 3}, "pulse": before,
                "beats": self.pulse.stat().st_size - before}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The runner, on jobs that do what their names say."""
    (tmp_path / "jobs_stand_in.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delitem(sys.modules, "jobs_stand_in", raising=False)
    stand_in = partial(__import__("jobs_stand_in").Contenders, tmp_path)

    def run(*names, workers, deadline=math.inf):
        subjects = [runner.Subject(name, "g", partial(stand_in, name)) for name in names]
        return runner.run(subjects, workers, deadline)

    return run


@pytest.mark.unsampled
@pytest.mark.slow
def test_a_small_job_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # spares it several test compilations
    out = tmp_path / "new" / "jobs.json"
    command = [sys.executable, "-m", "benchmarks.jobs", "product_odd", "--small", "--out", out]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    results = Results.load(out)
    (row,) = results.rows.values()
    times = row["us"]
    assert row["ratio"] == min(times["eager"], times["inductor"]) / times["ours"]
    assert row["error"]["ours"] < 1e-6 and (row["programs"], row["fallbacks"]) == (1, {})
    assert results.machine["scale"] == "small" and markdown(results) in done.stdout


def test_the_others_are_stopped_while_a_job_is_timed(run, tmp_path):
    rows = run("endless", "watches", "watches", workers=2)
    first, second = next(rows), next(rows)
    rows.close()
    assert (first["ratio"], first["beats"], second["beats"]) == (2, 0, 0)
    assert second["pulse"] > first["pulse"]
    last = (tmp_path / "pulse").read_text()
    time.sleep(0.1)
    assert (tmp_path / "pulse").read_text() == last


def test_jobs_that_fail_are_recorded_and_the_run_goes_on(run, tmp_path):
    (tmp_path / "pulse").touch()
    raises, dies, overflows, works, again = run("raises", "dies", "overflows", "works", workers=1)
    assert "in compile" in raises["failure"] and again == raises
    assert dies["failure"].endswith("exit status 7")
    assert "not finite" in overflows["failure"] and "ratio" not in overflows
    assert works["ratio"] == 2


def test_the_deadline_ends_a_job_that_is_compiling(run):
    assert not list(run("endless", "works", workers=1, deadline=time.monotonic() + 0.5))


def test_the_tables_show_each_group_and_what_was_left_to_aten():
    def timed(ratio, **fallbacks):
        times = {"ours": 10, "eager": 10 * ratio}
        return {"ratio": ratio, "us": times, "error": {}, "fallbacks": fallbacks}

    rows = {"a": timed(16), "b": timed(0.5, sort=1), "c": timed(1), "d": {"failure": "x"}, "e": {}}
    text = markdown(Results({}, {n: {"name": n, "group": "g"} | row for n, row in rows.items()}))
    assert "| g | 3 of 5 | 2.000 | 1.000 | 0.500 (`b`) | 1 |" in text
    assert "| `b` | 0.500 | 10.0 | 5.0 | failed |  |  |  |  | `sort` |" in text
    assert "| `d` | failed |" in text and "| `e` | unfinished |" in text
