"""From graphs to kernels. The order of stages: partitions, layouts, subgraphs, builds, launches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from einsmith import settings
from einsmith.compiler.dumps import dump
from einsmith.errors import ProgramError
from einsmith.graph.batches import in_launches
from einsmith.graph.clusters import Partition
from einsmith.graph.fusion import FusionQuery
from einsmith.graph.graph import Graph
from einsmith.graph.kernels import GraphKernel
from einsmith.graph.launches import Use, plan_launches, tensor_of
from einsmith.graph.layouts import choose_layouts
from einsmith.graph.padding import copy_shared_operands
from einsmith.graph.partitions import cut_partitions
from einsmith.graph.precision import may_use_tf32
from einsmith.graph.printer import print_graph
from einsmith.graph.sizes import Values
from einsmith.graph.subgraphs import Layouts, Placed
from einsmith.graph.values import Operation
from einsmith.kernel_cache.batch import build_kernels
from einsmith.kernel_cache.context import BuildContext
from einsmith.ops.array import Declined
from einsmith.runtime.launch_plan import LaunchPlan


class GraphCompiler:
    """Gives each partition a kernel, which is not yet built. Equal ones share it across graphs."""

    def __init__(
        self, context: BuildContext, hints: Values, tf32_convolutions: bool | None = None
    ) -> None:
        """By default convolutions have the context's precision, as other products do."""
        self._context, self._hints = context, hints
        self._contexts = {tf32: replace(context, tf32=tf32) for tf32 in (False, True)}
        convolutions = context.tf32 if tf32_convolutions is None else tf32_convolutions
        self._uses_tf32 = partial(may_use_tf32, products=context.tf32, convolutions=convolutions)
        self._query = FusionQuery(context, hints, self._uses_tf32)
        self._by_key: dict[tuple[str, int], GraphKernel] = {}
        self._copies: dict[Operation, Operation] = {}
        self.kernels: dict[GraphKernel, list[Operation]] = {}
        """With the operations of all of each one's uses."""
        self.declined: dict[Operation, str] = {}
        """Operations that could be lowered alone but not where they stand, with the reason."""

    def add(self, graph: Graph) -> list[Use]:
        is_gpu = self._context.device.is_gpu
        self._copies = copy_shared_operands(graph) if is_gpu else {}
        batches = cut_partitions(graph, self._query, self._hints)
        partitions = [partition for batch in batches for partition in batch]
        layouts, uses = choose_layouts(graph, partitions, is_gpu), list[Use]()
        if settings.debug_dir():
            dump("partitions", {"0_partitions.txt": print_graph(graph, partitions)})
        for batch in batches:
            try:
                uses += self._uses(batch, graph, layouts)
            except Declined as declined:
                self.declined.update(dict.fromkeys(self._operations(batch), str(declined)))
        return uses

    def require_all(self) -> None:
        """For a plan with no framework behind it, which could run an operation or give a seed."""
        declined = (f"{op.op.name} cannot be compiled: {why}" for op, why in self.declined.items())
        drawing = (kernel.title for kernel in self.kernels if kernel.lowered.is_random)
        seedless = (f"{t} draws random numbers, which a plan has no seed for" for t in drawing)
        if problems := dict.fromkeys([*declined, *seedless]):
            raise ProgramError("; ".join(problems))

    def build(self) -> None:
        self.require_all()
        for error in build_kernels([*self.kernels]).values():
            raise error

    def _operations(self, partitions: Iterable[Partition]) -> list[Operation]:
        """Those that the front end knows: a reader answers for the copy of its operand."""
        return [self._copies.get(op, op) for each in partitions for op in each.operations]

    def _uses(self, batch: list[Partition], graph: Graph, layouts: Layouts) -> Iterator[Use]:
        """Members whose layouts have come to differ get launches of their own."""
        alike: dict[str, list[tuple[Partition, Placed]]] = {}
        for each in batch:
            placed = Placed(each.operations, each.outputs, layouts, self._hints, graph.context)
            alike.setdefault(placed.subgraph.key, []).append((each, placed))
        for members in alike.values():
            partition, first = members[0]
            alone = self._kernel(first, partition, 1)
            alone.lowered.require_of(first.passed, self._hints)
            # A CPU's launches cost too little to share, and each draw needs a seed of its own.
            shares = self._context.device.is_gpu and not alone.lowered.is_random
            tensors = len({*alone.program.inputs, *alone.program.outputs})
            for own in in_launches(members, tensors) if shares else ([m] for m in members):
                kernel = self._kernel(first, partition, len(own))
                operations = self._operations(member for member, _ in own)
                self.kernels.setdefault(kernel, []).extend(operations)
                kernel.uses += 1
                yield Use(own[0][1], kernel, tuple(placed for _, placed in own[1:]))

    def _kernel(self, placed: Placed, partition: Partition, copies: int) -> GraphKernel:
        subgraph = placed.subgraph
        if (key := (subgraph.key, copies)) not in self._by_key:
            context = self._contexts[self._uses_tf32(partition.operations)]
            self._by_key[key] = GraphKernel(subgraph, context, partition.has_product, copies)
        return self._by_key[key]


def compile_graph(graph: Graph, context: BuildContext) -> LaunchPlan:
    """For a graph of fixed sizes. The plan takes its inputs, and gives its outputs, in order."""
    compiler = GraphCompiler(context, {})
    uses = compiler.add(graph)
    compiler.build()
    inputs, outputs = (
        {
            b: tensor_of(f"{prefix}{at}", graph.returned.get(b, b), int)
            for at, b in enumerate(buffers)
        }
        for prefix, buffers in (("x", graph.inputs), ("y", graph.outputs))
    )
    return plan_launches(inputs, outputs, uses, int, graph.constants)[0]
