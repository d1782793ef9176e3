"""Middleware that checks every request: its token, its browser origin, and the size of its body."""

from __future__ import annotations

import base64
import hmac
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from einsmith.service.antares import ERROR, speaks_antares
from einsmith.tune.network import is_loopback

_CHALLENGE = {"WWW-Authenticate": 'Basic realm="Einsmith", charset="UTF-8"'}


class Gate:
    def __init__(self, app: ASGIApp, token: str | None, most_bytes: int) -> None:
        self._app = app
        self._token = token
        self._most_bytes = most_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        refusal = self._refusal(scope["method"], headers)
        if refusal is None:
            if (body := await self._body(receive)) is not None:
                await self._app(scope, _replay(body, receive), send)
                return
            refusal = 413, f"the body is over this service's limit of {self._most_bytes:,} bytes"
        await _refuse(*refusal, headers)(scope, receive, send)

    def _refusal(self, method: str, headers: Headers) -> tuple[int, str] | None:
        if self._token is not None:
            if not hmac.compare_digest(_offered(headers), self._token.encode()):
                return 401, "this service needs its token, as a bearer token or a Basic password"
        elif not is_loopback(_host(f"//{headers.get('host', 'localhost')}")):
            # A web page can have its own name resolve to 127.0.0.1, but not hide that name.
            return 403, "with no token, this service answers only to localhost and 127.0.0.1"
        if method not in ("GET", "HEAD") and _is_from_another_site(headers):
            return 403, "another site's page may not change this service's jobs"
        return None

    async def _body(self, receive: Receive) -> Message | None:
        """The whole of it in one message, unless it is too long."""
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self._most_bytes:
                return None
            if not message.get("more_body"):
                return {"type": "http.request", "body": bytes(body)}
        return message


def _replay(first: Message, receive: Receive) -> Receive:
    waiting = [first]

    async def replayed() -> Message:
        return waiting.pop() if waiting else await receive()

    return replayed


def _offered(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    offered = credentials.strip().encode("latin-1")
    if scheme.lower() == "bearer":
        return offered
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(offered, validate=True).partition(b":")[2]
    return b""


def _host(url: str) -> str | None:
    with suppress(ValueError):
        return urlsplit(url).hostname
    return None


def _is_from_another_site(headers: Headers) -> bool:
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


def _refuse(status: int, message: str, headers: Headers) -> Response:
    extra = _CHALLENGE if status == 401 else None
    if speaks_antares(headers):
        return PlainTextResponse(f"{ERROR}{message}\n", status, extra)
    return JSONResponse({"error": message, "kind": "Refused"}, status, extra)
