"""The providers that an op allows: which of them can serve a program, and their kernels."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from itertools import islice
from textwrap import indent
from typing import TypeAlias

from einsmith.codegen.source import Source, SourceModule
from einsmith.compiler.config import Config
from einsmith.compiler.pipeline import Compiler
from einsmith.devices.device import Device
from einsmith.errors import ProgramError, TargetError
from einsmith.ir.expr import Tensor
from einsmith.ir.program import Program
from einsmith.ir.walk import hint
from einsmith.providers.aten.stages import AtenConfig, stages
from einsmith.providers.aten.terms import Unfit
from einsmith.providers.ck.calls import CkCall, CkConfig, CkProvider
from einsmith.runtime.vendor import VendorCall

AnyConfig: TypeAlias = Config | AtenConfig | CkConfig

ATEN, CK = "aten", "ck"
VENDORS = (ATEN, CK)
"""The providers whose kernels are not ours."""
_MOST_RIVALS = 8


def read_config(text: str) -> AnyConfig:
    with suppress(ValueError, RecursionError):
        fields = json.loads(text)
        if isinstance(fields, dict) and fields.get("provider") in VENDORS:
            kind = AtenConfig if fields["provider"] == ATEN else CkConfig
            if (version := fields.get("version", kind.VERSION)) != kind.VERSION:
                raise ProgramError(
                    f"the config has version {version!r}; this Einsmith reads {kind.VERSION}"
                )
            return kind.from_fields(fields)
    return Config.from_text(text)


def _vendor(config: AtenConfig | CkConfig) -> str:
    return ATEN if isinstance(config, AtenConfig) else CK


class Providers:
    def __init__(self, compiler: Compiler, allowed: Sequence[str]) -> None:
        self.compiler = compiler
        self.allowed = tuple(allowed)
        self._program: Program = compiler.program
        self._device: Device = compiler.device

    @property
    def own(self) -> str | None:
        """The name under which our emitters are allowed here, if they are."""
        return next((n for n in self.allowed if n not in VENDORS and not self.refusal(n)), None)

    def refusal(self, name: str) -> str | None:
        """Why a provider steps aside."""
        if name == ATEN:
            return self._aten if isinstance(self._aten, str) else None
        if name == CK:
            return self._ck if isinstance(self._ck, str) else None
        if not any(emitter.answers_to(name) for emitter in self.compiler.emitters.values()):
            return f"it makes no kernels for the target {self._device.target}"
        return None

    def require_one(self) -> None:
        if self.own is None and all(refusals := [self.refusal(name) for name in self.allowed]):
            reasons = "".join(
                f"\n  {n}: {why}" for n, why in zip(self.allowed, refusals, strict=True)
            )
            raise TargetError(
                f"no provider can run this program:{reasons}\n"
                "Add 'generated' to providers, or leave that option out."
            )

    @property
    def aten_configs(self) -> list[AtenConfig]:
        """The library's ways to run the program, the likeliest first."""
        return self._aten if ATEN in self.allowed and not isinstance(self._aten, str) else []

    @property
    def vendor_configs(self) -> list[Sequence[AnyConfig]]:
        """Those of each vendor's library that is allowed and can serve."""
        ck = self._ck.configs() if CK in self.allowed and not isinstance(self._ck, str) else []
        return [configs for configs in (self.aten_configs, ck) if configs]

    def default(self) -> AnyConfig:
        """Untuned, our own kernels run where they are allowed: the library must win its place."""
        self.require_one()
        return self.compiler.default() if self.own else self.vendor_configs[0][0]

    def defaults(self) -> Iterator[tuple[AnyConfig, SourceModule]]:
        """The default; then, in case a build fails, its nearest rivals and another emitter's."""
        default, compiler = self.default(), self.compiler
        yield default, self.generate(default)
        if isinstance(default, Config):
            near = (compiler.apply(default, move) for move in compiler.ranked(default))
            for rival in (*islice(near, _MOST_RIVALS), compiler.last_resort()):
                with suppress(ProgramError):
                    if rival:
                        yield rival, compiler.generate(rival)

    def provider_of(self, config: AnyConfig) -> str:
        name = self._own_provider(config) if isinstance(config, Config) else _vendor(config)
        if name is None or name not in self.allowed:
            self.require_one()
            raise ProgramError(
                f"the config is for the provider {name or 'generated'!r},"
                f" and providers allows only {', '.join(self.allowed)}"
            )
        return name

    def _own_provider(self, config: Config) -> str | None:
        """The first allowed name that covers all of the config's kernels."""
        emitters = [self.compiler.emitter(schedule) for schedule in config.schedules]
        covering = (name for name in self.allowed if all(f.answers_to(name) for f in emitters))
        return self.own and next((name for name in covering if not self.refusal(name)), self.own)

    def generate(self, config: AnyConfig) -> SourceModule:
        self.provider_of(config)
        if isinstance(config, Config):
            return self.compiler.generate(config)
        launches: list[Source] = []
        for stage in self._stages(config):
            if not isinstance(stage, Program):
                launches.append(stage.source())
            else:
                compiler = Compiler(stage, self._device, self.allowed)
                launches += compiler.generate(compiler.default()).launches
        tensors = {
            each for source in launches for each in source.arguments if isinstance(each, Tensor)
        }
        distinct = {(tensor.name, tensor.shape, tensor.dtype) for tensor in tensors}
        if len({tensor.name for tensor in tensors}) < len(distinct):
            raise ProgramError("two stages around the library's calls name their scratch alike")
        return SourceModule(self._program, tuple(launches))

    def explain(self, config: AnyConfig) -> str:
        lines = [f"provider: {self.provider_of(config)}"]
        if isinstance(config, Config):
            return "\n".join([*lines, self.compiler.explain(config)])
        for stage in self._stages(config):
            if isinstance(stage, VendorCall):
                views = (
                    f"{role}={view.tensor.name}{[*map(hint, view.shape)]}"
                    for role, view in stage.views.items()
                )
                lines.append(f"vendor library: aten.{stage.operator}({', '.join(views)})")
            elif isinstance(stage, CkCall):
                lines.append(f"vendor library: {stage}")
            else:
                compiler = Compiler(stage, self._device, self.allowed)
                names = ", ".join(tensor.name for tensor in stage.outputs)
                lines += [
                    f"generated for {names}:",
                    indent(compiler.explain(compiler.default()), "  "),
                ]
        return "\n".join(lines)

    def _stages(self, config: AtenConfig | CkConfig) -> Sequence[Program | VendorCall | CkCall]:
        if reason := self.refusal(name := _vendor(config)):
            raise ProgramError(f"the config is for the provider {name!r}, but {reason}")
        try:
            if isinstance(config, CkConfig):
                assert isinstance(self._ck, CkProvider)
                return self._ck.stages(config)
            return stages(self._program, self._device, config)
        except Unfit as unfit:
            raise ProgramError(f"the config does not fit this program: {unfit}") from None

    @cached_property
    def _ck(self) -> CkProvider | str:
        try:
            return CkProvider(self._program, self._device)
        except TargetError as error:
            return str(error)

    @cached_property
    def _aten(self) -> list[AtenConfig] | str:
        if find_spec("torch") is None:
            return "it needs PyTorch: pip install torch"
        if self._device.target not in ("cpu", "cuda", "rocm"):
            return f"PyTorch cannot reach the memory of {self._device.target}"
        found: list[tuple[AtenConfig, object]] = []
        reasons = []
        for config in AtenConfig.every():
            try:
                plan = stages(self._program, self._device, config)
            except Unfit as unfit:
                reasons.append(str(unfit))
            else:
                if all(plan != other for _, other in found):
                    found.append((config, plan))
        return [config for config, _ in found] or reasons[0]
