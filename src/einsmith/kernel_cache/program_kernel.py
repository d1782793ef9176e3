"""The kernel of a program that a front end has made, as opposed to an op's text."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from einsmith.ir.constants import ConstantTensor
from einsmith.ir.expr import Expr
from einsmith.ir.program import Program
from einsmith.kernel_cache.context import BuildContext
from einsmith.kernel_cache.kernel import CachedKernel
from einsmith.kernel_cache.records import nearest_record, new_record, tune_and_save, usable_records
from einsmith.runtime.codec import key_of
from einsmith.runtime.signature import Signature
from einsmith.store.records import Record
from einsmith.store.store import default_store
from einsmith.tune.budget import Budget
from einsmith.tune.pool import WorkerPool
from einsmith.tune.report import TuningReport

_LATER_FIELDS = ("is_stored", "is_unique")
"""They count only where they are set, so that version 1's records keep their keys."""


class ProgramKernel(CachedKernel):
    """`outline` names its tuning records: programs that differ only in their hints share it."""

    origin = "graph"
    """Starts the text that its records show."""

    def __init__(self, context: BuildContext, program: Program, outline: str, title: str) -> None:
        super().__init__(context)
        self._program, self.outline, self.title = program, outline, title
        self.uses = 0
        """How often one run launches it, which decides its share of a tuning's time."""
        self.is_tuned = False
        """Whether `record` was tuned with all of the context's providers."""

    @property
    def program(self) -> Program:
        return self._program

    @cached_property
    def identity(self) -> str:
        return program_key(self.program)

    @property
    def signature(self) -> Signature:
        return Signature(self.program.inputs)

    def use_record(self, record: Record | None) -> None:
        super().use_record(record)
        self.is_tuned = record is not None and record.options == self.context.recorded

    def find_record(self, *contexts: BuildContext) -> None:
        """Takes the nearest under its own options, or else under those of `contexts`."""
        call, signature = self.signature.at_hints(), self.signature
        found = (
            nearest_record(usable_records(context, self.outline, signature), call)
            for context in (self.context, *contexts)
        )
        self.use_record(next(filter(None, found), None))

    def tune(
        self, pool: WorkerPool, budget: Budget, progress: Callable[[float, str], None]
    ) -> TuningReport:
        """However it ends, the kernel then has the best record that the store holds for it."""
        offered: list[Record] = []

        def record_of(report: TuningReport, is_checked: bool) -> Record:
            text = f"# {self.origin}: {self.title}"
            facts = self.context, self.outline, text, self.signature
            offered.append(new_record(*facts, report, is_checked))
            return offered[-1]

        try:
            report, _ = tune_and_save(
                record_of,
                self.program,
                pool,
                budget,
                values={},
                start=[self.record.config] if self.record else [],
                providers=self.context.providers,
                progress=progress,
            )
        finally:
            if offered:
                self.use_record(default_store().record_like(offered[-1]) or offered[-1])
        return report


def program_key(program: Program) -> str:
    """A hash of the whole program, which spells each shared node once."""
    numbers: dict[Expr, int] = {}
    nodes: list[object] = []

    def spell(part: object) -> object:
        if isinstance(part, Expr):
            if part not in numbers:
                nodes.append([type(part).__name__, *map(spell, part.parts())])
                numbers[part] = len(nodes)
            return numbers[part]
        if isinstance(part, tuple):
            return [*map(spell, part)]
        fields = getattr(part, "__dataclass_fields__", ())
        fields = [name for name in fields if name not in _LATER_FIELDS or getattr(part, name)]
        marks = [type(part).__name__] * isinstance(part, ConstantTensor)
        return [*(spell(getattr(part, name)) for name in fields), *marks] if fields else repr(part)

    return key_of(spell(program), nodes)
