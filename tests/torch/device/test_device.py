"""Runs this folder's other files in processes of their own, since PyTorch keeps a device for good.

One runs alone too: `pytest tests/torch/device/tensors.py`.
"""

import subprocess
import sys
from pathlib import Path

import pytest

import einsmith as es
import einsmith.torch

FOLDER = Path(__file__).parent


def run(request, *names):
    full = ["--full"] * request.config.getoption("--full")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *full]
    files = [str(FOLDER / name) for name in names]
    done = subprocess.run([*command, *files], capture_output=True, text=True, cwd=FOLDER.parents[2])
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


@pytest.mark.slow
@pytest.mark.needs("webgpu", "opencl")
def test_tensors_models_and_opinfo(request):
    run(request, "tensors.py", "models.py", "opinfo.py")


@pytest.mark.parametrize(
    "arguments", [("cuda",), ("vulkan",), (3,), ("webgpu", -1), ("opencl", 99)]
)
def test_a_device_that_does_not_exist_is_refused(arguments):
    with pytest.raises(es.TargetError):
        einsmith.torch.device(*arguments)
