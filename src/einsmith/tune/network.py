"""The addresses of services and schedulers."""

from __future__ import annotations

import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import SplitResult, urlsplit

from einsmith.errors import TargetError


def is_loopback(host: str | None) -> bool:
    """Whether only this machine can be meant. No name is looked up."""
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return (host or "").lower() == "localhost"


def split_address(address: object, schemes: Sequence[str], what: str, example: str) -> SplitResult:
    """The first scheme is the default. The message leaves out the address: it may hold a token."""
    if isinstance(address, str) and address.isprintable() and " " not in address:
        with suppress(ValueError):
            parts = urlsplit(address if "://" in address else f"{schemes[0]}://{address}")
            if parts.scheme in schemes and parts.hostname and parts.port != 0:
                return parts
    raise TargetError(f"{what} must be an address such as {example}")


def scheduler_address(address: object) -> SplitResult:
    example = "tls://head:8786 or tcp://127.0.0.1:8786"
    parts = split_address(address, ("tcp", "tls"), "the cluster's scheduler", example)
    if parts.port is None:
        raise TargetError(f"the scheduler's address needs a port, as in {example}")
    return parts
