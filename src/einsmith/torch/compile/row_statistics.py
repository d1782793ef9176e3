"""Spells a joint graph's log-softmax and its loss out, so that only rows' statistics are saved.

    y = log_softmax(x)          ->   y = (x - top) - log(sum(exp(x - top)))
    dy = nll_loss_backward(..)  ->   dy = where(class == label, slope, 0)
    dx = dy - exp(y) * sum(dy)  ->   dx = dy - exp(y) * slope

`y` is then pointwise in `x`, which is often half its size, and the backward graph needs no sum.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from einsmith.torch.compile.editing import NodeWriter, elements_of, is_reshape, value_of
from einsmith.torch.compile.tensors import dims_of

aten = torch.ops.aten

_NONE, _MEAN = 0, 1
"""ATen's codes for `reduction`."""
_ZEROS = (aten.new_zeros.default, aten.zeros.default, aten.zeros_like.default)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def expose_row_statistics(joint: Graph) -> None:
    rewriter = _Rewriter()
    rules: dict[object, Callable[..., None]] = {
        aten._log_softmax.default: rewriter.log_softmax,
        aten._log_softmax_backward_data.default: rewriter.log_softmax_backward,
        aten.nll_loss_forward.default: rewriter.nll_loss,
        aten.nll_loss_backward.default: rewriter.nll_loss_backward,
        aten.scatter_add.default: rewriter.scatter_add,
    }
    for node in [node for node in joint.nodes if node.target in rules and not node.kwargs]:
        if all(map(elements_of, node.all_input_nodes)) and is_float(node.all_input_nodes[0]):
            rules[node.target](NodeWriter(node), node, *node.args)
    joint.eliminate_dead_code()


def is_float(node: Node) -> bool:
    return value_of(node).dtype in _FLOATS


def widened(write: NodeWriter, x: Node) -> Node:
    return write.cast(x, torch.promote_types(value_of(x).dtype, torch.float32))


def statistics(write: NodeWriter, x: Node, dim: int) -> tuple[Node, Node, Node]:
    """`x` less its maximum, the exponentials of that, and their sum.

    The maximum stays apart from the sum's logarithm, whose digits a large one would swallow.
    """
    shifted = write(aten.sub.Tensor, x, write(aten.amax.default, x, [dim], True))
    weights = write(aten.exp.default, shifted)
    return shifted, weights, write(aten.sum.dim_IntList, weights, [dim], True)


def constant_of(node: Any) -> object:
    """The number that a tensor is filled with, or None."""
    if node.target in (aten.full.default, aten.scalar_tensor.default, aten.new_full.default):
        return node.args[-1]
    return 0 if node.target in _ZEROS else None


def is_zero(node: Node) -> bool:
    return constant_of(node) == 0


