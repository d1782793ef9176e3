"""The markers that share a test's cases out among the targets of the Makefile."""

import subprocess
import sys
from itertools import product
from pathlib import Path

SWEEP = """
import pytest

@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize(("letter", "twin"), list(zip("abcd", "ABCD")))
@pytest.mark.parametrize("place", ["x", "y", pytest.param("g", marks=pytest.mark.gpu)])
def test_it(place, letter, twin): ...
"""


def test_the_targets_share_a_sample_with_every_value_and_full_has_all_cases(tmp_path):
    (tmp_path / "test_it.py").write_text(SWEEP)

    def cases(*options):
        command = [sys.executable, "-m", "pytest", "-p", "tests.sweeps", "--co", "-q", *options]
        root = Path(__file__).parents[1]
        printed = subprocess.check_output([*command, tmp_path], cwd=root, text=True)
        return {line[-6] + line[-4] for line in printed.splitlines() if "::test_it[" in line}

    assert cases("-m", "not slow") == {"xa", "yd", "ga", "gb", "gc", "gd"}
    assert cases("-m", "slow") == {"xc", "yb"}
    assert cases("--full") == set(map("".join, product("xyg", "abcd")))
