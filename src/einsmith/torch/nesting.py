"""Whether a thread is within an operator, whose own calls `enable()` neither routes nor counts."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Thread(threading.local):
    is_inside = False


thread = _Thread()


@contextmanager
def inside() -> Iterator[None]:
    before, thread.is_inside = thread.is_inside, True
    try:
        yield
    finally:
        thread.is_inside = before
