"""Lets a test stop a service's jobs at an exact place. `clients.Hooks` is the test's end of it."""

import os
import time
from pathlib import Path

from einsmith.tune.referee import Referee
from einsmith.tune.report import Status
from einsmith.tune.rig import Outcome

FOLDER = Path(os.environ["TEST_HOOKS"])
real_trials, real_audit = Referee.trials, Referee.audit


def wait_at(place):
    while (FOLDER / f"hold {place}").exists():
        (FOLDER / f"at {place}").write_text(str(os.getpid()))
        time.sleep(0.02)


def trials(self, heats):
    self.measured = getattr(self, "measured", 0)
    for count in range(self.measured + 1):
        wait_at(f"trial {count}")
    self.measured += len(heats)
    return real_trials(self, heats)


def audit(self, artifact):
    wait_at("audit")
    if (FOLDER / "wrong").exists() and (FOLDER / "wrong").read_text() == artifact.config:
        return Outcome(Status.WRONG, None, "a race")
    failure = real_audit(self, artifact)
    (FOLDER / "audited").write_text(artifact.config)
    return failure


Referee.trials, Referee.audit = trials, audit
