"""Times float32 models on `einsmith.torch.device`, beside eager CUDA with TF32 off on the same GPU.

python -m benchmarks.portable [webgpu] [opencl]
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import einsmith.torch

_CALLS, _ROUNDS = 5, 3


def resnet_50() -> tuple[torch.nn.Module, torch.Tensor]:
    import transformers

    model: Any = transformers.ResNetModel
    return model(transformers.ResNetConfig()), torch.randn(32, 3, 224, 224)


def bert_base() -> tuple[torch.nn.Module, torch.Tensor]:
    import transformers

    model: Any = transformers.BertModel
    return model(transformers.BertConfig()), torch.randint(30_000, (16, 256))


MODELS = {"ResNet-50, batch 32": resnet_50, "BERT-base, 16 x 256 tokens": bert_base}


def seconds(call: Callable[[], object], wait: Callable[[], None]) -> float:
    """Of one call among several in a row, on the host's clock."""
    laps = []
    for _ in range(_ROUNDS):
        wait()
        began = time.perf_counter()
        for _ in range(_CALLS):
            call()
        wait()
        laps.append(time.perf_counter() - began)
    return statistics.median(laps) / _CALLS


def compiled_on(target: str, model: torch.nn.Module, x: torch.Tensor) -> Callable[[], torch.Tensor]:
    device = einsmith.torch.device(target)
    moved, x = copy.deepcopy(model).to(device), x.to(device)
    function = torch.compile(lambda x: moved(x)[0], backend="einsmith", dynamic=False)
    return lambda: function(x)


@torch.no_grad()
def measure(name: str, targets: list[str]) -> None:
    model, x = MODELS[name]()
    model, x = model.eval().cuda(), x.cuda()
    exact = copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x)[0].cpu()
    model(x)
    eager = seconds(lambda: model(x), torch.cuda.synchronize)
    for target in targets:
        call = compiled_on(target, model, x)
        with einsmith.torch.use() as log:
            error = (call().cpu() - exact).norm() / exact.norm()
        ours = seconds(call, einsmith.synchronize)
        cells = [f"{ours * 1e3:.1f}", f"{eager * 1e3:.1f}", f"{eager / ours:.2f}", f"{error:.0e}"]
        print(
            f"| {name} | `{target}` | {' | '.join(cells)} | {log.fallbacks.total()} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["webgpu", "opencl"])
    targets = parser.parse_args().targets
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    print("| model | target | ms | eager CUDA | ratio | error | calls on the CPU |")
    for name in MODELS:
        measure(name, targets)


if __name__ == "__main__":
    main()
