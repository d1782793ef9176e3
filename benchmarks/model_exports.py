"""Times a compiled model beside its C export, from a C program with no Python.

python -m benchmarks.model_exports [--target cuda] [NAME ...]

Each time is that of calls which follow each other, with one wait at the end.
"""

import argparse
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import einsmith as es

_CALLS = 50
_LOOP = f"""\
  for (int round = 0; round < 3; round++) {{
    struct timespec began, ended;
    clock_gettime(CLOCK_MONOTONIC, &began);
    for (int i = 0; i < {_CALLS}; i++) check(model_run(op, &arguments, NULL, NULL));
    check(model_wait(op, NULL));
    clock_gettime(CLOCK_MONOTONIC, &ended);
    printf("seconds %g\\n", ended.tv_sec - began.tv_sec + 1e-9 * (ended.tv_nsec - began.tv_nsec));
  }}
"""


def _encoder(batch: int) -> tuple[nn.Module, Tensor]:
    layer = nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 12, enable_nested_tensor=False), torch.randn(
        batch, 128, 768
    )


def _convolutions() -> tuple[nn.Module, Tensor]:
    blocks = ([nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()] for _ in range(16))
    return nn.Sequential(*(part for block in blocks for part in block)), torch.randn(8, 64, 56, 56)


MODELS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "encoder_1": lambda: _encoder(1),
    "encoder_16": lambda: _encoder(16),
    "convolutions": _convolutions,
}


def prepare(name: str, target: str, folder: Path) -> tuple[es.Model, Tensor]:
    """Leaves the program `timed` in the folder."""
    module, x = MODELS[name]()
    for weight in module.parameters():  # an export would hold equal layers once
        weight.data.mul_(torch.rand_like(weight) + 0.5)
    dtype = torch.float32 if target == "cpu" else torch.float16
    module, x = module.eval().to(target, dtype), x.to(target, dtype)
    model = es.model(module, x)
    with torch.no_grad():
        torch.testing.assert_close(model(x), module(x), rtol=0.05, atol=0.05)
    model.export(folder, x)
    source = (folder / "example.c").read_text()
    wait = "  check(model_wait(op, NULL));\n"
    (folder / "timed.c").write_text("#include <time.h>\n" + source.replace(wait, wait + _LOOP))
    rule = "timed: libmodel.a ; $(CC) -O2 timed.c libmodel.a -o $@ $(LIBS)"
    subprocess.run(["make", "-s", "-C", folder, "--eval", rule, "timed"], check=True)
    return model, x


def compiled_seconds(model: es.Model, x: Tensor) -> float:
    rounds = []
    for _ in range(3):
        began = time.perf_counter()
        for _ in range(_CALLS):
            model(x)
        es.synchronize()
        rounds.append(time.perf_counter() - began)
    return min(rounds) / _CALLS


def exported_seconds(folder: Path) -> float:
    printed = subprocess.run([folder / "timed"], capture_output=True, text=True, check=True).stdout
    return min(map(float, re.findall(r"seconds (\S+)", printed))) / _CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--target", default="cuda", choices=["cpu", "cuda"])
    options = parser.parse_args()
    if unknown := set(options.names) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()!r}")
    for name in options.names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            ours = compiled_seconds(*prepare(name, options.target, Path(folder)))
            in_c = exported_seconds(Path(folder))
        print(f"{name:14}compiled {1e6 * ours:9.0f} us  exported {1e6 * in_c:9.0f} us", flush=True)


if __name__ == "__main__":
    main()
