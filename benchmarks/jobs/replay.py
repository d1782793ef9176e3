"""Times steps under `mode="reduce-overhead"`, against the same steps captured in one CUDA graph.

python -m benchmarks.jobs.replay [JOB or GROUP ...]
"""

from __future__ import annotations

import argparse

import torch

from benchmarks.jobs import JOBS
from benchmarks.jobs.measure import ReplayedLoop
from benchmarks.suite import select


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["decode"], help="jobs that do not train")
    try:
        jobs = select(list(JOBS.values()), parser.parse_args().names)
    except ValueError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU here")
    for job in jobs:
        torch.compiler.reset()
        torch.manual_seed(0)
        with torch.device("cuda"):
            step = job.build(True)
        if step.trained:
            parser.error(f"{job.name} trains")
        row = ReplayedLoop(step).time()
        times = "  ".join(f"{what} {us:.0f} µs" for what, us in row["us"].items())
        print(f"{job.name:26} {row['ratio']:.3f}x  {times}  error {row['error']}", flush=True)


if __name__ == "__main__":
    main()
