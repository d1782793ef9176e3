"""Shares a graph's tuning time among its kernels, by the time that each takes in a run."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from operator import add

from einsmith import settings
from einsmith.codegen.arguments import FAULT_BYTES
from einsmith.codegen.sizes import round_up
from einsmith.errors import Error
from einsmith.graph.progress import Board, tuning_board
from einsmith.kernel_cache.program_kernel import ProgramKernel
from einsmith.runtime.layout import ALIGNMENT, span
from einsmith.tune.budget import Budget
from einsmith.tune.pool import LocalPool, TuningDevice

_LEAST_SECONDS = 1.5
"""A shorter search would get no further than the default."""
_ROUGH_SECONDS = 0.003
_CORES_IN_A_LANE = 5
"""A lane is one of the searches that run at once."""
_TRIALS_OF_THE_LIBRARY = 4


def tune_all(
    kernels: Sequence[ProgramKernel], seconds: float, retune: bool, shown: bool | None
) -> None:
    """Beside a GPU several searches run at once, since each idles the builders at its ends."""
    waiting = [kernel for kernel in kernels if retune or not kernel.is_tuned]
    if not waiting:
        return
    cores, device = settings.usable_cores(), waiting[0].context.device
    lanes = min(max(cores // _CORES_IN_A_LANE, 1) if device.is_gpu else 1, len(waiting))
    weights = {kernel: kernel.uses * _seconds(kernel) for kernel in kernels}
    ranked = sorted(kernels, key=weights.__getitem__, reverse=True)
    shares = Shares({each: weights[each] for each in ranked if each in waiting}, seconds, lanes)
    with tuning_board(ranked, shown) as board:

        def work() -> None:
            while turn := shares.next():
                _tune(*turn, board, cores // lanes if lanes > 1 else None)

        with ThreadPoolExecutor(lanes, "einsmith-tune") as threads:
            others = [threads.submit(work) for _ in range(lanes - 1)]
            try:
                work()
            except KeyboardInterrupt:
                pass  # what has been tuned is kept, and the model runs
            finally:
                shares.stop()
            for other in others:
                other.result()


def _seconds(kernel: ProgramKernel) -> float:
    """A rough timing on zeros. The cost model misjudges just the kernels that most need tuning."""
    if kernel.record is not None:
        return kernel.record.seconds * kernel.job.copies
    executable = kernel.executable
    driver, artifact, bound = executable.driver, executable.artifact, executable.bind()
    spans = [span(bound.tensors[tensor.name]) for tensor in artifact.arguments]
    starts = [round_up(-low, ALIGNMENT) for low, _ in spans]  # a stride may be negative
    sizes = [start + high for start, (_, high) in zip(starts, spans, strict=True)]
    sizes += [bound.scratch_bytes, FAULT_BYTES * len(artifact.kernels)]
    memories = [driver.allocate(max(size, 1)) for size in sizes]
    for memory in memories:
        memory.fill(0)
    *addresses, scratch, words = (memory.address for memory in memories)
    addresses = [*map(add, addresses, starts)]
    params = [0] * len(artifact.params)

    def call(stream: int) -> None:
        bound.run(stream, words, addresses, scratch, params)

    call(0)  # a vendor library sets itself up
    driver.synchronize()
    return driver.time([call], _ROUGH_SECONDS)


class Shares:
    """The heaviest first. Time that a search leaves or overdraws is spread over the rest."""

    def __init__(self, weights: Mapping[ProgramKernel, float], seconds: float, lanes: int) -> None:
        self._waiting = dict(weights)
        self._deadline = time.monotonic() + seconds
        self._lanes = lanes
        self._ends: dict[int, float] = {}
        self._has_begun = False
        self._lock = threading.Lock()

    def next(self) -> tuple[ProgramKernel, float] | None:
        with self._lock:
            now = time.monotonic()
            left = self._deadline - now
            self._ends.pop(threading.get_ident(), None)
            if not self._waiting or (self._has_begun and left < _LEAST_SECONDS / 2):
                return None
            self._has_begun = True
            promised = sum(max(end - now, 0) for end in self._ends.values())
            portions = divide([*self._waiting.values()], self._lanes * left - promised)
            seconds = max(min(portions[0], left), 0.01)
            self._ends[threading.get_ident()] = now + seconds
            kernel = next(iter(self._waiting))
            del self._waiting[kernel]
            return kernel, seconds

    def stop(self) -> None:
        with self._lock:
            self._waiting.clear()


def divide(weights: Sequence[float], seconds: float) -> list[float]:
    """For the first few of falling weights: a useful least each, and the rest in proportion."""
    fair = [seconds * weight / (sum(weights) or 1) for weight in weights]
    worthwhile = sum(share >= _LEAST_SECONDS / 4 for share in fair)
    count = max(min(worthwhile, int(seconds / _LEAST_SECONDS)), 1)
    least, total = min(_LEAST_SECONDS, seconds), sum(weights[:count]) or 1
    return [least + (seconds - count * least) * weight / total for weight in weights[:count]]


def _tune(kernel: ProgramKernel, seconds: float, board: Board, builders: int | None) -> None:
    context = kernel.context
    board.begin(kernel)
    # Where our own kernels are tuned already, only the library is left to try.
    is_half_done = kernel.record is not None and not kernel.is_tuned
    budget = Budget.start(seconds, _TRIALS_OF_THE_LIBRARY if is_half_done else None)
    pool = LocalPool(
        context.target, [TuningDevice.open(context.target, context.index)], builders=builders
    )
    try:
        with closing(pool):
            report = kernel.tune(pool, budget, partial(board.advance, kernel))
    except (Error, IndexError) as error:  # made-up data may not suit its indices
        board.fail(kernel, str(error))
        return
    board.finish(kernel, report)
    if report.interrupted:
        raise KeyboardInterrupt
