import shutil

import pytest

from tests.needs import require
from tests.programs import replay

FEW = ("--no-suite", "--seeds", "3", "--targets", "cpu", "cuda:sm_80")


@pytest.mark.slow
def test_one_version_generates_the_same_source_twice(capsys):
    assert not replay.main(str(replay.ROOT / "src"), *FEW)
    assert capsys.readouterr().out == "0 of 6 programs changed; 0 give an error, not source\n"


@pytest.mark.slow
def test_a_change_to_an_emitter_shows(tmp_path, capsys):
    shutil.copytree(replay.ROOT / "src" / "einsmith", tmp_path / "einsmith")
    for path in (tmp_path / "einsmith").rglob("cpu/*.py"):
        path.write_text(path.read_text("utf-8").replace("es_block", "es_other"), "utf-8")
    assert replay.main(str(tmp_path), *FEW)
    said = capsys.readouterr().out
    assert "-static void es_other(" in said
    assert "3 of 6 programs changed" in said


def test_an_unknown_version_is_named():
    require("git")
    with pytest.raises(SystemExit, match="no-such is neither a commit nor a folder"):
        replay.main("no-such", *FEW)
