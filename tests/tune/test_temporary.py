"""However a tuning or a build ends, it leaves nothing in the temporary folder."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import einsmith as es
from einsmith import settings
from einsmith.temporary import TemporaryFolder, sweep
from tests.tune.machines import PATIENCE, until

TUNE = """
import signal, sys
import einsmith as es

signal.signal(signal.SIGINT, signal.default_int_handler)
op, x = es.op("y[I] +=! x[I, J]"), es.Spec("float32", (64, 64))
op.tune(x, trials=4, progress=False, in_process=sys.argv[1] == "True")
"""

STALLED = """#!/bin/sh
[ "$1" = --version ] && exec cc --version
mktemp >/dev/null
echo $$ >> "$0.started"
exec sleep 600
"""
"""A compiler that has made a temporary file of its own, and never finishes."""


@pytest.fixture
def root(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture
def stalled(tmp_path, root):
    """Starts a tuning, and gives its process and its compilers' ids once one is at work."""
    compiler, started, tunings = tmp_path / "stalled", tmp_path / "stalled.started", []
    compiler.write_text(STALLED)
    compiler.chmod(0o755)

    def compilers():
        return [*map(int, started.read_text().split())] if started.exists() else []

    def start(in_process):
        environment = settings.child_environment() | {"EINSMITH_CC": str(compiler)}
        command = [sys.executable, "-c", TUNE, str(in_process)]
        tunings.append(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL))
        until(compilers)
        assert list(root.rglob("kernel.c"))
        return tunings[-1], compilers

    yield start
    for tuning in tunings:
        tuning.kill()
    for pid in filter(is_running, compilers()):
        os.kill(pid, signal.SIGKILL)


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_tuning_leaves_no_file_and_no_compiler(root, stalled, ending):
    tuning, compilers = stalled(in_process=False)
    tuning.send_signal(ending)
    tuning.wait(PATIENCE)
    until(lambda: not any(map(is_running, compilers())))
    until(lambda: not os.listdir(root))


@pytest.mark.slow
def test_the_next_build_deletes_what_a_killed_process_left_and_spares_a_live_one(root, stalled):
    def build(number):
        script = f"import einsmith as es, numpy; es.op('y[I] = x[I] + {number}')(numpy.ones(3))"
        subprocess.run([sys.executable, "-c", script], env=settings.child_environment(), check=True)

    tuning, _ = stalled(in_process=True)
    before = set(root.rglob("kernel.c"))
    build(1)
    assert before <= set(root.rglob("kernel.c"))
    tuning.kill()
    tuning.wait()
    assert os.listdir(root)
    build(2)
    assert not os.listdir(root)


@pytest.mark.slow
def test_warm_workers_keep_no_folder(root):
    es.op("y[I] +=! x[I, J]").tune(np.ones((64, 64), np.float32), trials=2, progress=False)
    assert not os.listdir(root)


def test_a_sweep_takes_nothing_of_the_users(root, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (root / "einsmith-tmp-0123456789abcdef").symlink_to(elsewhere)
    folders = [elsewhere, root / "einsmith-cache", root / "einsmith-tmp-mine"]
    for folder in folders:
        folder.mkdir(exist_ok=True)
        (folder / "kept").touch()
    sweep(str(root))
    assert [os.listdir(folder) for folder in folders] == [["kept"]] * 3


def test_a_sweep_never_takes_a_folder_that_is_being_made(root):
    def work(_):
        with TemporaryFolder() as folder:
            (folder / "file").write_text("whole")
            sweep(str(root))
            return (folder / "file").read_text()

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(work, range(2000))) == {"whole"}
    sweep(str(root))
    assert not os.listdir(root)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_folder_whole_and_locked(root):
    folder = TemporaryFolder()
    if not (child := os.fork()):
        folder.close()
        os._exit(0)
    os.waitpid(child, 0)
    sweep(str(root))
    assert folder.path.is_dir()
    del folder
    assert not os.listdir(root)
