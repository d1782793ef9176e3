"""The client of a tuning service. It needs only the standard library, and receives no code."""

from __future__ import annotations

import base64
import http.client
import json
import time
import urllib.error
import urllib.request
import warnings
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from einsmith import settings
from einsmith.errors import ProgramError, ShapeError, TargetError
from einsmith.runtime.codec import decoding
from einsmith.tune.network import is_loopback, split_address
from einsmith.tune.pool import TuningDevice
from einsmith.tune.report import TuningReport, duration, read_report

API = "/api/v1"
ENDED = ("done", "cancelled", "failed")

_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind for kind in (ProgramError, ShapeError, TargetError, IndexError)
}
_ANSWER_SECONDS = 60.0
_OUTAGE_SECONDS = 120.0
"""A service that is restarted within this time resumes the job, and the client goes on waiting."""
_SLOWEST_POLL = 1.0


class _Unreachable(TargetError):
    pass


class Server:
    def __init__(self, url: object) -> None:
        parts = split_address(url, ("http", "https"), "server", "http://gpu-box:8880")
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self._headers = {"Content-Type": "application/json"}
        if token := unquote(parts.password or "") or settings.token():
            self._headers["Authorization"] = (
                f"Basic {base64.b64encode(f':{token}'.encode()).decode()}"
            )
        # With no handler for redirects, the token goes nowhere but to this server.
        self._opener = urllib.request.OpenerDirector()
        proxies: dict[str, str] | None = {} if is_loopback(parts.hostname) else None
        self._opener.add_handler(urllib.request.ProxyHandler(proxies))
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler())

    def __str__(self) -> str:
        return f"the service at {self.url}"

    def tuning_devices(self) -> list[TuningDevice]:
        with decoding(f"the answer of {self}"):
            return [
                TuningDevice.from_json(each) for each in self._ask("GET", "/service")["devices"]
            ]

    def tune(
        self, request: Mapping[str, Any], show: Callable[[float, str], None]
    ) -> tuple[TuningReport, Exception | None]:
        """Submits a job and waits for it. Ctrl-C cancels it, and keeps the best so far.

        A job that fails after a right trial gives the report of its best with the error.
        """
        with decoding(f"the answer of {self}"):
            path = f"/jobs/{self._ask('POST', '/jobs', request)['id']}"
            try:
                job, report = self._await(path, show)
            except KeyboardInterrupt:
                self._persist("POST", f"{path}/cancel")
                job, report = self._await(path, show)
                if report is None:
                    raise
            kind, message, note = job["error_kind"], job["error"], job["note"]
        error = _ERRORS.get(kind, TargetError)(f"{self}: {message or 'the job was cancelled'}")
        if report is None:
            raise error
        if note:
            warnings.warn(f"{self}: {note}", stacklevel=5)
        return report, error if message else None

    def _await(
        self, path: str, show: Callable[[float, str], None]
    ) -> tuple[Any, TuningReport | None]:
        pause = 0.05
        while (job := self._persist("GET", path))["state"] not in ENDED:
            best = job["best_seconds"]
            note = f"{job['tried']} tried, best {duration(best)}" if best else job["state"]
            show(job["progress"], note)
            time.sleep(pause)
            pause = min(1.5 * pause, _SLOWEST_POLL)
        if not job["has_report"]:
            return job, None
        return job, read_report(self._persist("GET", f"{path}/report"))

    def _persist(self, method: str, path: str) -> Any:
        """Asks about a job until the service is back."""
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while True:
            try:
                return self._ask(method, path)
            except _Unreachable as error:
                if time.monotonic() > deadline:
                    raise _Unreachable(f"{error}. It keeps the job: ask for {API}{path}") from None
            time.sleep(_SLOWEST_POLL)

    def _ask(self, method: str, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + API + path, data, self._headers, method=method)
        try:
            with self._opener.open(request, timeout=_ANSWER_SECONDS) as response:
                status, content = response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise _Unreachable(f"cannot reach {self}: {cause}") from None
        try:
            answer = json.loads(content)
            if status < 300:
                return answer
            kind, message = _ERRORS.get(answer["kind"], TargetError), answer["error"]
        except (ValueError, LookupError, TypeError):
            kind = _Unreachable if status in (502, 503, 504) else TargetError  # from a proxy
            message = f"its answer, of status {status}, is not that of an Einsmith service"
        if status == 401:
            message += ". Set EINSMITH_TOKEN, or put it in the URL as in http://:TOKEN@host:8880"
        raise kind(f"{self}: {message}")
