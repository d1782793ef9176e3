import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from einsmith.cli.antares.variables import MEANINGS
from einsmith.tune.budget import Budget


@pytest.fixture
def new_user(tmp_path, monkeypatch):
    """An empty folder and an active environment. Each tuning ends after its first candidate."""
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.setenv("PWD", os.getcwd())
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "*")
    for name in [*MEANINGS, "EINSMITH_TOKEN"]:
        monkeypatch.delenv(name, raising=False)
    start = Budget.start
    monkeypatch.setattr(Budget, "start", lambda *limits: replace(start(*limits), trials=1))
    monkeypatch.setattr("einsmith.tune.measure._TIMING_SECONDS", 0.01)
    monkeypatch.setattr("einsmith.cli.antares.evaluation._TIMING_SECONDS", 0.01)
    if "torch._dynamo" in sys.modules:  # it remembers the shapes of other tests' models
        sys.modules["torch"].compiler.reset()
