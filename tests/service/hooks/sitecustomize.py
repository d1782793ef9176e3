"""Lets a test stop a service's jobs at an exact place. `clients.Hooks` is the test's end of it."""

import os
import time
from pathlib import Path

from einsmith.backends.cpu import build
from einsmith.tune import pool
from einsmith.tune.measure_worker import Outcome
from einsmith.tune.measurer import Measurer
from einsmith.tune.report import Status
from einsmith.tune.workers import Local

FOLDER = Path(os.environ["TEST_HOOKS"])
real_trials, real_audit = Measurer.trials, Measurer.audit


def wait_at(place):
    while (FOLDER / f"hold {place}").exists():
        (FOLDER / f"at {place}").write_text(str(os.getpid()))
        time.sleep(0.02)


def trials(self, candidates):
    self.measured = getattr(self, "measured", 0)
    for count in range(self.measured + 1):
        wait_at(f"trial {count}")
    self.measured += len(candidates)
    return real_trials(self, candidates)


def audit(self, artifact):
    wait_at("audit")
    if (FOLDER / "wrong").exists() and (FOLDER / "wrong").read_text() == artifact.config:
        return Outcome(Status.WRONG, None, "a race")
    failure = real_audit(self, artifact)
    (FOLDER / "audited").write_text(artifact.config)
    return failure


Measurer.trials, Measurer.audit = trials, audit

# These jobs are there to be stopped, so they build as cheaply as they can.
build._LIBRARY += ("-O0",)
pool.builder_count = lambda beside_gpus: 1
# Starting its two workers would take most of a job's time. A cluster's are still processes, and so
# are those of the tests that have no hooks.
pool.Remote = Local
