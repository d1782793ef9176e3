"""From graphs to kernels. The order of stages: partitions, layouts, subgraphs, builds, launches."""

from __future__ import annotations

from einsmith import settings
from einsmith.compiler.dumps import dump
from einsmith.errors import ProgramError
from einsmith.graph.fusion import FusionQuery
from einsmith.graph.graph import Graph
from einsmith.graph.kernels import GraphKernel
from einsmith.graph.launches import Binder, Use, plan_launches
from einsmith.graph.layouts import choose_layouts
from einsmith.graph.partitions import cut_partitions
from einsmith.graph.printer import print_graph
from einsmith.graph.sizes import Values
from einsmith.graph.subgraphs import Placed
from einsmith.graph.values import Operation
from einsmith.kernel_cache.batch import build_kernels
from einsmith.kernel_cache.context import BuildContext
from einsmith.ops.array import Declined
from einsmith.runtime.launch_plan import LaunchPlan


class GraphCompiler:
    """Gives each partition a kernel, which is not yet built. Equal ones share it across graphs."""

    def __init__(self, context: BuildContext, hints: Values) -> None:
        self._context, self._hints = context, hints
        self._query = FusionQuery(context, hints)
        self._by_key: dict[str, GraphKernel] = {}
        self.kernels: dict[GraphKernel, list[Operation]] = {}
        """With the operations of all of each one's uses."""
        self.declined: dict[Operation, str] = {}
        """Operations that could be lowered alone but not where they stand, with the reason."""

    def add(self, graph: Graph) -> list[Use]:
        partitions = cut_partitions(graph, self._query)
        layouts, uses = choose_layouts(graph, partitions), []
        if settings.debug_dir():
            dump("partitions", {"0_partitions.txt": print_graph(graph, partitions)})
        for partition in partitions:
            operations = partition.operations
            try:
                placed = Placed(operations, partition.outputs, layouts, self._hints, graph.context)
                kernel = self._by_key.get(placed.subgraph.key)
                kernel = kernel or GraphKernel(
                    placed.subgraph, self._context, partition.has_product
                )
                kernel.lowered.require_of(placed.passed, self._hints)
            except Declined as declined:
                self.declined.update(dict.fromkeys(operations, str(declined)))
                continue
            self._by_key[placed.subgraph.key] = kernel
            self.kernels.setdefault(kernel, []).extend(operations)
            kernel.uses += 1
            uses.append(Use(placed, kernel))
        return uses


def compile_graph(graph: Graph, context: BuildContext) -> LaunchPlan:
    """For a graph of fixed sizes. The plan takes its inputs, and gives its outputs, in order."""
    compiler = GraphCompiler(context, {})
    uses = compiler.add(graph)
    for operation, reason in compiler.declined.items():
        raise ProgramError(f"{operation.op.name} cannot be compiled: {reason}")
    for kernel in compiler.kernels:
        if any(map(callable, kernel.lowered.sources.values())):
            raise ProgramError(f"{kernel.title} draws random numbers, which a plan has no seed for")
    for error in build_kernels([*compiler.kernels]).values():
        raise error
    binder = Binder({})
    inputs, outputs = (
        {b: binder.tensor(f"{prefix}{at}", b) for at, b in enumerate(buffers)}
        for prefix, buffers in (("x", graph.inputs), ("y", graph.outputs))
    )
    return plan_launches(inputs, outputs, uses, binder, graph.constants)[0]
