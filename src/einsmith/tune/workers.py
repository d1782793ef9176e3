"""Objects that live in disposable processes, which stay warm from one tuning to the next."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Protocol

from einsmith import settings
from einsmith.temporary import TemporaryFolder
from einsmith.tune.device_locks import Turn
from einsmith.tune.worker import IDLE_SECONDS, Answer, Make, MethodCall, Request, receive, send

_OPEN_SECONDS = 600.0


class Crashed(Exception):
    """The process ended during a call."""


class Hung(Exception):
    """A call outlasted its limit, and the process was ended."""


class Lost(Exception):
    """The machine went away during a call, through no fault of what it was asked."""


class Worker(Protocol):
    """Where the object that `factory` makes lives. One thread calls it at a time."""

    @property
    def role(self) -> str:
        """`build`, or the name of the device that it measures on."""

    def start(self) -> None:
        """Begins to make the object, without waiting for it."""

    def open(self) -> None:
        """Returns once the object exists."""

    def ask(self, method: str, *arguments: Any, limit: float) -> Any:
        """`limit` does not count the wait for the device's turn."""

    def discard(self) -> None:
        """Drops the object and whatever it has damaged. The next call makes another."""

    def close(self) -> None:
        """Ends a call that another thread is in, and refuses later ones."""


class Local:
    """In this process: nothing to start, and no protection from a crash or a hang."""

    def __init__(self, factory: Callable[[], Any], role: str, turn: Turn | None = None) -> None:
        self.role = role
        self._factory = factory
        self._turn = turn
        self._subject: Any = None

    def start(self) -> None:
        pass

    def open(self) -> None:
        if self._subject is None:
            self._subject = self._factory()

    def ask(self, method: str, *arguments: Any, limit: float) -> Any:
        self.open()
        with self._turn.taken() if self._turn else contextlib.nullcontext():
            return getattr(self._subject, method)(*arguments)

    def discard(self) -> None:
        self._subject = None

    close = discard


