"""Launching an artifact some of whose kernels run once for each step of a recurrence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from einsmith.backends.driver import Binary, Driver, Launch, Linked
from einsmith.codegen.arguments import FAULT_BYTES, scalar_type
from einsmith.codegen.source import Source
from einsmith.ir.expr import Param
from einsmith.ir.program import Repeat
from einsmith.ir.walk import value_of


class RepeatedLaunches:
    """Each run of kernels is linked apart. A repeated one takes its step as a last scalar."""

    def __init__(
        self,
        kernels: Sequence[tuple[Source, Binary]],
        tensors: Sequence[str],
        params: Sequence[Param],
        driver: Driver,
    ) -> None:
        self._runs: list[tuple[Linked, Repeat | None, int]] = []
        first = 0
        for repeat, group in groupby(kernels, lambda kernel: kernel[0].repeat):
            run, own = list(group), list(params)
            if repeat:
                own.append(step := Param(repeat.step.name, scalar_type(repeat.step)))
                for at, (source, binary) in enumerate(run):
                    arguments = tuple(step if a is repeat.step else a for a in source.arguments)
                    run[at] = replace(source, arguments=arguments), binary
            self._runs.append((driver.link(run, tensors, own), repeat, FAULT_BYTES * first))
            first += len(run)

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        runs = [
            (linked.bind(sizes), repeat and range(value_of(repeat.count, sizes)), offset)
            for linked, repeat, offset in self._runs
        ]

        def launch(stream: int, faults: int, *values: Any) -> None:
            for start, steps, offset in runs:
                own = faults and faults + offset
                if steps is None:
                    start(stream, own, *values)
                for step in steps or ():
                    start(stream, own, *values, step)

        return launch
