"""Runs TensorFlow's tests, which CI leaves out for the size of its package.

python -m scripts.check_tensorflow [FOLDER]

FOLDER gets `tensorflow-cpu` and its dependencies, unless it has them already.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def main(folder: str = str(ROOT / "build" / "tensorflow")) -> int:
    if not Path(folder, "tensorflow").is_dir():
        install = ["-m", "pip", "install", "--quiet", "--target", folder, "tensorflow-cpu"]
        subprocess.run([sys.executable, *install], check=True)
    path = os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(Path(folder).resolve())])
    )
    command = [sys.executable, "-m", "pytest", "-q", "tests/frameworks/tensorflow_checks.py"]
    return subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
