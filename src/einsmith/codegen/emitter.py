"""Emitters: code generators, each with its schedule space."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from einsmith.codegen.source import Source
from einsmith.codegen.space import Space
from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.lower.schedule import Schedule
from einsmith.lower.tile import Kernel
from einsmith.plan.bundles import Bundle
from einsmith.plan.group import Group

GENERATED = "generated"
"""The provider that stands for every emitter."""


@dataclass(frozen=True)
class Emitter:
    """A code generator, with its schedule space."""

    name: str
    """What `Schedule.emitter` holds for its kernels."""
    provider: str
    language: str
    schedule_type: type[Schedule]
    """Its fields, beyond those of `Schedule`, are the emitter's options."""
    space_for: Callable[[Group, Device], Space[Any] | None]
    emit: Callable[[Kernel, Device], Source]
    accepts: Callable[[Group, Schedule, Device], bool] | None = None
    """A specialist's test of whether it can emit a schedule. A general emitter has none."""
    is_rival: bool = False
    """Whether its products are ranked with the leading emitter's, where no matrix unit serves."""
    takes_batch: Callable[[Kernel], bool] | None = None
    """Whether it can print this kernel with a `copy` axis."""
    bundle_space_for: Callable[[Bundle, Device], Space[Any] | None] | None = None
    avoids_batches: bool = False
    """Whether it gains less than a batch loses by taking a launch for each copy."""

    @property
    def is_general(self) -> bool:
        return self.accepts is None

    def answers_to(self, provider: str) -> bool:
        return provider in (GENERATED, self.provider, self.name)


def emitter_named(name: str, emitters: dict[str, Emitter]) -> Emitter:
    if name not in emitters:
        raise ProgramError(
            f"the config needs the {name or 'default'} emitter,"
            " which this target, its installed toolchains or `providers` rule out"
        )
    return emitters[name]
