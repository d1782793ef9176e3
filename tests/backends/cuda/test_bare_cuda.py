import os
import subprocess
import sys
from pathlib import Path

from tests.backends.cuda.mock_gpu import MockGpu

HERE = Path(__file__).parent


def test_cuda_runs_numpy_arrays_without_pytorch_or_triton(tmp_path):
    paths = os.pathsep.join([str(HERE.parents[2]), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, HERE / "bare_cuda.py", MockGpu(tmp_path).path],
        env={**os.environ, "PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "out of range for dimension 0 of 'x'" in done.stdout
