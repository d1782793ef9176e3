"""The tuner's side of the measuring process, which any candidate may crash or hang."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from einsmith.errors import TargetError
from einsmith.runtime.artifact import Artifact
from einsmith.targets.driver import ResourceError
from einsmith.tune.report import Status
from einsmith.tune.rig import Outcome, Problem, Rig
from einsmith.tune.workers import Crashed, Host, Hung, Local, Remote

_FIRST_LIMIT = 600.0
_LEAST_LIMIT, _PATIENCE = 2.0, 10.0
"""A later candidate may take this many seconds, and this many times what the first one took."""


class Referee:
    def __init__(self, problem: Problem, in_process: bool) -> None:
        self._problem = problem
        factory = partial(Rig, problem)
        self._host: Host = Local(factory) if in_process else Remote(factory, "measure")
        self._limit: float | None = None
        self._host.start()

    def trial(self, artifact: Artifact, best: float = math.inf) -> Outcome:
        self._open()
        began = time.monotonic()
        # A library may search for its own algorithm in its first call.
        limit = _FIRST_LIMIT if self._limit is None or artifact.calls_vendor else self._limit
        outcome: Outcome = self._judge("trial", artifact, best, limit=limit)
        if outcome.seconds is not None and self._limit is None:
            self._limit = _LEAST_LIMIT + _PATIENCE * (time.monotonic() - began)
            self._host.factory = partial(Rig, self._problem, artifact)
        return outcome

    def audit(self, artifact: Artifact) -> Outcome | None:
        self._open()
        failure: Outcome | None = self._judge("audit", artifact, limit=_FIRST_LIMIT)
        return failure

    def race(self, artifacts: Sequence[Artifact], seconds: float) -> list[float] | None:
        """None if one of them failed, which leaves their earlier times standing."""
        self._open()
        times = self._judge("race", artifacts, seconds, limit=_FIRST_LIMIT)
        return None if isinstance(times, Outcome) else list(times)

    def close(self) -> None:
        self._host.close()

    def _open(self) -> None:
        try:
            self._host.open()
        except (Crashed, Hung, MemoryError) as error:
            raise TargetError(
                f"the tuner could not set up its copies of the arguments: {error}"
            ) from None

    def _judge(self, method: str, *arguments: Any, limit: float) -> Any:
        try:
            return self._host.ask(method, *arguments, limit=limit)
        except (ResourceError, MemoryError) as error:
            return Outcome(Status.OVER_LIMIT, None, str(error))
        except Hung as error:
            return Outcome(Status.HUNG, None, str(error))
        except Exception as error:
            self._host.discard()  # after a fault, a GPU context fails every later call
            return Outcome(Status.CRASHED, None, str(error))
