import subprocess
import sys

import pytest

import einsmith as es
from einsmith import settings


def test_the_store_moves(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EINSMITH_CACHE_DIR", "here")
    assert settings.cache_dir() == tmp_path / "here"
    monkeypatch.setenv("EINSMITH_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert settings.cache_dir() == tmp_path / "einsmith"


def test_our_thread_count_wins_over_that_of_openmp(monkeypatch):
    monkeypatch.delenv("EINSMITH_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "3,2")
    assert settings.num_threads() == 3
    monkeypatch.setenv("EINSMITH_NUM_THREADS", "5")
    assert settings.num_threads() == 5


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5"])
def test_a_bad_thread_count_is_named(monkeypatch, text):
    monkeypatch.setenv("EINSMITH_NUM_THREADS", text)
    with pytest.raises(es.TargetError, match="EINSMITH_NUM_THREADS"):
        settings.num_threads()


def test_importing_loads_neither_the_compiler_nor_the_extras():
    code = "import einsmith, sys; print(*sys.modules)"
    environment = settings.child_environment()
    loaded = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    heavy = {"torch", "triton", "rich", "typer", "einsmith.plan", "einsmith.lower", "einsmith.tune"}
    assert not heavy & set(loaded.split())
