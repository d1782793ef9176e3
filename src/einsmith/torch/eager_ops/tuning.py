"""Tunes the kernels that eager operators launch during a block of code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from einsmith.graph.tuning import tune_all
from einsmith.kernel_cache.batch import build_kernels
from einsmith.torch.eager_ops.eager_op import forget_plans
from einsmith.torch.eager_ops.kernels import KernelUses, counters, reread_records


@contextmanager
def tuning(seconds: float) -> Iterator[None]:
    """Unless the block raises, its kernels then share `seconds` by the time that each has taken."""
    uses = KernelUses()
    counters.append(uses)
    forget_plans()  # a plan counts its calls only if it was made while something was counting
    try:
        try:
            yield
        finally:
            counters.remove(uses)
        kernels = [kernel for kernel in uses.kernels.values() if kernel.uses]
        failures = build_kernels(kernels)
        built = [kernel for kernel in kernels if kernel not in failures]
        tune_all(built, seconds, False, None)
        build_kernels(built)  # so that a later process finds the winners built
    finally:
        reread_records()
        forget_plans()
