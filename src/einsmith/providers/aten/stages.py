"""A program as library calls, with generated stages before, between and after them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, product
from typing import ClassVar, TypeAlias

from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.ir.expr import Combine, Param, Tensor
from einsmith.ir.program import Program, Statement
from einsmith.ir.recurrences import has_recurrence
from einsmith.ir.walk import find
from einsmith.providers.aten.attention import as_attention
from einsmith.providers.aten.convolutions import as_convolution
from einsmith.providers.aten.epilogues import Epilogue
from einsmith.providers.aten.products import as_product
from einsmith.providers.aten.terms import Step, Unfit, is_plain
from einsmith.runtime.vendor import VendorCall

_Vet: TypeAlias = Callable[[VendorCall], None]
"""Raises `Unfit` for a call that another library than PyTorch's cannot make."""


@dataclass(frozen=True)
class AtenConfig:
    """Which of the library's larger operators are used where they fit. Products always are."""

    VERSION: ClassVar[int] = 1
    provider: ClassVar[str] = "aten"

    attention: bool = True
    convolution: bool = True
    endings: bool = True
    """Whether the library applies a product's scales and bias."""

    def to_text(self) -> str:
        return json.dumps({"version": self.VERSION, "provider": self.provider, **vars(self)})

    @staticmethod
    def every() -> list[AtenConfig]:
        return [AtenConfig(*choices) for choices in product((True, False), repeat=3)]

    @staticmethod
    def from_fields(fields: object) -> AtenConfig:
        for config in AtenConfig.every():
            if fields == json.loads(config.to_text()):
                return config
        raise ProgramError(f"an aten config has the form {AtenConfig().to_text()}")


def stages(
    program: Program, device: Device, config: AtenConfig, vet: _Vet = lambda _: None
) -> list[Program | VendorCall]:
    """Raises `Unfit` where the library can take none of the statements."""
    steps = _steps(program, device, config, vet)
    found: list[Program | VendorCall] = []
    done = 0
    for _, group in groupby(steps, lambda step: isinstance(step, Statement)):
        run = list(group)
        done += len(run)
        found += [step for step in run if isinstance(step, VendorCall)]
        if statements := tuple(step for step in run if isinstance(step, Statement)):
            found.append(_stage(program, statements, steps[done:]))
    return found


def _steps(program: Program, device: Device, config: AtenConfig, vet: _Vet) -> list[Step]:
    """From the last statement back, so that what a call makes needless is dropped."""
    if any(statement.fault for statement in program.statements):
        raise Unfit("the program checks its values at run time")
    if has_recurrence(program.statements):
        raise Unfit("the program has a recurrence")
    needed = set(program.outputs)
    steps: list[Step] = []
    reasons = []
    attempts = _Attempts(program, device, config)
    for statement in reversed(program.statements):
        if statement.tensor not in needed and not statement.is_scatter:
            continue
        own: list[Step] = [statement]
        reason = None
        for attempt in attempts.on(statement):
            try:
                made = attempt()
                for call in (step for step in made if isinstance(step, VendorCall)):
                    vet(call)
                own = made
                break
            except Unfit as unfit:
                reason = f"{statement.tensor.name}: {unfit}"
        reasons += [reason] if statement.combine is Combine.SUM and reason else []
        steps = own + steps
        needed |= {tensor for step in own for tensor in _reads(step)} | {statement.tensor}
    if not any(isinstance(step, VendorCall) for step in steps):
        detail = f" ({'; '.join(reasons[::-1][:3])})" if reasons else ""
        raise Unfit(f"the program has no product or convolution that the library takes{detail}")
    return steps


class _Attempts:
    def __init__(self, program: Program, device: Device, config: AtenConfig) -> None:
        self._tf32, self._device, self._config = program.tf32, device, config
        # A scatter changes a tensor midway, so no statement may then be moved past another.
        is_pure = not any(statement.is_scatter for statement in program.statements)
        self._defined = {each.tensor.name: each for each in program.statements if is_pure}
        self._uses = Counter(t for each in program.statements for t in set(_reads(each)))
        self._uses.update(program.outputs)

    def on(self, statement: Statement) -> Iterator[Callable[[], list[Step]]]:
        """The largest operator first."""
        if self._config.attention:
            yield partial(as_attention, statement, self._defined, self._tf32)
        for tensor in _reads(statement) if self._config.endings else ():
            source = self._defined.get(tensor.name)
            is_private = source and is_plain(source, Combine.SUM) and self._uses[tensor] == 1
            if source and is_private and (epilogue := Epilogue.of(statement, source)):
                yield from self._contraction(source, epilogue)
        if is_plain(statement, Combine.SUM):
            yield from self._contraction(statement, None)

    def _contraction(
        self, statement: Statement, epilogue: Epilogue | None
    ) -> Iterator[Callable[[], list[Step]]]:
        if self._config.convolution and _is_convolution(statement):
            yield partial(as_convolution, statement, epilogue, self._tf32)
        else:
            yield partial(as_product, statement, epilogue, self._device, self._tf32)


def _is_convolution(statement: Statement) -> bool:
    """A product of matrices is one too, with single taps, but is better left a product."""
    try:
        as_convolution(statement, None, tf32=False)
    except Unfit:
        return False
    return any(len(index.free) > 1 for read in statement.reads for index in read.indices)


def _reads(step: Step) -> list[Tensor]:
    if isinstance(step, VendorCall):
        return [view.tensor for role, view in step.views.items() if role != "out"]
    return [read.tensor for read in step.reads] + [step.tensor] * step.is_scatter


def _stage(program: Program, statements: tuple[Statement, ...], later: list[Step]) -> Program:
    defined = {each.tensor for each in statements if not each.is_scatter}
    wanted = {*program.outputs, *(tensor for step in later for tensor in _reads(step))}
    inputs = dict.fromkeys(t for each in statements for t in _reads(each) if t not in defined)
    outputs = dict.fromkeys(each.tensor for each in statements if each.tensor in wanted)
    params = find(Param, *(part for each in statements for part in each.expressions))
    return replace(
        program, inputs=(*inputs,), params=(*params,), statements=statements, outputs=(*outputs,)
    )
