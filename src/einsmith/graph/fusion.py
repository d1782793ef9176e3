"""Asks the planner how a run of operations fuses."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from einsmith.errors import Error, FallbackWarning
from einsmith.graph.graph import LoweringContext
from einsmith.graph.sizes import Values
from einsmith.graph.subgraphs import CanonicalSubgraph, Placed
from einsmith.graph.values import Buffer, Operation
from einsmith.kernel_cache.context import BuildContext
from einsmith.ops.array import Declined
from einsmith.plan.planner import plan
from einsmith.plan.prepare import original_name
from einsmith.runtime.codec import key_of
from einsmith.store.store import default_store

_Writes = Sequence[Sequence[tuple[int, int | None]]]
"""For each kernel, what it writes: a step and its result, or None for a tensor inside the step."""


@dataclass(frozen=True)
class Fusion:
    stored: set[Buffer]
    kernels: list[list[Operation]]
    """For each kernel, the operations that it writes a tensor of."""


class FusionQuery:
    """Equal runs, as in equal layers, are planned once, and the store keeps the answer."""

    def __init__(self, context: BuildContext, hints: Values) -> None:
        self._context, self._hints = context, hints
        self._known: dict[str, _Writes] = {}

    def ask(
        self, operations: Sequence[Operation], outputs: Sequence[Buffer], context: LoweringContext
    ) -> Fusion:
        subgraph = Placed(operations, outputs, {}, self._hints, context).subgraph
        if subgraph.key not in self._known:
            self._known[subgraph.key] = self._stored_or_planned(subgraph)
        kernels = self._known[subgraph.key]
        results = (
            operations[step].results[at] for k in kernels for step, at in k if at is not None
        )
        return Fusion(
            {*outputs, *filter(None, results)},
            [[operations[step] for step, _ in kernel] for kernel in kernels],
        )

    def _stored_or_planned(self, subgraph: CanonicalSubgraph) -> _Writes:
        store, context = default_store(), self._context
        key = key_of(subgraph.key, repr(context.device), context.stamp)
        if (writes := store.fusion(key)) is not None:
            return cast(_Writes, writes)
        try:
            lowered = subgraph.lower()
            groups = plan(lowered.program, context.device).groups
        except Exception as error:  # apart, each operation builds or says why it cannot
            if not isinstance(error, Error | Declined):
                message = f"{subgraph.title} could not be fused: {error!r}"
                warnings.warn(message, FallbackWarning, stacklevel=1)
            steps = enumerate(subgraph.steps)
            return [[(at, result) for result in step.results] for at, step in steps]
        names = ([original_name(w.tensor.name) for w in group.writes] for group in groups)
        writes = [[lowered.owners[name] for name in own if name in lowered.owners] for own in names]
        store.put_fusion(key, writes)
        return writes
