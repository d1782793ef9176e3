"""Groups a region's operations into partitions, each of which becomes one program.

A partition is a product with its siblings and epilogue, or the work between products. Cuts depend
only on nearby operations, so equal layers give equal partitions. Within one, the planner decides.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch

from einsmith.torch.compile.masks import mask_operations
from einsmith.torch.compile.regions import Region
from einsmith.torch.compile.sizes import Values, value_at, volume
from einsmith.torch.compile.values import Buffer, Operation, View

aten = torch.ops.aten

CONVOLUTION = aten.convolution.default

_MATRIX_PRODUCTS = (aten.mm.default, aten.addmm.default)
_MOST_OPERATIONS = 48
_MOST_COPIED = 12
_MOST_SIBLINGS = 3


@dataclass(eq=False)
class Partition:
    operations: list[Operation] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)

    @property
    def products(self) -> list[Operation]:
        return [each for each in self.operations if each.traits.is_product]


def cut_partitions(region: Region, hints: Values) -> list[Partition]:
    """In the order in which they run. A first cut shows which epilogues reach too far."""
    draft = _Cutter(region, hints, barred=set())
    barred = {each for partition in draft.partitions for each in draft.overreach(partition)}
    return (_Cutter(region, hints, barred) if barred else draft).partitions


class _Cutter:
    """Light work that depends on the region's inputs alone floats, until something reads it."""

    def __init__(self, region: Region, hints: Values, barred: Collection[Operation]) -> None:
        self.partitions: list[Partition] = []
        self._region, self._hints, self._barred = region, hints, barred
        self._order = {operation: at for at, operation in enumerate(region.operations)}
        self._home: dict[Operation, Partition] = {}
        """The partition that may store an operation's results. Others may hold copies of it."""
        self._readers: dict[Buffer, list[Operation]] = {}
        for operation in region.operations:
            for view in operation.operands:
                self._readers.setdefault(view.buffer, []).append(operation)
        for operation in region.operations:
            self._place(operation)
        for buffer in region.outputs:
            self._settle(buffer.producer)
        self._finish()

    def _place(self, operation: Operation) -> None:
        """Leaves it floating, or puts it in a partition with the floating work that it needs."""
        traits, size = operation.traits, self._size(operation)
        if logic := mask_operations(operation, self._order):
            self._place_with(operation, logic)
            return
        is_prologue = self._is_padding(operation)
        for view in operation.operands:
            producer = view.buffer.producer
            is_loaded = is_prologue or (traits.is_product and not self._is_padding(producer))
            if is_loaded or not view.is_indexable or self._is_shared(producer, size):
                self._settle(producer)
        cone = self._cone(operation)
        may_float = traits.is_light and not traits.is_random and len(cone) < _MOST_OPERATIONS
        if is_prologue or (may_float and not self._sources([*cone, operation])):
            return
        if (host := self._host(operation, cone)) and host.products:
            for view in operation.operands:
                if not self._is_slight(view.buffer.producer, size):
                    self._settle(view.buffer.producer)  # it would burden the product
            cone = self._cone(operation)
        partition = self._sibling(operation) if traits.is_product else self._host(operation, cone)
        if partition is None:
            partition = self._chain(operation) if traits.is_product else Partition()
            self.partitions.append(partition)
        self._extend(partition, [*cone, operation])
        self._house(partition, operation, cone)
        for other in () if partition.products else self._sources([*cone, operation]):
            is_small = len(other.operations) + len(partition.operations) <= _MOST_OPERATIONS
            if other is not partition and not other.products and is_small:
                self._absorb(partition, [other])

    def _place_with(self, attention: Operation, logic: set[Operation]) -> None:
        """Attention takes a copy of its mask's logic, whoever else computes that."""
        for view in (view for each in (attention, *logic) for view in each.operands):
            if view.buffer.producer not in logic:
                self._settle(view.buffer.producer)
        self.partitions.append(partition := Partition([attention]))
        self._extend(partition, logic)
        self._home[attention] = partition

    def _extend(self, partition: Partition, operations: Iterable[Operation]) -> None:
        partition.operations = sorted(
            {*partition.operations, *operations}, key=self._order.__getitem__
        )

    def _absorb(self, partition: Partition, others: Collection[Partition]) -> bool:
        """Moves earlier partitions into a later one, if nothing else reads them."""
        whole = Partition(partition.operations)
        self._extend(whole, (each for other in others for each in other.operations))
        moved = [each for each in whole.operations if self._home.get(each) in others]
        buffers = (buffer for each in moved for buffer in each.buffers)
        if any(self._is_stored(buffer, whole.operations) for buffer in buffers):
            return False
        if not all(view.is_indexable for view in self._reads(whole.operations, whole)):
            return False
        partition.operations = whole.operations
        self.partitions = [each for each in self.partitions if each not in others]
        self._home.update(dict.fromkeys(moved, partition))
        return True

    def _is_padding(self, operation: Operation | None) -> bool:
        """Whether it pads the image of one convolution, whose loads can be masked instead."""
        if operation is None or operation.op is not aten.constant_pad_nd.default:
            return False
        (buffer,) = operation.buffers
        readers = self._readers.get(buffer, [])
        is_image = [(each.op, each.args[0]) for each in readers] == [(CONVOLUTION, buffer.whole)]
        return is_image and buffer not in self._region.outputs and not any(operation.args[2:])

    def _is_shared(self, operation: Operation | None, size: int) -> bool:
        """Whether it is a table that several read, as the angles of a rotary embedding are."""
        if operation is None or not self._floats(operation) or not operation.operands:
            return False
        readers = {each for buffer in operation.buffers for each in self._readers.get(buffer, ())}
        return len(readers) > 1 and 1 < self._size(operation) < size

    def _floats(self, operation: Operation | None) -> bool:
        return operation in self._order and operation not in self._home

    def _cone(self, operation: Operation) -> list[Operation]:
        """The floating operations that it needs, in order."""
        found: set[Operation] = set()
        pending = [operation]
        while pending:
            for view in pending.pop().operands:
                producer = view.buffer.producer
                if producer and self._floats(producer) and producer not in found:
                    found.add(producer)
                    pending.append(producer)
        return sorted(found, key=self._order.__getitem__)

    def _is_slight(self, operation: Operation | None, size: int) -> bool:
        """Whether each reader of `size` elements may as well compute it again."""
        if operation is None or not self._floats(operation):
            return True
        cone = [*self._cone(operation), operation]
        is_small = all(not each.operands or self._size(each) < size for each in cone)
        return is_small and len(cone) <= _MOST_COPIED

    def _sources(self, operations: Iterable[Operation]) -> list[Partition]:
        """The partitions that they read, in order."""
        producers = (view.buffer.producer for each in operations for view in each.operands)
        found = {self._home[each] for each in producers if each and each in self._home}
        return sorted(found, key=self.partitions.index)

    def _settle(self, operation: Operation | None) -> None:
        """Gives a floating operation a partition, placed so that the last one stays open."""
        if operation and self._floats(operation):
            partition = Partition([*self._cone(operation), operation])
            after = [
                self.partitions.index(each) + 1 for each in self._sources(partition.operations)
            ]
            self.partitions.insert(max([len(self.partitions) - 1, *after]), partition)
            self._house(partition, operation, partition.operations[:-1])

    def _house(self, partition: Partition, operation: Operation, cone: list[Operation]) -> None:
        """Slight work in the cone goes on floating, for its other readers to copy."""
        size = self._size(operation)
        moved = [each for each in cone if not self._is_slight(each, size)]
        self._home.update(dict.fromkeys([*moved, operation], partition))

    def _host(self, operation: Operation, cone: list[Operation]) -> Partition | None:
        """The last partition that it reads, if it may join that one."""
        sources = self._sources([*cone, operation])
        if not sources or operation.traits.is_product:
            return None
        partition = sources[-1]
        read = self._reads([*cone, operation], partition)
        if len(partition.operations) + len(cone) >= _MOST_OPERATIONS:
            return None
        if not partition.products:
            return partition if all(view.is_indexable for view in read) else None
        is_epilogue = operation.traits.is_light and operation not in self._barred
        is_aligned = all(
            view in operation.traits.aligned and view.dimensions is not None for view in read
        )
        return partition if is_epilogue and is_aligned else None

    def _reads(self, operations: Iterable[Operation], partition: Partition) -> list[View]:
        views = (view for each in operations for view in each.operands)
        return [view for view in views if view.buffer.producer in partition.operations]

    def _sibling(self, product: Operation) -> Partition | None:
        """The last partition, if it holds equal products of the same matrix, as K's follows Q's."""
        products = self.partitions[-1].products if self.partitions else []
        if not 0 < len(products) < _MOST_SIBLINGS or self.partitions[-1] in self._sources(
            [product]
        ):
            return None
        if self._reads([product], self.partitions[-1]):
            return None
        matrices = {view for view in product.operands if len(view.shape) == 2}
        shapes = [view.shape for view in product.operands]
        for other in products:
            matrices &= set(other.operands)
            if other.op is not product.op or [view.shape for view in other.operands] != shapes:
                return None
        return self.partitions[-1] if matrices and product.op in _MATRIX_PRODUCTS else None

    def _chain(self, product: Operation) -> Partition:
        """A new partition, which takes over the scores and softmax of written-out attention."""
        partition, weights = Partition([product]), product.operands[0]
        middle = self._home.get(weights.buffer.producer) if weights.buffer.producer else None
        if product.op is not aten.bmm.default or middle is None or middle.products:
            return partition
        if not all(each.traits.is_light for each in middle.operations):
            for first in self._sources(middle.operations):
                is_scores = [each.op for each in first.products] == [product.op]
                if is_scores and self._absorb(partition, [first, middle]):
                    break
        return partition

    def _is_stored(self, buffer: Buffer, operations: Collection[Operation]) -> bool:
        readers = self._readers.get(buffer, ())
        return buffer in self._region.outputs or any(each not in operations for each in readers)

    def overreach(self, partition: Partition) -> list[Operation]:
        """The end of an epilogue that would store more bytes, and is better left to its readers."""
        if not partition.products:
            return []
        own = [each for each in partition.operations if self._home.get(each) is partition]

        def is_needed(operation: Operation) -> bool:
            readers = (r for buffer in operation.buffers for r in self._readers.get(buffer, ()))
            is_output = any(buffer in self._region.outputs for buffer in operation.buffers)
            return is_output or any(each.traits.is_product for each in (operation, *readers))

        def stored(count: int) -> int:
            buffers = (buffer for each in own[:count] for buffer in each.buffers)
            kept = (buffer for buffer in buffers if self._is_stored(buffer, own[:count]))
            return sum(self._elements(buffer) * buffer.dtype.itemsize for buffer in kept)

        # The epilogue ends where the fewest bytes are stored, and of equal places at the last.
        least = max(at for at, each in enumerate(own, 1) if is_needed(each))
        return own[min(range(len(own), least - 1, -1), key=stored) :]

    def _finish(self) -> None:
        """Gives each partition the outputs that are read later, and drops what feeds none."""
        needed = set(self._region.outputs)
        for partition in reversed(self.partitions):
            own = (each for each in partition.operations if self._home.get(each) is partition)
            partition.outputs = [
                buffer for each in own for buffer in each.buffers if buffer in needed
            ]
            live, kept = set(partition.outputs), []
            for operation in reversed(partition.operations):
                if not live.isdisjoint(operation.buffers):
                    kept.append(operation)
                    live.update(view.buffer for view in operation.operands)
            partition.operations = kept[::-1]
            needed |= {buffer for buffer in live if buffer.producer not in kept}
        self.partitions = [partition for partition in self.partitions if partition.outputs]

    def _size(self, operation: Operation) -> int:
        return max(map(self._elements, operation.buffers))

    def _elements(self, buffer: Buffer) -> int:
        return value_at(volume(buffer.shape), self._hints)
