"""Where to cut, once a reduction or a pool must be stored: at which statement of its epilogue.

m = mean(x);  r = rsqrt(m + e);  y = pool(x * r)   ->   store r, which is small, and not x * r
"""

from __future__ import annotations

from collections.abc import Iterator

from einsmith.devices.device import Device
from einsmith.ir.expr import Tensor
from einsmith.plan.cost import operations, scalar_rate, size_in_bytes
from einsmith.plan.group import Group, elements, points
from einsmith.plan.inline import Copies, DefUseGraph

_MANY_TERMS, _SHORT_ROW, _LONG_ROW = 1 << 18, 48, 129
_SPARSE = 8
"""A tensor of which under one element in so many is read is not stored in a reduction's place."""


class CutPoints:
    """Statements are known by their positions. `stored` is the planner's own set, which grows."""

    def __init__(self, graph: DefUseGraph, device: Device, stored: set[int]) -> None:
        self.graph, self.device, self.stored = graph, device, stored
        self.dominator = _post_dominators(graph)

    def cone(self, at: int) -> list[int]:
        """The statements that would be fused into this one."""
        seen, pending = {at}, [at]
        while pending:
            fresh = [p for p in self.graph.producers[pending.pop()] if p not in self.stored]
            pending += [producer for producer in fresh if producer not in seen]
            seen.update(fresh)
        return sorted(seen - {at})

    def operands(self, at: int, cone: list[int]) -> Iterator[Tensor]:
        """The tensors that a statement's kernel takes, with `cone` fused into it."""
        statements = self.graph.statements
        fused = {statements[each].tensor.name for each in cone}
        yield statements[at].tensor
        for each in (*cone, at):
            yield from (r.tensor for r in statements[each].reads if r.tensor.name not in fused)

    def first_pool(self, at: int, root: int) -> int | None:
        """The first on the way from `at` to `root`, which is less to store."""
        pools = (each for each in self.cone(root) if each > at and each in self.graph.pools)
        return next((each for each in pools if at in self.cone(each)), None)

    def narrowed(self, at: int, root: int) -> int:
        """The first statement of its epilogue that takes the fewest bytes."""
        return min(
            self._epilogue(at, root), key=lambda each: size_in_bytes(self.graph.storage(each))
        )

    def pool_to_store(self, group: Group, copies: Copies) -> int | None:
        """One that each pass would make again, or that a product's kernel can run as its tail."""
        graph = self.graph
        for at in sorted(graph.pools.intersection(copies), reverse=True):
            sources = {p for each in (at, *self.cone(at)) for p in graph.producers[each]}
            has_tail = self.device.is_gpu and not graph.scores.isdisjoint(sources & self.stored)
            if has_tail or not group.is_single_pass:
                return at
        return None

    def lifted(self, at: int, root: int) -> int:
        """The statement of the reduction's epilogue that is stored instead of it.

        It is the last, unless a narrower one of the same size comes before.
        """
        tensors = {each: self.graph.statements[each].tensor for each in self._epilogue(at, root)}
        last = max(tensors)
        alike = (each for each in tensors if elements(tensors[each]) == elements(tensors[last]))
        return min(alike, key=lambda each: (tensors[each].dtype.itemsize, -each))

    def _epilogue(self, at: int, root: int) -> Iterator[int]:
        """The reduction, and then each pointwise statement that all its uses flow through."""
        graph, statements = self.graph, self.graph.statements
        is_product = at in graph.products
        own = [
            statements[at].tensor,
            *(() if is_product else (r.tensor for r in statements[at].reads)),
        ]
        largest = max(map(elements, own[:1] if self._is_read_in_passing(at, root) else own))
        while True:
            yield at
            readers = [each for each in graph.consumers[at] if statements[each].reduced]
            ends = bool(readers) if is_product else not graph.products.isdisjoint(readers)
            above = self.dominator[at]
            if ends or above >= root or above in self.stored or statements[above].reduced:
                return
            if elements(statements[above].tensor) > largest or not self._is_lone(at, above):
                return
            if elements(statements[above].tensor) > _SPARSE * self._taken(above) and not is_product:
                return
            at = above

    def _taken(self, at: int) -> int:
        """How many of its elements are needed at most. A loss picks one from each row."""
        graph, tensor = self.graph, self.graph.statements[at].tensor
        if tensor.name in graph.prepared.results:
            return elements(tensor)
        reads = (read for each in graph.consumers[at] for read in graph.statements[each].reads)
        return sum(points(read.free) for read in reads if read.tensor == tensor)

    def _is_read_in_passing(self, at: int, root: int) -> bool:
        """Whether a statistic should be stored and not what it scales, as before a pool.

        The root then reads the statistic's terms again, where it would have read as much anyway.
        """
        graph, statements = self.graph, self.graph.statements
        if root == len(statements) or at in graph.products:
            return False
        own = statements[at]
        terms = points((*own.axes, *own.reduced))
        # The statistics of short rows are large, and a product's kernel may take those rows whole.
        widest = max(own.reads, key=lambda read: points(read.free), default=None)
        last = widest.indices[-1].free if widest and widest.indices else frozenset()
        if not last.isdisjoint(own.axes) and last & set(own.reduced):
            return False  # a row of short groups would look up the statistics of each element
        is_tail = self.device.is_gpu and not graph.scores.isdisjoint(graph.producers[at])
        is_tail &= last.isdisjoint(own.reduced)
        if terms < _MANY_TERMS or points(own.reduced) < (_LONG_ROW if is_tail else _SHORT_ROW):
            return False
        later = [each for each in (*self.cone(root), root) if each > at]
        if elements(statements[root].tensor) >= terms or not graph.products.isdisjoint(later):
            return False
        itemsize = statements[root].tensor.dtype.itemsize
        work = sum(operations(statements[each].value) for each in self.cone(at))
        again = self._loaded(at) / self.device.bandwidth + terms * work / scalar_rate(self.device)
        return again < 2 * terms * itemsize / self.device.bandwidth

    def _loaded(self, at: int) -> int:
        """The bytes that a statement's kernel reads."""
        _, *operands = self.operands(at, self.cone(at))
        stored = (self.graph.definer.get(tensor.name) for tensor in operands)
        pairs = zip(operands, stored, strict=True)
        return sum(
            map(size_in_bytes, {t if s is None else self.graph.storage(s) for t, s in pairs})
        )

    def _is_lone(self, at: int, above: int) -> bool:
        """Whether nothing between the two is stored, so that storing `above` cuts `at` off."""
        return at in self.cone(above)


def _post_dominators(graph: DefUseGraph) -> list[int]:
    """For each statement, the first later one that all its uses flow through, or the end."""
    end = len(graph.statements)
    dominator = [end] * (end + 1)
    for at in reversed(range(end)):
        uses = graph.consumers[at]
        if uses and graph.statements[at].tensor.name not in graph.prepared.results:
            meeting = uses[0]
            for use in uses[1:]:
                while use != meeting:
                    use, meeting = sorted((dominator[min(use, meeting)], max(use, meeting)))
            dominator[at] = meeting
    return dominator
