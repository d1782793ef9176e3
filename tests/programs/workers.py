"""Deals seeds to forked processes, and outlives their crashes and hangs."""

import multiprocessing
import time
from collections import Counter
from multiprocessing.connection import wait

_SEEDS_EACH = 400
"""A process never unloads a kernel."""


class _Worker:
    def __init__(self, job):
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.served = 0

    def give(self, seed):
        self.seed, self.config, self.heard = seed, None, time.monotonic()
        self.served += 1
        self.pipe.send(seed)

    def outcome(self, patience):
        """The seed's counts and its failure, if any; or None while the work goes on."""
        try:
            while self.pipe.poll():
                message, self.heard = self.pipe.recv(), time.monotonic()
                if isinstance(message, tuple):
                    return message
                self.config = message
        except (EOFError, OSError):
            self.process.join()
            return Counter(), f"the process died with status {self.process.exitcode}"
        if time.monotonic() - self.heard > patience:
            return Counter(), f"no answer in {patience:g} s"
        return None

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _serve(job, pipe):
    while True:
        pipe.send(job(pipe.recv(), pipe.send))


def outcomes(job, seeds, jobs, seconds, patience):
    """Yields a seed, its last config, its counts and its failure as each job(seed, announce) ends.

    No seed starts after `seconds`, and a config may take `patience`.
    """
    deadline, seeds, busy, idle = time.monotonic() + seconds, iter(seeds), [], []
    try:
        while True:
            while len(busy) < jobs and time.monotonic() < deadline:
                if (seed := next(seeds, None)) is None:
                    break
                busy.append(idle.pop() if idle else _Worker(job))
                busy[-1].give(seed)
            if not busy:
                return
            wait([worker.pipe for worker in busy], timeout=1)
            for worker in busy[:]:
                if outcome := worker.outcome(patience):
                    busy.remove(worker)
                    if outcome[1] or worker.served == _SEEDS_EACH:
                        worker.stop()  # a fault may have spoilt its memory or its GPU context
                    else:
                        idle.append(worker)
                    yield worker.seed, worker.config, *outcome
    finally:
        for worker in busy + idle:
            worker.stop()