class _Rewriter:
    def __init__(self) -> None:
        self._slopes: dict[Node, Node] = {}
        """For each tensor with one element in a row that is not zero, that element."""
        self._totals: dict[Node, Node] = {}
        """For each loss's total weight, the same before it is rounded."""

    def log_softmax(self, write: NodeWriter, node: Node, x: Node, dim: int, _: bool) -> None:
        if value_of(x).ndim:
            shifted, _weights, total = statistics(write, widened(write, x), dim)
            write.replace(node, write(aten.sub.Tensor, shifted, write(aten.log.default, total)))

    def log_softmax_backward(
        self, write: NodeWriter, node: Node, grad: Node, y: Node, dim: int, _: torch.dtype
    ) -> None:
        if rank := value_of(y).ndim:
            total = self._row_sum(write, grad, dim % rank)
            share = write(aten.mul.Tensor, write(aten.exp.default, _unrounded(write, y)), total)
            write.replace(node, write(aten.sub.Tensor, _unrounded(write, grad), share))

    def _row_sum(self, write: NodeWriter, x: Node, dim: int) -> Node:
        shape = dims_of(value_of(x).shape)
        if x.target is aten._to_copy.default and is_float(x.all_input_nodes[0]):
            return self._row_sum(write, x.all_input_nodes[0], dim)
        if x in self._slopes and dim == len(shape) - 1:
            return widened(write, self._slopes[x])
        if x.target is aten.add.Tensor and not x.kwargs:
            terms = [each for each in x.args if isinstance(each, Node) and elements_of(each)]
            if [dims_of(value_of(each).shape) for each in terms] == [shape, shape]:
                return write(aten.add.Tensor, *(self._row_sum(write, t, dim) for t in terms))
        if is_reshape(x) and dim == len(shape) - 1:
            source = x.all_input_nodes[0]
            if dims_of(value_of(source).shape)[-1:] == shape[-1:]:
                total = self._row_sum(write, source, value_of(source).ndim - 1)
                return write.reshape(total, [*write.shape(x)[:-1], 1])
        return write(aten.sum.dim_IntList, widened(write, x), [dim], True)

    def nll_loss(
        self,
        write: NodeWriter,
        node: Node,
        y: Node,
        labels: Node,
        weight: Node | None,
        reduction: int,
        ignored: int,
    ) -> None:
        if not _is_batch(y, labels) or any(u.target is not operator.getitem for u in node.users):
            return
        y = _unrounded(write, y)
        counts, places = _labelled(write, labels, ignored)
        weights = _class_weights(write, counts, places, weight, value_of(y).dtype)
        terms = write(aten.neg.default, write(aten.gather.default, y, 1, places))
        terms = terms if weight is None else write(aten.mul.Tensor, terms, weights)
        loss, total = _where(write, counts, terms), write(aten.sum.default, weights)
        if reduction == _NONE:
            loss = write(aten.squeeze.dim, loss, 1)
        else:
            loss = write(aten.sum.default, loss)
            loss = write(aten.div.Tensor, loss, total) if reduction == _MEAN else loss
        for part in [*node.users]:
            if part.args[1] == 0:
                write.replace(part, loss)
            elif reduction != _NONE:
                rounded = write.cast(total, value_of(part).dtype)
                self._totals[rounded] = total
                part.replace_all_uses_with(rounded)

    def nll_loss_backward(
        self,
        write: NodeWriter,
        node: Node,
        grad: Node,
        y: Node,
        labels: Node,
        weight: Node | None,
        reduction: int,
        ignored: int,
        total: Node,
    ) -> None:
        if not _is_batch(y, labels):
            return
        slopes = write(aten.neg.default, widened(write, grad))
        counts, places = _labelled(write, labels, ignored)
        if reduction == _NONE:
            slopes = write(aten.unsqueeze.default, slopes, 1)
        elif reduction == _MEAN:
            slopes = write(aten.div.Tensor, slopes, widened(write, self._totals.get(total, total)))
        if weight is not None:
            weights = _class_weights(write, counts, places, weight, value_of(slopes).dtype)
            slopes = write(aten.mul.Tensor, slopes, weights)
        write.replace(node, self._one_hot(write, y, places, _where(write, counts, slopes)))

    def scatter_add(
        self, write: NodeWriter, node: Node, x: Node, dim: int, places: Node, source: Node
    ) -> None:
        """The gradient of a `gather` of one element from each row, which checked the places."""
        shape = dims_of(value_of(x).shape)
        is_last = bool(shape) and dim % len(shape) == len(shape) - 1
        fits = all(dims_of(value_of(each).shape) == (*shape[:-1], 1) for each in (places, source))
        gathers = any(
            user.target is aten.gather.default
            and dims_of(value_of(user.all_input_nodes[0]).shape) == shape
            and user.args[1:] == (dim, places)
            for user in places.users
        )
        if is_zero(x) and is_last and fits and gathers:
            write.replace(node, self._one_hot(write, x, places, source))

    def _one_hot(self, write: NodeWriter, like: Node, places: Node, slopes: Node) -> Node:
        count = write.size(like, -1)
        dtype = torch.int32 if isinstance(count, int) and count < 1 << 31 else torch.int64
        classes = write(aten.arange.default, count, dtype=dtype, device=value_of(like).device)
        result = _where(write, write(aten.eq.Tensor, write.cast(places, dtype), classes), slopes)
        self._slopes[result] = slopes
        return result


def _is_batch(y: Node, labels: Node) -> bool:
    return bool(value_of(y).ndim == 2 and value_of(labels).dtype is torch.int64)


def _unrounded(write: NodeWriter, x: Node) -> Node:
    """In at least 32 bits, and from before any cast to fewer."""
    source = x
    while source.target in (aten.detach.default, aten.alias.default):
        source = source.all_input_nodes[0]
    if source.target is aten._to_copy.default and [*source.kwargs] == ["dtype"]:
        wide = source.all_input_nodes[0]
        if value_of(wide).dtype is torch.float32 and value_of(x).element_size() < 4:
            return wide
    return widened(write, x)


def _labelled(write: NodeWriter, labels: Node, ignored: int) -> tuple[Node, Node]:
    """As columns: whether each row counts, and its class, or 0 if it does not."""
    column = write(aten.unsqueeze.default, labels, 1)
    counts = write(aten.ne.Scalar, column, ignored)
    return counts, _where(write, counts, column)


def _class_weights(
    write: NodeWriter, counts: Node, places: Node, weight: Node | None, dtype: torch.dtype
) -> Node:
    if weight is None:
        return write.cast(counts, dtype)
    picked = write(aten.embedding.default, write.reshape(weight, [-1, 1]), places)
    return _where(write, counts, write.cast(write(aten.squeeze.dim, picked, 2), dtype))


def _where(write: NodeWriter, condition: Node, x: Node) -> Node:
    return write(aten.where.self, condition, x, write.zero(x))
