"""`enable`, `disable` and `use`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

from einsmith.errors import ProgramError
from einsmith.runtime.locks import Lock
from einsmith.torch.eager.names import excluded
from einsmith.torch.eager.sessions import Log, Session, sessions

if TYPE_CHECKING:
    from einsmith.torch.eager.dispatch import AtenOverrides

Names = Iterable[Any] | str | None


class _Switch:
    """Operators are routed for as long as any session is open."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.enabled: Session | None = None

    @cached_property
    def _dispatcher(self) -> AtenOverrides:
        from einsmith.torch.eager.dispatch import AtenOverrides  # it brings the whole compiler

        return AtenOverrides()

    def replace(self, old: Session | None, new: Session | None) -> None:
        with self.lock:
            before = sessions.shared
            after = tuple(each for each in (*before, new) if each and each is not old)
            if after and not before:
                self._dispatcher.open()
            type(sessions).shared = after
            if before and not after:
                self._dispatcher.close()

    def set_enabled(self, new: Session | None) -> None:
        with self.lock:
            old = self.enabled
            self.replace(old, new)
            self.enabled = new
        if sessions.own:  # inside a block, which goes on filtering this thread's calls
            sessions.own = tuple(each for each in (new, *sessions.own) if each and each is not old)


_switch = _Switch()


def enable(*, only: Names = None, skip: Names = None) -> Log:
    """Routes ATen's operators to Einsmith, in every thread, until `disable()`.

    `only` and `skip` name operators, as in `["add", "softmax"]`. Another call replaces them.
    """
    session = Session(Log(), excluded(only, skip), is_block=False)
    _switch.set_enabled(session)
    return session.log


def disable() -> None:
    """Undoes `enable()`. A `use()` that is still open stays so."""
    _switch.set_enabled(None)


@contextmanager
def use(*, only: Names = None, skip: Names = None, tune: float = 0) -> Iterator[Log]:
    """As `enable`, for the length of a `with` block.

    With `tune`, the block's end spends that many seconds on tuning the kernels that it has run.
    """
    if isinstance(tune, bool) or not isinstance(tune, Real) or not 0 <= float(tune) < math.inf:
        raise ProgramError(f"tune must be a number of seconds, not {tune!r}")
    session = Session(Log(), excluded(only, skip), is_block=True)
    with _tuning(float(tune)):
        _switch.replace(None, session)
        sessions.own = (*(sessions.own or filter(None, [_switch.enabled])), session)
        try:
            yield session.log
        finally:
            others = tuple(each for each in sessions.own if each is not session)
            sessions.own = others if any(each.is_block for each in others) else ()
            _switch.replace(session, None)


def _tuning(seconds: float) -> AbstractContextManager[None]:
    if not seconds:
        return nullcontext()
    from einsmith.torch.eager_ops.tuning import tuning  # it brings the tuner

    return tuning(seconds)
