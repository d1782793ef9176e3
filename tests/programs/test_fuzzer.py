"""The fuzzer finds the faults that it is meant to."""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import einsmith as es
from einsmith.backends.cpu.build import CBuilder
from tests.programs.case import Case
from tests.programs.trial import Trial
from tests.programs.workers import outcomes

OVERRUN = """
import numpy as np
import einsmith as es
from tests.programs import toolchain

toolchain.restart_under_asan()
beyond = np.lib.stride_tricks.as_strided(np.ones(500, np.float32), (501,), (4,))
with toolchain.with_flags("-O0", "-fsanitize=address"):
    es.op("y[I] = x[500 - I] where I in 1")(beyond)
"""


def test_it_outlives_a_crash_and_a_hang():
    def job(seed, announce):
        announce(f"config {seed}")
        if seed == 1:
            os._exit(3)
        time.sleep(600 * (seed == 2))
        return Counter(passed=1), None

    found = {seed: rest for seed, *rest in outcomes(job, (0, 1, 3), 2, 600, 600)}
    assert found[1] == ["config 1", Counter(), "the process died with status 3"]
    assert found[0][1:] == found[3][1:] == [Counter(passed=1), None]
    assert [failure for *_, failure in outcomes(job, [2], 1, 600, 0.1)] == ["no answer in 0.1 s"]


def test_it_sees_a_wrong_result(monkeypatch):
    build = CBuilder.build

    def spoilt(builder, source, device):
        return build(builder, replace(source, text=source.text.replace("1.25", "1.26")), device)

    monkeypatch.setattr(CBuilder, "build", spoilt)
    case = Case("y[I] = x[I] * 1.25", ["y"], {"x": np.ones(3, np.float32)}, {}, {})
    with pytest.raises(AssertionError, match=r"3 of y\[3\] are wrong"):
        Trial(case, random.Random(0), "cpu").check(0)


def test_it_sees_a_write_beside_an_output(monkeypatch):
    memory, call = np.zeros(6, np.float32), es.Op.__call__

    def careless(op, *args, **named):
        memory[1] = 1
        return call(op, *args, **named)

    monkeypatch.setattr(type(es.op("y[I] = x[I]")), "__call__", careless)
    case = Case("y[I] = x[I]", ["y"], {"x": np.ones(3, np.float32)}, {"y": memory[::2]}, {})
    with pytest.raises(AssertionError, match="around y"):
        Trial(case, random.Random(0), "cpu").check(0)


def test_the_sanitizer_sees_a_read_past_an_array():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, "-c", OVERRUN], env=environment, capture_output=True, text=True
    )
    assert "AddressSanitizer: heap-buffer-overflow" in done.stderr
