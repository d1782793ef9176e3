"""A graph compiled for the sizes that it was first called with, and for those like them."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import GraphModule, Node

from einsmith import settings
from einsmith.compiler.dumps import dump
from einsmith.errors import Error
from einsmith.kernel_cache.batch import build_kernels
from einsmith.kernel_cache.context import BuildContext
from einsmith.ops.array import Declined
from einsmith.runtime.error_flags import ErrorFlags
from einsmith.torch.compile.kernels import GraphKernel
from einsmith.torch.compile.launches import Binder, Use
from einsmith.torch.compile.layouts import choose_layouts
from einsmith.torch.compile.options import CompileOptions
from einsmith.torch.compile.partitions import cut_partitions
from einsmith.torch.compile.regions import Cut, Region
from einsmith.torch.compile.report import Report
from einsmith.torch.compile.runner import Runner
from einsmith.torch.compile.sizes import Values
from einsmith.torch.compile.subgraphs import Placed
from einsmith.torch.compile.tuning import tune_all

_log = logging.getLogger("einsmith.compile")


class FallbackWarning(UserWarning):
    """A part of a graph could not be built, and runs in ATen."""


class GraphSpecialization:
    """The order of stages: regions, partitions, layouts, subgraphs, builds, tuning."""

    def __init__(
        self,
        module: GraphModule,
        hints: Values,
        alignments: Mapping[Node, int],
        context: BuildContext,
        options: CompileOptions,
    ) -> None:
        if settings.debug_dir():
            dump("graph", {"0_graph.py": module.print_readable(False, include_stride=True)})
        self._hints, self._context, self._options = hints, context, options
        self._error_flags = ErrorFlags()
        self._refused: dict[Node, str] = {}
        while True:  # whatever is refused changes the regions, so the graph is cut again
            count = len(self._refused)
            self._nodes: dict[GraphKernel, list[Node]] = {}
            self._kernels: dict[str, GraphKernel] = {}
            cut = Cut(module.graph, hints, alignments, self._refused)
            self._regions = [(region, self._uses(region)) for region in cut.regions]
            kernels = list(self._kernels.values())
            self._refuse(build_kernels(kernels))
            if options.tune and len(self._refused) == count:
                tune_all(kernels, options.tune, options.retune, options.progress)
                self._refuse(build_kernels(kernels))
            if len(self._refused) == count:
                break
        self.forward: Callable[..., Any] = GraphModule(module, cut.graph).forward
        self._describe(cut, options.report)
        if _log.isEnabledFor(logging.INFO):
            _log.info("%s", self._describe(cut, Report()))

    def bind(self, values: Values) -> list[Runner] | None:
        """What `forward` takes first, or None where these sizes need another specialization."""
        binder = Binder(values)
        uses = [use for _, own in self._regions for use in own]
        if not all(u.kernel.holds_at(binder.symbols(u.placed)) for u in uses):
            return None
        try:
            for use in uses:
                use.kernel.lowered.require_of(use.placed.passed, values)
        except Declined:
            return None
        context, replays = self._context, self._options.cuda_graphs
        return [
            Runner(*region, binder, context.driver, self._error_flags, replays)
            for region in self._regions
        ]

    def _uses(self, region: Region) -> list[Use]:
        partitions = cut_partitions(region, self._hints)
        layouts, uses = choose_layouts(region, partitions), []
        for partition in partitions:
            nodes = [region.operations[operation] for operation in partition.operations]
            try:
                placed = Placed(partition.operations, partition.outputs, layouts, self._hints)
                kernel = self._kernels.get(placed.subgraph.key)
                kernel = kernel or GraphKernel(
                    placed.subgraph, self._context, bool(partition.products)
                )
                kernel.lowered.require_of(placed.passed, self._hints)
            except Declined as declined:
                self._refused.update(dict.fromkeys(nodes, str(declined)))
                continue
            self._kernels[placed.subgraph.key] = kernel
            self._nodes.setdefault(kernel, []).extend(nodes)
            kernel.uses += 1
            uses.append(Use(placed, kernel))
        return uses

    def _refuse(self, failures: Mapping[GraphKernel, Exception]) -> None:
        """A kernel that we fail to build is left to ATen. If none builds, a tool is missing."""
        for kernel, error in failures.items():
            if isinstance(error, Error) and len(failures) == len(self._kernels):
                raise error
            cause = f"{type(error).__name__}: {error}"
            message = f"{kernel.title} could not be built, and runs in ATen. {cause}"
            warnings.warn(message, FallbackWarning, stacklevel=1)
            self._refused.update(dict.fromkeys(self._nodes[kernel], "its kernel failed to build"))

    def _describe(self, cut: Cut, report: Report) -> Report:
        report.graphs += 1
        report.served.update(_name(n) for region in cut.regions for n in region.operations.values())
        report.fallbacks.update(_name(node) for node, _ in cut.fallbacks)
        report.reasons.update((_name(node), reason) for node, reason in cut.fallbacks)
        report.kernels += [kernel.summary() for kernel in self._kernels.values()]
        return report


def _name(node: Node) -> str:
    """As `add`, or with its library's name for an operator that is not ATen's."""
    return str(getattr(node.target, "overloadpacket", node.target)).removeprefix("aten.")
