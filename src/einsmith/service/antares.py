"""Antares's REST protocol: `GET /` with the headers COMPUTE_V1 and STEP."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress

from fastapi.responses import Response, StreamingResponse

from einsmith.compat.saved import trailer
from einsmith.errors import Error, ProgramError
from einsmith.runtime.codec import key_of
from einsmith.service.job_worker import ValidRequest
from einsmith.service.models import AntaresRequest, Job, State
from einsmith.service.service import Service

ERROR = "[ERROR] "
_QUEUED = "[Async Task Has Been Put in Background ..]"


def speaks_antares(headers: Mapping[str, str]) -> bool:
    return "compute_v1" in headers or "step" in headers


class AntaresProtocol:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._submitting = threading.Lock()

    async def respond(self, headers: Mapping[str, str]) -> Response:
        try:
            text = await self._answer(_decoded(headers.get("compute_v1", "")), headers.get("step"))
        except Error as error:
            text = f"{ERROR}{error}\n"

        async def chunks() -> AsyncIterator[bytes]:
            yield text.encode(errors="backslashreplace")

        # NNFusion takes all that follows `Transfer-Encoding: chunked` as the body. With no length
        # given, h11 adds that header, last and in that letter case.
        return StreamingResponse(chunks(), media_type="text/plain")

    async def _answer(self, compute: str, step: str | None) -> str:
        service, step = self._service, (step or "0").strip()
        if step == "@":
            return await asyncio.to_thread(self._listing)
        if not (step.isascii() and step.isdecimal() and len(step) < 19):
            raise ProgramError(f"STEP must be a whole number or @, not {step[:40]!r}")
        if not compute.strip():
            raise ProgramError("the header COMPUTE_V1 is missing or empty")
        steps = int(step)
        request = AntaresRequest(
            program=compute, backend=service.backend.name, trials=steps or None
        )
        key = key_of(service.backend.name, await service.validator.identify(compute))
        if not steps:
            saved = await asyncio.to_thread(self._saved, key)
            return saved or (await service.validator.read(request)).source
        if not await asyncio.to_thread(self._is_planned, key, steps):
            await asyncio.to_thread(
                self._enqueue, request, await service.validator.read(request), key
            )
        return _QUEUED

    def _listing(self) -> str:
        jobs = [job for job in reversed(self._service.jobs.newest()) if job.protocol == "antares"]
        return "".join(f"Steps: {job.trials}; Exprs: {job.program}\n" for job in jobs)

    def _current(self, key: str) -> Job | None:
        """The job that a poll is about. Cancelling one lets it be submitted again."""
        jobs = self._service.jobs.with_key(key)
        return next((job for job in reversed(jobs) if job.state is not State.CANCELLED), None)

    def _saved(self, key: str) -> str | None:
        jobs = self._service.jobs
        with jobs.held():
            if (job := self._current(key)) is None:
                return None
            if job.state is State.FAILED:
                raise Error(job.error)
            source = jobs.part(job.id, "source")
        planned = job.trials or 0
        completed = planned if job.state is State.DONE else None
        return source + trailer(job.best_seconds or -1.0, job.best_step, planned, completed)

    def _is_planned(self, key: str, steps: int) -> bool:
        job = self._current(key)
        return job is not None and job.state is not State.FAILED and (job.trials or 0) >= steps

    def _enqueue(self, request: AntaresRequest, reading: ValidRequest, key: str) -> None:
        with self._submitting:
            if not self._is_planned(key, request.trials or 0):
                self._service.enqueue(request, reading, key)


def _decoded(header: str) -> str:
    """Headers arrive as Latin-1, and terminals send UTF-8."""
    with suppress(UnicodeError):
        return header.encode("latin-1").decode()
    return header
