"""The far end of `workers.Remote`: a process that hosts one object and answers calls on it."""

from __future__ import annotations

import faulthandler
import gc
import os
import pickle
import queue
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import IO, Any, TypeAlias

from einsmith.errors import Error
from einsmith.temporary import sweep
from einsmith.tune.device_locks import Turn

_YOUNG_OBJECTS = 20_000
"""Between two collections. At Python's 700, collecting takes a sixth of the time to start."""
IDLE_SECONDS = 120.0
"""A worker that nobody has called for this long gives its memory back by leaving."""
_ENDING_SECONDS = 0.1
"""A process that is ending closes its pipes and lets go of its locks in no promised order."""


@dataclass(frozen=True)
class Make:
    """Replaces the hosted object. Without a factory, there is none afterwards."""

    factory: Callable[[], Any] | None
    folder: str | None = None
    """Where temporary files go from now on."""


@dataclass(frozen=True)
class MethodCall:
    method: str
    arguments: tuple[Any, ...]
    sends_notes: bool = False


Request: TypeAlias = Make | MethodCall | Turn
"""A turn is answered once it has come, and lasts until the next request is answered."""


class Answer(Enum):
    DONE = "done"
    FAILED = "failed"
    NOTE = "note"
    """The call goes on."""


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
    replies = os.fdopen(os.dup(1), "wb")
    # On Windows, a library that is being loaded would wait for a pending read of standard input.
    incoming = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a compiler or a kernel prints must not reach the pipe
    faulthandler.enable()
    gc.set_threshold(_YOUNG_OBJECTS)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
    if sys.platform == "win32":  # where only Ctrl-Break can be sent to one process
        signal.signal(signal.SIGBREAK, lambda *_: signal.raise_signal(signal.SIGINT))
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    shared = tempfile.gettempdir()
    threading.Thread(target=_listen, args=(incoming, requests, shared), daemon=True).start()
    subject, turn = None, ExitStack()
    while True:
        try:
            request = requests.get(timeout=IDLE_SECONDS if subject is None else None)
        except queue.Empty:
            os._exit(0)
        try:
            result = None
            match pickle.loads(request):
                case Turn() as wanted:
                    turn.enter_context(wanted.taken())
                case Make(factory, folder):
                    subject = None  # the old object's memory goes before the new one asks for any
                    tempfile.tempdir = folder
                    subject = factory() if factory else None
                case MethodCall(method, arguments, sends_notes):
                    notes = [partial(_note, replies)] * sends_notes
                    with turn:
                        result = getattr(subject, method)(*arguments, *notes)
            send(replies, (Answer.DONE, result))
        except Exception as error:
            send(replies, (Answer.FAILED, _portable(error)))


def _note(replies: IO[bytes], note: Any) -> None:
    """Ctrl-C waits until the note is whole, or the rest of the stream could not be read."""
    interrupts: list[object] = []
    usual = signal.signal(signal.SIGINT, lambda *given: interrupts.append(given))
    try:
        send(replies, (Answer.NOTE, note))
    finally:
        signal.signal(signal.SIGINT, usual)
    if interrupts:
        raise KeyboardInterrupt


def _listen(incoming: IO[bytes], requests: queue.SimpleQueue[bytes], shared: str) -> None:
    """Ends the process with its parent, even while a kernel hangs.

    A parent that was killed has left its folders in `shared`, the system's temporary folder.
    """
    try:
        with suppress(EOFError, OSError):
            while True:
                requests.put(receive(incoming))
        time.sleep(_ENDING_SECONDS)
        sweep(shared)
        if sys.platform != "win32":
            os.killpg(os.getpid(), signal.SIGKILL)  # with any compiler that we started
    finally:
        os._exit(0)


def _portable(error: Exception) -> Exception:
    """Our own errors keep their type. Any other is a fault of ours, and keeps its traceback."""
    if isinstance(error, Error) or type(error) is MemoryError:
        return error
    return RuntimeError("".join(traceback.format_exception(error)))
