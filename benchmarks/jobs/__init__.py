"""Whole jobs as PyTorch users write them, for `torch.compile`. See docs/reference/benchmarks.md."""

from benchmarks.jobs import blocks, cliffs, decode, gradients, models, train
from benchmarks.jobs.job import Job, Step

__all__ = ["JOBS", "Job", "Step"]

JOBS: dict[str, Job] = {
    job.name: job
    for module in (train, gradients, decode, models, blocks, cliffs)
    for job in module.group.jobs
}
