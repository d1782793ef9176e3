"""The JSON API."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import PlainTextResponse, Response

from einsmith.service.models import (
    INTEGER_BOUND,
    Job,
    JobList,
    JobRequest,
    Problem,
    ServiceInfo,
    State,
)
from einsmith.service.service import Service
from einsmith.tune.client import API
from einsmith.tune.report import Trial
from einsmith.version import VERSION

_PROBLEMS: dict[int | str, dict[str, Any]] = {
    422: {"model": Problem, "description": "A mistake in the request, or a limit exceeded"},
    "4XX": {"model": Problem, "description": "401 no token, 404 no such job, 429 queue full"},
    "5XX": {"model": Problem, "description": "503 no matching device, 507 disk full"},
}


def json_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix=API, responses=_PROBLEMS)
    jobs = service.jobs

    @routes.get("/service", tags=["service"])
    def describe_service() -> ServiceInfo:
        """The devices that jobs can be measured on now, and the limits."""
        devices = [tuning_device.to_json() for tuning_device in service.tuning_devices()]
        return ServiceInfo(
            version=VERSION, backend=service.backend.name, devices=devices, limits=service.limits
        )

    @routes.post("/jobs", status_code=201, tags=["jobs"])
    async def submit_job(request: JobRequest) -> Job:
        """The program is checked, and the job is on disk, before this answers."""
        return await service.submit(request)

    @routes.get("/jobs", tags=["jobs"])
    def list_jobs(
        state: State | None = None,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        before: Annotated[
            int | None, Query(ge=1, lt=INTEGER_BOUND, description="A job's number.")
        ] = None,
        search: Annotated[
            str,
            Query(
                max_length=200,
                description="Words that must all occur in the id, program, arguments, target,"
                " device or error, in any case. `#7` is the job with that number.",
            ),
        ] = "",
    ) -> JobList:
        found = jobs.newest(limit, before, state, search)
        return JobList(jobs=found, counts=jobs.counts(), trouble=service.dispatcher.trouble)

    @routes.get("/jobs/{id}", tags=["jobs"])
    def watch_job(id: str) -> Job:
        return jobs.job(id)

    @routes.post("/jobs/{id}/cancel", tags=["jobs"])
    def cancel_job(id: str) -> Job:
        """The job ends with its best so far, as after Ctrl-C. An ended job is unchanged."""
        return service.dispatcher.cancel(id)

    @routes.get("/jobs/{id}/trials", tags=["results"])
    def list_trials(
        id: str, after: Annotated[int, Query(ge=0, lt=INTEGER_BOUND)] = 0
    ) -> list[Trial]:
        """In the order of their steps, leaving out the first `after`."""
        return jobs.trials(jobs.job(id).id, after)

    @routes.get("/jobs/{id}/source", response_class=PlainTextResponse, tags=["results"])
    def fetch_source(id: str) -> str:
        """The kernels of the fastest candidate so far, or at first of the default."""
        return jobs.part(id, "source")

    @routes.get("/jobs/{id}/report", tags=["results"])
    def fetch_report(id: str) -> Response:
        """As `report.to_json()`, once `has_report` is true."""
        return Response(jobs.part(id, "report"), media_type="application/json")

    @routes.get("/jobs/{id}/records", tags=["results"])
    def fetch_records(id: str) -> Response:
        """The winner, as a file for `einsmith cache import`."""
        return Response(jobs.part(id, "records"), media_type="application/json")

    return routes
