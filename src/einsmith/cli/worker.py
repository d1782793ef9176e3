"""`einsmith worker`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import einsmith as es
from einsmith.cli.options import Devices


def worker(
    scheduler: Annotated[str, typer.Argument(help="Its address, as in tls://head:8786.")],
    devices: Devices = None,
    builders: Annotated[
        int | None, typer.Option(min=1, help="Builds at once; by default about one a core.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="How reports name this worker.")] = None,
    host: Annotated[
        str | None, typer.Option(help="The address to listen on; else that facing the scheduler.")
    ] = None,
    tls_ca_file: Annotated[Path | None, typer.Option(help="The cluster's authority.")] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="This worker's certificate.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key, if in another file.")] = None,
    trust_network: Annotated[
        bool,
        typer.Option("--trust-network", help="Allow tcp://, which lets the network run code here."),
    ] = False,
    wait: Annotated[float, typer.Option(min=1, help="Seconds to wait for the scheduler.")] = 60,
) -> None:
    """Lend this machine's devices to a Dask cluster, for tuning."""
    from einsmith.tune.dask_worker import work
    from einsmith.tune.network import is_loopback, scheduler_address
    from einsmith.tune.pool import named_devices

    address = scheduler_address(scheduler)
    is_private = is_loopback(address.hostname) and (host is None or is_loopback(host))
    if address.scheme != "tls" and not is_private and not trust_network:
        raise es.Error(
            "without TLS, anyone who can reach this worker can run code on it:"
            " use a tls:// scheduler, or pass --trust-network"
        )
    files = {"tls_ca_file": tls_ca_file, "tls_worker_cert": tls_cert, "tls_worker_key": tls_key}
    for path in filter(None, files.values()):
        if address.scheme != "tls":
            raise es.Error("certificates are for a scheduler whose address starts with tls://")
        if not path.is_file():
            raise es.Error(f"there is no file {path}")
    work(
        scheduler,
        named_devices(devices or []),
        builders=builders,
        name=name,
        host=host,
        tls={field: str(path) for field, path in files.items() if path},
        patience=wait,
        say=partial(print, flush=True),
    )
