"""The reference's top-k, with its errors. Scores lie along the last dimension."""

from __future__ import annotations

import numpy as np

from einsmith.ir.expr import Combine
from einsmith.reference.accuracy import Bounded, distance
from einsmith.reference.pointwise import Array


def ranked(combine: Combine, scores: Bounded, length: int, ranks: Array) -> Bounded:
    """The scores that come at `ranks` in falling order, or their places. All arrays broadcast."""
    shape = np.broadcast_shapes(scores.value.shape, scores.slack.shape, (length,))
    values = np.broadcast_to(scores.value, shape)
    # NumPy's order rises, with NaN last. Read backwards, it must leave the first of ties first.
    order = (length - 1 - np.argsort(values[..., ::-1], kind="stable"))[..., ::-1]
    values = np.take_along_axis(values, order, -1)
    found, error = order if combine.gives_index else values, None
    if scores.error is not None:
        slack = np.take_along_axis(np.broadcast_to(scores.error, shape), order, -1)
        error = _moves(order, values, slack) if combine.gives_index else _changes(values, slack)
        error = np.take_along_axis(error, ranks, -1)[..., 0]
    return Bounded(np.take_along_axis(found, ranks, -1)[..., 0], error)


def _changes(values: Array, slack: Array) -> Array:
    """Each result lies between those of the least and of the greatest scores that are right."""
    ends = (np.sort(values + side * slack)[..., ::-1] for side in (-1.0, 1.0))
    error = np.maximum(*(distance(end, values) for end in ends))
    return np.where(np.isinf(slack).any(-1, keepdims=True), np.inf, error)


def _moves(order: Array, values: Array, slack: Array) -> Array:
    """How far off a place may be. A run of scores whose ranges overlap may come in any order."""
    values = np.where(np.isnan(values), np.inf, values)
    low, high = (np.where(np.isinf(slack), s * np.inf, values + s * slack) for s in (-1.0, 1.0))
    floor = np.minimum.accumulate(low, -1)
    ceiling = np.maximum.accumulate(high[..., ::-1], -1)[..., ::-1]
    begins = np.ones(order.shape, bool)
    begins[..., 1:] = floor[..., :-1] > ceiling[..., 1:]
    starts, runs = np.flatnonzero(begins), np.cumsum(begins).reshape(order.shape) - 1
    first, last = (f.reduceat(order.ravel(), starts)[runs] for f in (np.minimum, np.maximum))
    is_doubtful = np.maximum.reduceat(slack.ravel(), starts)[runs] > 0
    return np.where(is_doubtful, np.maximum(order - first, last - order), 0.0)
