"""`einsmith serve`."""

from __future__ import annotations

from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import einsmith as es
from einsmith import settings
from einsmith.cli.options import Cluster, Devices

if TYPE_CHECKING:
    from einsmith.tune.pool import TuningDevice

PORT = 8880
"""Where Antares's clients look."""

_NEEDED = ("fastapi", "fastapi_offline", "uvicorn")


def serve(
    host: Annotated[
        str, typer.Option(help="Any but a loopback address needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = PORT,
    token: Annotated[
        str | None, typer.Option(help="What clients must send. EINSMITH_TOKEN is safer.")
    ] = None,
    devices: Devices = None,
    cluster: Cluster = None,
    backend: Annotated[
        str | None,
        typer.Option(help="Antares's name for the default target. Else a GPU, if there is one."),
    ] = None,
    state: Annotated[
        Path | None, typer.Option(help="The folder for jobs; by default `service` in the store.")
    ] = None,
    parallel: Annotated[int, typer.Option(min=1, max=64, help="Jobs to run at once.")] = 1,
    limit: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=NUMBER", help="Change a limit, as in trials=500 or queue=50."),
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(help="Serve HTTPS with this certificate.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key, if in another file.")] = None,
) -> None:
    """Tune others' programs: a JSON API, Antares's REST protocol and a web page."""
    if not all(map(find_spec, _NEEDED)):
        raise es.Error("the service needs FastAPI: pip install 'einsmith[serve]'")
    from einsmith.service import app
    from einsmith.service.models import Limits
    from einsmith.service.service import Service
    from einsmith.tune.pool import listed

    if cluster and devices:
        raise es.Error("with --cluster the workers name their devices: leave out --device")
    if tls_key and not tls_cert:
        raise es.Error("--tls-key needs --tls-cert")
    token = settings.token() if token is None else token.strip()
    if token is not None and not (token and token.isascii() and token.isprintable()):
        raise es.Error("the token must be printable ASCII, and not empty")
    limits = Limits.changed(limit or [])
    with app.listen(host, port, token) as listener:
        tuning_devices = [] if cluster else _tuning_devices(devices, backend)
        own = listed(tuning_devices) if tuning_devices else "no device"
        where = f"the cluster at {cluster}" if cluster else own
        folder = state or settings.cache_dir() / "service" / (backend or "")
        with closing(
            Service(folder, backend, limits, tuning_devices, cluster, parallel)
        ) as service:
            app.run(
                app.make_app(service, token),
                listener,
                None if tls_cert is None else (tls_cert, tls_key),
                lambda url: print(
                    f"serving {service.backend.name} at {url} on {where}; jobs are in {folder}",
                    flush=True,
                ),
            )


def _tuning_devices(devices: list[str] | None, backend: str | None) -> list[TuningDevice]:
    """A back end alone means its first device. Without one, the service still gives source."""
    from einsmith.compat.backends import backend_for
    from einsmith.tune.pool import named_devices

    if devices or not backend:
        return named_devices(devices or [])
    kind = backend_for(backend).kind
    with suppress(es.TargetError):
        return named_devices([kind])
    return []
