"""Rewrites a sort of small integers, and what is done with its order, as routing to experts has.

    order = sort(ids).indices              ->   a counting sort, which also gives the inverse
    histc(ids, bins)                       ->   that sort's counts
    empty.index_put([order], rows)         ->   rows[inverse]
    zeros.index_add(0, order // k, rows)   ->   rows[inverse].view(-1, k, ...).sum(1)

Gathers fuse into their readers, and need no atomics. The last form is the gradient of a gather.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from einsmith.graph.sizes import symbols_in
from einsmith.ops.array import Array, coordinates
from einsmith.ops.builder import Builder
from einsmith.ops.counting_sort import counting_sort as lower_counting_sort
from einsmith.ops.lowerings.grouped_products import SPARSE
from einsmith.torch.compile.editing import NodeWriter, elements_of, hint_of, is_reshape, value_of
from einsmith.torch.compile.grouped_products import group_sums, grouped_mm, row_products
from einsmith.torch.compile.operators import define
from einsmith.torch.compile.tensors import dims_of
from einsmith.torch.compile.value_ranges import (
    ValueRanges,
    floor_divisor,
    named_arguments,
    packet_of,
)

aten = torch.ops.aten

_MOST_VALUES, _MOST_COMPARISONS = 1024, 2**29
"""Each key is compared with every value."""
_EXACT_TYPES = (torch.int32, torch.int64, torch.float32, torch.float64)
"""In these `histc` puts each of that many values in the bin of its number."""
_SCATTERS = {aten.index_put, aten._unsafe_index_put, aten.index_copy, aten.index_add}


def _sort(keys: Tensor, bound: int) -> tuple[Tensor, Tensor, Tensor]:
    order = keys.argsort(stable=True)
    return order.int(), order.argsort().int(), keys.bincount(minlength=bound).int()


def _fake_sort(keys: Tensor, bound: int) -> tuple[Tensor, ...]:
    return tuple(keys.new_empty(n, dtype=torch.int32) for n in (keys.shape, keys.shape, [bound]))


def _lower_rows(b: Builder, x: Array, index: Array) -> Array:
    at = coordinates(shape := (*index.shape, *x.shape[1:]))
    return x[0 if x.shape[0] == 1 else index[at[: index.ndim]], *at[index.ndim :]].expand(shape)


counting_sort = define(
    "counting_sort",
    "(Tensor keys, int bound) -> (Tensor, Tensor, Tensor)",
    _sort,
    _fake_sort,
    lower_counting_sort,
)
take_rows = define(
    "take_rows",
    "(Tensor x, Tensor index) -> Tensor",
    lambda x, index: x[index].contiguous(),
    lambda x, index: x.new_empty((*index.shape, *x.shape[1:])),
    _lower_rows,
)
"""`x[index]`, for indices that need no check."""


@dataclass(frozen=True)
class _Permutation:
    own: Node
    inverse: Node


@dataclass(frozen=True)
class _CountingSort:
    order: _Permutation
    values: Node
    counts: Node


@dataclass(frozen=True)
class _RowScatter:
    """`x[index] = rows`, or with `adds` `x[index] += rows`, where nothing is broadcast."""

    x: Node
    index: Node
    rows: Node
    adds: bool

    @staticmethod
    def of(node: Node) -> _RowScatter | None:
        if packet_of(node) not in _SCATTERS or not isinstance(index := _row_index(node), Node):
            return None
        given = named_arguments(node)
        x, rows = given["self"], given["values" if "values" in given else "source"]
        shape = [_length(index), *value_of(x).shape[1:]]
        is_whole = value_of(index).ndim == 1 and dims_of(value_of(rows).shape) == dims_of(shape)
        is_alike = value_of(rows).dtype is value_of(x).dtype is not torch.bool
        is_alike &= len({value_of(each).device for each in (x, index, rows)}) == 1
        if not (is_whole and is_alike and value_of(x).ndim) or given.get("alpha", 1) != 1:
            return None
        return _RowScatter(x, index, rows, given.get("accumulate", "alpha" in given))


def rewrite_routing(graph: Graph) -> None:
    """For a graph without mutations, but for those of its inputs at its end."""
    if any(packet_of(node) in (aten.sort, aten.topk) for node in graph.nodes):
        sorts = (node for node in graph.nodes if packet_of(node) is aten.sort)
        rewriter = _RoutingRewriter({_source(node.all_input_nodes[0]) for node in sorts})
        for node in [*graph.nodes]:
            rewriter.visit(node)
        graph.eliminate_dead_code()


class _RoutingRewriter:
    def __init__(self, sorted_keys: set[Node]) -> None:
        self._sorted_keys, self._ranges = sorted_keys, ValueRanges()
        self._permutations: dict[Node, _Permutation] = {}
        self._sorts: dict[Node, _CountingSort] = {}
        """By their keys."""
        self._by_values: dict[Node, _CountingSort] = {}
        self._by_counts: dict[Node, _CountingSort] = {}

    def visit(self, node: Node) -> None:
        packet, found = packet_of(node), None
        if packet is aten.sort:
            self._sort(node)
        elif not elements_of(node):
            self._ranges.of(node)
        elif packet is aten.histc:
            found = self._histogram(node)
        elif scatter := _RowScatter.of(node):
            write = NodeWriter(node)
            found = self._by_inverse(scatter, write) or self._sums_of_groups(scatter, write)
        elif node.target in (aten.index.Tensor, aten.index_select.default):
            found = self._gather(node)
        elif node.target in (aten._grouped_mm.default, grouped_mm):
            found = self._few_rows(node)
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            found = self._reshaped_gather(node)
        elif self._changes_nothing(node):
            found = NodeWriter(node)(aten.clone.default, node.args[0])
        else:
            self._ranges.of(node)  # in order, so that no query recurses far
        if found:
            NodeWriter(node).replace(node, found)

    def _changes_nothing(self, node: Node) -> bool:
        """As the guards do against an expert's number that is out of range."""
        if packet_of(node) is aten.masked_fill:
            is_idle = self._ranges.of(node.args[1]) == (0, 0)
            return is_idle and _is_alike(node.all_input_nodes[0], node)
        if node.target is not aten.clamp.default or not (found := self._ranges.of(node.args[0])):
            return False
        _, least, most = named_arguments(node).values()
        is_above = least is None or (isinstance(least, int) and least <= found[0])
        return is_above and (most is None or (isinstance(most, int) and most >= found[1]))

    def _counted(self, keys: Node, write: NodeWriter) -> _CountingSort | None:
        """The counting sort of these keys, in row-major order, if they are surely small."""
        found, source = self._ranges.of(keys), _source(keys)
        if found is None or found[0] < 0 or found[1] >= _MOST_VALUES:
            return None
        if source not in self._sorts and elements_of(keys) * found[1] <= _MOST_COMPARISONS:
            keys = write.reshape(keys, [-1])
            results = write(counting_sort, keys, found[1] + 1)
            own, inverse, counts = (write(operator.getitem, results, at) for at in range(3))
            values = write(take_rows, keys, own)
            self._ranges.assume(values, found)
            self._add(order := _Permutation(own, inverse))
            self._sorts[source] = _CountingSort(order, values, counts)
            self._by_values[values] = self._by_counts[counts] = self._sorts[source]
        return self._sorts.get(source)

    def _sort(self, node: Node) -> None:
        given = named_arguments(node)
        keys, picks = given["self"], [*node.users]
        is_picked = all(pick.target is operator.getitem for pick in picks)
        if value_of(keys).ndim != 1 or not elements_of(keys) or not is_picked:
            return
        write, is_ascending = NodeWriter(node), not given["descending"]
        if is_ascending and (known := self._permutations.get(_source(keys))):
            results = write(take_rows, keys, known.inverse), known.inverse
        elif is_ascending and (counted := self._counted(keys, write)):
            results = counted.values, counted.order.own
        else:
            for pick in (pick for pick in picks if pick.args[1] == 1):
                self._add(_Permutation(pick, _inverse(pick)))
            return
        for pick in picks:
            write.replace(pick, write(aten.clone.default, results[pick.args[1] == 1]))

    def _add(self, order: _Permutation) -> None:
        self._permutations[order.own] = order
        self._permutations[order.inverse] = _Permutation(order.inverse, order.own)

    def _histogram(self, node: Node) -> Node | None:
        """Where each value of some keys has the bin of its own number."""
        x, bins, least, most = named_arguments(node).values()
        keys, write = _source(x, _EXACT_TYPES), NodeWriter(node)
        if not isinstance(bins, int) or bins < 2 or least != 0 or most not in (bins - 1, bins):
            return None
        if value_of(x).dtype not in _EXACT_TYPES or not elements_of(x):
            return None
        is_sorted = keys in self._sorted_keys  # perhaps further down
        counted = self._counted(keys, write) if is_sorted else self._by_values.get(keys)
        is_whole = counted and _length(counted.counts) == bins
        return write(aten.clone.default, counted.counts) if counted and is_whole else None

    def _few_rows(self, node: Node) -> Node | None:
        """A product whose offsets add up a sort's counts finds each row's group in its keys."""
        x, y, offsets, *options = named_arguments(node).values()
        if offsets is None or any(options) or (value_of(x).ndim, value_of(y).ndim) != (2, 3):
            return None
        ends = _source(offsets)
        if packet_of(ends) is not aten.cumsum or value_of(ends).ndim != 1:
            return None
        counted = self._by_counts.get(_source(ends.all_input_nodes[0], _EXACT_TYPES))
        if counted is None or value_of(ends).dtype not in _EXACT_TYPES:
            return None
        keys, rows, groups = counted.values, value_of(x).shape[0], value_of(y).shape[0]
        if dims_of([rows, groups]) != dims_of([_length(keys), _length(ends)]):
            return None
        # At run-time sizes the lowering chooses, since it can tie the program to its choice.
        is_few = isinstance(rows, int) and SPARSE * rows <= hint_of(groups)
        is_packed = value_of(node).is_contiguous()
        return NodeWriter(node)(row_products, x, y, keys) if is_few and is_packed else None

    def _repeats(self, index: Any, x: Node) -> tuple[_Permutation, int] | None:
        """For an index `permutation // k` that names each row of `x` just `k` times."""
        if not isinstance(index, Node) or value_of(index).ndim != 1 or not value_of(x).ndim:
            return None
        index = _source(index)
        times = floor_divisor(index)
        order = self._permutations.get(_source(index.all_input_nodes[0]) if times else index)
        if order is None:
            return None
        length, wanted = dims_of([value_of(index).numel(), value_of(x).shape[0] * (times or 1)])
        return (order, times or 1) if length == wanted else None

    def _gather(self, node: Node) -> Node | None:
        """Without its check, where the index cannot fail that."""
        x, index, write = node.all_input_nodes[0], _row_index(node), NodeWriter(node)
        if found := self._repeats(index, x):
            order, times = found
            index = write(aten.floor_divide.default, order.own, times) if times > 1 else order.own
        elif not self._is_within(index, x):
            return None
        rows = write(take_rows, x, index)
        self._ranges.assume(rows, self._ranges.of(x))
        return rows

    def _is_within(self, index: Any, x: Node) -> bool:
        found = self._ranges.of(index)
        if not found or value_of(index).dtype not in _EXACT_TYPES or not value_of(index).ndim:
            return False
        size = value_of(x).shape[0] if value_of(x).ndim else None
        return isinstance(size, int) and 0 <= found[0] <= found[1] < size

    def _reshaped_gather(self, node: Node) -> Node | None:
        """At run-time sizes a reshape would have the rows stored, so their index takes it."""
        rows, shape = node.all_input_nodes[0], dims_of(value_of(node).shape)
        if rows.target != take_rows or len(rows.users) > 1 or not symbols_in(shape):
            return None
        x, index = rows.all_input_nodes[0], rows.all_input_nodes[-1]
        rank, sizes = len(shape) + 1 - value_of(x).ndim, named_arguments(node)["size"]
        if rank < 1 or shape[rank:] != dims_of(value_of(x).shape[1:]):
            return None
        write = NodeWriter(node)
        return write(take_rows, x, write.reshape(index, sizes[:rank]))

    def _sums_of_groups(self, scatter: _RowScatter, write: NodeWriter) -> Node | None:
        """By sorted keys, as for an expert's bias, it sums runs of rows."""
        counted, rows = self._by_values.get(_source(scatter.index)), value_of(scatter.rows)
        if counted is None or not scatter.adds or rows.ndim != 2 or not rows.is_floating_point():
            return None
        if dims_of([_length(counted.counts)]) != dims_of(value_of(scatter.x).shape[:1]):
            return None
        offsets = write(aten.cumsum.default, counted.counts, 0, dtype=torch.int32)
        return write(aten.add.Tensor, scatter.x, write(group_sums, scatter.rows, offsets))

    def _by_inverse(self, scatter: _RowScatter, write: NodeWriter) -> Node | None:
        x, values, adds = scatter.x, scatter.rows, scatter.adds
        found = self._repeats(scatter.index, x)
        if found is None or (found[1] > 1 and not adds):
            return None
        order, times = found
        if _counts_up(_source(values)) and times == 1 and not adds:
            return write(aten.clone.default, order.inverse)
        index = write.reshape(order.inverse, [-1, times]) if times > 1 else order.inverse
        rows = write(take_rows, values, index)
        rows = write(aten.sum.dim_IntList, rows, [1]) if times > 1 else rows
        return write(aten.add.Tensor, x, rows) if adds else rows