class Remote:
    """In a worker process. Those of one `role` are reused, with the imports that they have made."""

    def __init__(self, factory: Callable[[], Any], role: str, turn: Turn | None = None) -> None:
        self.role = role
        self._factory = factory
        self._turn = turn
        self._process: _Process | None = None
        self._is_closed = False
        self._lock = threading.Lock()
        self._calling = threading.Lock()

    def start(self) -> None:
        self._started()

    def open(self) -> None:
        self._call(None, _OPEN_SECONDS)

    def ask(
        self, method: str, *arguments: Any, limit: float, hear: Callable[[Any], None] | None = None
    ) -> Any:
        """With `hear`, the method gets one more argument: a function that sends it a note."""
        self.open()
        return self._call(MethodCall(method, arguments, hear is not None), limit, hear)

    def interrupt(self) -> None:
        """Ctrl-C for the call that another thread is in."""
        if process := self._process:
            process.popen.send_signal(getattr(signal, "CTRL_BREAK_EVENT", signal.SIGINT))

    def discard(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process is not None:
            process.end()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            process, self._process = self._process, None
        if process is None:
            return
        if process.unanswered or self._calling.locked():
            process.end()
        else:
            _release(self.role, process)

    def _started(self) -> _Process:
        with self._lock:
            if self._is_closed:
                raise Crashed("the tuning is over")
            if self._process is not None:
                return self._process
            folder = TemporaryFolder()
            process = self._process = _acquire(self.role)
            process.folder = folder
        process.request(Make(self._factory, str(folder.path)))
        return process

    def _call(
        self, request: MethodCall | None, limit: float, hear: Callable[[Any], None] | None = None
    ) -> Any:
        with self._calling:
            process = self._started()
            try:
                if request is not None:
                    if self._turn is not None:
                        process.request(self._turn)
                        process.reply(math.inf)
                    process.request(request)
                kind, value = process.reply(limit, hear)
            except BaseException:
                self.discard()
                raise
        if kind is Answer.FAILED:
            if request is None:
                self.discard()
            raise value
        return value


class _Process:
    """A plain subprocess: `multiprocessing` would import the user's main script again."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.unanswered = 0
        self.idle_since = 0.0
        self.folder: TemporaryFolder | None = None
        """For the temporary files of what it hosts, which it cannot delete if it is killed."""
        self._is_overdue = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-c", "from einsmith.tune.worker import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the tuner, which decides what becomes of us
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # Windows's way
        )

    def request(self, message: Request) -> None:
        assert self.popen.stdin is not None
        self.unanswered += 1
        with contextlib.suppress(OSError, ValueError):  # `reply` says why the pipe is closed
            send(self.popen.stdin, message)

    def reply(self, limit: float, hear: Callable[[Any], None] | None = None) -> tuple[Answer, Any]:
        """The answer to the last request."""
        answer: tuple[Answer, Any] = Answer.DONE, None
        if not self.unanswered:
            return answer
        alarm = threading.Timer(limit, self._expire)
        alarm.daemon = True
        if limit < math.inf:
            alarm.start()
        try:
            while self.unanswered:
                answer = self._receive(limit)
                if answer[0] is not Answer.NOTE:
                    self.unanswered -= 1
                elif hear is not None:
                    hear(answer[1])
        finally:
            alarm.cancel()
        return answer

    def _receive(self, limit: float) -> tuple[Answer, Any]:
        assert self.popen.stdout is not None
        try:
            answer: tuple[Answer, Any] = pickle.loads(receive(self.popen.stdout))
        except (EOFError, OSError, ValueError):
            if self._is_overdue:
                raise Hung(f"no answer in {limit:.1f} s") from None
            raise Crashed(self._last_words()) from None
        return answer

    def end(self) -> None:
        self._kill()
        self.popen.wait()
        self.delete_folder()
        for stream in (self.popen.stdin, self.popen.stdout, self._log):
            with contextlib.suppress(OSError):
                assert stream is not None
                stream.close()

    def delete_folder(self) -> None:
        if self.folder is not None:
            self.folder.close()

    def _expire(self) -> None:
        self._is_overdue = True
        self._kill()

    def _kill(self) -> None:
        if self.popen.poll() is None and hasattr(os, "killpg"):
            with contextlib.suppress(OSError):
                os.killpg(self.popen.pid, signal.SIGKILL)  # with any compiler that it started
        self.popen.kill()

    def _last_words(self) -> str:
        code = self.popen.wait()
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        if code < 0 and -code == signal.SIGKILL:
            cause = "Killed (SIGKILL), as by the system when memory runs out, or by a user"
        try:
            self._log.seek(max(self._log.seek(0, os.SEEK_END) - 1500, 0))
            return f"{cause}\n{self._log.read().decode(errors='replace')}".strip()
        except ValueError:  # another thread has ended the process, and closed its log
            return str(cause)


_idle: defaultdict[tuple[int, str], list[_Process]] = defaultdict(list)
"""By our process's id as well, since a forked child must leave its parent's workers alone."""


def _acquire(role: str) -> _Process:
    environment = settings.child_environment()
    with contextlib.suppress(IndexError):
        while True:
            process = _idle[os.getpid(), role].pop()
            is_fresh = time.monotonic() - process.idle_since < IDLE_SECONDS * 0.8
            if is_fresh and process.environment == environment and process.popen.poll() is None:
                return process
            process.end()
    return _Process(environment)


def _release(role: str, process: _Process) -> None:
    process.request(Make(None))
    try:
        process.reply(limit=30)
    except (Crashed, Hung):
        process.end()
    else:
        process.delete_folder()
        process.idle_since = time.monotonic()
        _idle[os.getpid(), role].append(process)


@atexit.register
def end_idle_workers() -> None:
    for (owner, _), processes in list(_idle.items()):
        while owner == os.getpid() and processes:
            processes.pop().end()
