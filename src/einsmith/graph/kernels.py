"""The kernel of each distinct subgraph."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

from einsmith.compiler.pipeline import Compiler
from einsmith.graph.report import KernelDetails, KernelSummary
from einsmith.graph.subgraphs import CanonicalSubgraph
from einsmith.ir.constants import ConstantTensor
from einsmith.ir.program import Program
from einsmith.ir.walk import value_of
from einsmith.kernel_cache.building import BuildJob
from einsmith.kernel_cache.context import BuildContext
from einsmith.kernel_cache.program_kernel import ProgramKernel, program_key
from einsmith.providers.selection import Providers, read_config, without_libraries
from einsmith.runtime.codec import key_of
from einsmith.runtime.layout import Sizes

_OUTGROWN = 32
"""A schedule for tiny sizes can be very slow on ones that are this many times as large."""


class GraphKernel(ProgramKernel):
    """Serves all the partitions that have one canonical subgraph, `copies` of them at a call."""

    origin = "torch.compile"

    def __init__(
        self, subgraph: CanonicalSubgraph, given: BuildContext, has_product: bool, copies: int = 1
    ) -> None:
        self.subgraph, self.copies = subgraph, copies
        self.lowered = subgraph.lower(tf32=given.tf32, deterministic=given.deterministic)
        program, allows_ours = self.lowered.program, bool(without_libraries(given.providers))
        tries_library = has_product and (allows_ours or _suits_a_library(program, given))
        context = given if tries_library else given.without_libraries
        title = subgraph.title + f", {copies} at once" * (copies > 1)
        super().__init__(context, program, subgraph.outline, title)
        # The best of our own kernels serves until the vendor library has had its turn.
        is_shared = allows_ours and context.providers != given.without_libraries.providers
        self.find_record(*[given.without_libraries] * is_shared)

    @cached_property
    def identity(self) -> str:
        return key_of(program_key(self.program), self.copies)

    @property
    def job(self) -> BuildJob:
        return replace(super().job, copies=self.copies)

    def holds_at(self, sizes: Sizes) -> bool:
        symbols = self.subgraph.symbols
        growth = math.prod((sizes[symbol.name] + 1) / (symbol.hint + 1) for symbol in symbols)
        fits = growth <= _OUTGROWN and all(0 <= sizes[s.name] <= s.limit for s in symbols)
        return fits and all(value_of(each, sizes) for each in self.program.assumptions)

    def summary(self) -> KernelSummary:
        """Of what is built, or else of what a build would try first."""
        if artifact := self.built:
            config, sources = artifact.config, [source for source, _ in artifact.kernels]
        else:
            chosen, module = self.plan
            config, sources = chosen.to_text(), [*module.launches]
        # A model packs its weights once, before any call.
        sources = [s for s in sources if not any(isinstance(t, ConstantTensor) for t in s.written)]
        return KernelSummary(
            self.title,
            self.uses,
            len(sources),
            read_config(config).provider,
            config,
            self.record.seconds * self.copies if self.record else None,
            KernelDetails(self.job),
        )


def _suits_a_library(program: Program, context: BuildContext) -> bool:
    return any(Providers(Compiler(program, context.device), context.providers).serving())
