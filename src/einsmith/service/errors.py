"""Why the service turns a request down."""

from __future__ import annotations

from einsmith.errors import Error, ProgramError
from einsmith.store.store import StoreError
from einsmith.tune.pool import NoDevice


class NotFound(Error):
    """There is no such job, or it has no such result yet."""


class OverLimit(ProgramError):
    """The request asks for more than the service's limits allow."""


class Busy(Error):
    """The same request may succeed later."""


class Fault(Error):
    """Something failed that is not the client's doing."""


_STATUSES = {NotFound: 404, Busy: 429, NoDevice: 503, StoreError: 507, Fault: 500}


def status_of(error: Exception) -> int:
    return next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 422)


def kind_of(error: Exception) -> str:
    """The nearest class that a client knows."""
    names = [kind.__name__ for kind in type(error).__mro__]
    public = ("ProgramError", "ShapeError", "TargetError", "IndexError")
    return next((name for name in names if name in public), names[0])
