"""A program as CK instances, with generated stages before, between and after them."""

from __future__ import annotations

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import ClassVar

from einsmith import settings
from einsmith.backends.registry import builder_for
from einsmith.codegen.source import HOSTED_LANGUAGE, Source
from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.ir.program import Program
from einsmith.providers.aten.stages import AtenConfig, stages
from einsmith.providers.aten.terms import Unfit
from einsmith.providers.ck.instances import Instance, fitting, shortlist
from einsmith.providers.ck.problems import CkProblem, problem_of
from einsmith.runtime.vendor import VendorCall

_PLAIN_CALLS = AtenConfig(attention=False, endings=False)


@dataclass(frozen=True)
class CkConfig:
    VERSION: ClassVar[int] = 1
    provider: ClassVar[str] = "ck"

    instances: tuple[str, ...]
    """A name for each product or convolution that CK takes."""

    def to_text(self) -> str:
        return json.dumps({"version": self.VERSION, "provider": "ck", "instances": self.instances})

    @staticmethod
    def from_fields(fields: dict[str, object]) -> CkConfig:
        names = fields.get("instances")
        config = CkConfig(tuple(map(str, names)) if isinstance(names, list) else ())
        if fields != json.loads(config.to_text()):
            raise ProgramError(f"a ck config has the form {CkConfig(('NAME',)).to_text()}")
        return config


@dataclass(frozen=True)
class CkCall:
    problem: CkProblem
    instance: Instance

    def __str__(self) -> str:
        return f"ck {self.instance.name} ({self.problem})"

    def source(self) -> Source:
        """Its text holds no size, so one binary serves every size that the instance fits."""
        problem, instance = self.problem, self.instance
        arguments = ", ".join(each.replace(" ", "\0") for each in instance.arguments)
        filled = textwrap.fill(arguments, 96, subsequent_indent="    ").replace("\0", " ")
        window = (f"{{{', '.join(map(str, numbers))}}}" for numbers in problem.window)
        text = Template(_template(instance.template)).substitute(
            name=instance.name,
            shared=_template("views"),
            names=_template("names"),
            arguments=filled,
            element=problem.dtype,
            window=", ".join(window),
            a_by_rows=str(problem.layouts[0] == "Row").lower(),
            b_by_rows=str(problem.layouts[1] == "Row").lower(),
            has_scratch=str(len(problem.views) > 3).lower(),
        )
        return Source(
            f"ck_{instance.name}", HOSTED_LANGUAGE, text, problem.views, problem.written, 1
        )


class CkProgram:
    """Raises a `TargetError` where CK cannot serve the program on this device."""

    def __init__(self, program: Program, device: Device) -> None:
        if device.target != "rocm" or "mfma" not in device.features:
            raise Unfit(f"its instances are for AMD Instinct GPUs, not for {device.name}")
        builder_for(HOSTED_LANGUAGE, device).toolchain(device)
        self._device = device
        self._fitting: dict[CkProblem, list[Instance]] = {}
        self._stages = [
            problem_of(stage) if isinstance(stage, VendorCall) else stage
            for stage in stages(program, device, _PLAIN_CALLS, self._vet)
        ]
        self._problems = [stage for stage in self._stages if isinstance(stage, CkProblem)]

    def _vet(self, call: VendorCall) -> None:
        problem = problem_of(call)
        if not self._fitting.setdefault(problem, fitting(problem, self._device)):
            raise Unfit(f"no instance fits a {problem}")

    def configs(self) -> list[CkConfig]:
        """The likeliest first. Together they hold at most the cap of instances for each call."""
        lists = [shortlist(self._fitting[each], settings.ck_instances()) for each in self._problems]
        return [
            CkConfig(tuple(each[min(place, len(each) - 1)].name for each in lists))
            for place in range(max(map(len, lists)))
        ]

    def stages(self, config: CkConfig) -> list[Program | CkCall]:
        if len(config.instances) != len(self._problems):
            raise Unfit(f"it names {len(config.instances)} instances, not {len(self._problems)}")
        names = iter(config.instances)
        return [self._call(s, next(names)) if isinstance(s, CkProblem) else s for s in self._stages]

    def _call(self, problem: CkProblem, name: str) -> CkCall:
        for instance in self._fitting[problem]:
            if instance.name == name:
                return CkCall(problem, instance)
        raise Unfit(f"no instance named {name!r} fits a {problem}")


def _template(stem: str) -> str:
    return (Path(__file__).with_name("templates") / f"{stem}.h").read_text(encoding="utf-8")
