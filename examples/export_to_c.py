"""Exports a softmax with any number of rows as a C library, builds it, and runs its C example."""

import subprocess
import tempfile
from pathlib import Path

import einsmith as es

softmax = es.op(
    "top[R] >=! x[R, C]; total[R] +=! exp(x[R, C] - top[R]);"
    "y[R, C] = exp(x[R, C] - top[R]) / total[R]",
    dynamic={"x": [0]},
)

with tempfile.TemporaryDirectory() as folder:
    softmax.export(folder, es.Spec("float32", (64, 1000)), name="softmax")
    print(Path(folder, "softmax.h").read_text(encoding="utf-8"), flush=True)
    subprocess.run(["make", "-s", "-C", folder], check=True)
    subprocess.run([Path(folder, "example"), "200"], check=True)
