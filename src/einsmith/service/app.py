"""The web application, and the server that runs it."""

from __future__ import annotations

import json
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Security
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, Response
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from einsmith.errors import Error
from einsmith.service.antares import AntaresProtocol, speaks_antares
from einsmith.service.api import json_routes
from einsmith.service.errors import kind_of, status_of
from einsmith.service.gate import Gate
from einsmith.service.service import Service
from einsmith.tune.network import is_loopback
from einsmith.version import VERSION

_PAGE = Path(__file__).with_name("page")
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}
_MOST_HEADER_BYTES = 2**20
_BACKLOG = 2048
_MISTAKES_SHOWN = 5


def make_app(service: Service, token: str | None) -> FastAPI:
    """The application closes `service` as it ends."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.dispatcher.start()
        yield
        service.close()  # uvicorn goes on to end the process with the signal that it caught

    app = FastAPIOffline(
        title="Einsmith tuning service",
        version=VERSION,
        description="Submit, watch, cancel and fetch tuning jobs.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},  # it would send our address to a website
        lifespan=lifespan,
    )
    app.add_middleware(Gate, token=token, most_bytes=service.limits.body_bytes)
    # The gate checks the token. This only tells the OpenAPI page that there is one.
    declared = [] if token is None else [Security(HTTPBearer(auto_error=False))]
    app.include_router(json_routes(service), dependencies=declared)
    app.mount("/page", StaticFiles(directory=_PAGE))
    for kind in (Error, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _explain)
    antares = AntaresProtocol(service)

    @app.get("/", include_in_schema=False)
    async def root(request: Request) -> Response:
        if speaks_antares(request.headers):
            return await antares.respond(request.headers)
        return FileResponse(_PAGE / "index.html", headers=_PAGE_HEADERS)

    return app


async def _explain(request: Request, error: Exception) -> Response:
    status, message, kind = status_of(error), str(error), kind_of(error)
    if isinstance(error, HTTPException):
        status, message, kind = error.status_code, error.detail, "Refused"
    elif isinstance(error, RequestValidationError):
        mistakes = error.errors()[:_MISTAKES_SHOWN]
        message = "; ".join(f"{'.'.join(map(str, m['loc']))[:200]}: {m['msg']}" for m in mistakes)
        kind = "ProgramError"
        if "json" not in request.headers.get("content-type", "") and request.method == "POST":
            message = "the body must be JSON, sent with Content-Type: application/json"
    body = json.dumps({"error": message, "kind": kind})
    return Response(body, status, media_type="application/json")


def listen(host: str, port: int, token: str | None) -> socket.socket:
    if token is None and not is_loopback(host):
        raise Error(
            f"others could reach {host or 'every address'}, so the service needs a token:"
            " set EINSMITH_TOKEN, or leave out --host to listen on 127.0.0.1"
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise Error(f"cannot listen on {host} port {port}: {error.strerror or error}") from None


def run(
    app: FastAPI,
    listener: socket.socket,
    tls: tuple[Path, Path | None] | None,
    say: Callable[[str], None],
) -> None:
    """Until a signal ends it. `tls` is a certificate, and its key where that is another file."""
    certificate, key = tls or (None, None)
    config = uvicorn.Config(
        app,
        http="h11",  # the other parser writes `transfer-encoding` in lower case
        ws="none",
        h11_max_incomplete_event_size=_MOST_HEADER_BYTES,
        backlog=_BACKLOG,
        log_level="warning",
        proxy_headers=False,
        headers=[("X-Content-Type-Options", "nosniff")],
        timeout_graceful_shutdown=5,
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise Error(f"cannot use the certificate {certificate} and its key: {error}") from None
    host, port = listener.getsockname()[:2]
    say(f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}")
    uvicorn.Server(config).run([listener])
