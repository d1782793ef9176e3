"""A training step of a small GPT-2 and of a small ResNet on the CPU, against Inductor and eager.

python -m benchmarks.training_cpu [--threads 2] [--rounds 5] [gpt2] [resnet]

Set MALLOC_MMAP_THRESHOLD_=2000000000 and MALLOC_TRIM_THRESHOLD_=4000000000, or page faults take a
part of each step.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.jobs.architectures import text_step, transformers_model
from benchmarks.jobs.job import Step
from benchmarks.timing import cpu_seconds
from einsmith.torch.bench.architectures import ARCHITECTURES
from einsmith.torch.bench.contenders import relative_error
from einsmith.torch.compile import Report, backend


def _small(name: str, **settings: Any) -> Any:
    """The form that `einsmith bench --small` times."""
    known = ARCHITECTURES[name]
    return transformers_model(known.model, torch.float32, **known.full | known.small | settings)


def gpt2() -> Step:
    model = _small("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    return text_step(model, (4, 128), train=True)


def resnet() -> Step:
    model = _small("resnet").to(memory_format=torch.channels_last).train()
    images = torch.randn(8, 3, 96, 96).to(memory_format=torch.channels_last)
    labels = torch.randint(model.config.num_labels, (len(images),))
    return Step(lambda x, y: model(x, labels=y).loss, [images, labels], [*model.parameters()])


STEPS: dict[str, Callable[[], Step]] = {"gpt2": gpt2, "resnet": resnet}


def compare(step: Step, rounds: int) -> dict[str, Any]:
    """The ratio is Inductor's time over ours: the median over rounds in which they take turns."""
    report = Report()
    options: dict[str, Any] = {"report": report}
    forwards = {
        "eager": step.forward,
        "inductor": torch.compile(step.forward, dynamic=False),
        "ours": torch.compile(step.forward, dynamic=False, backend=backend, options=options),
    }
    calls = {who: partial(replace(step, forward=each).run) for who, each in forwards.items()}
    results = {who: torch.cat([x.flatten() for x in call()]) for who, call in calls.items()}
    laps = [cpu_seconds(calls, is_brief=False) for _ in range(rounds)]
    return {
        "ms": {who: statistics.median(lap[who] for lap in laps) * 1e3 for who in calls},
        "ratio": statistics.median(lap["inductor"] / lap["ours"] for lap in laps),
        "error": relative_error(results["ours"], results["eager"]),
        "fallbacks": dict(report.fallbacks),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(STEPS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each model")
    options = parser.parse_args()
    if unknown := set(options.names) - set(STEPS):
        parser.error(f"no model is named {unknown.pop()}")
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be positive")
    torch.set_num_threads(options.threads)
    os.environ["EINSMITH_NUM_THREADS"] = str(options.threads)
    for name in options.names or STEPS:
        torch.manual_seed(0)
        row = compare(STEPS[name](), options.rounds)
        times = "  ".join(f"{who} {ms:.1f} ms" for who, ms in row["ms"].items())
        line = f"{name:7} {times}  ratio {row['ratio']:.2f}  error {row['error']:.1e}"
        line += f"  left to ATen: {', '.join(row['fallbacks'])}" * bool(row["fallbacks"])
        print(json.dumps({"name": name, **row}) if options.json else line, flush=True)


if __name__ == "__main__":
    main()
