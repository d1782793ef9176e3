"""The language tests and the suite on a simulator, which reports races and bad accesses."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]

FAULTY = '''
import numpy as np
from einsmith.backends.opencl.compile import context_of
from einsmith.backends.opencl.detect import handle_at, opencl

cl, context = opencl(), context_of(handle_at(0))
text = """__kernel void faulty(__global int* y) {
  __local int row[8];
  row[get_local_id(0)] = y[get_local_id(0) + 1];
  y[get_local_id(0)] = row[7 - get_local_id(0)];
}"""
queue, y = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.READ_WRITE, 32)
cl.Program(context, text).build().faulty(queue, (8,), (8,), y).wait()
'''


def simulated(log, *arguments, optimised=False):
    """What Python printed, and what Oclgrind found. It exits 0 whatever that is."""
    if shutil.which("oclgrind") is None:
        pytest.skip("Oclgrind is not installed")
    command = ["oclgrind", "--data-races", "--max-errors", "8", "--num-threads", "1", "--log", log]
    command += [] if optimised else ["--build-options", "-cl-opt-disable"]
    done = subprocess.run(
        [*command, sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, "EINSMITH_OPENCL_DEVICE": "Oclgrind"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr + log.read_text()
    return done.stdout, log.read_text()


def test_faults_are_seen(tmp_path):
    _, findings = simulated(tmp_path / "log", "-c", FAULTY)
    assert "data race" in findings and "Invalid read" in findings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "optimised"),
    [("programs/test_contract.py", False), ("benchmarks/test_suite.py", True)],
)
def test_no_race_and_no_bad_access(request, tmp_path, path, optimised):
    """Optimised code runs three times as fast, but may hold 3-bit integers, which Oclgrind gets
    wrong. A finding that goes away without the optimiser is of that kind."""
    options = [
        "-q",
        *["--full"] * request.config.getoption("--full"),
        "-p",
        "no:cacheprovider",
        "-m",
        "every_target",
        "--targets",
        "opencl",
    ]
    printed, findings = simulated(
        tmp_path / "log", "-m", "pytest", *options, f"tests/{path}", optimised=optimised
    )
    assert " passed" in printed and "skipped" not in printed
    assert not findings, findings
