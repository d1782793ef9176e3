"""An op's options, checked once."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from einsmith.errors import ProgramError
from einsmith.text import likely

PROVIDERS = ("generated", "triton", "native", "simt", "standalone", "aten", "ck")
_MOST_LISTED = 60


@dataclass(frozen=True)
class Options:
    target: str | None = None
    dynamic: bool | tuple[tuple[str, int], ...] | None = None
    """All dimensions or those listed. With None, sizes turn dynamic as they are seen to change."""
    providers: tuple[str, ...] = ("generated",)
    tf32: bool = False
    deterministic: bool = False
    config: str | None = None
    dialect: str = "einsmith"
    index: int = 0
    """The device of `target` that serves arguments on the host."""


def check_options(
    tensors: Collection[str],
    *,
    target: str | None,
    dynamic: object,
    providers: str | Iterable[str] | None,
    precision: object,
    deterministic: object,
    config: object,
    dialect: str = "einsmith",
) -> Options:
    """`tensors` are the names of the program's inputs."""
    if target is not None:
        from einsmith.backends.registry import split_target

        split_target(target)
    tf32 = allows_tf32(precision)
    if not isinstance(deterministic, int | np.bool_):
        raise ProgramError(f"deterministic must be True or False, not {deterministic!r}")
    if config is not None and not isinstance(config, str):
        raise ProgramError(f"config must be text, as in report.config, not {type(config).__name__}")
    if config is not None:
        from einsmith.providers.selection import read_config

        read_config(config)
    return Options(
        target=target,
        dynamic=_dynamic(dynamic, tensors),
        providers=_providers(providers),
        tf32=tf32,
        deterministic=bool(deterministic),
        config=config,
        dialect=dialect,
    )


def allows_tf32(precision: object) -> bool:
    if precision is not None and not (isinstance(precision, str) and precision == "tf32"):
        raise ProgramError(f"precision must be None or 'tf32', not {precision!r}")
    return precision is not None


def names_in(value: str | Iterable[str] | None, option: str) -> tuple[str, ...] | None:
    """An option that takes one name or several."""
    if value is None or isinstance(value, str):
        return None if value is None else (value,)
    names = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise ProgramError(f"{option} must be a list of names, not {value!r}")
    return names


def suggestion(name: object, choices: Collection[str]) -> str:
    close = likely(str(name), choices)
    if close is None and len(choices) > _MOST_LISTED:
        return "no name is like it"
    return f"did you mean {close!r}?" if close else f"choose from {', '.join(choices)}"


def _providers(providers: str | Iterable[str] | None) -> tuple[str, ...]:
    names = names_in(providers, "providers")
    if names is None:
        return Options.providers
    for name in names:
        if name not in PROVIDERS:
            raise ProgramError(f"there is no provider {name!r}; {suggestion(name, PROVIDERS)}")
    if not names:
        raise ProgramError(f"providers is empty; choose from {', '.join(PROVIDERS)}")
    return tuple(dict.fromkeys(names))


def _dynamic(
    dynamic: object, tensors: Collection[str]
) -> bool | tuple[tuple[str, int], ...] | None:
    if dynamic is None or dynamic is True:
        return dynamic
    if dynamic is False:
        return ()
    form = "dynamic must be True, False, or inputs with their dimensions, as in {'a': [0]}"
    if not isinstance(dynamic, Mapping):
        raise ProgramError(f"{form}, not {dynamic!r}")
    chosen = []
    for name, dims in dynamic.items():
        if name not in tensors:
            raise ProgramError(
                f"dynamic names {name!r}, which is not an input tensor; {suggestion(name, tensors)}"
            )
        for dim in dims if isinstance(dims, Iterable) else [dims]:
            if isinstance(dim, bool) or not isinstance(dim, Integral):
                raise ProgramError(f"{form}, not {dynamic!r}")
            chosen.append((name, int(dim)))
    return tuple(chosen)
