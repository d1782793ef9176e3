"""The far end of `workers.Remote`: a process that hosts one object and answers calls on it."""

from __future__ import annotations

import faulthandler
import os
import pickle
import queue
import sys
import threading
import traceback
from typing import IO, Any

from einsmith.errors import Error

IDLE_SECONDS = 120.0
"""A worker that nobody has called for this long gives its memory back by leaving."""


def send(stream: IO[bytes], message: Any) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    stream.write(len(data).to_bytes(8, "little"))
    stream.write(data)
    stream.flush()


def receive(stream: IO[bytes]) -> bytes:
    header = stream.read(8)
    size = int.from_bytes(header, "little")
    data = stream.read(size)
    if len(header) < 8 or len(data) < size:
        raise EOFError
    return data


def serve() -> None:
    """A request is a method's name and its arguments. Without a name, it makes the object."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a compiler or a kernel prints must not reach the pipe
    faulthandler.enable()
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    subject = None
    while True:
        try:
            request = requests.get(timeout=IDLE_SECONDS if subject is None else None)
        except queue.Empty:
            os._exit(0)
        try:
            method, arguments = pickle.loads(request)
            if method is None:
                subject = None  # the old object's memory goes before the new one asks for any
                subject = arguments[0]() if arguments else None
                send(replies, (True, None))
            else:
                send(replies, (True, getattr(subject, method)(*arguments)))
        except Exception as error:
            send(replies, (False, _portable(error)))


def _listen(requests: queue.SimpleQueue[bytes]) -> None:
    """Ends the process with its parent, even while a kernel hangs."""
    try:
        while True:
            requests.put(receive(sys.stdin.buffer))
    finally:
        os._exit(0)


def _portable(error: Exception) -> Exception:
    """Our own errors keep their type. Any other is a fault of ours, and keeps its traceback."""
    if isinstance(error, Error) or type(error) is MemoryError:
        return error
    return RuntimeError("".join(traceback.format_exception(error)))


if __name__ == "__main__":
    serve()