def _inverse(order: Node) -> Node:
    write = NodeWriter(order.next)
    options = {"dtype": torch.int64, "device": value_of(order).device}
    numbers = write(aten.arange.default, write.size(order, 0), **options)
    return write(aten.index_add.default, write(aten.zeros_like.default, order), 0, order, numbers)


def _row_index(node: Node) -> Any:
    """Its index, if that is along the first dimension alone."""
    given = named_arguments(node)
    if "indices" in given:
        return given["indices"][0] if len(given["indices"]) == 1 else None
    return given["index"] if given["dim"] == 0 else None


def _source(node: Node, types: tuple[torch.dtype, ...] = _EXACT_TYPES[:2]) -> Node:
    """What it holds the elements of, in their order, through conversions among these types."""
    while is_reshape(node) or packet_of(node) is aten._to_copy:
        source = node.all_input_nodes[0]
        ours, theirs = value_of(node), value_of(source)
        if not {ours.dtype, theirs.dtype} <= {*types} or ours.device != theirs.device:
            break
        node = source
    return node


def _length(vector: Node) -> Any:
    return value_of(vector).numel()


def _is_alike(x: Node, y: Node) -> bool:
    return dims_of(value_of(x).shape) == dims_of(value_of(y).shape)


def _counts_up(node: Node) -> bool:
    """Whether it is 0, 1, 2 and so on, in a type that holds any index."""
    if packet_of(node) is not aten.arange or value_of(node).dtype not in _EXACT_TYPES[:2]:
        return False
    given = named_arguments(node)
    return bool(given.get("start", 0) == 0 and given.get("step", 1) == 1)
